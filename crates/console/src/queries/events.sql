-- A page of the events of these rules, through whichever rule set was called, and of the tester's calls in `tested`.
-- An event keeps the first 63 bytes of a name, as a cast to `name` does, and of a long key its start and its digest.
, callers (rule_set, rule) AS (
  SELECT rule_set, name FROM expanded
  UNION
  SELECT rules.rule_set, rule FROM callers JOIN rate_limit.rules ON include = callers.rule_set),
asked AS (
  SELECT * FROM jsonb_to_record($1) AS asked (
    rule_set name, rule name, search text, result text, since timestamptz, until timestamptz,
    counters jsonb, digest bytea, after jsonb, tested jsonb, size integer)),
chosen AS (
  SELECT event.*
  FROM asked, LATERAL (
    SELECT * FROM rate_limit.events
    UNION ALL
    SELECT * FROM jsonb_populate_recordset(NULL::rate_limit.events, tested)) AS event
  WHERE (event.rule_set::name = asked.rule_set
         OR (event.rule_set, event.rule) IN (SELECT rule_set::name::text, rule::name::text FROM callers))
    AND (asked.rule IS NULL OR event.rule::name = asked.rule)
    AND (search IS NULL OR strpos(lower(concat_ws(' ', key, event.rule)), lower(search)) > 0)
    AND CASE result WHEN 'allowed' THEN allowed WHEN 'shadow' THEN shadow WHEN 'denied' THEN NOT (allowed OR shadow)
                    WHEN 'unallowed' THEN NOT allowed ELSE result IS NULL OR reason = result END
    AND (since IS NULL OR at >= since AND first_at < until)
    AND (digest IS NULL OR key_digest = digest)
    AND (counters IS NULL OR EXISTS (
      SELECT FROM jsonb_to_recordset(counters) AS counter (rule name, key text)
      WHERE counter.rule = event.rule::name
        AND coalesce(key_digest = substr(sha256(convert_to(counter.key, 'UTF8')), 1, 16), counter.key = event.key)))),
rest AS (
  SELECT chosen.* FROM chosen, asked
  WHERE after IS NULL OR (at, id) < ((after ->> 'at')::timestamptz, (after ->> 'id')::bigint))
SELECT jsonb_build_object(
  'events', (
    SELECT coalesce(jsonb_agg(page), '[]')
    FROM (SELECT * FROM rest ORDER BY at DESC, id DESC LIMIT (SELECT size FROM asked)) AS page),
  'total', (SELECT count(*) FROM chosen),
  'rest', (SELECT count(*) FROM rest))
