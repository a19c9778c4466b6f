-- Run on every shard, and again on every shard whenever the rules change.
CREATE EXTENSION IF NOT EXISTS rate_limit;

SELECT rl_define('api', '[
  {"name": "tenant", "key": "{tenant}",
   "policy": {"algorithm": "sliding_window", "limit": 100, "window": "1 hour"}},
  {"name": "shard", "key": "all",
   "policy": {"algorithm": "token_bucket", "capacity": 5000, "refill_rate": 1000}}]');

SELECT rl_grant('api', 'router');
