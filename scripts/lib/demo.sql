CREATE EXTENSION IF NOT EXISTS rate_limit;

SELECT rl_define('api', '[
  {"name": "ip", "key": "ip:{ip|ip}", "counts": "attempts",
   "policy": {"algorithm": "fixed_window", "limit": 500, "window": "5s"}},
  {"name": "user", "key": "acc:{user.id}", "when": "$.user.id != null", "counts": "attempts",
   "policy": {"algorithm": "token_bucket", "capacity": 100, "refill_rate": 5}}]');

SELECT rl_consume('api', '{"ip": "192.0.2.1", "user": {"id": 7}}');

-- Another user makes calls that cost 30 each. The bucket holds 100, so the fourth is denied.
WITH calls AS (
  SELECT call, rl_consume('api', '{"ip": "192.0.2.2", "user": {"id": 8}}', cost => 30) AS decision
  FROM generate_series(1, 4) AS call)
SELECT call, decision->'allowed' AS allowed, decision->'remaining' AS remaining,
       decision->>'failed_rule' AS failed_rule, decision->'retry_after' AS retry_after
FROM calls;
