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
  'The trigger by which truncated rows give back. See rl_track.';

CREATE FUNCTION rate_limit.follow_drop(trigger_name text) RETURNS void
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_follow_drop';
COMMENT ON FUNCTION rate_limit.follow_drop IS
  'Empties the allocations of the rule set that had this trigger, if it has no table left. Needs manage.';
GRANT EXECUTE ON FUNCTION rate_limit.follow_drop TO PUBLIC;

CREATE FUNCTION rate_limit.follow_drops() RETURNS event_trigger
  LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropped text;
BEGIN
  FOR dropped IN
    SELECT DISTINCT address_names[3] FROM pg_event_trigger_dropped_objects()
    WHERE object_type = 'trigger' AND address_names[3] ~ '^RL_track_[0-9a-f]+_row$'
  LOOP
    PERFORM rate_limit.follow_drop(dropped);
  END LOOP;
END $$;
COMMENT ON FUNCTION rate_limit.follow_drops IS 'Calls follow_drop for each tracked table that is dropped.';

CREATE EVENT TRIGGER rate_limit_follow_drops ON sql_drop WHEN TAG IN ('DROP TABLE', 'DROP SCHEMA', 'DROP OWNED')
  EXECUTE FUNCTION rate_limit.follow_drops();
COMMENT ON EVENT TRIGGER rate_limit_follow_drops IS
  'Without this, a rule set would keep the usage of its last tracked table.';

-- They check the rights of the table's owner themselves.
GRANT EXECUTE ON FUNCTION rate_limit.follow_row, rate_limit.follow_truncate TO PUBLIC;

-- For the tables of a hosted database, whose rows hosted/limiter.sql passes to these as contexts.

CREATE FUNCTION rate_limit.relayed_digest(rule_set text)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_digest';
COMMENT ON FUNCTION rate_limit.relayed_digest IS
  'Changes when an edit of the rule set means that rows must be counted again. 0 with no allocation.';

CREATE TABLE rate_limit.give_backs (
  id      bytea CONSTRAINT give_backs_pkey PRIMARY KEY,
  receipt text,
  rule    text,
  key     text,
  amount  bytea
) USING heap WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000, vacuum_truncate = false);
COMMENT ON TABLE rate_limit.give_backs IS
  'What the transactions of a hosted database have given back, until they are known to have committed.';

CREATE FUNCTION rate_limit.relayed_write(rule_set text, old_row jsonb, new_row jsonb, is_old_own boolean,
  move_depth integer, context jsonb, receipt text, outcomes jsonb)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_write';
COMMENT ON FUNCTION rate_limit.relayed_write IS
  'Has a row take and give back. If that needs one of the last three arguments, does nothing and says which.';

CREATE FUNCTION rate_limit.relayed_resolve(rule_set text, outcomes jsonb)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_resolve';
COMMENT ON FUNCTION rate_limit.relayed_resolve IS
  'Charges again what failed transactions have given back, and lists the unconfirmed receipts.';

CREATE FUNCTION rate_limit.relayed_count(rule_set text, query text, columns jsonb, is_set_up boolean,
  receipt text, outcomes jsonb)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'rl_relayed_count';
COMMENT ON FUNCTION rate_limit.relayed_count IS
  'Makes the usage of a rule set''s allocations what the rows of a query hold.';

-- They need a grant with manage.
GRANT EXECUTE ON FUNCTION rate_limit.relayed_digest, rate_limit.relayed_write, rate_limit.relayed_resolve,
  rate_limit.relayed_count TO PUBLIC;
