"""What `anon` can reach, with Supabase's default privileges and the extension in either schema."""

from typing import Any

import pytest

from harness import Conn, Database
from support.postgrest import ADDRESS, PostgREST, limited_api
from web.support import per_minute, used

VICTIM = "198.51.100.1"
ON_VICTIM = {"rule_set": "api", "context": {"ip": VICTIM}}
DECIDING = "consume allow enforce peek wait charge reserve enforce_request explain reset refund"


@pytest.fixture(params=["public", "extensions"])
def api(request: pytest.FixtureRequest, empty_db: Database) -> PostgREST:
    return limited_api(empty_db, request.param)


@pytest.fixture
def admin(empty_db: Database, api: PostgREST) -> Conn:
    conn = empty_db.connect(options="-c search_path=public,extensions")
    conn.at(0)
    conn.define("api", [per_minute(2, "{ip|ip}")])
    return conn


@pytest.mark.parametrize("role", ["anon", "authenticated", "service_role"])
def test_no_function_takes_a_callers_context_or_rules(
    api: PostgREST, admin: Conn, role: str
) -> None:
    token = admin.one("SELECT rl_reserve('api', %s) ->> 'reservation'", {"ip": VICTIM})
    rules = admin.one("SELECT rl_export('api')")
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
    api.pre_request = None
    for function, arguments in calls.items():
        response = api.rpc(function, arguments, jwt={"role": role})
        assert (response.status, response.body["code"]) == (403, "42501"), function
    assert used(admin) == {VICTIM: 1}
    assert admin.one("SELECT rl_export('api')") == rules


def test_simulation_runs_no_query_for_anon(api: PostgREST, admin: Conn) -> None:
    arguments = {"rules": [per_minute(1, "all")], "query": "SELECT now(), '{}'::jsonb"}
    assert api.rpc("rl_simulate", arguments).body["code"] == "42501"


def test_no_table_or_view_is_readable_or_writable(api: PostgREST, admin: Conn) -> None:
    api.pre_request = None
    relations = admin.rows("""
        SELECT oid::regclass::text FROM pg_class
        WHERE relnamespace = 'rate_limit'::regnamespace AND relkind IN ('r', 'v')""")
    assert ("rate_limit.usage",) in relations
    reads = [f"SELECT count(*) FROM {relation}" for (relation,) in relations]
    for statement in [*reads, "DELETE FROM rate_limit.rules WHERE true RETURNING 1"]:
        assert api.run("POST", "/", statement).status == 401, statement


def test_no_internal_function_answers_anon(api: PostgREST, admin: Conn) -> None:
    api.pre_request = None
    internal = admin.rows("""
        SELECT oid::regproc::text FROM pg_proc
        WHERE pronamespace = 'rate_limit'::regnamespace AND pronargs = 0 AND proretset""")
    assert internal
    for (function,) in internal:
        assert api.run("POST", "/", f"SELECT count(*) FROM {function}()").status == 401, function


def test_calling_the_hook_spends_only_the_callers_allowance(api: PostgREST, admin: Conn) -> None:
    headers = {"x-forwarded-for": f"{VICTIM}, {ADDRESS}", "ip": VICTIM, "x-real-ip": VICTIM}
    assert api.rpc("limit_request", {}, headers=headers).status == 200
    assert used(admin) == {ADDRESS: 2}


def test_hostile_search_path_changes_nothing(api: PostgREST, admin: Conn) -> None:
    """Everything in `trap` raises, and the hook here does not pin its own search_path."""
    schema = admin.one(
        "SELECT extnamespace::regnamespace::text FROM pg_extension WHERE extname = 'rate_limit'"
    )
    admin.execute("""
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
    admin.define("notes", [per_minute(1, "{body}")])
    admin.execute(f"""
        CREATE OR REPLACE FUNCTION limit_request() RETURNS void LANGUAGE plpgsql SECURITY DEFINER
        AS $$ BEGIN PERFORM {schema}.rl_enforce_request('api'); END $$;
        CREATE TRIGGER guard AFTER INSERT ON notes
        FOR EACH ROW EXECUTE FUNCTION rl_guard('notes')""")
    api.search_path = "trap, pg_catalog, public"
    insert = "INSERT INTO notes (body) VALUES ('x') RETURNING 1"
    responses = [api.run("POST", "/notes", insert) for _ in range(3)]

    assert [response.status for response in responses] == [200, 429, 429]
    assert [len(response.headers) for response in responses] == [5, 0, 6]
    assert used(admin) == {ADDRESS: 2, "x": 1}
