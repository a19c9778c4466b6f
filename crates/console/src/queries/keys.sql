-- Of every rule that is not off, or of `rule`: the most denied keys, then blocked ones, then those nearest their limit.
, shown AS (SELECT * FROM expanded WHERE mode <> 'off' AND name = coalesce($1 ->> 'rule', name)),
busiest AS (
  SELECT rule, key, "limit", used, remaining, reset_at, blocked_until, denied
  FROM (SELECT DISTINCT rule_set FROM shown) AS defining, rate_limit.usage_rows(defining.rule_set) AS usage
  WHERE (usage.rule_set, rule) IN (SELECT rule_set, name FROM shown)
  ORDER BY denied DESC, blocked_until IS NULL, used / nullif("limit", 0) DESC NULLS LAST, key, rule
  LIMIT 20)
SELECT jsonb_build_object(
  'keys', coalesce(jsonb_agg(busiest), '[]'),
  'at', clock_timestamp(),
  'seconds', extract(epoch FROM clock_timestamp() - statement_timestamp()))
FROM busiest
