-- Blocked keys, then those nearest their limit: of the rule set $1 with all it includes, or of its rule $2.
WITH RECURSIVE members (rule_set) AS (
  SELECT $1::text COLLATE "C"
  UNION
  SELECT rules.include COLLATE "C" FROM rate_limit.rules JOIN members USING (rule_set) WHERE rules.include IS NOT NULL)
SELECT coalesce(jsonb_agg(busiest), '[]')
FROM (
  SELECT clock_timestamp() AS at, rule, left(key, 500) AS key, "limit", remaining, reset_at, blocked_until
  FROM rate_limit.usage
  WHERE rule_set IN (TABLE members) AND ($2::text IS NULL OR rule = $2)
  ORDER BY blocked_until IS NULL, used / nullif("limit", 0) DESC NULLS LAST, usage.key, rule
  LIMIT 20) AS busiest
