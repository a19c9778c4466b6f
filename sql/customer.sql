-- One customer

CREATE FUNCTION rl_usage(rule_set text, context jsonb)
  RETURNS TABLE (rule text, key text, "limit" numeric, used numeric, remaining numeric, credit numeric,
                 reset_at timestamptz, blocked_until timestamptz, denied bigint, last_denied_at timestamptz,
                 override jsonb)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_usage(text, jsonb) IS
  'The usage under each rule whose key the context supplies.';

CREATE FUNCTION rl_key_usage(rule_set text, key text)
  RETURNS TABLE (rule text, key text, "limit" numeric, used numeric, remaining numeric, credit numeric,
                 reset_at timestamptz, blocked_until timestamptz, denied bigint, last_denied_at timestamptz,
                 override jsonb)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_key_usage(text, text) IS
  'Like rl_usage, for a key as the views show it.';

CREATE FUNCTION rl_reset_key(rule_set text, key text, rule text DEFAULT NULL)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_reset_key(text, text, text) IS
  'Like rl_reset, for a key as the views show it.';

CREATE FUNCTION rl_unblock_key(rule_set text, key text, rule text)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_unblock_key(text, text, text) IS
  'Ends the block of a key as the views show it, and returns whether it had one. Usage is kept.';

CREATE FUNCTION rl_forget(rule_set text, context jsonb)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_forget(text, jsonb) IS
  'Erases the context''s values wherever the rule set keeps them.';

CREATE FUNCTION rl_clear(rule_set text, rule text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_clear(text, text) IS
  'Forgets the usage and blocks of all keys.';
