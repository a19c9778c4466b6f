-- Updates 0.2.0 to 0.3.0. The result must equal a fresh installation: tests/test_upgrades.py compares them.

\echo Use "ALTER EXTENSION rate_limit UPDATE" to load this file. \quit

ALTER TABLE rate_limit.generations ADD removed jsonb;
COMMENT ON COLUMN rate_limit.generations.removed IS
  'Where removed rules kept their counters, so that a rule that is put back finds them.';
