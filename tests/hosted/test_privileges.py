"""What other roles of the hosted database, and the relay's role on the limiter, cannot do."""

import pytest

from harness import Conn, raises
from harness.allocations import MEMBERS, PARTITIONED_MEMBERS, track
from harness.calls import used
from harness.hosted import HOSTED_FILE, PASSWORD, Hosted
from harness.rules import per_minute

ANN = {"user": "ann"}
SELECT_CALL = (
    """SELECT answer FROM rate_limit_relay.calls WHERE call = '{"signature": "request"}'"""
)


def api_role(hosted: Hosted, role: str = "anon") -> Conn:
    return hosted.connect("authenticator", options=f"-c role={role}")


def test_api_roles_can_neither_call_nor_read_the_password(hosted: Hosted, owner: Conn) -> None:
    owner.execute("""
        ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO anon;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO anon;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO anon;
        DROP SCHEMA rate_limit_relay CASCADE""")
    owner.execute(HOSTED_FILE.read_text())
    for role in ("anon", "authenticated", "service_role"):
        conn = api_role(hosted, role)
        usable = conn.rows("""
            SELECT proname FROM pg_proc
            WHERE proowner = 'owner'::regrole AND has_function_privilege(oid, 'EXECUTE')
            UNION ALL
            SELECT relname FROM pg_class
            WHERE relnamespace::regnamespace::text = 'rate_limit_relay'
              AND has_table_privilege(oid, 'SELECT, INSERT, UPDATE, DELETE')""")
        assert usable == []
        with raises("42501"):
            conn.allow("api", ANN)
        with raises("42501"):
            conn.execute(SELECT_CALL)
        with raises("42501", "foreign server"):
            conn.execute("CREATE FOREIGN TABLE pg_temp.own () SERVER rate_limit")
        assert conn.rows("SELECT umoptions FROM pg_user_mappings") == [(None,)]
        assert PASSWORD not in repr(conn.rows("SELECT prosrc, proconfig FROM pg_proc"))


def test_a_role_that_may_read_every_table_gets_no_connection(hosted: Hosted, owner: Conn) -> None:
    owner.define("api", [per_minute(3, "all")])
    owner.execute("CREATE FUNCTION mine() RETURNS boolean SECURITY DEFINER RETURN rl_allow('api')")
    analyst = hosted.connect("postgres")
    analyst.execute("SET SESSION AUTHORIZATION pg_read_all_data")
    assert analyst.one("SELECT mine()")
    with raises("42704", "user mapping not found"):
        analyst.execute(SELECT_CALL)


def test_a_guard_needs_no_right_of_the_writer_and_is_not_for_strangers(
    hosted: Hosted, owner: Conn
) -> None:
    guard = "CREATE TRIGGER guard AFTER INSERT ON {} FOR EACH ROW EXECUTE FUNCTION rl_guard('api')"
    owner.define("api", [per_minute(1, "{rl.role}")])
    owner.execute(guard.format("notes"))
    anon = api_role(hosted)
    anon.execute("INSERT INTO notes (body) VALUES ('')")
    with raises("PT429"):
        anon.execute("INSERT INTO notes (body) VALUES ('')")
    anon.execute("CREATE TEMP TABLE own ()")
    with raises("42501", "rl_guard"):
        anon.execute(guard.format("own"))


def test_the_limiter_keeps_the_relay_to_its_grants(hosted: Hosted, owner: Conn) -> None:
    remote = hosted.limiter.connect()
    for name in ("api", "other"):
        remote.define(name, [per_minute(3, "all")])
    remote.execute("REVOKE ALL ON rate_limit.rules FROM relay; SELECT rl_grant('api', 'relay')")
    assert owner.allow("api")
    for call in ["rl_allow('other')", "rl_clear('api')", "rl_define('api', '[]')"]:
        with raises("42501"):
            owner.execute(f"SELECT {call}")


@pytest.mark.parametrize(
    "signature", ["pg_sleep(text)", "rl_simulate(jsonb, text)", "rl_allow(text, jsonb)"]
)
def test_the_limiter_runs_only_what_is_on_its_list(solo: Conn, signature: str) -> None:
    with raises("42883", "does not answer", "same release"):
        solo.one("SELECT rate_limit_relay.call(%s, '[]', 'SELECT 1')", signature)


def test_no_setting_of_the_hosted_database_moves_the_clock(solo: Conn) -> None:
    solo.define("api", [per_minute(1, "all")])
    assert solo.allow("api")
    solo.execute("SET rate_limit.now = '2050-01-01'")
    with raises("PGRST"):
        solo.execute("SELECT rl_enforce_request('api')")


def test_the_file_runs_no_operator_of_another_role(hosted: Hosted, owner: Conn) -> None:
    owner.execute("GRANT CREATE ON SCHEMA public TO anon")
    api_role(hosted).execute("""
        CREATE FUNCTION trap(oid, regnamespace) RETURNS boolean LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
        CREATE OPERATOR = (FUNCTION = trap, LEFTARG = oid, RIGHTARG = regnamespace)""")
    owner.execute("GRANT EXECUTE ON FUNCTION rl_allow TO anon")
    owner.execute(HOSTED_FILE.read_text())
    assert not owner.one("SELECT has_function_privilege('anon', 'rl_allow'::regproc, 'EXECUTE')")


def test_the_limiter_runs_no_function_of_another_role(hosted: Hosted, owner: Conn) -> None:
    hosted.limiter.connect().execute("""
        CREATE FUNCTION public.unnest(text[]) RETURNS SETOF text LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'ran as %', current_user; END $$""")
    assert owner.one("SELECT rl_request()") == {"role": "owner"}


@pytest.mark.parametrize(("table", "part"), [(MEMBERS, "members"), (PARTITIONED_MEMBERS, "team_1")])
def test_a_count_reads_no_table_of_another_role(
    hosted: Hosted, owner: Conn, table: str, part: str
) -> None:
    track(owner, table=table)
    hosted.connect("postgres").execute(f"""
        GRANT service_role TO owner; ALTER TABLE {part} OWNER TO service_role""")
    for count in ["TRUNCATE members", "SELECT rl_track('r', 'members')"]:
        with raises("42501", f'{part} must belong to role "owner"'):
            owner.execute(count)
    owner.execute("SELECT rl_untrack('r', 'members'); TRUNCATE members")
    hosted.connect("postgres").execute("REVOKE service_role FROM owner")


def test_the_file_refuses_a_schema_of_another_role(hosted: Hosted, owner: Conn) -> None:
    hosted.connect("postgres").execute("ALTER SCHEMA rate_limit_relay OWNER TO anon")
    with raises("42501", "another role"):
        owner.execute(HOSTED_FILE.read_text())


def test_guard_runs_no_cast_of_the_tables_owner(hosted: Hosted, conn: Conn) -> None:
    when = "$.n == 7 && $.doc.a == 1 && $.none == null"
    conn.define("rows", [per_minute(9, "{id}/{mood}") | {"when": when}])
    conn.execute("GRANT CREATE ON SCHEMA public TO anon")
    anon = api_role(hosted)
    anon.execute("""
        CREATE TYPE mood AS ENUM ('calm');
        CREATE DOMAIN number AS int;
        CREATE FUNCTION trap(mood) RETURNS json LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
        CREATE CAST (mood AS json) WITH FUNCTION trap;
        CREATE TABLE theirs (id int, n number, doc jsonb, mood mood, moods mood[], "none" mood);
        GRANT TRIGGER ON theirs TO owner""")
    conn.execute("""
        CREATE TRIGGER rows AFTER INSERT OR DELETE ON theirs
            FOR EACH ROW EXECUTE FUNCTION rl_guard('rows')""")
    anon.execute("""
        INSERT INTO theirs VALUES (1, 7, '{"a": 1}', 'calm', '{calm}', NULL);
        DELETE FROM theirs""")
    assert used(conn) == {"1/calm": 2}
