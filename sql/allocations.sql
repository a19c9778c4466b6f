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
