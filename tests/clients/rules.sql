-- What the tests of both packages decide on.

SELECT rl_define(name, jsonb_build_array(jsonb_build_object('name', name, 'key', '{user}', 'policy', policy)))
FROM (VALUES
  ('three', '{"algorithm": "quota", "limit": 3}'::jsonb),
  ('thousand', '{"algorithm": "quota", "limit": 1000}'),
  ('monthly', '{"algorithm": "quota", "limit": 10, "period": "1 month", "keep": "1 year"}'),
  ('web', '{"algorithm": "fixed_window", "limit": 3, "window": "1 minute"}'),
  ('once', '{"algorithm": "fixed_window", "limit": 1, "window": "1 minute"}'),
  ('brief', '{"algorithm": "gcra", "burst": 1, "interval": "1ms"}'),
  ('shaped', '{"algorithm": "shaping_leaky_bucket", "leak_rate": 100}')
) AS rule_sets (name, policy);

SELECT rl_define('priced', '[
  {"name": "priced", "key": "{user.id}", "cost": "$.price * 2", "policy": {"algorithm": "quota", "limit": 3}}]');

-- With the schema "spy", each batch is recorded, and waits while advisory lock 1 is held.
CREATE SCHEMA spy;
CREATE TABLE spy.batches (id int GENERATED ALWAYS AS IDENTITY, size int);
CREATE FUNCTION spy.rl_batch_text(calls jsonb, brief boolean) RETURNS text
BEGIN ATOMIC
  SELECT pg_advisory_xact_lock_shared(1);
  INSERT INTO spy.batches (size) VALUES (jsonb_array_length(calls));
  SELECT public.rl_batch_text(calls, brief);
END;

CREATE VIEW spy.waiting AS
  SELECT count(*)::int FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory';
