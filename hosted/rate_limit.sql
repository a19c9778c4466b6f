-- rate_limit for a PostgreSQL that cannot load the extension.
--
-- Creates the rl_* functions in the current schema. Each passes its call over postgres_fdw to the
-- foreign server "rate_limit", which has the extension and hosted/limiter.sql, and makes every
-- decision. Run this as the database's owner; running it again upgrades. The manual's page
-- "Hosted Postgres" has the steps around it.

BEGIN;

CREATE SCHEMA IF NOT EXISTS rate_limit_relay;

DO $$
DECLARE
  path CONSTANT pg_catalog.text := pg_catalog.current_setting('search_path');
BEGIN
  -- Nothing that a role has put into the current schema may stand in for a built-in.
  SET LOCAL search_path = pg_catalog, pg_temp;
  IF EXISTS (SELECT FROM pg_extension WHERE extname = 'rate_limit') THEN
    RAISE 'this database has the extension rate_limit, whose functions this file would replace'
      USING ERRCODE = 'duplicate_function', HINT = 'Run it on the hosted database, not on the limiter.';
  ELSIF NOT EXISTS (SELECT FROM pg_foreign_server JOIN pg_foreign_data_wrapper AS wrapper ON wrapper.oid = srvfdw
                    WHERE srvname = 'rate_limit' AND fdwname = 'postgres_fdw') THEN
    RAISE 'there is no server "rate_limit" that uses postgres_fdw' USING ERRCODE = 'undefined_object',
      HINT = 'The manual''s page "Hosted Postgres" says how to create it.';
  ELSIF NOT (SELECT pg_has_role(nspowner, current_user, 'USAGE') FROM pg_namespace
             WHERE nspname = 'rate_limit_relay') THEN
    RAISE 'the schema rate_limit_relay belongs to another role' USING ERRCODE = 'insufficient_privilege',
      HINT = 'Run this file as the role that ran it before.';
  END IF;
  PERFORM set_config('search_path', path, true);
END $$;

COMMENT ON SCHEMA rate_limit_relay IS 'Passes rl_* calls to the foreign server rate_limit.';

-- Selecting from it makes a call; hosted/limiter.sql says how. postgres_fdw keeps the connection, and
-- has the limiter's transaction and savepoints follow ours.
CREATE FOREIGN TABLE IF NOT EXISTS rate_limit_relay.calls (call jsonb, answer jsonb)
  SERVER rate_limit OPTIONS (schema_name 'rate_limit_endpoint', updatable 'false', truncatable 'false');

-- The functions in rate_limit_relay get their rights and search_path from the rl_* function that calls them.

-- The SET ROLE role, else the session's user. SECURITY DEFINER does not change it.
CREATE OR REPLACE FUNCTION rate_limit_relay.outer_role() RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN coalesce(nullif(current_setting('role'), 'none'), session_user);
END $$;

-- Returns the limiter's answer, or raises 08006.
CREATE OR REPLACE FUNCTION rate_limit_relay.exchange(outgoing jsonb) RETURNS jsonb
LANGUAGE plpgsql SET client_min_messages = error AS $$
DECLARE
  answer jsonb;
  cause text;
BEGIN
  -- The subquery keeps keys and tokens out of the statement's text, which an outage would log.
  SELECT calls.answer INTO STRICT answer FROM rate_limit_relay.calls WHERE calls.call = (SELECT outgoing);
  RETURN answer;
EXCEPTION WHEN OTHERS THEN
  GET STACKED DIAGNOSTICS cause = PG_EXCEPTION_DETAIL;
  cause := concat_ws(': ', SQLERRM, nullif(cause, ''));
  -- The cause names the limiter's address and role, which are not for an API's clients.
  RAISE LOG 'rate limiter unavailable: %', cause;
  RAISE 'rate limiter unavailable' USING ERRCODE = 'connection_failure',
    DETAIL = CASE rate_limit_relay.outer_role() WHEN current_user THEN cause
             ELSE 'The cause is in the server log.' END;
END $$;

-- A connection that breaks takes the transaction's charges with it, so the commit must fail. Before these
-- releases postgres_fdw reports the break once, perhaps inside a savepoint, and then connects anew.
CREATE OR REPLACE FUNCTION rate_limit_relay.forgets_lost_connections() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
DECLARE
  version CONSTANT int := current_setting('server_version_num');
BEGIN
  RETURN version < CASE version / 10000 WHEN 15 THEN 150018 WHEN 16 THEN 160014 WHEN 17 THEN 170010 ELSE 180004 END;
END $$;

-- On such a server, a transaction that may write has a row here from its first call on. That call leaves
-- a mark on the limiter, which the row's deferred trigger looks for at the commit.
CREATE UNLOGGED TABLE IF NOT EXISTS rate_limit_relay.transactions (id xid8, is_probe boolean, UNIQUE (id, is_probe));

-- Returns whether the transaction had no row yet.
CREATE OR REPLACE FUNCTION rate_limit_relay.check_at_commit() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  SET CONSTRAINTS rate_limit_relay.check_charges DEFERRED;
  INSERT INTO rate_limit_relay.transactions VALUES (pg_current_xact_id(), false) ON CONFLICT DO NOTHING;
  RETURN FOUND;
END $$;

-- A scan by ctid takes no predicate lock, over which SERIALIZABLE transactions would fail each other.
CREATE OR REPLACE FUNCTION rate_limit_relay.check_charges()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off SET enable_tidscan = on AS $$
DECLARE
  probe tid;
BEGIN
  DELETE FROM rate_limit_relay.transactions WHERE ctid = NEW.ctid;
  IF NEW.is_probe THEN
    RETURN NULL;
  END IF;
  -- SET CONSTRAINTS fires this before the commit. In that case a new row's trigger fires at once too.
  INSERT INTO rate_limit_relay.transactions VALUES (NEW.id, true) RETURNING ctid INTO probe;
  IF EXISTS (SELECT FROM rate_limit_relay.transactions WHERE ctid = probe) THEN
    PERFORM rate_limit_relay.exchange('{"signature": "nothing", "needs_mark": true}');
  ELSE
    PERFORM rate_limit_relay.check_at_commit();
  END IF;
  RETURN NULL;
END $$;

DO $$
BEGIN
  CREATE CONSTRAINT TRIGGER check_charges AFTER INSERT ON rate_limit_relay.transactions
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION rate_limit_relay.check_charges();
  ALTER TABLE rate_limit_relay.transactions ENABLE ALWAYS TRIGGER check_charges;
EXCEPTION WHEN duplicate_object THEN
  -- This file has run before.
END $$;

-- Returns the limiter's result, or raises its error as it was.
CREATE OR REPLACE FUNCTION rate_limit_relay.call(signature text, VARIADIC arguments text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  is_read_only CONSTANT boolean := current_setting('transaction_read_only');
  leaves_mark boolean := false;
  answer jsonb;
  code text;
  message text;
  detail text;
  hint text;
BEGIN
  IF NOT is_read_only AND rate_limit_relay.forgets_lost_connections() THEN
    leaves_mark := rate_limit_relay.check_at_commit();
  END IF;
  answer := rate_limit_relay.exchange(jsonb_build_object('signature', signature, 'arguments', arguments,
    'read_only', is_read_only, 'leaves_mark', leaves_mark));
  IF answer ? 'value' THEN
    RETURN answer ->> 'value';
  END IF;

  code := answer ->> 'code';
  message := answer ->> 'message';
  detail := answer ->> 'detail';
  hint := answer ->> 'hint';
  -- RAISE has no way to leave an option out at run time.
  CASE
    WHEN detail <> '' AND hint <> '' THEN
      RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail, HINT = hint;
    WHEN detail <> '' THEN RAISE USING ERRCODE = code, MESSAGE = message, DETAIL = detail;
    WHEN hint <> '' THEN RAISE USING ERRCODE = code, MESSAGE = message, HINT = hint;
    ELSE RAISE USING ERRCODE = code, MESSAGE = message;
  END CASE;
END $$;

-- PostgREST

-- The role, and what PostgREST has set for this request.
CREATE OR REPLACE FUNCTION rate_limit_relay.request() RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN jsonb_build_object(
    'role', rate_limit_relay.outer_role(),
    'request.headers', current_setting('request.headers', true),
    'request.jwt.claims', current_setting('request.jwt.claims', true),
    'request.method', current_setting('request.method', true),
    'request.path', current_setting('request.path', true),
    'response.headers', current_setting('response.headers', true))::text;
END $$;

CREATE OR REPLACE FUNCTION rl_request()
RETURNS jsonb LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('request', rate_limit_relay.request())::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_enforce_request(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
RETURNS jsonb LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  result CONSTANT jsonb :=
    rate_limit_relay.call('enforce_request', rule_set, context::text, cost::text, rate_limit_relay.request());
BEGIN
  PERFORM set_config('response.headers', result ->> 'headers', true);
  RETURN result -> 'decision';
END $$;

-- Triggers

-- Whether a role could do all that the owner of these functions can.
CREATE OR REPLACE FUNCTION rate_limit_relay.is_trusted(role_id oid) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN pg_has_role(role_id, current_user, 'USAGE');
END $$;

-- For a partition, the partitioned table.
CREATE OR REPLACE FUNCTION rate_limit_relay.root(relation regclass) RETURNS pg_catalog.pg_class
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN (SELECT pg_class FROM pg_class WHERE oid = coalesce(pg_partition_root(relation), relation));
END $$;

-- The settings keep a writer from changing a key by how a value is shown.
--
-- to_jsonb runs a type's cast to json, so the owner of a guarded table could have code run with the
-- rights of rl_guard's owner. In another role's table, types that are not built in go as text. Each
-- value is asked for its type, since the snapshot of pg_attribute may be old.
CREATE OR REPLACE FUNCTION rate_limit_relay.row_to_jsonb(relation regclass, source anyelement) RETURNS jsonb
LANGUAGE plpgsql STABLE
SET TimeZone = UTC SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 1
SET bytea_output = hex AS $$
DECLARE
  -- coalesce turns a domain into its base type. Built-in types have the OIDs below 16384.
  member CONSTANT text := $sql$ || jsonb_build_object(%1$L, CASE
    WHEN nullif(pg_typeof(coalesce(%1$I, NULL)), 'record'::regtype)::oid < 16384 THEN to_jsonb(%1$I)
    WHEN num_nulls(%1$I) = 0 THEN to_jsonb(concat(%1$I)) END)$sql$;
  result jsonb;
BEGIN
  IF rate_limit_relay.is_trusted((SELECT relowner FROM pg_class WHERE oid = relation)) THEN
    RETURN to_jsonb(source);
  END IF;
  EXECUTE (SELECT format('SELECT jsonb_build_object() %s FROM (SELECT ($1).*) AS guarded_row',
                         string_agg(format(member, attname), ''))
           FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped)
    INTO result USING source;
  RETURN result;
END $$;

-- The SQL that calls a context function on the row $1. A name with no schema is in the table's.
--
-- No SQL can take on the writer's rights here, so the function gets those of this one's owner. That
-- role must therefore own it already, and also the tables, whose rows it converts.
CREATE OR REPLACE FUNCTION rate_limit_relay.context_query(relation regclass, function_name text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  parts CONSTANT text[] := parse_ident(function_name);
  chosen record;
BEGIN
  SELECT format('SELECT %I.%I($1::%s)', nspname, proname, reltype::regtype) AS query, proowner, relowner
  INTO chosen
  FROM (SELECT relation, 0 UNION ALL SELECT * FROM pg_partition_ancestors(relation) WITH ORDINALITY)
      AS ancestors (oid, distance)
    JOIN pg_class ON pg_class.oid = ancestors.oid
    JOIN pg_proc ON proname = parts[cardinality(parts)]::name AND pronargs = 1 AND proargtypes[0] = reltype
    JOIN pg_namespace ON pg_namespace.oid = pronamespace
  WHERE CASE cardinality(parts) WHEN 1 THEN pronamespace = relnamespace WHEN 2 THEN nspname = parts[1]::name END
    AND prorettype = 'jsonb'::regtype AND NOT proretset AND prokind = 'f'
  ORDER BY distance LIMIT 1;
  IF NOT FOUND THEN
    RAISE 'context: there is no function %(%) that returns jsonb', function_name, relation
      USING ERRCODE = 'invalid_parameter_value',
            HINT = 'It takes the table''s row. Name its schema, unless that is the table''s.';
  ELSIF NOT (rate_limit_relay.is_trusted(chosen.proowner) AND rate_limit_relay.is_trusted(chosen.relowner)
             AND rate_limit_relay.is_trusted((SELECT relowner FROM pg_class WHERE oid = relation))) THEN
    RAISE 'context: function % and table % must belong to role "%"', function_name, relation, current_user
      USING ERRCODE = 'insufficient_privilege', HINT = 'The function runs with that role''s rights.';
  END IF;
  RETURN chosen.query;
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.context_of(relation regclass, function_name text, source anyelement)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  context jsonb;
BEGIN
  EXECUTE rate_limit_relay.context_query(relation, function_name) INTO context USING source;
  IF jsonb_typeof(context) <> 'object' THEN
    RAISE 'context: function % must return a JSON object or NULL', function_name
      USING ERRCODE = 'invalid_parameter_value';
  END IF;
  RETURN coalesce(context, '{}');
END $$;

CREATE OR REPLACE FUNCTION rl_guard()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  written record;
  columns jsonb := '{}';
BEGIN
  IF TG_NARGS NOT IN (1, 2) THEN
    RAISE 'rl_guard takes the rule set''s name, and optionally a context function''s'
      USING ERRCODE = 'trigger_protocol_violated';
  ELSIF TG_NARGS = 2 AND TG_LEVEL <> 'ROW' THEN
    RAISE 'a context function needs a trigger FOR EACH ROW' USING ERRCODE = 'trigger_protocol_violated';
  ELSIF TG_LEVEL = 'ROW' AND TG_WHEN <> 'AFTER' THEN
    RAISE 'rl_guard must be an AFTER trigger when it is FOR EACH ROW'
      USING ERRCODE = 'trigger_protocol_violated',
            HINT = 'A BEFORE trigger would also charge for rows that ON CONFLICT skips.';
  END IF;
  IF TG_LEVEL = 'ROW' THEN
    written := CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
    columns := rate_limit_relay.row_to_jsonb(TG_RELID, written);
  END IF;
  IF TG_NARGS = 2 THEN
    columns := rate_limit_relay.context_of(TG_RELID, TG_ARGV[1], written) || columns;
  END IF;
  PERFORM rate_limit_relay.call('guard', TG_ARGV[0], columns::text, TG_OP,
    (rate_limit_relay.root(TG_RELID)).relname::text, rate_limit_relay.request());
  RETURN NULL;
END $$;

-- Allocations

-- The tables that feed a rule set, and nothing but their triggers records that. A trigger's argument has the
-- rule set, the context function, and the limiter's digest of the rules under which the rows were counted.
CREATE OR REPLACE FUNCTION rate_limit_relay.tracked(rule_set text)
RETURNS TABLE (relation regclass, context text, digest text) LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
    WITH triggers AS MATERIALIZED (
      SELECT tgrelid, convert_from(rtrim(tgargs, '\000'::bytea), getdatabaseencoding())::jsonb AS argument
      FROM pg_trigger WHERE tgfoid = 'rate_limit_relay.follow_row'::regproc AND tgparentid = 0)
    SELECT tgrelid::regclass, argument ->> 'context', argument ->> 'digest'
    FROM triggers WHERE argument ->> 'rule_set' = rule_set ORDER BY tgrelid;
END $$;

-- The table, and its partitions.
CREATE OR REPLACE FUNCTION rate_limit_relay.parts(relation regclass) RETURNS SETOF pg_catalog.pg_class
LANGUAGE plpgsql AS $$
BEGIN
  RETURN QUERY
    SELECT * FROM pg_class WHERE oid IN (SELECT relation UNION SELECT relid FROM pg_partition_tree(relation));
END $$;

-- Triggers fire in the order of their names, and the capitals put these before most of the application's.
CREATE OR REPLACE FUNCTION rate_limit_relay.trigger_name(rule_set text, event text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN format('RL_track_%s_%s', left(encode(sha256(convert_to(rule_set, 'UTF8')), 'hex'), 8), event);
END $$;

-- The limiter commits first, so a transaction can fail after its rows have given back. It therefore leaves
-- a receipt on both servers, and a later call tells the limiter how it has ended.
--
-- SERIALIZABLE writers would fail each other over any scan of this table. So a receipt names its own
-- ctid, is read only after a restart, and is deleted by the one transaction that the limiter chooses.
CREATE TABLE IF NOT EXISTS rate_limit_relay.receipts (rule_set text, id xid8, run text);
ALTER TABLE rate_limit_relay.receipts REPLICA IDENTITY FULL;

-- The limiter forgets a receipt once its commit is seen, so no crash may lose that commit. The trigger is
-- deferred, since what counts is the setting at the commit, and a function's SET clause could undo it before.
CREATE OR REPLACE FUNCTION rate_limit_relay.commit_durably()
RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF current_setting('synchronous_commit') = 'off' THEN
    SET LOCAL synchronous_commit = local;
  END IF;
  RETURN NULL;
END $$;

DO $$
BEGIN
  CREATE CONSTRAINT TRIGGER commit_durably AFTER INSERT ON rate_limit_relay.receipts
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION rate_limit_relay.commit_durably();
  ALTER TABLE rate_limit_relay.receipts ENABLE ALWAYS TRIGGER commit_durably;
EXCEPTION WHEN duplicate_object THEN
  -- This file has run before.
END $$;

-- Only the time of the statistics' reset tells every role of a crash. They can also be reset by hand, so
-- the first receipt puts that time here, where it stays until the next crash.
CREATE UNLOGGED SEQUENCE IF NOT EXISTS rate_limit_relay.recovered_at;

-- Changes whenever the server starts, or recovers from a crash, after which an id can be used again.
CREATE OR REPLACE FUNCTION rate_limit_relay.run() RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  RETURN concat(extract(epoch FROM pg_postmaster_start_time()), '/',
                (SELECT last_value FROM rate_limit_relay.recovered_at));
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.new_receipt(rule_set text) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  receipt text;
BEGIN
  PERFORM setval('rate_limit_relay.recovered_at',
                 (extract(epoch FROM pg_stat_get_bgwriter_stat_reset_time()) * 1000000)::bigint)
  FROM rate_limit_relay.recovered_at WHERE NOT is_called;
  SET CONSTRAINTS rate_limit_relay.commit_durably DEFERRED;
  INSERT INTO rate_limit_relay.receipts VALUES (rule_set, pg_current_xact_id(), rate_limit_relay.run())
    RETURNING concat_ws(' ', id, run, ctid) INTO receipt;
  RETURN receipt;
END $$;

-- How the transaction of each receipt has ended. "visible" is a commit that this one's snapshot has.
-- To a standby, one that it has yet to replay is "aborted".
CREATE OR REPLACE FUNCTION rate_limit_relay.outcomes(receipts jsonb) RETURNS jsonb
LANGUAGE plpgsql SET enable_seqscan = off SET enable_tidscan = on SET jit = off AS $$
DECLARE
  receipt text;
  its_id xid8;
  its_run text;
  place tid;
  outcome text;
  outcomes jsonb := '{}';
BEGIN
  FOR receipt IN SELECT jsonb_array_elements_text(receipts) LOOP
    its_id := split_part(receipt, ' ', 1);
    its_run := split_part(receipt, ' ', 2);
    place := split_part(receipt, ' ', 3);
    outcome := CASE WHEN pg_is_in_recovery() THEN NULL
                    WHEN its_run = rate_limit_relay.run() THEN pg_xact_status(its_id) END;
    IF outcome = 'committed' AND pg_visible_in_snapshot(its_id, pg_current_snapshot()) THEN
      outcome := 'visible';
    ELSIF outcome IS NULL THEN
      -- It has ended before any snapshot that is in use. A rewrite of the table moves the rows.
      outcome := CASE
        WHEN EXISTS (SELECT FROM rate_limit_relay.receipts WHERE ctid = place AND id = its_id AND run = its_run)
          OR EXISTS (SELECT FROM rate_limit_relay.receipts WHERE id = its_id AND run = its_run)
        THEN 'visible' ELSE 'aborted' END;
    END IF;
    outcomes := outcomes || jsonb_build_object(receipt, outcome);
  END LOOP;
  RETURN outcomes;
END $$;

-- Makes a call that shows usage. If that has counted what other transactions gave back, it is repeated
-- without those that have committed.
CREATE OR REPLACE FUNCTION rate_limit_relay.report(signature text, VARIADIC arguments text[]) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
  answer jsonb := rate_limit_relay.call('report', signature, to_jsonb(arguments)::text, '[]');
  committed jsonb;
BEGIN
  IF answer -> 'receipts' <> '[]' THEN
    SELECT jsonb_agg(key) INTO committed
    FROM jsonb_each_text(rate_limit_relay.outcomes(answer -> 'receipts')) WHERE value IN ('committed', 'visible');
  END IF;
  IF committed IS NOT NULL THEN
    answer := rate_limit_relay.call('report', signature, to_jsonb(arguments)::text, committed::text);
  END IF;
  RETURN answer ->> 'value';
END $$;

-- The limiter has admitted a row for which there is room only if other transactions have committed.
CREATE OR REPLACE FUNCTION rate_limit_relay.enforce(condition jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  outcomes CONSTANT jsonb := rate_limit_relay.outcomes(to_jsonb(ARRAY(SELECT jsonb_object_keys(condition -> 'owed'))));
BEGIN
  IF (SELECT sum(value::numeric) FROM jsonb_each_text(condition -> 'owed')
      WHERE outcomes ->> key IN ('in progress', 'aborted')) > (condition ->> 'room')::numeric THEN
    RAISE 'rate limit exceeded' USING ERRCODE = 'PT429', DETAIL = condition ->> 'denial';
  END IF;
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.delete_receipts(receipts jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET enable_tidscan = on AS $$
DECLARE
  receipt text;
  place tid;
BEGIN
  FOR receipt IN SELECT jsonb_array_elements_text(receipts) LOOP
    place := split_part(receipt, ' ', 3);
    -- One that was chosen before may have lost its connection, and still be open.
    PERFORM FROM rate_limit_relay.receipts WHERE ctid = place AND concat_ws(' ', id, run, ctid) = receipt
      FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
      DELETE FROM rate_limit_relay.receipts WHERE ctid = place;
    END IF;
  END LOOP;
END $$;

-- Comes before a report of usage or an erasure, and has the limiter charge again what failed commits have given
-- back. That writes nothing here, so it suits a read-only transaction. Errors are left to the call that follows.
CREATE OR REPLACE FUNCTION rate_limit_relay.undo_failed_commits(rule_set text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  unconfirmed jsonb;
  aborted jsonb;
BEGIN
  -- A standby may have yet to get a receipt.
  IF pg_is_in_recovery() OR NOT EXISTS (SELECT FROM rate_limit_relay.tracked(rule_set)) THEN
    RETURN;
  END IF;
  unconfirmed := rate_limit_relay.exchange(
    jsonb_build_object('signature', 'resolve', 'arguments', ARRAY[rule_set, '{}'])) ->> 'value';
  SELECT jsonb_object_agg(key, value) INTO aborted
  FROM jsonb_each_text(rate_limit_relay.outcomes(unconfirmed -> 'receipts')) WHERE value = 'aborted';
  IF aborted IS NOT NULL THEN
    PERFORM rate_limit_relay.exchange(
      jsonb_build_object('signature', 'resolve', 'arguments', ARRAY[rule_set, aborted::text]));
  END IF;
END $$;

-- One trigger can leave a row's place for the very next. It goes into a setting, which a rollback undoes. Any
-- role can write that, so its digest goes here as well, where currval keeps one for each session.
CREATE UNLOGGED SEQUENCE IF NOT EXISTS rate_limit_relay.last_place MINVALUE -9223372036854775808;

CREATE OR REPLACE FUNCTION rate_limit_relay.take_place(setting text, place text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  IF place IS DISTINCT FROM current_setting(setting, true) THEN
    RETURN false;
  END IF;
  PERFORM set_config(setting, '', true);
  RETURN currval('rate_limit_relay.last_place') = hashtextextended(place || pg_current_xact_id(), 0);
END $$;

-- Postgres reports an UPDATE that moves a row to another partition as a DELETE and then an INSERT. Only then
-- does a row's first BEFORE DELETE trigger come straight after its last BEFORE UPDATE trigger. Other triggers
-- may write before the row is deleted, so that answer has a setting for each depth.
CREATE OR REPLACE FUNCTION rate_limit_relay.follow_move()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  prefix CONSTANT text := TG_ARGV[0];
  place CONSTANT text := concat(OLD.tableoid, OLD.ctid);
BEGIN
  IF TG_WHEN = 'BEFORE' AND TG_OP = 'DELETE' THEN
    PERFORM set_config(prefix || 'deleted_' || pg_trigger_depth(),
                       CASE WHEN rate_limit_relay.take_place(prefix || 'updated', place) THEN place ELSE '' END, true);
    RETURN OLD;
  END IF;
  PERFORM set_config(prefix || CASE TG_OP WHEN 'UPDATE' THEN 'updated' ELSE 'moved' END, place, true),
          setval('rate_limit_relay.last_place', hashtextextended(place || pg_current_xact_id(), 0));
  RETURN NEW;
END $$;

-- Another trigger can drop a row in the middle of its move. A later INSERT must not pass for the second half.
CREATE OR REPLACE FUNCTION rate_limit_relay.end_move()
RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM set_config(TG_ARGV[0] || 'moving_' || pg_trigger_depth(), 'off', true);
  RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.follow_row()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  argument CONSTANT jsonb := TG_ARGV[0];
  prefix CONSTANT text := 'rate_limit_relay.' || rate_limit_relay.trigger_name(argument ->> 'rule_set', '');
  old_row jsonb;
  new_row jsonb;
  is_old_own boolean := false;
  moving CONSTANT text := prefix || 'moving_' || pg_trigger_depth();
  is_move boolean := TG_OP = 'INSERT' AND current_setting(moving, true) IS NOT DISTINCT FROM 'on';
  is_logged CONSTANT boolean := (SELECT relpersistence = 'p' FROM pg_class WHERE oid = TG_RELID);
  -- What the context function returns. If it is NULL, the limiter asks for it only if the row takes.
  under jsonb := CASE WHEN argument ->> 'context' IS NULL AND is_logged THEN '{}' END;
  receipt text;
  outcomes jsonb;
  answer jsonb;
BEGIN
  IF TG_OP <> 'INSERT' THEN
    old_row := rate_limit_relay.row_to_jsonb(TG_RELID, OLD);
    is_old_own := age(OLD.xmin) <= 0;
    is_move := TG_OP = 'DELETE' AND rate_limit_relay.take_place(prefix || 'moved', concat(OLD.tableoid, OLD.ctid));
    -- A rewrite of the table could put another row into the place that an UPDATE has left.
    PERFORM set_config(prefix || 'updated', '', true);
  END IF;
  IF is_move THEN
    PERFORM set_config(moving, CASE TG_OP WHEN 'DELETE' THEN 'on' ELSE 'off' END, true);
  END IF;
  IF TG_OP <> 'DELETE' THEN
    new_row := rate_limit_relay.row_to_jsonb(TG_RELID, NEW);
  END IF;
  LOOP
    answer := rate_limit_relay.call('follow', argument ->> 'rule_set', argument ->> 'digest', old_row::text,
      new_row::text, is_old_own::text, CASE WHEN is_move THEN pg_trigger_depth()::text END, under::text,
      (rate_limit_relay.root(TG_RELID)).relname::text, rate_limit_relay.request(), receipt, outcomes::text);
    EXIT WHEN answer ->> 'needs' IS NULL;
    IF answer ->> 'needs' = 'receipt' THEN
      receipt := rate_limit_relay.new_receipt(argument ->> 'rule_set');
    END IF;
    IF answer ->> 'needs' <> 'context' THEN
      outcomes := rate_limit_relay.outcomes(answer -> 'receipts');
    ELSIF is_logged THEN
      under := rate_limit_relay.context_of(TG_RELID, argument ->> 'context', NEW);
    ELSE
      RAISE 'tracked table "%" is not logged', TG_TABLE_NAME USING ERRCODE = 'feature_not_supported',
        HINT = 'Its rows could vanish without being given back. Use SET LOGGED.';
    END IF;
  END LOOP;
  IF answer -> 'conditions' <> '[]' THEN
    PERFORM rate_limit_relay.enforce(value) FROM jsonb_array_elements(answer -> 'conditions');
  END IF;
  IF answer -> 'receipts' <> '[]' THEN
    PERFORM rate_limit_relay.delete_receipts(answer -> 'receipts');
  END IF;
  RETURN NULL;
END $$;

-- Has counts of a rule set take turns, and see the rows that were committed while they waited.
CREATE OR REPLACE FUNCTION rate_limit_relay.begin_count(rule_set text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
    RAISE 'the rows of rule set "%" can be counted only at READ COMMITTED', rule_set
      USING ERRCODE = 'feature_not_supported';
  END IF;
  PERFORM pg_advisory_xact_lock('rate_limit_relay.calls'::regclass::oid::int, hashtext(rule_set));
END $$;

-- Planning a query runs code that the table's owner has chosen, such as an index's predicate.
CREATE OR REPLACE FUNCTION rate_limit_relay.require_trusted(relation regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  part CONSTANT regclass :=
    (SELECT oid FROM rate_limit_relay.parts(relation) WHERE NOT rate_limit_relay.is_trusted(relowner) LIMIT 1);
BEGIN
  IF part IS NOT NULL THEN
    RAISE 'tracked: % must belong to role "%"', part, current_user
      USING ERRCODE = 'insufficient_privilege', HINT = 'Its rows are counted with that role''s rights.';
  END IF;
END $$;

-- Sends the limiter all rows of a rule set's tables, and keeps writers out until the transaction ends.
-- If row-level security would hide a row, this fails.
CREATE OR REPLACE FUNCTION rate_limit_relay.count_rows(rule_set text, is_set_up boolean) RETURNS void
LANGUAGE plpgsql SET row_security = off AS $$
DECLARE
  batch_bytes CONSTANT int := 1000000;
  tables CONSTANT regclass[] := ARRAY(SELECT relation FROM rate_limit_relay.tracked(rule_set));
  relation regclass;
  part record;
  columns text;
  batch text[];
  bytes bigint;
  outcomes jsonb;
BEGIN
  FOREACH relation IN ARRAY tables LOOP
    EXECUTE format('LOCK %s IN SHARE ROW EXCLUSIVE MODE', relation);
    PERFORM rate_limit_relay.require_trusted(relation);
    FOR part IN SELECT oid::regclass AS name FROM rate_limit_relay.parts(relation) WHERE relkind = 'r' LOOP
      batch := '{}';
      bytes := 0;
      FOR columns IN EXECUTE format('SELECT rate_limit_relay.row_to_jsonb(%L, source.*)::text FROM ONLY %s AS source',
                                    part.name, part.name)
      LOOP
        batch := array_append(batch, columns);
        bytes := bytes + octet_length(columns);
        IF bytes >= batch_bytes THEN
          PERFORM rate_limit_relay.send_rows(relation, batch);
          batch := '{}';
          bytes := 0;
        END IF;
      END LOOP;
      PERFORM rate_limit_relay.send_rows(relation, batch);
    END LOOP;
  END LOOP;
  outcomes := rate_limit_relay.outcomes(rate_limit_relay.call('resolve', rule_set, '{}')::jsonb -> 'receipts');
  -- The count has the limiter forget these, and any that a failed commit has left behind.
  DELETE FROM rate_limit_relay.receipts WHERE receipts.rule_set = count_rows.rule_set AND id <> pg_current_xact_id();
  PERFORM rate_limit_relay.call('count_rows', rule_set, coalesce(jsonb_object_agg(relname, names), '{}')::text,
                                is_set_up::text, rate_limit_relay.new_receipt(rule_set), outcomes::text)
  FROM (SELECT relname, jsonb_object_agg(attname, true) AS names
        FROM pg_attribute JOIN pg_class ON pg_class.oid = attrelid
        WHERE attrelid = ANY (tables) AND attnum > 0 AND NOT attisdropped GROUP BY relname) AS layouts;
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.send_rows(relation regclass, batch text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM rate_limit_relay.call('add_rows', (rate_limit_relay.root(relation)).relname::text,
                                '[' || array_to_string(batch, ',') || ']');
END $$;

-- A TRUNCATE fires the triggers of each partition. The first that comes after it counts for all.
CREATE OR REPLACE FUNCTION rate_limit_relay.follow_truncate()
RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  rule_set CONSTANT text := TG_ARGV[0];
  is_due CONSTANT text := 'rate_limit_relay.' || rate_limit_relay.trigger_name(rule_set, 'is_due');
BEGIN
  IF TG_WHEN = 'BEFORE' THEN
    -- A partition that has been detached still has these triggers.
    PERFORM set_config(is_due, 'on', true) FROM rate_limit_relay.tracked(rule_set)
    WHERE relation = (rate_limit_relay.root(TG_RELID)).oid;
    -- A row whose own trigger has yet to fire would be counted twice.
    IF FOUND AND pg_trigger_depth() > 1 THEN
      RAISE 'a trigger cannot truncate tracked table "%"', TG_TABLE_NAME
        USING ERRCODE = 'object_in_use', HINT = 'Use DELETE.';
    END IF;
  ELSIF current_setting(is_due, true) = 'on' THEN
    PERFORM set_config(is_due, 'off', true);
    PERFORM rate_limit_relay.begin_count(rule_set);
    PERFORM rate_limit_relay.count_rows(rule_set, is_set_up => false);
  END IF;
  RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.put_triggers(rule_set text, relation regclass, context text, digest text)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  row_trigger CONSTANT text := rate_limit_relay.trigger_name(rule_set, 'row');
  part regclass;
  timing text;
BEGIN
  EXECUTE format('CREATE OR REPLACE TRIGGER %I AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW '
                 'EXECUTE FUNCTION rate_limit_relay.follow_row(%L)',
                 row_trigger, relation, jsonb_build_object('rule_set', rule_set, 'context', context, 'digest', digest));
  -- This fails while a statement is writing the table, whose rows would be counted twice.
  EXECUTE format('ALTER TABLE %s ENABLE TRIGGER %I', relation, row_trigger);
  IF (rate_limit_relay.root(relation)).relkind = 'p' THEN
    -- "~" puts a name last, and "!" first. WHEN is asked as the row is deleted. By its name, "move" then
    -- fires just before "row".
    EXECUTE format($sql$
      CREATE OR REPLACE TRIGGER %2$I BEFORE UPDATE ON %1$s FOR EACH ROW
        EXECUTE FUNCTION rate_limit_relay.follow_move(%5$L);
      CREATE OR REPLACE TRIGGER %3$I BEFORE DELETE ON %1$s FOR EACH ROW
        EXECUTE FUNCTION rate_limit_relay.follow_move(%5$L);
      CREATE OR REPLACE TRIGGER %4$I AFTER DELETE ON %1$s FOR EACH ROW
        WHEN (concat(OLD.tableoid, OLD.ctid) = current_setting(%5$L || 'deleted_' || pg_trigger_depth() + 1, true))
        EXECUTE FUNCTION rate_limit_relay.follow_move(%5$L)$sql$,
      relation, '~' || rate_limit_relay.trigger_name(rule_set, 'update'),
      '!' || rate_limit_relay.trigger_name(rule_set, 'delete'), rate_limit_relay.trigger_name(rule_set, 'move'),
      'rate_limit_relay.' || rate_limit_relay.trigger_name(rule_set, ''));
  END IF;
  -- Partitions do not inherit these.
  FOR part IN SELECT oid FROM rate_limit_relay.parts(relation) WHERE relkind = 'p' LOOP
    EXECUTE format('CREATE OR REPLACE TRIGGER %I AFTER UPDATE ON %s EXECUTE FUNCTION rate_limit_relay.end_move(%L)',
                   rate_limit_relay.trigger_name(rule_set, 'end_move'), part,
                   'rate_limit_relay.' || rate_limit_relay.trigger_name(rule_set, ''));
  END LOOP;
  FOR part IN SELECT oid FROM rate_limit_relay.parts(relation) LOOP
    FOREACH timing IN ARRAY '{before, after}'::text[] LOOP
      EXECUTE format('CREATE OR REPLACE TRIGGER %I %s TRUNCATE ON %s '
                     'EXECUTE FUNCTION rate_limit_relay.follow_truncate(%L)',
                     rate_limit_relay.trigger_name(rule_set, timing || '_truncate'), timing, part, rule_set);
    END LOOP;
  END LOOP;
END $$;

-- Counts the rows under the rules that have this digest, and says so in all the triggers.
CREATE OR REPLACE FUNCTION rate_limit_relay.count_under(rule_set text, new_digest text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM rate_limit_relay.put_triggers(rule_set, relation, context, new_digest)
  FROM rate_limit_relay.tracked(rule_set) WHERE digest <> new_digest;
  PERFORM rate_limit_relay.count_rows(rule_set, is_set_up => true);
END $$;

-- Comes after rl_define.
CREATE OR REPLACE FUNCTION rate_limit_relay.follow_edit(rule_set text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  digests CONSTANT text[] := ARRAY(SELECT digest FROM rate_limit_relay.tracked(rule_set));
  new_digest text;
BEGIN
  IF digests <> '{}' THEN
    new_digest := rate_limit_relay.call('digest', rule_set);
  END IF;
  IF new_digest <> ANY (digests) THEN
    PERFORM rate_limit_relay.begin_count(rule_set);
    PERFORM rate_limit_relay.count_under(rule_set, new_digest);
  END IF;
END $$;

-- Comes before rl_drop and rl_rename, after which the triggers would name no rule set.
CREATE OR REPLACE FUNCTION rate_limit_relay.refuse_tracked(rule_set text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  tracked CONSTANT regclass := (SELECT relation FROM rate_limit_relay.tracked(rule_set) LIMIT 1);
BEGIN
  IF tracked IS NOT NULL THEN
    RAISE 'rule set "%" tracks table %', rule_set, tracked
      USING ERRCODE = 'dependent_objects_still_exist', HINT = 'Call rl_untrack first.';
  END IF;
END $$;

CREATE OR REPLACE FUNCTION rate_limit_relay.require_owner(tracked regclass) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
  owner CONSTANT oid := (SELECT relowner FROM pg_class WHERE oid = tracked);
BEGIN
  IF tracked IS NULL THEN
    RAISE 'tracked: must not be null' USING ERRCODE = 'null_value_not_allowed';
  ELSIF owner IS NULL THEN
    RAISE 'tracked: the table does not exist' USING ERRCODE = 'undefined_object';
  ELSIF NOT pg_has_role(rate_limit_relay.outer_role(), owner, 'USAGE') THEN
    RAISE 'must be owner of table %', tracked USING ERRCODE = 'insufficient_privilege';
  END IF;
END $$;

CREATE OR REPLACE FUNCTION rl_track(rule_set text, tracked regclass, context regproc DEFAULT NULL)
RETURNS bigint LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  -- The name by which the trigger finds it.
  context_name CONSTANT text :=
    (SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_proc WHERE oid = context);
  digest text;
  part record;
  total bigint;
BEGIN
  PERFORM rate_limit_relay.require_owner(tracked);
  PERFORM rate_limit_relay.require_trusted(tracked);
  PERFORM rate_limit_relay.begin_count(rule_set);
  digest := rate_limit_relay.call('digest', rule_set);
  IF digest = '0' THEN
    RAISE 'rule_set: "%" has no allocation', rule_set
      USING ERRCODE = 'invalid_parameter_value', HINT = 'To limit the rate of writes, use rl_guard.';
  ELSIF (rate_limit_relay.root(tracked)).oid <> tracked THEN
    RAISE 'tracked: % is a partition', tracked
      USING ERRCODE = 'invalid_parameter_value', HINT = 'Track the partitioned table.';
  END IF;
  FOR part IN SELECT oid::regclass AS name, relkind, relpersistence FROM rate_limit_relay.parts(tracked) LOOP
    IF part.relkind NOT IN ('r', 'p') THEN
      RAISE 'tracked: % is not a table of this database', part.name USING ERRCODE = 'invalid_parameter_value';
    ELSIF part.relpersistence <> 'p' THEN
      RAISE 'tracked: % is temporary or unlogged', part.name
        USING ERRCODE = 'invalid_parameter_value', HINT = 'Its rows could vanish without being given back.';
    END IF;
  END LOOP;
  IF context IS NOT NULL THEN
    PERFORM rate_limit_relay.context_query(tracked, coalesce(context_name, quote_ident(context::text)));
  END IF;

  PERFORM rate_limit_relay.put_triggers(rule_set, tracked, context_name, digest);
  PERFORM rate_limit_relay.count_under(rule_set, digest);
  EXECUTE format('SELECT count(*) FROM %s %s',
                 CASE (rate_limit_relay.root(tracked)).relkind WHEN 'r' THEN 'ONLY' END, tracked) INTO total;
  RETURN total;
END $$;

CREATE OR REPLACE FUNCTION rl_untrack(rule_set text, tracked regclass)
RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropping text;
BEGIN
  PERFORM rate_limit_relay.require_owner(tracked);
  PERFORM rate_limit_relay.begin_count(rule_set);
  IF NOT EXISTS (SELECT FROM rate_limit_relay.tracked(rule_set) AS tables WHERE tables.relation = tracked) THEN
    RAISE 'rule set "%" does not track table %', rule_set, tracked USING ERRCODE = 'undefined_object';
  END IF;
  FOR dropping IN
    SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass)
    FROM rate_limit_relay.parts(tracked) AS part JOIN pg_trigger ON tgrelid = part.oid
    WHERE tgparentid = 0 AND starts_with(ltrim(tgname, '!~'), rate_limit_relay.trigger_name(rule_set, ''))
  LOOP
    EXECUTE dropping;
  END LOOP;
  BEGIN
    PERFORM rate_limit_relay.count_rows(rule_set, is_set_up => false);
  EXCEPTION WHEN undefined_object THEN
    -- The rule set has been dropped on the limiter, so there is nothing to give back.
  END;
END $$;

-- The functions that only pass their arguments on

-- BEGIN GENERATED by scripts/generate_relay.py

CREATE OR REPLACE FUNCTION rl_consume(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_consume(text, jsonb, numeric)', $1::text, $2::text, $3::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_allow(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_allow(text, jsonb, numeric)', $1::text, $2::text, $3::text)::boolean;
END $$;

CREATE OR REPLACE FUNCTION rl_enforce(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_enforce(text, jsonb, numeric)', $1::text, $2::text, $3::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_peek(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.report('rl_peek(text, jsonb, numeric)', $1::text, $2::text, $3::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_wait(rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1,
  timeout interval DEFAULT '10s')
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601 AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_wait(text, jsonb, numeric, interval)', $1::text, $2::text, $3::text,
    $4::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_batch(calls jsonb, brief boolean DEFAULT false)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_batch(jsonb, boolean)', $1::text, $2::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_batch_text(calls jsonb, brief boolean DEFAULT false)
RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_batch_text(jsonb, boolean)', $1::text, $2::text)::text;
END $$;

CREATE OR REPLACE FUNCTION rl_define(rule_set text, rules jsonb, discard boolean DEFAULT false)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_define(text, jsonb, boolean)', $1::text, $2::text, $3::text);
  PERFORM rate_limit_relay.follow_edit(rule_set);
END $$;

CREATE OR REPLACE FUNCTION rl_export(rule_set text)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_export(text)', $1::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_drop(rule_set text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM rate_limit_relay.refuse_tracked(rule_set);
  PERFORM rate_limit_relay.call('rl_drop(text)', $1::text);
END $$;

CREATE OR REPLACE FUNCTION rl_rename(rule_set text, new_name text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM rate_limit_relay.refuse_tracked(rule_set);
  PERFORM rate_limit_relay.call('rl_rename(text, text)', $1::text, $2::text);
END $$;

CREATE OR REPLACE FUNCTION rl_reset(rule_set text, context jsonb, rule text DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_reset(text, jsonb, text)', $1::text, $2::text, $3::text)::bigint;
END $$;

CREATE OR REPLACE FUNCTION rl_refund(rule_set text, context jsonb, cost numeric DEFAULT 1,
  rule text DEFAULT NULL, id text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_refund(text, jsonb, numeric, text, text)', $1::text, $2::text, $3::text,
    $4::text, $5::text);
END $$;

CREATE OR REPLACE FUNCTION rl_block(rule_set text, context jsonb, duration interval, rule text)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601 AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_block(text, jsonb, interval, text)', $1::text, $2::text, $3::text,
    $4::text);
END $$;

CREATE OR REPLACE FUNCTION rl_charge(rule_set text, context jsonb, cost numeric DEFAULT 1,
  id text DEFAULT NULL, at timestamptz DEFAULT NULL)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_charge(text, jsonb, numeric, text, timestamptz)', $1::text, $2::text,
    $3::text, $4::text, $5::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_reserve(rule_set text, context jsonb, cost numeric DEFAULT 1,
  id text DEFAULT NULL, ttl interval DEFAULT '15 min')
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601 AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_reserve(text, jsonb, numeric, text, interval)', $1::text, $2::text,
    $3::text, $4::text, $5::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_settle(reservation text, context jsonb DEFAULT '{}', cost numeric DEFAULT NULL)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_settle(text, jsonb, numeric)', $1::text, $2::text, $3::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_cancel(reservation text)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_cancel(text)', $1::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_headers(decision jsonb)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_headers(jsonb)', $1::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_explain(rule_set text, context jsonb, cost numeric DEFAULT 1)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.report('rl_explain(text, jsonb, numeric)', $1::text, $2::text, $3::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_usage(rule_set text, context jsonb)
RETURNS TABLE (rule text, key text, "limit" numeric, used numeric, remaining numeric, credit numeric,
  reset_at timestamptz, blocked_until timestamptz, denied bigint, last_denied_at timestamptz, override jsonb)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT rate_limit_relay.undo_failed_commits(rule_set);
  SELECT * FROM jsonb_to_recordset(rate_limit_relay.report('rl_usage(text, jsonb)', $1::text,
    $2::text)::jsonb)
  AS (rule text, key text, "limit" numeric, used numeric, remaining numeric, credit numeric,
    reset_at timestamptz, blocked_until timestamptz, denied bigint, last_denied_at timestamptz,
    override jsonb)
$$;

CREATE OR REPLACE FUNCTION rl_key_usage(rule_set text, key text)
RETURNS TABLE (rule text, key text, "limit" numeric, used numeric, remaining numeric, credit numeric,
  reset_at timestamptz, blocked_until timestamptz, denied bigint, last_denied_at timestamptz, override jsonb)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT rate_limit_relay.undo_failed_commits(rule_set);
  SELECT * FROM jsonb_to_recordset(rate_limit_relay.report('rl_key_usage(text, text)', $1::text,
    $2::text)::jsonb)
  AS (rule text, key text, "limit" numeric, used numeric, remaining numeric, credit numeric,
    reset_at timestamptz, blocked_until timestamptz, denied bigint, last_denied_at timestamptz,
    override jsonb)
$$;

CREATE OR REPLACE FUNCTION rl_reset_key(rule_set text, key text, rule text DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_reset_key(text, text, text)', $1::text, $2::text, $3::text)::bigint;
END $$;

CREATE OR REPLACE FUNCTION rl_unblock_key(rule_set text, key text, rule text)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_unblock_key(text, text, text)', $1::text, $2::text, $3::text)::boolean;
END $$;

CREATE OR REPLACE FUNCTION rl_forget(rule_set text, context jsonb)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM rate_limit_relay.undo_failed_commits(rule_set);
  RETURN rate_limit_relay.call('rl_forget(text, jsonb)', $1::text, $2::text)::bigint;
END $$;

CREATE OR REPLACE FUNCTION rl_clear(rule_set text, rule text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_clear(text, text)', $1::text, $2::text);
END $$;

CREATE OR REPLACE FUNCTION rl_llm_usage(response jsonb)
RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_llm_usage(jsonb)', $1::text)::jsonb;
END $$;

CREATE OR REPLACE FUNCTION rl_llm_cost(model text, tokens numeric, weights jsonb,
  default_weight numeric DEFAULT NULL)
RETURNS numeric
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_llm_cost(text, numeric, jsonb, numeric)', $1::text, $2::text, $3::text,
    $4::text)::numeric;
END $$;

CREATE OR REPLACE FUNCTION rl_override(rule_set text, match jsonb, factor numeric DEFAULT NULL,
  to_limit numeric DEFAULT NULL, rule text DEFAULT NULL, until timestamptz DEFAULT NULL,
  note text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_override(text, jsonb, numeric, numeric, text, timestamptz, text)',
    $1::text, $2::text, $3::text, $4::text, $5::text, $6::text, $7::text);
END $$;

CREATE OR REPLACE FUNCTION rl_exempt(rule_set text, match jsonb, rule text DEFAULT NULL,
  until timestamptz DEFAULT NULL, note text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_exempt(text, jsonb, text, timestamptz, text)', $1::text, $2::text,
    $3::text, $4::text, $5::text);
END $$;

CREATE OR REPLACE FUNCTION rl_ban(rule_set text, match jsonb, until timestamptz DEFAULT NULL,
  note text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_ban(text, jsonb, timestamptz, text)', $1::text, $2::text, $3::text,
    $4::text);
END $$;

CREATE OR REPLACE FUNCTION rl_lift(rule_set text, match jsonb, rule text DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_lift(text, jsonb, text)', $1::text, $2::text, $3::text)::bigint;
END $$;

CREATE OR REPLACE FUNCTION rl_lift_one(rule_set text, match jsonb, kind text, rule text DEFAULT NULL)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_lift_one(text, jsonb, text, text)', $1::text, $2::text, $3::text,
    $4::text)::boolean;
END $$;

CREATE OR REPLACE FUNCTION rl_pause(rule_set text, duration interval, rule text DEFAULT NULL)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601 AS $$
BEGIN
  PERFORM rate_limit_relay.call('rl_pause(text, interval, text)', $1::text, $2::text, $3::text);
END $$;

CREATE OR REPLACE FUNCTION rl_resume(rule_set text, rule text DEFAULT NULL)
RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_resume(text, text)', $1::text, $2::text)::bigint;
END $$;

CREATE OR REPLACE FUNCTION rl_overrides(rule_set text, context jsonb)
RETURNS TABLE (rule_set text, kind text, match jsonb, rule text, factor numeric, to_limit numeric,
  until timestamptz, note text, exact boolean)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT * FROM jsonb_to_recordset(rate_limit_relay.call('rl_overrides(text, jsonb)', $1::text,
    $2::text)::jsonb)
  AS (rule_set text, kind text, match jsonb, rule text, factor numeric, to_limit numeric, until timestamptz,
    note text, exact boolean)
$$;

CREATE OR REPLACE FUNCTION rl_extend(reservation text, ttl interval)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET IntervalStyle = iso_8601 AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_extend(text, interval)', $1::text, $2::text)::boolean;
END $$;

CREATE OR REPLACE FUNCTION rl_credit(rule_set text, context jsonb, amount numeric, rule text,
  id text DEFAULT NULL, expires_at timestamptz DEFAULT NULL, note text DEFAULT NULL)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET DateStyle = ISO AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_credit(text, jsonb, numeric, text, text, timestamptz, text)', $1::text,
    $2::text, $3::text, $4::text, $5::text, $6::text, $7::text)::boolean;
END $$;

CREATE OR REPLACE FUNCTION rl_revoke_credit(rule_set text, context jsonb, rule text, id text)
RETURNS numeric
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN rate_limit_relay.call('rl_revoke_credit(text, jsonb, text, text)', $1::text, $2::text, $3::text,
    $4::text)::numeric;
END $$;

CREATE OR REPLACE FUNCTION rl_credits(rule_set text, context jsonb)
RETURNS TABLE (rule text, key text, id text, amount numeric, remaining numeric, granted_at timestamptz,
  expires_at timestamptz, note text)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT * FROM jsonb_to_recordset(rate_limit_relay.call('rl_credits(text, jsonb)', $1::text,
    $2::text)::jsonb)
  AS (rule text, key text, id text, amount numeric, remaining numeric, granted_at timestamptz,
    expires_at timestamptz, note text)
$$;

CREATE OR REPLACE FUNCTION rl_history(rule_set text, context jsonb)
RETURNS TABLE (rule text, key text, period_start timestamptz, period_end timestamptz, "limit" numeric,
  used numeric, credit_used numeric, overage numeric)
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  SELECT * FROM jsonb_to_recordset(rate_limit_relay.call('rl_history(text, jsonb)', $1::text,
    $2::text)::jsonb)
  AS (rule text, key text, period_start timestamptz, period_end timestamptz, "limit" numeric, used numeric,
    credit_used numeric, overage numeric)
$$;

-- END GENERATED

-- Whoever calls these chooses the context, and so could spend anyone's allowance. Revoking from PUBLIC
-- is not enough: default privileges, such as Supabase's, grant new objects to roles by name.
DO $$
DECLARE
  target_schema CONSTANT pg_catalog.name := current_schema;
  object record;
  grantee pg_catalog.text;
BEGIN
  SET LOCAL search_path = pg_catalog, pg_temp;
  FOR object IN
    SELECT 'FUNCTION ' || oid::regprocedure AS name, proowner AS owner,
           coalesce(proacl, acldefault('f', proowner)) AS acl
    FROM pg_proc
    WHERE pronamespace = 'rate_limit_relay'::regnamespace
       OR pronamespace = (SELECT oid FROM pg_namespace WHERE nspname = target_schema)
      AND pg_get_userbyid(proowner) = current_user AND starts_with(proname, 'rl_')
      AND strpos(prosrc, 'rate_limit_relay.') > 0
    UNION ALL
    SELECT 'TABLE ' || oid::regclass, relowner, relacl FROM pg_class
    WHERE relnamespace = 'rate_limit_relay'::regnamespace AND relkind <> 'i'
    UNION ALL
    SELECT 'SCHEMA rate_limit_relay', nspowner, nspacl FROM pg_namespace WHERE nspname = 'rate_limit_relay'
  LOOP
    FOR grantee IN
      SELECT DISTINCT CASE item.grantee WHEN 0 THEN 'PUBLIC' ELSE item.grantee::regrole::text END
      FROM aclexplode(object.acl) AS item WHERE item.grantee <> object.owner
    LOOP
      EXECUTE format('REVOKE ALL ON %s FROM %s CASCADE', object.name, grantee);
    END LOOP;
  END LOOP;
END $$;

COMMIT;
