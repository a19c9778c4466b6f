-- Each function checks the caller's privileges itself, and resolves no name through search_path.
-- None is STRICT: a NULL must raise an error, or "IF NOT rl_allow(...)" would let the caller in.
-- Those that touch counters are VOLATILE and PARALLEL UNSAFE, which are the defaults.

-- Deciding

CREATE FUNCTION rl_consume(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_consume(text, jsonb, numeric) IS
  'Charges every applying rule or none, and returns the decision.';

CREATE FUNCTION rl_allow(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_allow(text, jsonb, numeric) IS
  'Like rl_consume, but returns only whether the call is allowed.';

CREATE FUNCTION rl_enforce(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_enforce(text, jsonb, numeric) IS
  'Like rl_consume, but raises PT429 if the call is denied.';

CREATE FUNCTION rl_peek(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_peek(text, jsonb, numeric) IS
  'The decision that rl_consume would make. Changes nothing.';

CREATE FUNCTION rl_wait(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1,
  timeout interval DEFAULT '10s')
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_wait(text, jsonb, numeric, interval) IS
  'Sleeps until the call fits or its slot starts, unless that is beyond the timeout.';

CREATE FUNCTION rl_batch(calls jsonb, brief boolean DEFAULT false)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_batch(jsonb, boolean) IS
  'The decisions of many independent calls, in order.';

CREATE FUNCTION rl_batch_text(calls jsonb, brief boolean DEFAULT false)
  RETURNS text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_batch_text(jsonb, boolean) IS
  'What rl_batch returns, as JSON text. That is quicker for a caller outside the database.';

-- Managing

CREATE FUNCTION rl_define(rule_set text, rules jsonb, discard boolean DEFAULT false)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_define(text, jsonb, boolean) IS
  'Makes the rule set exactly this. Counters and grants stay.';

CREATE FUNCTION rl_export(rule_set text)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_export(text) IS
  'The document that rl_define takes.';

CREATE FUNCTION rl_drop(rule_set text)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_drop(text) IS
  'Removes a rule set with its counters and grants.';

CREATE FUNCTION rl_rename(rule_set text, new_name text)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_rename(text, text) IS
  'Renames a rule set. Its counters, its grants and the includes of it follow.';

CREATE FUNCTION rl_grant(rule_set text, role text, manage boolean DEFAULT false)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_grant(text, text, boolean) IS
  'Lets a role use a rule set; with manage, also reset, refund and block.';

CREATE FUNCTION rl_revoke(rule_set text, role text)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_revoke(text, text) IS
  'Takes back a grant.';

CREATE FUNCTION rl_reset(rule_set text, context jsonb, rule text DEFAULT NULL)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_reset(text, jsonb, text) IS
  'Clears a key''s usage and blocks, and returns how many counters and blocks that was.';

CREATE FUNCTION rl_refund(rule_set text, context jsonb, cost numeric DEFAULT 1, rule text DEFAULT NULL,
  id text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_refund(text, jsonb, numeric, text, text) IS
  'Lowers usage by a cost, newest charges first, or by all that rl_charge has charged for an id.';

CREATE FUNCTION rl_block(rule_set text, context jsonb, duration interval, rule text)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_block(text, jsonb, interval, text) IS
  'Blocks a rule''s key. A rollback does not undo it.';

-- Budgets

CREATE FUNCTION rl_charge(rule_set text, context jsonb, cost numeric DEFAULT 1, id text DEFAULT NULL,
  at timestamptz DEFAULT NULL)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_charge(text, jsonb, numeric, text, timestamptz) IS
  'Charges even past the limit, and once for each id. The debt denies later calls.';

CREATE FUNCTION rl_reserve(rule_set text, context jsonb, cost numeric DEFAULT 1, id text DEFAULT NULL,
  ttl interval DEFAULT '15 min')
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_reserve(text, jsonb, numeric, text, interval) IS
  'Like rl_consume, on an estimate. If allowed, the decision has a reservation to settle.';

CREATE FUNCTION rl_settle(reservation text, context jsonb DEFAULT '{}', cost numeric DEFAULT NULL)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_settle(text, jsonb, numeric) IS
  'Prices a reservation anew, once, and gives back or charges the difference.';

CREATE FUNCTION rl_cancel(reservation text)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_cancel(text) IS
  'Gives all of a reservation back, once.';

-- Triggers, PostgREST and Supabase

CREATE FUNCTION rl_guard()
  RETURNS trigger LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_guard() IS
  'Raises PT429 if the rule set named in the trigger denies the row or statement.';

CREATE FUNCTION rl_request()
  RETURNS jsonb STABLE LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_request() IS
  'The address, method, path, role, JWT claims and headers of the current HTTP request.';

CREATE FUNCTION rl_enforce_request(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_enforce_request(text, jsonb, numeric) IS
  'Decides on the current HTTP request, and has PostgREST send the headers, or a 429.';

CREATE FUNCTION rl_headers(decision jsonb)
  RETURNS jsonb STABLE LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_headers(jsonb) IS
  'The HTTP headers for a decision.';

-- Dry runs

CREATE FUNCTION rl_explain(rule_set text, context jsonb, cost numeric DEFAULT 1)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_explain(text, jsonb, numeric) IS
  'What each rule makes of a call. Changes nothing.';

CREATE FUNCTION rl_simulate(rules jsonb, query text)
  RETURNS TABLE (at timestamptz, context jsonb, allowed boolean, failed_rule text) LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_simulate(jsonb, text) IS
  'Replays the rows (at, context) of a query against rules. Touches no counter.';
