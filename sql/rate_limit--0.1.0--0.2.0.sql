-- Updates 0.1.0 to 0.2.0. The result must equal a fresh installation: tests/test_upgrades.py compares them.

-- Functions in the extension's own schema

-- Declared again, rl_allow loses its planner support and keeps its grants.
CREATE OR REPLACE FUNCTION rl_allow(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';

CREATE OR REPLACE FUNCTION rl_llm_usage(response jsonb)
  RETURNS jsonb IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_llm_usage(jsonb) IS
  'The input, output, total, cached and cache-write tokens of an LLM provider''s response or stream.';

CREATE OR REPLACE FUNCTION rl_llm_cost(model text, tokens numeric, weights jsonb, default_weight numeric DEFAULT NULL)
  RETURNS numeric IMMUTABLE PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_llm_cost(text, numeric, jsonb, numeric) IS
  'Tokens times the weight of the model, or else of its name without a date, or else default_weight.';

CREATE FUNCTION rl_batch(calls jsonb, brief boolean DEFAULT false)
  RETURNS jsonb LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_batch(jsonb, boolean) IS
  'The decisions of many independent calls, in order.';

CREATE FUNCTION rl_batch_text(calls jsonb, brief boolean DEFAULT false)
  RETURNS text LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_batch_text(jsonb, boolean) IS
  'What rl_batch returns, as JSON text. That is quicker for a caller outside the database.';

CREATE FUNCTION rl_rename(rule_set text, new_name text)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_rename(text, text) IS
  'Renames a rule set. Its counters, its grants and the includes of it follow.';

-- CREATE OR REPLACE cannot change a result type, and dropping rl_reset would lose its owner, its
-- grants and whatever depends on it. What was compiled against void ignores the number.
UPDATE pg_catalog.pg_proc SET prorettype = 'pg_catalog.int8'::pg_catalog.regtype
WHERE oid OPERATOR(pg_catalog.=) 'rl_reset(text, jsonb, text)'::pg_catalog.regprocedure::pg_catalog.oid;
COMMENT ON FUNCTION rl_reset(text, jsonb, text) IS
  'Clears a key''s usage and blocks, and returns how many counters and blocks that was.';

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

CREATE FUNCTION rl_forget(rule_set text, context jsonb)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_forget(text, jsonb) IS
  'Erases the context''s values wherever the rule set keeps them.';

CREATE FUNCTION rl_clear(rule_set text, rule text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_clear(text, text) IS
  'Forgets the usage and blocks of all keys.';

-- Overrides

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

CREATE FUNCTION rl_pause(rule_set text, duration interval, rule text DEFAULT NULL)
  RETURNS void LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_pause(text, interval, text) IS
  'Has a rule, or all of the rule set, act as a shadow rule for a while. Bans stay.';

CREATE FUNCTION rl_resume(rule_set text, rule text DEFAULT NULL)
  RETURNS bigint LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_resume(text, text) IS
  'Ends the pause of a rule, or every pause of the rule set, and returns how many.';

-- Renewals, credit and history

CREATE FUNCTION rl_extend(reservation text, ttl interval)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_extend(text, interval) IS
  'Has a live reservation last for ttl from now, and returns whether it was live.';

CREATE FUNCTION rl_credit(rule_set text, context jsonb, amount numeric, rule text, id text DEFAULT NULL,
  expires_at timestamptz DEFAULT NULL)
  RETURNS boolean LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_credit(text, jsonb, numeric, text, text, timestamptz) IS
  'Tops up one key of a quota. Returns false, and adds nothing, for an id that the key has had.';

CREATE FUNCTION rl_history(rule_set text, context jsonb)
  RETURNS TABLE (rule text, key text, period_start timestamptz, period_end timestamptz, "limit" numeric,
                 used numeric, credit_used numeric)
  LANGUAGE c AS 'MODULE_PATHNAME';
COMMENT ON FUNCTION rl_history(text, jsonb) IS
  'What the context''s keys have used in each period, of quotas that have "keep".';

-- From here on, nothing that a role has put into the extension's schema can stand in for a built-in.
SET LOCAL search_path = pg_catalog, pg_temp;

DROP FUNCTION rate_limit.allow, rate_limit.allow_support;

-- Tables

ALTER TABLE rate_limit.rules ADD description text, ADD first_storage text;
COMMENT ON COLUMN rate_limit.rules.first_storage IS
  'Where a rule kept its counters before its storage was edited. Maintained by the extension.';

CREATE TYPE rate_limit.role;
CREATE FUNCTION rate_limit.role_in(cstring) RETURNS rate_limit.role
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_in';
CREATE FUNCTION rate_limit.role_out(rate_limit.role) RETURNS cstring
  STABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_out';
CREATE FUNCTION rate_limit.role_recv(internal) RETURNS rate_limit.role
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_recv';
CREATE FUNCTION rate_limit.role_send(rate_limit.role) RETURNS bytea
  STABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_send';
CREATE TYPE rate_limit.role (LIKE = oid, INPUT = rate_limit.role_in, OUTPUT = rate_limit.role_out,
                             RECEIVE = rate_limit.role_recv, SEND = rate_limit.role_send);
CREATE CAST (rate_limit.role AS oid) WITHOUT FUNCTION AS IMPLICIT;
CREATE CAST (rate_limit.role AS regrole) WITHOUT FUNCTION AS ASSIGNMENT;
CREATE CAST (regrole AS rate_limit.role) WITHOUT FUNCTION AS ASSIGNMENT;
COMMENT ON TYPE rate_limit.role IS
  'Like regrole, but always dumped and replicated by name. A name that no role has stands for nobody.';
COMMENT ON FUNCTION rate_limit.role_in IS 'Reads a rate_limit.role.';
COMMENT ON FUNCTION rate_limit.role_out IS 'Writes a rate_limit.role.';
COMMENT ON FUNCTION rate_limit.role_recv IS 'Reads a rate_limit.role in binary mode.';
COMMENT ON FUNCTION rate_limit.role_send IS 'Writes a rate_limit.role in binary mode.';

ALTER TABLE rate_limit.grants ALTER role TYPE rate_limit.role;

ALTER TABLE rate_limit.generations ADD stored_rule_set text, ADD stored_generation bigint, ADD stored_rules jsonb,
  ADD cleared jsonb;
COMMENT ON COLUMN rate_limit.generations.cleared IS
  'When rl_clear last gave rules new counters, by their stored names.';
COMMENT ON COLUMN rate_limit.generations.stored_rule_set IS
  'For a renamed rule set, the name that its counters are stored under, with stored_generation.';
COMMENT ON COLUMN rate_limit.generations.stored_rules IS
  'For each name that a rule was renamed to or from, the name that its counters are stored under.';
-- Until the row of a set's new name is there, that of its old name says that it has been dropped.
SELECT pg_extension_config_dump('rate_limit.generations', 'ORDER BY stored_rule_set IS NULL');

-- A commit adds a record here for each logged counter that it changes, so it waits for no other.
-- Records are deleted within seconds, so vacuum comes early. It must never lock commits out to
-- shorten the file.
CREATE TABLE rate_limit.journal (
  id         uuid,
  sequence   bigint,
  generation bigint NOT NULL,
  rule_set   text NOT NULL,
  rule       text NOT NULL,
  key        text NOT NULL,
  change     bytea NOT NULL,
  CONSTRAINT journal_pkey PRIMARY KEY (id, sequence)
) USING heap WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
                   autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
COMMENT ON TABLE rate_limit.journal IS
  'Committed changes that the rows of rate_limit.logged_counters do not have yet.';

SELECT pg_extension_config_dump('rate_limit.journal', '');

CREATE INDEX unlogged_counters_rule_set_idx ON rate_limit.unlogged_counters (rule_set COLLATE "C");
CREATE INDEX logged_counters_rule_set_idx ON rate_limit.logged_counters (rule_set COLLATE "C");

CREATE TABLE rate_limit.overrides (
  id       bytea CONSTRAINT overrides_pkey PRIMARY KEY,
  class    bytea NOT NULL,
  until    timestamptz,
  rule_set text COLLATE "C" NOT NULL,
  kind     text NOT NULL CHECK (kind IN ('scale', 'exempt', 'ban', 'pause')),
  rule     text,
  factor   numeric,
  to_limit numeric,
  match    jsonb,
  note     text,
  CHECK (num_nonnulls(factor, to_limit) = (kind = 'scale')::integer),
  CHECK ((match IS NULL) = (kind = 'pause'))
) USING heap;
CREATE INDEX overrides_class_idx ON rate_limit.overrides (class);
CREATE INDEX overrides_until_idx ON rate_limit.overrides (until);
COMMENT ON TABLE rate_limit.overrides IS
  'What rl_override, rl_exempt, rl_ban and rl_pause have set. A row is removed soon after its until.';
COMMENT ON COLUMN rate_limit.overrides.id IS 'What a call finds the row by. Maintained by the extension.';
COMMENT ON COLUMN rate_limit.overrides.class IS
  'Shared by the rows with one rule set, path and prefix length. Maintained by the extension.';
COMMENT ON COLUMN rate_limit.overrides.match IS 'A value that a key of the rule set hashes is hashed here too.';

-- Logical replication fires only row triggers.
CREATE TRIGGER after_row AFTER INSERT OR UPDATE OR DELETE ON rate_limit.overrides
  FOR EACH ROW EXECUTE FUNCTION rate_limit.follow_edit();
ALTER TABLE rate_limit.overrides ENABLE ALWAYS TRIGGER after_row;
SELECT pg_extension_config_dump('rate_limit.overrides', '');

-- Views

-- The view is replaced, not dropped, so that its grants and the views built on it stay.
ALTER FUNCTION rate_limit.stats_rows RENAME TO old_stats_rows;
CREATE FUNCTION rate_limit.stats_rows()
  RETURNS TABLE (rule_set text, rule text, allowed bigint, denied bigint, shadow_denied bigint,
                 skipped bigint, errors bigint, unseen text[])
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_stats_rows';
CREATE OR REPLACE VIEW rate_limit.stats AS SELECT * FROM rate_limit.stats_rows();
COMMENT ON FUNCTION rate_limit.stats_rows IS 'The rows of rate_limit.stats.';
DROP FUNCTION rate_limit.old_stats_rows;

CREATE FUNCTION rate_limit.usage_rows(of_rule_set text)
  RETURNS TABLE (rule_set text, rule text, key text, "limit" numeric, used numeric, remaining numeric,
                 reset_at timestamptz, blocked_until timestamptz)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_rule_set_usage_rows';
COMMENT ON FUNCTION rate_limit.usage_rows(text) IS 'The rows of rate_limit.usage for one rule set.';
GRANT EXECUTE ON FUNCTION rate_limit.usage_rows(text) TO PUBLIC;

ALTER FUNCTION rate_limit.event_rows RENAME TO old_event_rows;
CREATE FUNCTION rate_limit.event_rows()
  RETURNS TABLE (id bigint, at timestamptz, rule_set text, rule text, key text, allowed boolean,
                 remaining numeric, shadow boolean, reason text, cost numeric, count bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_event_rows';
CREATE OR REPLACE VIEW rate_limit.events AS SELECT * FROM rate_limit.event_rows();
COMMENT ON FUNCTION rate_limit.event_rows IS 'The rows of rate_limit.events.';
COMMENT ON VIEW rate_limit.events IS 'The latest decisions that rate_limit.log_events has chosen, 1,000 rows for each rule set.';
DROP FUNCTION rate_limit.old_event_rows;
GRANT EXECUTE ON FUNCTION rate_limit.event_rows TO PUBLIC;

CREATE FUNCTION rate_limit.call_rows()
  RETURNS TABLE (rule_set text, allowed bigint, denied bigint, errors bigint)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_call_rows';
CREATE VIEW rate_limit.calls AS SELECT * FROM rate_limit.call_rows();
COMMENT ON FUNCTION rate_limit.call_rows IS 'The rows of rate_limit.calls.';
COMMENT ON VIEW rate_limit.calls IS 'The calls of each rule set since the server started.';

CREATE FUNCTION rate_limit.health_rows()
  RETURNS TABLE (unsaved bigint, oldest_unsaved interval, journal_rows bigint, worker_pid integer, last_error text)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_health_rows';
CREATE VIEW rate_limit.health AS SELECT * FROM rate_limit.health_rows();
COMMENT ON FUNCTION rate_limit.health_rows IS 'The row of rate_limit.health.';
COMMENT ON VIEW rate_limit.health IS 'How far the tables of this database are behind shared memory.';

COMMENT ON TABLE rate_limit.reservations IS
  'What rl_reserve has charged, until a day after its ttl, and the ids that rl_credit has had.';

CREATE FUNCTION rate_limit.history_rows()
  RETURNS TABLE (rule_set text, rule text, key text, period_start timestamptz, period_end timestamptz,
                 "limit" numeric, used numeric, credit_used numeric)
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_history_rows';
CREATE VIEW rate_limit.history AS SELECT * FROM rate_limit.history_rows();
COMMENT ON FUNCTION rate_limit.history_rows IS 'The rows of rate_limit.history.';
COMMENT ON VIEW rate_limit.history IS 'What each key has used in each period, of quotas that have "keep".';

-- Privileges

-- Default privileges must not make anyone an administrator, or show anyone the keys.
DO $$
DECLARE
  revocation text;
BEGIN
  FOR revocation IN
    SELECT DISTINCT format('REVOKE ALL ON rate_limit.%I FROM %s', relname,
                           CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END)
    FROM pg_class
      JOIN pg_depend ON (classid, objid, deptype) = ('pg_class'::regclass, pg_class.oid, 'e')
      JOIN pg_extension ON (refobjid, extname) = (pg_extension.oid, 'rate_limit'),
      aclexplode(relacl)
    WHERE grantee <> relowner AND relname IN ('journal', 'overrides', 'calls', 'health', 'history')
  LOOP
    EXECUTE revocation;
  END LOOP;
END $$;

GRANT SELECT ON rate_limit.overrides TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON rate_limit.overrides TO pg_monitor;
GRANT SELECT ON rate_limit.history TO PUBLIC;
GRANT EXECUTE ON FUNCTION rate_limit.history_rows TO PUBLIC;
GRANT SELECT ON rate_limit.calls, rate_limit.health TO PUBLIC;
GRANT EXECUTE ON FUNCTION rate_limit.stats_rows, rate_limit.call_rows, rate_limit.health_rows TO PUBLIC;

-- A restore with --disable-triggers may have taken their ALWAYS from these.
ALTER TABLE rate_limit.rules ENABLE ALWAYS TRIGGER after_statement;
ALTER TABLE rate_limit.unlogged_counters ENABLE ALWAYS TRIGGER before_statement;

-- What every table needs that is dumped, and so also restored and replicated. To add one, call
-- pg_extension_config_dump for it before this.
DO $$
DECLARE
  dumped regclass;
BEGIN
  FOR dumped IN SELECT unnest(extconfig) FROM pg_extension WHERE extname = 'rate_limit' LOOP
    -- Logical replication fires only row triggers, and only those that are enabled for it.
    EXECUTE format($sql$
      CREATE OR REPLACE TRIGGER before_statement BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %1$s
        EXECUTE FUNCTION rate_limit.follow_edit();
      CREATE OR REPLACE TRIGGER before_row BEFORE INSERT OR UPDATE OR DELETE ON %1$s
        FOR EACH ROW EXECUTE FUNCTION rate_limit.follow_edit();
      ALTER TABLE %1$s ENABLE ALWAYS TRIGGER before_statement, ENABLE ALWAYS TRIGGER before_row;
      GRANT SELECT, INSERT, DELETE ON %1$s TO pg_database_owner$sql$, dumped);
  END LOOP;
END $$;

CREATE FUNCTION rate_limit.keep_triggers() RETURNS event_trigger
  LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  altered regclass;
  enabling text;
BEGIN
  -- This runs as whoever alters any table, who may not be allowed to read the catalogs.
  IF NOT EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE schema_name = 'rate_limit') THEN
    RETURN;
  END IF;
  FOR altered, enabling IN
    SELECT tgrelid, string_agg(format('ENABLE ALWAYS TRIGGER %I', tgname), ', ')
    FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid
    WHERE tgrelid IN (SELECT objid FROM pg_event_trigger_ddl_commands() WHERE classid = 'pg_class'::regclass)
      AND tgenabled = 'O' AND (pronamespace::regnamespace::text, proname) = ('rate_limit', 'follow_edit')
      AND EXISTS (SELECT FROM pg_class WHERE pg_class.oid = tgrelid AND relnamespace = pronamespace)
    GROUP BY tgrelid
  LOOP
    EXECUTE format('ALTER TABLE %s %s', altered, enabling);
    -- Caches have missed what was written while the triggers were off.
    EXECUTE format('DELETE FROM %s WHERE false', altered);
  END LOOP;
  -- So too if they were turned on with ALWAYS.
  IF EXISTS (SELECT FROM pg_event_trigger_ddl_commands() WHERE object_identity = 'rate_limit.overrides') THEN
    DELETE FROM rate_limit.overrides WHERE false;
  END IF;
END $$;
COMMENT ON FUNCTION rate_limit.keep_triggers IS
  'Gives the extension''s triggers their ALWAYS back after ENABLE TRIGGER ALL.';

CREATE EVENT TRIGGER rate_limit_keep_triggers ON ddl_command_end WHEN TAG IN ('ALTER TABLE')
  EXECUTE FUNCTION rate_limit.keep_triggers();
ALTER EVENT TRIGGER rate_limit_keep_triggers ENABLE ALWAYS;
COMMENT ON EVENT TRIGGER rate_limit_keep_triggers IS
  'Without this, pg_restore --disable-triggers would leave a subscriber blind to what arrives.';

-- Stored rules. This comes last, since the library needs all its tables.

CREATE FUNCTION rate_limit.upgrade_rules() RETURNS void LANGUAGE c AS 'MODULE_PATHNAME', 'rl_upgrade_rules';
SELECT rate_limit.upgrade_rules();
DROP FUNCTION rate_limit.upgrade_rules;
