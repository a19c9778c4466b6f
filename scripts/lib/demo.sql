CREATE EXTENSION rate_limit;

SELECT rl_define('public', '[
  {"name": "global", "key": "global",     "policy": {"algorithm": "fixed_window", "limit": 1000, "window": 1}},
  {"name": "ip",     "key": "ip:{ip|ip}", "policy": {"algorithm": "fixed_window", "limit": 500, "window": "5s"}}]');

SELECT rl_define('api', '[
  {"include": "public"},
  {"name": "plan", "key": "acc:{user.id}", "policy": [
    {"when": "$.user.plan == \"pro\"", "algorithm": "sliding_window", "limit": 1000, "window": "1 minute"},
    {"algorithm": "sliding_window", "limit": 100, "window": "1 minute"}]},
  {"name": "costly", "key": "acc:{user.id}",
   "cost": [{"when": "$.path like_regex \"export\"", "cost": 10}, {"cost": 1}],
   "policy": {"algorithm": "token_bucket", "capacity": 100, "refill_rate": 5}}]');

-- An export costs 10 of the bucket's 100, so the eleventh is denied.
WITH calls AS (
  SELECT call, rl_consume('api', '{"ip": "192.0.2.1", "user": {"id": 7, "plan": "pro"}, "path": "/export"}') AS decision
  FROM generate_series(1, 12) AS call)
SELECT call, decision->'allowed' AS allowed, decision->'remaining' AS remaining,
       decision->>'failed_rule' AS failed_rule, decision->'retry_after' AS retry_after
FROM calls;
