-- Updates 0.2.0 to 0.3.0. The result must equal a fresh installation: tests/test_upgrades.py compares them.

\echo Use "ALTER EXTENSION rate_limit UPDATE" to load this file. \quit

ALTER TABLE rate_limit.generations ADD removed jsonb, ADD is_replicated boolean;
COMMENT ON COLUMN rate_limit.generations.cleared IS
  'The latest times that rl_clear gave rules new counters, by their stored names.';
COMMENT ON COLUMN rate_limit.generations.is_replicated IS
  'The row has come from a publisher, so it stays when the first copy replaces its rule set.';
COMMENT ON COLUMN rate_limit.generations.removed IS
  'Where removed rules kept their counters, so that a rule that is put back finds them.';

CREATE FUNCTION rl_unblock_key(rule_set text, key text, rule text)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_unblock_key(text, text, text) IS
  'Ends the block of a key as the views show it, and returns whether it had one. Usage is kept.';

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

-- These functions gain arguments or columns. CREATE OR REPLACE cannot do that, and dropping them
-- would lose their owners, their grants and whatever depends on them. So each takes on the signature
-- of a stand-in. What was compiled against the old one gets the defaults, and ignores the columns.
CREATE FUNCTION rate_limit.rl_define_0_3_0(rule_set text, rules jsonb, discard boolean DEFAULT false)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'rl_define';
CREATE FUNCTION rate_limit.rl_charge_0_3_0(rule_set text, context jsonb, cost numeric DEFAULT 1,
  id text DEFAULT NULL, at timestamptz DEFAULT NULL)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME', 'rl_charge';
CREATE FUNCTION rate_limit.rl_refund_0_3_0(rule_set text, context jsonb, cost numeric DEFAULT 1,
  rule text DEFAULT NULL, id text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'rl_refund';
CREATE FUNCTION rate_limit.rl_credit_0_3_0(rule_set text, context jsonb, amount numeric, rule text,
  id text DEFAULT NULL, expires_at timestamptz DEFAULT NULL, note text DEFAULT NULL)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME', 'rl_credit';
CREATE FUNCTION rate_limit.rl_history_0_3_0(rule_set text, context jsonb)
  RETURNS TABLE (rule text, key text, period_start timestamptz, period_end timestamptz, "limit" numeric,
                 used numeric, credit_used numeric, overage numeric)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_history';
DO $$
DECLARE
  path text := pg_catalog.current_setting('search_path');
BEGIN
  PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
  UPDATE pg_proc AS old
  SET (pronargs, pronargdefaults, proargtypes, proallargtypes, proargmodes, proargnames, proargdefaults) =
      (new.pronargs, new.pronargdefaults, new.proargtypes, new.proallargtypes, new.proargmodes,
       new.proargnames, new.proargdefaults)
  FROM pg_proc AS new, pg_depend, pg_extension
  WHERE new.pronamespace = 'rate_limit'::regnamespace AND new.proname = old.proname || '_0_3_0'
    AND (classid, objid, deptype) = ('pg_proc'::regclass, old.oid, 'e')
    AND (refobjid, extname) = (pg_extension.oid, 'rate_limit');
  PERFORM set_config('search_path', path, true);
END $$;
DROP FUNCTION rate_limit.rl_charge_0_3_0, rate_limit.rl_refund_0_3_0, rate_limit.rl_credit_0_3_0,
  rate_limit.rl_history_0_3_0, rate_limit.rl_define_0_3_0;
COMMENT ON FUNCTION rl_charge(text, jsonb, numeric, text, timestamptz) IS
  'Charges even past the limit, and once for each id. The debt denies later calls.';
COMMENT ON FUNCTION rl_refund(text, jsonb, numeric, text, text) IS
  'Lowers usage by a cost, newest charges first, or by all that rl_charge has charged for an id.';

-- These views gain columns. They are replaced, not dropped, so that what users have built on them stays.
ALTER FUNCTION rate_limit.usage_rows() RENAME TO old_usage_rows;
ALTER FUNCTION rate_limit.event_rows() RENAME TO old_event_rows;
ALTER FUNCTION rate_limit.history_rows() RENAME TO old_history_rows;
DROP FUNCTION rate_limit.usage_rows(text);

CREATE FUNCTION rate_limit.usage_rows()
  RETURNS TABLE (rule_set text, rule text, key text, "limit" numeric, used numeric, remaining numeric,
                 reset_at timestamptz, blocked_until timestamptz, denied bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_usage_rows';
CREATE OR REPLACE VIEW rate_limit.usage AS SELECT * FROM rate_limit.usage_rows();
COMMENT ON FUNCTION rate_limit.usage_rows() IS 'The rows of rate_limit.usage.';

CREATE FUNCTION rate_limit.usage_rows(of_rule_set text)
  RETURNS TABLE (rule_set text, rule text, key text, "limit" numeric, used numeric, remaining numeric,
                 reset_at timestamptz, blocked_until timestamptz, denied bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_rule_set_usage_rows';
COMMENT ON FUNCTION rate_limit.usage_rows(text) IS 'The rows of rate_limit.usage for one rule set.';

CREATE FUNCTION rate_limit.event_rows()
  RETURNS TABLE (id bigint, at timestamptz, rule_set text, rule text, key text, allowed boolean,
                 remaining numeric, shadow boolean, reason text, cost numeric, count bigint,
                 first_at timestamptz, key_digest bytea)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_event_rows';
CREATE OR REPLACE VIEW rate_limit.events AS SELECT * FROM rate_limit.event_rows();
COMMENT ON FUNCTION rate_limit.event_rows IS 'The rows of rate_limit.events.';

CREATE FUNCTION rate_limit.history_rows()
  RETURNS TABLE (rule_set text, rule text, key text, period_start timestamptz, period_end timestamptz,
                 "limit" numeric, used numeric, credit_used numeric, overage numeric)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_history_rows';
CREATE OR REPLACE VIEW rate_limit.history AS SELECT * FROM rate_limit.history_rows();
COMMENT ON FUNCTION rate_limit.history_rows IS 'The rows of rate_limit.history.';

DROP FUNCTION rate_limit.old_usage_rows, rate_limit.old_event_rows, rate_limit.old_history_rows;
GRANT EXECUTE ON FUNCTION rate_limit.history_rows TO PUBLIC;
GRANT EXECUTE ON FUNCTION rate_limit.usage_rows(), rate_limit.usage_rows(text), rate_limit.event_rows TO PUBLIC;

CREATE FUNCTION rl_lift_one(rule_set text, match jsonb, kind text, rule text DEFAULT NULL)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_lift_one(text, jsonb, text, text) IS
  'Removes the one override with this match, kind and rule, and returns whether there was one.';

CREATE FUNCTION rl_overrides(rule_set text, context jsonb)
  RETURNS TABLE (rule_set text, kind text, match jsonb, rule text, factor numeric, to_limit numeric,
                 until timestamptz, note text, exact boolean)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_overrides(text, jsonb) IS
  'Every override that matches the context, whether or not it wins.';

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

-- Default privileges must not show anyone the keys.
DO $$
DECLARE
  path pg_catalog.text := pg_catalog.current_setting('search_path');
  revocation pg_catalog.text;
BEGIN
  PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
  FOR revocation IN
    SELECT DISTINCT format('REVOKE ALL ON rate_limit.give_backs FROM %s',
                           CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class, aclexplode(relacl) WHERE oid = 'rate_limit.give_backs'::regclass AND grantee <> relowner
  LOOP
    EXECUTE revocation;
  END LOOP;
  PERFORM set_config('search_path', path, true);
END $$;
-- It is not dumped, but a subscription copies it.
GRANT SELECT, INSERT, DELETE ON rate_limit.give_backs TO pg_database_owner;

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

-- Stored rules. This comes last, since the library needs all its tables.

DO $$
DECLARE
  name text;
BEGIN
  FOR name IN SELECT DISTINCT rule_set FROM rate_limit.rules ORDER BY 1 LOOP
    BEGIN
      PERFORM FROM rl_simulate(rl_export(name), 'SELECT now(), NULL::jsonb LIMIT 0');
    EXCEPTION
      WHEN program_limit_exceeded THEN
        RAISE WARNING 'rule set "%": %; its calls fail until it is corrected', name, SQLERRM;
      -- A rule that is already broken, say by a change of time zones, must not stop the update.
      WHEN OTHERS THEN NULL;
    END;
  END LOOP;
END $$;
