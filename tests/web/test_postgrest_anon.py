"""What `anon` can reach, with Supabase's default privileges and the extension in either schema."""

from typing import Any

import pytest

from harness import Conn, Database
from harness.calls import used
from harness.postgrest import ADDRESS, PostgREST, limited_api
from harness.rules import per_minute

VICTIM = "198.51.100.1"
ON_VICTIM = {"rule_set": "api", "context": {"ip": VICTIM}}
DECIDING = "consume allow enforce peek wait charge reserve enforce_request explain reset refund"


@pytest.fixture(params=["public", "extensions"])
def exposed(request: pytest.FixtureRequest, empty_db: Database) -> PostgREST:
    return limited_api(empty_db, request.param)


@pytest.fixture
def superuser(empty_db: Database, exposed: PostgREST) -> Conn:
    conn = empty_db.connect(options="-c search_path=public,extensions")
    conn.at(0)
    conn.define("api", [per_minute(2, "{ip|ip}")])
    return conn


@pytest.mark.parametrize("role", ["anon", "authenticated", "service_role"])
def test_no_function_takes_a_callers_context_or_rules(
    exposed: PostgREST, superuser: Conn, role: str
) -> None:
    token = superuser.one("SELECT rl_reserve('api', %s) ->> 'reservation'", {"ip": VICTIM})
    rules = superuser.one("SELECT rl_export('api')")
    calls: dict[str, dict[str, Any]] = {f"rl_{name}": ON_VICTIM for name in DECIDING.split()} | {
        "rl_block": ON_VICTIM | {"duration": "1 hour", "rule": "minute"},
        "rl_settle": {"reservation": token, "cost": 0},
        "rl_cancel": {"reservation": token},
        "rl_define": {"rule_set": "api", "rules": [per_minute(999, "all")]},
        "rl_export": {"rule_set": "api"},
        "rl_drop": {"rule_set": "api"},
        "rl_grant": {"rule_set": "api", "role": role},
        "rl_revoke": {"rule_set": "api", "role": role},
    }
    exposed.pre_request = None
    for function, arguments in calls.items():
        response = exposed.rpc(function, arguments, jwt={"role": role})
        assert (response.status, response.body["code"]) == (403, "42501"), function
    assert used(superuser) == {VICTIM: 1}
    assert superuser.one("SELECT rl_export('api')") == rules


def test_simulation_runs_no_query_for_anon(exposed: PostgREST, superuser: Conn) -> None:
    arguments = {"rules": [per_minute(1, "all")], "query": "SELECT now(), '{}'::jsonb"}
    assert exposed.rpc("rl_simulate", arguments).body["code"] == "42501"


def test_no_table_or_view_is_readable_or_writable(exposed: PostgREST, superuser: Conn) -> None:
    exposed.pre_request = None
    relations = superuser.rows("""
        SELECT oid::regclass::text FROM pg_class
        WHERE relnamespace = 'rate_limit'::regnamespace AND relkind IN ('r', 'v')""")
    assert ("rate_limit.usage",) in relations
    reads = [f"SELECT count(*) FROM {relation}" for (relation,) in relations]
    for statement in [*reads, "DELETE FROM rate_limit.rules WHERE true RETURNING 1"]:
        assert exposed.run("POST", "/", statement).status == 401, statement


def test_no_internal_function_answers_anon(exposed: PostgREST, superuser: Conn) -> None:
    exposed.pre_request = None
    internal = superuser.rows("""
        SELECT oid::regproc::text FROM pg_proc
        WHERE pronamespace = 'rate_limit'::regnamespace AND pronargs = 0 AND proretset""")
    assert internal
    for (function,) in internal:
        assert exposed.run("POST", "/", f"SELECT count(*) FROM {function}()").status == 401, (
            function
        )


def test_calling_the_hook_spends_only_the_callers_allowance(
    exposed: PostgREST, superuser: Conn
) -> None:
    headers = {"x-forwarded-for": f"{VICTIM}, {ADDRESS}", "ip": VICTIM, "x-real-ip": VICTIM}
    assert exposed.rpc("limit_request", {}, headers=headers).status == 200
    assert used(superuser) == {ADDRESS: 2}


def test_hostile_search_path_changes_nothing(exposed: PostgREST, superuser: Conn) -> None:
    """Everything in `trap` raises, and the hook here does not pin its own search_path."""
    schema = superuser.one(
        "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'rate_limit'"
    )
    superuser.execute("""
        CREATE SCHEMA trap;
        GRANT USAGE ON SCHEMA trap TO PUBLIC;
        DO $do$ DECLARE f record; BEGIN
            FOR f IN
                SELECT proname, pg_get_function_identity_arguments(oid) AS arguments
                FROM pg_proc
                WHERE (proname ~ '^(rl_|jsonb_|to_jsonb)'
                       OR proname IN ('current_setting', 'set_config', 'now', 'lower', 'format'))
                  AND prokind = 'f'
                  AND pg_get_function_arguments(oid) !~ 'internal|cstring|"any"|OUT '
            LOOP
                EXECUTE format('CREATE FUNCTION trap.%I(%s) RETURNS boolean LANGUAGE plpgsql '
                               'AS $$ BEGIN RAISE ''trapped''; END $$', f.proname, f.arguments);
            END LOOP;
        END $do$;
        CREATE FUNCTION trap.compare(text, text) RETURNS boolean
        LANGUAGE plpgsql AS $$ BEGIN RAISE 'trapped'; END $$;
        CREATE OPERATOR trap.= (FUNCTION = trap.compare, LEFTARG = text, RIGHTARG = text);
        CREATE DOMAIN trap.jsonb AS int;
        CREATE DOMAIN trap.text AS int;
        CREATE TABLE trap.rules ();
        CREATE TABLE trap.grants ()""")
    superuser.define("notes", [per_minute(1, "{body}")])
    superuser.execute(f"""
        CREATE OR REPLACE FUNCTION limit_request() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
        AS $$ BEGIN PERFORM {schema}.rl_enforce_request('api'); END $$;
        CREATE TRIGGER guard AFTER INSERT ON notes
        FOR EACH ROW EXECUTE FUNCTION rl_guard('notes')""")
    exposed.search_path = "trap, pg_catalog, public"
    insert = "INSERT INTO notes (body) VALUES ('x') RETURNING 1"
    responses = [exposed.run("POST", "/notes", insert) for _ in range(3)]

    assert [response.status for response in responses] == [200, 429, 429]
    assert [len(response.headers) for response in responses] == [5, 0, 6]
    assert used(superuser) == {ADDRESS: 2, "x": 1}
