-- What the applications here decide on, beside ../rules.sql.

SELECT rl_define('app', '[
  {"name": "app", "key": "{user}", "policy": {"algorithm": "quota", "limit": "$.limit"}}]');

SELECT rl_define('route', '[
  {"name": "route", "key": "{user}", "policy": {"algorithm": "quota", "limit": 100}}]');

SELECT rl_define('tokens', '[
  {"name": "tokens", "key": "{user}", "policy": {"algorithm": "quota", "limit": 5000}}]');

SELECT rl_define('slot', '[
  {"name": "slot", "key": "{user}", "cost": 1, "policy": {"algorithm": "concurrency", "limit": 1}}]');

SELECT rl_define('llm', '[{"include": "tokens"}, {"include": "slot"}]');

SELECT rl_define('default', '[
  {"name": "default", "key": "{ip|ip} {method} {path}", "policy": {"algorithm": "quota", "limit": 9}}]');
