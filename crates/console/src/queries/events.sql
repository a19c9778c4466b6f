-- Their latest events, newest first; of the rule $2, if given.
SELECT coalesce(jsonb_agg(latest), '[]')
FROM (
  SELECT at, rule, left(key, 500) AS key, allowed, shadow, remaining
  FROM rate_limit.events
  WHERE rule_set IN (TABLE members) AND ($2::text IS NULL OR rule = $2)
  ORDER BY id DESC
  LIMIT 100) AS latest
