-- Fails unless a new installation can decide a call and start its worker.
\set ON_ERROR_STOP on

CREATE EXTENSION rate_limit;

SELECT rl_define('smoke', '[
  {"name": "once", "key": "all", "storage": "logged", "policy": {"algorithm": "quota", "limit": 1}}]');

DO $$
BEGIN
  ASSERT rl_allow('smoke'), 'the first call was denied';
  ASSERT NOT rl_allow('smoke'), 'the second call was allowed';
END $$;

-- Only the worker moves a charge from the journal to its counter.
DO $$
BEGIN
  FOR attempt IN 1..600 LOOP
    IF EXISTS (SELECT FROM rate_limit.logged_counters) THEN
      RETURN;
    END IF;
    PERFORM pg_sleep(0.1);
  END LOOP;
  RAISE 'the worker saved nothing in a minute';
END $$;
