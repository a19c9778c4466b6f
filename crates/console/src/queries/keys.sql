-- Their blocked keys, then those nearest their limit; of the rule $2, if given.
SELECT coalesce(jsonb_agg(busiest), '[]')
FROM (
  SELECT rule, left(key, 500) AS key, "limit", used, remaining, reset_at, blocked_until
  FROM rate_limit.usage
  WHERE rule_set IN (TABLE members) AND ($2::text IS NULL OR rule = $2)
  ORDER BY blocked_until IS NULL, used / nullif("limit", 0) DESC NULLS LAST, usage.key, rule
  LIMIT 20) AS busiest
