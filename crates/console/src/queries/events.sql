-- The latest events of calls to the rule set $1, or only those of its rule $2.
-- An event keeps the first 63 bytes of a name, and so does a cast to `name`.
SELECT coalesce(jsonb_agg(latest), '[]')
FROM (
  SELECT at, rule, key, allowed, shadow, remaining
  FROM rate_limit.events
  WHERE rule_set = $1::text::name AND ($2::text IS NULL OR rule = $2::name)
  ORDER BY id DESC
  LIMIT 100) AS latest
