-- One customer. Usage is found by `context` or by `key`, and overrides by `values` or, where a key hashes a value,
-- by `digests`. An override's match is text, so that JavaScript rounds no number in it.
, usage AS (
  SELECT * FROM rl_usage($1 ->> 'rule_set', ($1 ->> 'context')::jsonb) WHERE $1 ? 'context'
  UNION ALL
  SELECT * FROM rl_key_usage($1 ->> 'rule_set', $1 ->> 'key') WHERE $1 ? 'key'),
shared AS (
  SELECT usage.*
  FROM (SELECT name, trim((entry).key) AS key FROM expanded WHERE strpos((entry).key, '{') = 0 OFFSET 0) AS global,
       rl_key_usage($1 ->> 'rule_set', global.key) AS usage
  WHERE usage.rule = name),
overrides AS (
  SELECT rule_set, kind, match::text, rule, factor, to_limit, until, note
  FROM rl_overrides($1 ->> 'rule_set', ($1 ->> 'values')::jsonb) WHERE $1 ? 'values'
  UNION
  SELECT rule_set, kind, match::text, rule, factor, to_limit, until, note
  FROM rate_limit.overrides
  WHERE $1 ? 'digests' AND match <@ ($1 ->> 'digests')::jsonb AND (until IS NULL OR until > now())
    AND rule_set IN (SELECT (entry).rule_set FROM reached)),
credits AS (
  SELECT *, coalesce(expires_at <= clock_timestamp(), false) AS has_ended
  FROM rl_credits($1 ->> 'rule_set', ($1 ->> 'context')::jsonb) WHERE $1 ? 'context'),
periods AS (
  SELECT *, row_number() OVER (PARTITION BY rule ORDER BY period_start DESC) AS age
  FROM rl_history($1 ->> 'rule_set', ($1 ->> 'context')::jsonb) WHERE $1 ? 'context')
SELECT jsonb_build_object(
  'at', clock_timestamp(),
  'usage', (SELECT coalesce(jsonb_agg(usage), '[]') FROM usage),
  'shared', (SELECT coalesce(jsonb_agg(shared), '[]') FROM shared),
  'overrides', (SELECT coalesce(jsonb_agg(overrides ORDER BY kind, rule, match), '[]') FROM overrides),
  'credits', (SELECT coalesce(jsonb_agg(credits ORDER BY has_ended, granted_at DESC, rule, id), '[]') FROM credits),
  'history', (SELECT coalesce(jsonb_agg(periods ORDER BY period_start DESC, rule), '[]') FROM periods WHERE age <= 120))
