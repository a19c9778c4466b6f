-- Renewals, credit and history

CREATE FUNCTION rl_extend(reservation text, ttl interval)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_extend(text, interval) IS
  'Has a live reservation last for ttl from now, and returns whether it was live.';

CREATE FUNCTION rl_credit(rule_set text, context jsonb, amount numeric, rule text, id text DEFAULT NULL,
  expires_at timestamptz DEFAULT NULL, note text DEFAULT NULL)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_credit(text, jsonb, numeric, text, text, timestamptz, text) IS
  'Tops up one key of a quota. Returns false, and adds nothing, for an id that the key has had.';

CREATE FUNCTION rl_revoke_credit(rule_set text, context jsonb, rule text, id text)
  RETURNS numeric LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_revoke_credit(text, jsonb, text, text) IS
  'Makes a credit expire now, and returns what was left of it.';

CREATE FUNCTION rl_credits(rule_set text, context jsonb)
  RETURNS TABLE (rule text, key text, id text, amount numeric, remaining numeric, granted_at timestamptz,
                 expires_at timestamptz, note text)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_credits(text, jsonb) IS
  'The credits of the context''s keys that have not expired, or are still kept with the history.';

CREATE FUNCTION rl_history(rule_set text, context jsonb)
  RETURNS TABLE (rule text, key text, period_start timestamptz, period_end timestamptz, "limit" numeric,
                 used numeric, credit_used numeric, overage numeric)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_history(text, jsonb) IS
  'What the context''s keys have used in each period, of quotas that have "keep".';
