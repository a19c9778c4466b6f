-- Each function checks that the caller is an administrator or a member of pg_monitor.

CREATE FUNCTION rate_limit.usage_rows()
  RETURNS TABLE (rule_set text, rule text, key text, "limit" numeric, used numeric, remaining numeric,
                 reset_at timestamptz, blocked_until timestamptz, denied bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_usage_rows';
CREATE VIEW rate_limit.usage AS SELECT * FROM rate_limit.usage_rows();
COMMENT ON FUNCTION rate_limit.usage_rows() IS 'The rows of rate_limit.usage.';
COMMENT ON VIEW rate_limit.usage IS 'Each live counter, with what open transactions hold.';

CREATE FUNCTION rate_limit.usage_rows(of_rule_set text)
  RETURNS TABLE (rule_set text, rule text, key text, "limit" numeric, used numeric, remaining numeric,
                 reset_at timestamptz, blocked_until timestamptz, denied bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_rule_set_usage_rows';
COMMENT ON FUNCTION rate_limit.usage_rows(text) IS 'The rows of rate_limit.usage for one rule set.';

CREATE FUNCTION rate_limit.history_rows()
  RETURNS TABLE (rule_set text, rule text, key text, period_start timestamptz, period_end timestamptz,
                 "limit" numeric, used numeric, credit_used numeric, overage numeric)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_history_rows';
CREATE VIEW rate_limit.history AS SELECT * FROM rate_limit.history_rows();
COMMENT ON FUNCTION rate_limit.history_rows IS 'The rows of rate_limit.history.';
COMMENT ON VIEW rate_limit.history IS 'What each key has used in each period, of quotas that have "keep".';

CREATE FUNCTION rate_limit.stats_rows()
  RETURNS TABLE (rule_set text, rule text, allowed bigint, denied bigint, shadow_denied bigint,
                 skipped bigint, errors bigint, unseen text[])
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_stats_rows';
CREATE VIEW rate_limit.stats AS SELECT * FROM rate_limit.stats_rows();
COMMENT ON FUNCTION rate_limit.stats_rows IS 'The rows of rate_limit.stats.';
COMMENT ON VIEW rate_limit.stats IS 'The calls that each rule has allowed and denied since the server started.';

CREATE FUNCTION rate_limit.call_rows()
  RETURNS TABLE (rule_set text, allowed bigint, denied bigint, errors bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_call_rows';
CREATE VIEW rate_limit.calls AS SELECT * FROM rate_limit.call_rows();
COMMENT ON FUNCTION rate_limit.call_rows IS 'The rows of rate_limit.calls.';
COMMENT ON VIEW rate_limit.calls IS 'The calls of each rule set since the server started.';

CREATE FUNCTION rate_limit.event_rows()
  RETURNS TABLE (id bigint, at timestamptz, rule_set text, rule text, key text, allowed boolean,
                 remaining numeric, shadow boolean, reason text, cost numeric, count bigint,
                 first_at timestamptz, key_digest bytea)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_event_rows';
CREATE VIEW rate_limit.events AS SELECT * FROM rate_limit.event_rows();
COMMENT ON FUNCTION rate_limit.event_rows IS 'The rows of rate_limit.events.';
COMMENT ON VIEW rate_limit.events IS 'The latest decisions that rate_limit.log_events has chosen, 1,000 rows for each rule set.';

CREATE FUNCTION rate_limit.memory_rows()
  RETURNS TABLE (counters bigint, used_bytes bigint, reserved_bytes bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_memory_rows';
CREATE VIEW rate_limit.memory AS SELECT * FROM rate_limit.memory_rows();
COMMENT ON FUNCTION rate_limit.memory_rows IS 'The row of rate_limit.memory.';
COMMENT ON VIEW rate_limit.memory IS 'The shared memory that the counters of all databases take.';

CREATE FUNCTION rate_limit.health_rows()
  RETURNS TABLE (unsaved bigint, oldest_unsaved interval, journal_rows bigint, worker_pid integer, last_error text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_health_rows';
CREATE VIEW rate_limit.health AS SELECT * FROM rate_limit.health_rows();
COMMENT ON FUNCTION rate_limit.health_rows IS 'The row of rate_limit.health.';
COMMENT ON VIEW rate_limit.health IS 'How far the tables of this database are behind shared memory.';
