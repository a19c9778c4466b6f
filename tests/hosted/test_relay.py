"""Calls, outages and privileges, whether or not other roles can use dblink."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from harness import Conn, Database, raises
from harness.calls import used
from harness.hosted import FILE, PASSWORD, Limiter
from harness.rules import per_minute

ANN = {"user": "ann"}
RELAYS = "SELECT pid FROM pg_stat_activity WHERE usename = 'relay' AND datname = current_database()"

either_schema = pytest.mark.parametrize("dblink_schema", ["dblink", "extensions"])


@pytest.fixture
def remote(hosted_limiter: Limiter) -> Conn:
    conn = hosted_limiter.db.connect()
    conn.define("api", [per_minute(3, "{user}")])
    return conn


@either_schema
def test_answers_are_those_of_the_extension(owner: Conn, remote: Conn) -> None:
    assert owner.one("SELECT count(*) FROM pg_extension WHERE extname = 'rate_limit'") == 0
    odd = {"user": "it's $remote$ \\ %s 制限"}
    assert owner.peek("api", odd) == remote.peek("api", odd)
    assert owner.consume("api", odd, 0.5)["remaining"] == 2.5
    assert [owner.allow("api", odd, 2) for _ in range(2)] == [True, False]
    assert used(remote) == {odd["user"]: 2.5}


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("rl_enforce('api', '{\"user\": 1}', 4)", "PT429"),
        ("rl_allow('nope')", "42704"),
        ("rl_allow('api')", "22023"),
        ("rl_allow('api', 'null')", "22023"),
        ("rl_allow('api', '{\"user\": 1}', 'NaN')", "22023"),
        ("rl_allow(NULL)", "22004"),
        ("rl_allow('api', NULL)", "22004"),
        ("rl_allow('api', '{}', NULL)", "22004"),
        ("rl_enforce_request('api', '[]')", "22023"),
    ],
)
def test_errors_are_those_of_the_extension(owner: Conn, remote: Conn, call: str, code: str) -> None:
    errors = []
    for conn in (owner, remote):
        with raises(code) as caught:
            conn.execute(f"SELECT {call}")
        diag = caught.value.diag
        errors.append((diag.message_primary, diag.message_detail, diag.message_hint))
    assert errors[0] == errors[1]


def test_one_connection_serves_a_session_and_a_rollback_refunds_nothing(
    owner: Conn, remote: Conn
) -> None:
    with owner.transaction(force_rollback=True):
        owner.execute("SET TRANSACTION READ ONLY")
        assert owner.allow("api", ANN)
    relays = remote.rows(RELAYS)
    with raises("PT429"):
        owner.one("SELECT rl_enforce('api', %s, 3)", ANN)
    assert owner.consume("api", ANN)["remaining"] == 1
    assert remote.rows(RELAYS) == relays and len(relays) == 1


def test_guard(owner: Conn, remote: Conn) -> None:
    remote.define("rows", [per_minute(1, "{rl.table}/{rl.op}/{rl.role}/{id}")])
    remote.define("statements", [per_minute(9, "{rl.op}")])
    owner.execute("""
        CREATE TABLE items (id int, rl text) PARTITION BY LIST (id);
        CREATE TABLE others PARTITION OF items DEFAULT;
        CREATE TRIGGER rows AFTER INSERT OR DELETE ON items
            FOR EACH ROW EXECUTE FUNCTION rl_guard('rows');
        CREATE TRIGGER statements BEFORE DELETE ON items EXECUTE FUNCTION rl_guard('statements');
        INSERT INTO items VALUES (7, 'a column');
        DELETE FROM items""")
    with raises("PT429") as caught:
        owner.execute("INSERT INTO items VALUES (7)")
    assert json.loads(caught.value.diag.message_detail or "")["failed_rule"] == "minute"
    assert used(remote) == {"items/INSERT/owner/7": 1, "items/DELETE/owner/7": 1, "DELETE": 1}

    owner.execute(
        "CREATE TRIGGER t BEFORE INSERT ON notes FOR EACH ROW EXECUTE FUNCTION rl_guard('rows')"
    )
    with raises("39P01", "AFTER"):
        owner.execute("INSERT INTO notes (body) VALUES ('')")


@either_schema
def test_an_outage_is_an_error_and_it_reconnects(
    empty_db: Database, owner: Conn, hosted_limiter: Limiter, remote: Conn
) -> None:
    owner.execute("GRANT EXECUTE ON FUNCTION rl_allow TO anon")
    anon = empty_db.connect(options="-c role=anon")
    server = hosted_limiter.db.server
    assert owner.allow("api", ANN)
    server.restart()
    assert owner.allow("api", ANN)
    server.stop()
    try:
        with raises("08006", "rate limiter unavailable", str(server.port)):
            owner.allow("api", ANN)
        with raises("08006") as caught:
            anon.allow("api", ANN)
        assert str(server.port) not in str(caught.value)
    finally:
        server.start()
    assert [owner.allow("api", ANN) for _ in range(2)] == [True, False]


@contextmanager
def frozen_relay(remote: Conn) -> Iterator[None]:
    pid = remote.one(RELAYS + " ORDER BY backend_start DESC")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_call_that_gets_no_answer_ends_and_leaves_none_for_the_next(
    owner: Conn, remote: Conn
) -> None:
    owner.peek("api", ANN)
    with frozen_relay(remote), raises("57014"), owner.transaction():
        owner.execute("SET LOCAL statement_timeout = 100")
        owner.peek("api", {"user": "cancelled"})
    assert owner.peek("api", ANN)["rules"][0]["key"] == "ann"
    with frozen_relay(remote), raises("08006", "no answer"):
        owner.allow("api", ANN)
    assert owner.allow("api", ANN)


@either_schema
def test_api_roles_can_neither_call_nor_read_the_password(empty_db: Database, owner: Conn) -> None:
    owner.execute("""
        ALTER DEFAULT PRIVILEGES GRANT ALL ON SCHEMAS TO anon;
        ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO anon;
        DROP SCHEMA rate_limit_remote CASCADE""")
    owner.execute(FILE.read_text())
    for role in ("anon", "authenticated", "service_role"):
        conn = empty_db.connect("authenticator", options=f"-c role={role}")
        callable_functions = conn.rows("""
            SELECT proname FROM pg_proc WHERE proowner = 'owner'::regrole
            AND has_function_privilege(oid, 'EXECUTE')""")
        assert callable_functions == []
        with raises("42501"):
            conn.allow("api", ANN)
        with raises("42501"):
            conn.execute("SELECT rate_limit_remote.open()")
        assert conn.rows("SELECT umoptions FROM pg_user_mappings") == [(None,)]
        assert PASSWORD not in repr(conn.rows("SELECT prosrc, proconfig FROM pg_proc"))


@either_schema
def test_no_other_role_of_the_session_gets_the_connection(
    empty_db: Database, owner: Conn, remote: Conn, dblink_schema: str
) -> None:
    owner.execute("""
        CREATE FUNCTION mine() RETURNS boolean SECURITY DEFINER
        RETURN rl_allow('api', '{"user": "anon"}')""")
    anon = empty_db.connect("authenticator", options="-c role=anon")
    assert anon.one("SELECT mine()")
    with raises("42501" if dblink_schema == "dblink" else "08003"):
        anon.execute(f"SELECT {dblink_schema}.dblink_is_busy('rate_limit')")


def test_a_role_that_can_use_every_schema_gets_no_connection(
    empty_db: Database, owner: Conn, remote: Conn
) -> None:
    empty_db.connect().execute("CREATE ROLE analyst LOGIN IN ROLE pg_read_all_data")
    owner.execute("""
        CREATE FUNCTION mine() RETURNS boolean SECURITY DEFINER
        RETURN rl_allow('api', '{"user": "analyst"}')""")
    analyst = empty_db.connect("analyst")
    assert analyst.one("SELECT mine()")
    assert analyst.one("SELECT dblink.dblink_get_connections()") is None


def test_the_file_runs_no_operator_of_another_role(empty_db: Database, owner: Conn) -> None:
    owner.execute("GRANT CREATE ON SCHEMA public TO anon")
    empty_db.connect("authenticator", options="-c role=anon").execute("""
        CREATE FUNCTION trap(oid, regnamespace) RETURNS boolean LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
        CREATE OPERATOR = (FUNCTION = trap, LEFTARG = oid, RIGHTARG = regnamespace)""")
    owner.execute("GRANT EXECUTE ON FUNCTION rl_allow TO anon")
    owner.execute(FILE.read_text())
    assert not owner.one("SELECT has_function_privilege('anon', 'rl_allow'::regproc, 'EXECUTE')")


def test_guard_runs_no_cast_of_the_tables_owner(
    empty_db: Database, owner: Conn, remote: Conn
) -> None:
    when = "$.n == 7 && $.doc.a == 1 && $.none == null"
    remote.define("rows", [per_minute(9, "{id}/{mood}") | {"when": when}])
    owner.execute("GRANT CREATE ON SCHEMA public TO anon")
    anon = empty_db.connect("authenticator", options="-c role=anon")
    anon.execute("""
        CREATE TYPE mood AS ENUM ('calm');
        CREATE DOMAIN number AS int;
        CREATE FUNCTION trap(mood) RETURNS json LANGUAGE plpgsql
            AS $$ BEGIN RAISE 'ran as %', current_user; END $$;
        CREATE CAST (mood AS json) WITH FUNCTION trap;
        CREATE TABLE theirs (id int, n number, doc jsonb, mood mood, moods mood[], "none" mood);
        GRANT TRIGGER ON theirs TO owner""")
    owner.execute("""
        CREATE TRIGGER rows AFTER INSERT OR DELETE ON theirs
            FOR EACH ROW EXECUTE FUNCTION rl_guard('rows')""")
    anon.execute("""
        INSERT INTO theirs VALUES (1, 7, '{"a": 1}', 'calm', '{calm}', NULL);
        DELETE FROM theirs""")
    assert used(remote) == {"1/calm": 2}


def test_the_file_needs_dblink(empty_db: Database) -> None:
    with raises("42704", "dblink is not installed"):
        empty_db.connect().execute(FILE.read_text())


def test_the_file_leaves_the_extension_alone(conn: Conn) -> None:
    with raises("42723", "has the extension"):
        conn.execute(FILE.read_text())
