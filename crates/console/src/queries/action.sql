-- What every action starts with: its arguments, with the end both as a time and as a length, and the override that
-- one of that `kind` would replace.
WITH given AS (
  SELECT rule_set, rule, kind, key, context::jsonb, match::jsonb, counters, factor, to_limit, amount, note,
         id, credit_id,
         coalesce(until, now() + duration) AS until,
         coalesce(duration, make_interval(secs => extract(epoch FROM until - now()))) AS duration
  FROM jsonb_to_record($1) AS arguments (
    rule_set text, rule text, kind text, key text, context text, match text, counters jsonb, factor numeric,
    to_limit numeric, amount numeric, note text, id text, credit_id text, until timestamptz, duration interval)),
earlier AS (
  SELECT coalesce(jsonb_agg(to_jsonb(old) || jsonb_build_object('match', old.match::text)), '[]') AS replaced
  FROM given, rl_overrides(given.rule_set, given.match) AS old
  WHERE exact AND (old.rule_set, old.kind) = (given.rule_set, given.kind) AND old.rule IS NOT DISTINCT FROM given.rule)
