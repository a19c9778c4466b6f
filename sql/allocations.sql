-- Allocations

CREATE FUNCTION @extschema@.rl_track(rule_set text, tracked regclass, context regproc DEFAULT NULL)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.rl_track(text, regclass, regproc) IS
  'Has a rule set''s allocations follow a table. Counts its rows, and returns how many there are.';

CREATE FUNCTION @extschema@.rl_untrack(rule_set text, tracked regclass)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION @extschema@.rl_untrack(text, regclass) IS
  'Undoes rl_track, and gives back what the table''s rows held.';

CREATE FUNCTION rate_limit.follow_row() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_follow_row';
COMMENT ON FUNCTION rate_limit.follow_row IS
  'The trigger by which a tracked row takes and gives back. See rl_track.';

CREATE FUNCTION rate_limit.follow_truncate() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_follow_truncate';
COMMENT ON FUNCTION rate_limit.follow_truncate IS
  'The trigger that has rows counted again after a TRUNCATE. See rl_track.';

-- They check the rights of the table's owner themselves.
GRANT EXECUTE ON FUNCTION rate_limit.follow_row, rate_limit.follow_truncate TO PUBLIC;

-- For the tables of a hosted database, whose rows hosted/limiter.sql passes to these as contexts.

CREATE FUNCTION rate_limit.relayed_digest(rule_set text)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_digest';
COMMENT ON FUNCTION rate_limit.relayed_digest IS
  'Changes when an edit of the rule set means that rows must be counted again. 0 with no allocation.';

CREATE FUNCTION rate_limit.relayed_write(rule_set text, old_row jsonb, new_row jsonb, is_old_own boolean,
  context jsonb)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_write';
COMMENT ON FUNCTION rate_limit.relayed_write IS
  'Has a row take and give back. Returns false, and does nothing, if that needs a context and has none.';

CREATE FUNCTION rate_limit.relayed_count(rule_set text, query text, columns jsonb, is_set_up boolean)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_count';
COMMENT ON FUNCTION rate_limit.relayed_count IS
  'Makes the usage of a rule set''s allocations what the rows of a query hold.';

-- They need a grant with manage.
GRANT EXECUTE ON FUNCTION rate_limit.relayed_digest, rate_limit.relayed_write, rate_limit.relayed_count TO PUBLIC;
