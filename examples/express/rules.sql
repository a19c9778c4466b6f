CREATE EXTENSION IF NOT EXISTS rate_limit;

-- Ten units a minute for each address. A read costs 1 and a write costs 5.
SELECT rl_define('web', '[
  {"name": "ip", "key": "{ip|ip}",
   "cost": [{"when": "$.method == \"GET\"", "cost": 1}, {"cost": 5}],
   "policy": {"algorithm": "sliding_window", "limit": 10, "window": "1 minute"}}]');
