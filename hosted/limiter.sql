-- Lets a database that has rate_limit answer the calls of hosted/rate_limit.sql.
--
-- Run this as a superuser; running it again upgrades. Everything here runs with the rights of the
-- role that connects, so it allows nothing that the role could not do by calling the extension.
-- The manual's page "Hosted Postgres" has the steps around it.

BEGIN;

SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL client_min_messages = warning;
-- The bodies are whole only once the end of this file has filled in the extension's schema.
SET LOCAL check_function_bodies = off;

DO $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_extension WHERE extname = 'rate_limit') THEN
    RAISE 'the extension rate_limit is not installed' USING ERRCODE = 'undefined_object',
      HINT = 'Run this file on the limiter, after CREATE EXTENSION rate_limit.';
  END IF;
END $$;

DROP SCHEMA IF EXISTS rate_limit_endpoint CASCADE;
CREATE SCHEMA rate_limit_endpoint;
COMMENT ON SCHEMA rate_limit_endpoint IS 'Answers the rl_* calls of hosted databases.';

-- Requests and guards

-- Has the extension read the hosted database's request as if it were this one's.
CREATE FUNCTION rate_limit_endpoint.set_request(request jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM set_config(name, coalesce(request ->> name, ''), true)
  FROM unnest('{request.headers, request.jwt.claims, request.method, request.path, response.headers}'::text[])
    AS name;
END $$;

-- What rl_request would return there.
CREATE FUNCTION rate_limit_endpoint.describe(request jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
BEGIN
  PERFORM rate_limit_endpoint.set_request(request);
  RETURN @extschema@.rl_request() || jsonb_build_object('role', request -> 'role');
END $$;

-- Returns the decision, and the headers that the response has after it.
CREATE FUNCTION rate_limit_endpoint.enforce_request(rule_set text, context jsonb, cost numeric, request jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  decision jsonb;
BEGIN
  PERFORM rate_limit_endpoint.set_request(request);
  -- Any other context is the extension's to refuse.
  IF jsonb_typeof(context) = 'object' THEN
    context := jsonb_build_object('role', request -> 'role') || context;
  END IF;
  decision := @extschema@.rl_enforce_request(rule_set, context, cost);
  RETURN jsonb_build_object('decision', decision, 'headers', current_setting('response.headers'));
END $$;

-- The context of a trigger: the row, and "rl".
CREATE FUNCTION rate_limit_endpoint.write_context(columns jsonb, operation text, table_name text, request jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
  RETURN columns || jsonb_build_object('rl',
    rate_limit_endpoint.describe(request) || jsonb_build_object('op', operation, 'table', table_name));
END $$;

-- Allocations

-- What an allocation's key, cost and "when" may read.
CREATE FUNCTION rate_limit_endpoint.row_alone(columns jsonb, table_name text) RETURNS jsonb
RETURN columns || jsonb_build_object('rl', jsonb_build_object('table', table_name));

-- Follows a write to a tracked table. "under" is what its context function has returned. If that, the
-- receipt or the outcomes are NULL and are needed, this does nothing and says which.
CREATE FUNCTION rate_limit_endpoint.follow(rule_set text, digest bigint, old_row jsonb, new_row jsonb,
  is_old_own boolean, move_depth integer, under jsonb, table_name text, request jsonb, receipt text,
  outcomes jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
  context jsonb;
BEGIN
  IF digest <> rate_limit.relayed_digest(rule_set) THEN
    -- The rows were counted under other rules. The count that must come will miss a deleted one.
    IF new_row IS NULL THEN
      RETURN '{"receipts": []}';
    END IF;
    RAISE 'rule set "%" has changed since the rows of table "%" were counted', rule_set, table_name
      USING ERRCODE = 'object_not_in_prerequisite_state', HINT = 'Repeat rl_track on the hosted database.';
  END IF;
  IF (under || new_row) IS NOT NULL THEN
    context := rate_limit_endpoint.write_context(under || new_row,
      CASE WHEN old_row IS NULL THEN 'INSERT' ELSE 'UPDATE' END, table_name, request);
  END IF;
  RETURN rate_limit.relayed_write(rule_set, rate_limit_endpoint.row_alone(old_row, table_name),
    rate_limit_endpoint.row_alone(new_row, table_name), is_old_own, move_depth, context, receipt, outcomes);
END $$;

-- The rows of a count arrive in batches, and wait in a temporary table.
CREATE FUNCTION rate_limit_endpoint.add_rows(table_name text, batch jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  CREATE TEMPORARY TABLE IF NOT EXISTS rate_limit_rows (context jsonb) ON COMMIT DROP;
  INSERT INTO pg_temp.rate_limit_rows
    SELECT rate_limit_endpoint.row_alone(value, table_name) FROM jsonb_array_elements(batch);
END $$;

CREATE FUNCTION rate_limit_endpoint.count_rows(rule_set text, columns jsonb, is_set_up boolean, receipt text,
  outcomes jsonb)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM rate_limit_endpoint.add_rows(NULL, '[]');
  PERFORM rate_limit.relayed_count(rule_set, 'TABLE pg_temp.rate_limit_rows', columns, is_set_up, receipt, outcomes);
  DROP TABLE pg_temp.rate_limit_rows;
END $$;

-- Makes a call that shows usage. The extension then counts what rows have given back under any receipt but
-- those that have "committed", and says under which.
CREATE FUNCTION rate_limit_endpoint.report(signature text, arguments jsonb, committed jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
  value text;
BEGIN
  PERFORM set_config('rate_limit_endpoint.committed', committed::text, true),
          set_config('rate_limit_endpoint.counted', '[]', true);
  value := rate_limit_endpoint.dispatch(signature, arguments);
  PERFORM set_config('rate_limit_endpoint.committed', '', true);
  RETURN jsonb_build_object('value', value, 'receipts', current_setting('rate_limit_endpoint.counted')::jsonb);
END $$;

-- Calls

-- All that a hosted database can have the limiter do. Arguments and results travel as text.
CREATE FUNCTION rate_limit_endpoint.dispatch(signature text, arguments jsonb) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
  CASE signature
    WHEN 'guard' THEN
      PERFORM @extschema@.rl_enforce(arguments ->> 0, rate_limit_endpoint.write_context(
        (arguments ->> 1)::jsonb, arguments ->> 2, arguments ->> 3, (arguments ->> 4)::jsonb));
      RETURN NULL;
    WHEN 'nothing' THEN
      RETURN NULL;
    WHEN 'enforce_request' THEN
      RETURN rate_limit_endpoint.enforce_request(arguments ->> 0, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::jsonb)::text;
    WHEN 'request' THEN
      RETURN rate_limit_endpoint.describe((arguments ->> 0)::jsonb)::text;
    WHEN 'follow' THEN
      RETURN rate_limit_endpoint.follow(arguments ->> 0, (arguments ->> 1)::bigint, (arguments ->> 2)::jsonb,
        (arguments ->> 3)::jsonb, (arguments ->> 4)::boolean, (arguments ->> 5)::integer, (arguments ->> 6)::jsonb,
        arguments ->> 7, (arguments ->> 8)::jsonb, arguments ->> 9, (arguments ->> 10)::jsonb)::text;
    WHEN 'report' THEN
      RETURN rate_limit_endpoint.report(arguments ->> 0, (arguments ->> 1)::jsonb, (arguments ->> 2)::jsonb)::text;
    WHEN 'resolve' THEN
      RETURN rate_limit.relayed_resolve(arguments ->> 0, (arguments ->> 1)::jsonb)::text;
    WHEN 'digest' THEN
      RETURN rate_limit.relayed_digest(arguments ->> 0)::text;
    WHEN 'add_rows' THEN
      RETURN rate_limit_endpoint.add_rows(arguments ->> 0, (arguments ->> 1)::jsonb)::text;
    WHEN 'count_rows' THEN
      RETURN rate_limit_endpoint.count_rows(arguments ->> 0, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::boolean, arguments ->> 3, (arguments ->> 4)::jsonb)::text;
-- BEGIN GENERATED by scripts/generate_relay.py
    WHEN 'rl_consume(text, jsonb, numeric)' THEN
      RETURN @extschema@.rl_consume((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric)::text;
    WHEN 'rl_allow(text, jsonb, numeric)' THEN
      RETURN @extschema@.rl_allow((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric)::text;
    WHEN 'rl_enforce(text, jsonb, numeric)' THEN
      RETURN @extschema@.rl_enforce((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric)::text;
    WHEN 'rl_peek(text, jsonb, numeric)' THEN
      RETURN @extschema@.rl_peek((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric)::text;
    WHEN 'rl_wait(text, jsonb, numeric, interval)' THEN
      RETURN @extschema@.rl_wait((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::interval)::text;
    WHEN 'rl_batch(jsonb, boolean)' THEN
      RETURN @extschema@.rl_batch((arguments ->> 0)::jsonb, (arguments ->> 1)::boolean)::text;
    WHEN 'rl_batch_text(jsonb, boolean)' THEN
      RETURN @extschema@.rl_batch_text((arguments ->> 0)::jsonb, (arguments ->> 1)::boolean)::text;
    WHEN 'rl_define(text, jsonb, boolean)' THEN
      RETURN @extschema@.rl_define((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::boolean)::text;
    WHEN 'rl_export(text)' THEN
      RETURN @extschema@.rl_export((arguments ->> 0)::text)::text;
    WHEN 'rl_drop(text)' THEN
      RETURN @extschema@.rl_drop((arguments ->> 0)::text)::text;
    WHEN 'rl_rename(text, text)' THEN
      RETURN @extschema@.rl_rename((arguments ->> 0)::text, (arguments ->> 1)::text)::text;
    WHEN 'rl_reset(text, jsonb, text)' THEN
      RETURN @extschema@.rl_reset((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::text)::text;
    WHEN 'rl_refund(text, jsonb, numeric, text, text)' THEN
      RETURN @extschema@.rl_refund((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::text, (arguments ->> 4)::text)::text;
    WHEN 'rl_block(text, jsonb, interval, text)' THEN
      RETURN @extschema@.rl_block((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::interval, (arguments ->> 3)::text)::text;
    WHEN 'rl_charge(text, jsonb, numeric, text, timestamptz)' THEN
      RETURN @extschema@.rl_charge((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::text, (arguments ->> 4)::timestamptz)::text;
    WHEN 'rl_reserve(text, jsonb, numeric, text, interval)' THEN
      RETURN @extschema@.rl_reserve((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::text, (arguments ->> 4)::interval)::text;
    WHEN 'rl_settle(text, jsonb, numeric)' THEN
      RETURN @extschema@.rl_settle((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric)::text;
    WHEN 'rl_cancel(text)' THEN
      RETURN @extschema@.rl_cancel((arguments ->> 0)::text)::text;
    WHEN 'rl_headers(jsonb)' THEN
      RETURN @extschema@.rl_headers((arguments ->> 0)::jsonb)::text;
    WHEN 'rl_explain(text, jsonb, numeric)' THEN
      RETURN @extschema@.rl_explain((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric)::text;
    WHEN 'rl_usage(text, jsonb)' THEN
      RETURN (SELECT jsonb_agg(result) FROM @extschema@.rl_usage((arguments ->> 0)::text,
        (arguments ->> 1)::jsonb) AS result)::text;
    WHEN 'rl_key_usage(text, text)' THEN
      RETURN (SELECT jsonb_agg(result) FROM @extschema@.rl_key_usage((arguments ->> 0)::text,
        (arguments ->> 1)::text) AS result)::text;
    WHEN 'rl_reset_key(text, text, text)' THEN
      RETURN @extschema@.rl_reset_key((arguments ->> 0)::text, (arguments ->> 1)::text,
        (arguments ->> 2)::text)::text;
    WHEN 'rl_unblock_key(text, text, text)' THEN
      RETURN @extschema@.rl_unblock_key((arguments ->> 0)::text, (arguments ->> 1)::text,
        (arguments ->> 2)::text)::text;
    WHEN 'rl_forget(text, jsonb)' THEN
      RETURN @extschema@.rl_forget((arguments ->> 0)::text, (arguments ->> 1)::jsonb)::text;
    WHEN 'rl_clear(text, text)' THEN
      RETURN @extschema@.rl_clear((arguments ->> 0)::text, (arguments ->> 1)::text)::text;
    WHEN 'rl_llm_usage(jsonb)' THEN
      RETURN @extschema@.rl_llm_usage((arguments ->> 0)::jsonb)::text;
    WHEN 'rl_llm_cost(text, numeric, jsonb, numeric)' THEN
      RETURN @extschema@.rl_llm_cost((arguments ->> 0)::text, (arguments ->> 1)::numeric,
        (arguments ->> 2)::jsonb, (arguments ->> 3)::numeric)::text;
    WHEN 'rl_override(text, jsonb, numeric, numeric, text, timestamptz, text)' THEN
      RETURN @extschema@.rl_override((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::numeric, (arguments ->> 4)::text,
        (arguments ->> 5)::timestamptz, (arguments ->> 6)::text)::text;
    WHEN 'rl_exempt(text, jsonb, text, timestamptz, text)' THEN
      RETURN @extschema@.rl_exempt((arguments ->> 0)::text, (arguments ->> 1)::jsonb, (arguments ->> 2)::text,
        (arguments ->> 3)::timestamptz, (arguments ->> 4)::text)::text;
    WHEN 'rl_ban(text, jsonb, timestamptz, text)' THEN
      RETURN @extschema@.rl_ban((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::timestamptz, (arguments ->> 3)::text)::text;
    WHEN 'rl_lift(text, jsonb, text)' THEN
      RETURN @extschema@.rl_lift((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::text)::text;
    WHEN 'rl_lift_one(text, jsonb, text, text)' THEN
      RETURN @extschema@.rl_lift_one((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::text, (arguments ->> 3)::text)::text;
    WHEN 'rl_pause(text, interval, text)' THEN
      RETURN @extschema@.rl_pause((arguments ->> 0)::text, (arguments ->> 1)::interval,
        (arguments ->> 2)::text)::text;
    WHEN 'rl_resume(text, text)' THEN
      RETURN @extschema@.rl_resume((arguments ->> 0)::text, (arguments ->> 1)::text)::text;
    WHEN 'rl_overrides(text, jsonb)' THEN
      RETURN (SELECT jsonb_agg(result) FROM @extschema@.rl_overrides((arguments ->> 0)::text,
        (arguments ->> 1)::jsonb) AS result)::text;
    WHEN 'rl_extend(text, interval)' THEN
      RETURN @extschema@.rl_extend((arguments ->> 0)::text, (arguments ->> 1)::interval)::text;
    WHEN 'rl_credit(text, jsonb, numeric, text, text, timestamptz, text)' THEN
      RETURN @extschema@.rl_credit((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::numeric, (arguments ->> 3)::text, (arguments ->> 4)::text,
        (arguments ->> 5)::timestamptz, (arguments ->> 6)::text)::text;
    WHEN 'rl_revoke_credit(text, jsonb, text, text)' THEN
      RETURN @extschema@.rl_revoke_credit((arguments ->> 0)::text, (arguments ->> 1)::jsonb,
        (arguments ->> 2)::text, (arguments ->> 3)::text)::text;
    WHEN 'rl_credits(text, jsonb)' THEN
      RETURN (SELECT jsonb_agg(result) FROM @extschema@.rl_credits((arguments ->> 0)::text,
        (arguments ->> 1)::jsonb) AS result)::text;
    WHEN 'rl_history(text, jsonb)' THEN
      RETURN (SELECT jsonb_agg(result) FROM @extschema@.rl_history((arguments ->> 0)::text,
        (arguments ->> 1)::jsonb) AS result)::text;
-- END GENERATED
    ELSE
      RAISE 'the limiter does not answer %', signature USING ERRCODE = 'undefined_function',
        HINT = 'Run hosted/limiter.sql and hosted/rate_limit.sql of the same release.';
  END CASE;
END $$;

-- postgres_fdw calls no function that has effects, and writes to no table in a read-only transaction.
-- It does send a comparison with a parameter:
--
--   SELECT answer FROM rate_limit_endpoint.calls WHERE call = $1::jsonb
--
-- So the column "call" has a type of its own, whose "=" makes the call. It leaves the answer in a
-- setting, which the other column reads once the row has passed the comparison.
CREATE TYPE rate_limit_endpoint.call AS ENUM ();

CREATE VIEW rate_limit_endpoint.calls AS
  SELECT NULL::rate_limit_endpoint.call AS call, current_setting('rate_limit_endpoint.answer')::jsonb AS answer;

-- An error travels as data. Raised, it would be logged here as well, and could not be told from an outage.
--
-- Neither server can detect a deadlock that spans both, so no wait for a lock may last.
CREATE FUNCTION rate_limit_endpoint.answer(rate_limit_endpoint.call, call jsonb) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = error SET lock_timeout = '5s' AS $$
DECLARE
  answer jsonb;
  detail text;
  hint text;
BEGIN
  -- The mark lasts as long as this transaction's charges do.
  IF (call -> 'leaves_mark')::boolean THEN
    SET LOCAL rate_limit_endpoint.mark = on;
  ELSIF call ? 'needs_mark' AND current_setting('rate_limit_endpoint.mark', true) IS DISTINCT FROM 'on' THEN
    RAISE 'the charges of this transaction were lost with their connection';
  END IF;
  BEGIN
    -- This lasts until the end of the block.
    IF (call -> 'read_only')::boolean THEN
      SET LOCAL transaction_read_only = on;
    END IF;
    answer := jsonb_build_object('value', rate_limit_endpoint.dispatch(call ->> 'signature', call -> 'arguments'));
  EXCEPTION WHEN OTHERS THEN
    GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL, hint = PG_EXCEPTION_HINT;
    answer := jsonb_build_object('code', SQLSTATE, 'message', SQLERRM, 'detail', detail, 'hint', hint);
  END;
  RETURN set_config('rate_limit_endpoint.answer', answer::text, true) IS NOT NULL;
END $$;

-- postgres_fdw's sessions search no other schema. pg_dump and pg_upgrade leave this one out.
CREATE OPERATOR pg_catalog.= (
  LEFTARG = rate_limit_endpoint.call, RIGHTARG = jsonb, FUNCTION = rate_limit_endpoint.answer);

-- On the search_path, that schema would let whoever can create in it overload the built-in functions.
DO $$
DECLARE
  extension CONSTANT regnamespace := (SELECT extnamespace FROM pg_extension WHERE extname = 'rate_limit');
  definition text;
BEGIN
  SET LOCAL check_function_bodies = on;
  FOR definition IN SELECT pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = 'rate_limit_endpoint'::regnamespace
  LOOP
    EXECUTE replace(definition, '@extschema@', extension::text);
  END LOOP;
END $$;

GRANT USAGE ON SCHEMA rate_limit_endpoint TO PUBLIC;
GRANT SELECT ON rate_limit_endpoint.calls TO PUBLIC;
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA rate_limit_endpoint TO PUBLIC;

COMMIT;
