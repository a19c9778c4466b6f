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
    WHERE grantee <> relowner
  LOOP
    EXECUTE revocation;
  END LOOP;
END $$;

GRANT USAGE ON SCHEMA rate_limit TO PUBLIC;

GRANT SELECT, INSERT, UPDATE, DELETE, TRUNCATE ON rate_limit.rules TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON rate_limit.unlogged_counters TO pg_database_owner;
GRANT SELECT ON rate_limit.rules TO pg_monitor;
GRANT SELECT ON rate_limit.overrides TO pg_database_owner WITH GRANT OPTION;
GRANT SELECT ON rate_limit.overrides TO pg_monitor;
-- It is not dumped, but a subscription copies it.
GRANT SELECT, INSERT, DELETE ON rate_limit.give_backs TO pg_database_owner;

-- The functions behind these decide who may look.
GRANT SELECT ON rate_limit.history TO PUBLIC;
GRANT EXECUTE ON FUNCTION rate_limit.history_rows TO PUBLIC;
GRANT SELECT ON rate_limit.usage, rate_limit.stats, rate_limit.calls, rate_limit.events, rate_limit.memory,
  rate_limit.health TO PUBLIC;
GRANT EXECUTE ON FUNCTION rate_limit.usage_rows(), rate_limit.usage_rows(text) TO PUBLIC;
GRANT EXECUTE ON FUNCTION rate_limit.stats_rows, rate_limit.call_rows, rate_limit.event_rows,
  rate_limit.memory_rows, rate_limit.health_rows TO PUBLIC;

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
