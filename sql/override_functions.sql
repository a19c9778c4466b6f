-- One customer's own terms, and pauses. Each function needs a grant with manage.

CREATE FUNCTION rl_override(rule_set text, match jsonb, factor numeric DEFAULT NULL, to_limit numeric DEFAULT NULL,
  rule text DEFAULT NULL, until timestamptz DEFAULT NULL, note text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_override(text, jsonb, numeric, numeric, text, timestamptz, text) IS
  'Scales a limit, and a bucket''s rate with it, for the calls that match.';

CREATE FUNCTION rl_exempt(rule_set text, match jsonb, rule text DEFAULT NULL, until timestamptz DEFAULT NULL,
  note text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_exempt(text, jsonb, text, timestamptz, text) IS
  'Has the calls that match skip a rule, or all of the rule set.';

CREATE FUNCTION rl_ban(rule_set text, match jsonb, until timestamptz DEFAULT NULL, note text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_ban(text, jsonb, timestamptz, text) IS
  'Denies the calls that match, and charges them nothing.';

CREATE FUNCTION rl_lift(rule_set text, match jsonb, rule text DEFAULT NULL)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_lift(text, jsonb, text) IS
  'Removes the overrides, exemptions and bans that have this match, and returns how many.';

CREATE FUNCTION rl_lift_one(rule_set text, match jsonb, kind text, rule text DEFAULT NULL)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_lift_one(text, jsonb, text, text) IS
  'Removes the one override with this match, kind and rule, and returns whether there was one.';

CREATE FUNCTION rl_pause(rule_set text, duration interval, rule text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_pause(text, interval, text) IS
  'Has a rule, or all of the rule set, act as a shadow rule for a while. Bans stay.';

CREATE FUNCTION rl_resume(rule_set text, rule text DEFAULT NULL)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_resume(text, text) IS
  'Ends the pause of a rule, or every pause of the rule set, and returns how many.';

-- For administrators and pg_monitor.

CREATE FUNCTION rl_overrides(rule_set text, context jsonb)
  RETURNS TABLE (rule_set text, kind text, match jsonb, rule text, factor numeric, to_limit numeric,
                 until timestamptz, note text, exact boolean)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_overrides(text, jsonb) IS
  'Every override that matches the context, whether or not it wins.';
