-- The key of which an event has only the start and the digest, if it still has a counter.
SELECT jsonb_build_object('key', (
  SELECT key
  FROM (SELECT DISTINCT rule_set FROM expanded) AS defining, rate_limit.usage_rows(defining.rule_set)
  WHERE starts_with(key, $1 ->> 'key') AND substr(sha256(convert_to(key, 'UTF8')), 1, 16) = ($1 ->> 'digest')::bytea
  LIMIT 1))
