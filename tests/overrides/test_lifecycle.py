"""Overrides under transactions, renames, dumps, replication and privileges, and pauses."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from harness import Conn, Database, NewServer, eventually, in_parallel, raises
from harness.overrides import (
    ANN,
    CALL,
    GLOBAL,
    IP,
    OFFICE,
    USER,
    USUAL,
    define_api,
    limits,
    put,
    rows,
)
from harness.rules import fixed, rule


def modes(conn: Conn, rule_set: str = "api") -> list[str]:
    return [entry.get("mode", "enforce") for entry in conn.peek(rule_set, CALL)["rules"]]


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_an_override_follows_its_transaction(db: Database, conn: Conn, level: str) -> None:
    define_api(conn)
    other = db.connect()
    other.execute(f"BEGIN ISOLATION LEVEL {level}")
    for end, outcome in [("ROLLBACK", USUAL), ("COMMIT", "banned")]:
        conn.execute("BEGIN")
        put(conn, "ban", ANN)
        assert (limits(conn), limits(other)) == ("banned", USUAL)
        conn.execute(end)
        assert (limits(conn), limits(other)) == (outcome, outcome)
    assert conn.one("SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock'") == 0
    conn.execute("BEGIN; SAVEPOINT s; SELECT rl_pause('api', '1 s')")
    put(conn, "lift", ANN)
    assert modes(conn) == ["shadow"] * 3
    conn.execute("ROLLBACK TO s")
    assert limits(conn) == "banned"
    put(conn, "lift", ANN)
    assert modes(conn) == ["enforce"] * 3


def test_a_ban_that_is_being_replaced_never_lapses(db: Database, conn: Conn) -> None:
    conn.define("api", [GLOBAL])
    put(conn, "ban", ANN)
    connections = [db.connect() for _ in range(4)]

    def work(index: int) -> int:
        if index < 3:
            return sum(put(connections[index], "ban", ANN, note=str(n)) is None for n in range(100))
        sql = "SELECT count(*) FILTER (WHERE rl_allow('api', %s)) FROM generate_series(1, 10000)"
        return int(connections[index].one(sql, ANN))

    assert in_parallel(4, work)[3] == 0
    assert rows(conn) == [("api", "ban", None)]


def test_an_override_makes_no_backend_read_its_rules_again(db: Database, conn: Conn) -> None:
    define_api(conn)
    caller = db.connect()
    caller.execute("BEGIN")
    scans = "SELECT pg_stat_get_xact_numscans('rate_limit.rules_rule_set_idx'::regclass)"
    limits(caller)
    before = caller.one(scans)
    conn.one("""SELECT count(rl_ban('api', jsonb_build_object('n', n)))
                FROM generate_series(1, 5000) n""")
    assert limits(caller, {**CALL, "n": 5000}) == "banned"
    assert caller.one(scans) == before > 0


def test_renames_keep_overrides_and_a_drop_removes_them(conn: Conn) -> None:
    conn.define("base", [USER, IP])
    conn.define("api", [{"include": "base"}, GLOBAL])
    put(conn, "override", ANN, "base", factor=2, rule="user")
    put(conn, "override", OFFICE, "api", factor=3, rule="ip")
    conn.one("SELECT rl_pause('base', '1 h', 'ip')")
    conn.execute("""UPDATE rate_limit.rules SET name = CASE name WHEN 'ip' THEN 'user' ELSE 'ip' END
                    WHERE rule_set = 'base'""")
    assert limits(conn) == {"ip": 20, "user": 300, "global": 1000}
    renamed = [
        {**USER, "name": "a", "renamed_from": "ip"},
        {**IP, "name": "b", "renamed_from": "user"},
    ]
    conn.define("base", renamed)
    conn.execute("SELECT rl_rename('base', 'core'), rl_rename('api', 'v2')")
    assert limits(conn, CALL, "v2") == {"a": 20, "b": 300, "global": 1000}
    assert modes(conn, "v2") == ["enforce", "shadow", "enforce"]
    assert rows(conn) == [("core", "pause", "b"), ("core", "scale", "a"), ("v2", "scale", "b")]
    conn.execute("SELECT rl_drop('v2'), rl_drop('core')")
    assert rows(conn) == []


def test_an_override_does_not_slip_past_an_open_rename(db: Database, conn: Conn) -> None:
    define_api(conn)
    conn.execute("BEGIN; SELECT rl_rename('api', 'v2')")
    with raises("55P03"):
        put(db.connect(options="-c lock_timeout=50ms"), "ban", ANN)


def test_a_pause_waits_for_no_migration_and_changes_no_rule(db: Database, conn: Conn) -> None:
    conn.define("base", [{**USER, "mode": "shadow"}, {**IP, "mode": "off"}])
    conn.define("api", [{"include": "base"}, rule(fixed(0), name="global")])
    conn.execute("CREATE ROLE ops LOGIN; SELECT rl_grant('api', 'ops', manage => true)")
    exported = conn.one("SELECT rl_export('api')")
    ops = db.connect("ops", options="-c lock_timeout=5s")
    conn.execute("BEGIN")
    conn.define("api", [GLOBAL])
    ops.one("SELECT rl_pause('api', '1 min')")
    put(ops, "ban", {"user": {"id": 8}})
    assert ops.allow("api", CALL)
    assert not ops.allow("api", {"user": {"id": 8}})
    assert ops.one("SELECT rl_resume('api')") == 1
    assert (ops.allow("api", CALL), modes(ops)) == (False, ["shadow", "enforce"])
    conn.execute("ROLLBACK")
    assert conn.one("SELECT rl_export('api')") == exported


def test_a_paused_rule_counts_and_fails_no_call_until_the_end(conn: Conn) -> None:
    conn.define("base", [USER])
    conn.define("api", [{"include": "base"}, GLOBAL])
    conn.one("SELECT rl_pause('api', '10 s', 'user')")
    assert all(conn.allow("api", ANN) for _ in range(12))
    assert conn.allow("api", {})
    assert not conn.allow("base", ANN)
    conn.at(10)
    assert not conn.allow("api", ANN)
    conn.one("SELECT rl_pause('base', '10 s')")
    assert modes(conn) == ["shadow", "enforce"]


def test_privileges(db: Database, conn: Conn) -> None:
    define_api(conn)
    put(conn, "exempt", OFFICE)
    conn.execute("""CREATE ROLE app LOGIN; SELECT rl_grant('api', 'app');
                    CREATE ROLE watcher LOGIN IN ROLE pg_monitor""")
    app, watcher = db.connect("app"), db.connect("watcher")
    calls = [f"rl_{name}('api', '{{\"a\": 1}}')" for name in ("override", "exempt", "ban", "lift")]
    for call in [*calls, "rl_pause('api', '1 s')", "rl_resume('api')"]:
        with raises("42501"):
            app.execute(f"SELECT {call}")
        with raises("25006"), conn.transaction():
            conn.execute(f"SET TRANSACTION READ ONLY; SELECT {call}")
    with raises("42501"):
        rows(app)
    assert (rows(watcher), limits(app)) == ([("api", "exempt", None)], {})


def test_plain_sql_takes_effect_or_is_refused(conn: Conn) -> None:
    define_api(conn)
    put(conn, "override", ANN, factor=2)
    conn.execute("UPDATE rate_limit.overrides SET factor = 3")
    assert limits(conn)["user"] == 30
    for change in (
        "match = '{\"a\": 1}'",
        "rule = 'ip'",
        "rule_set = 'x'",
        "factor = -1",
        "id = ''",
    ):
        with raises("22023"):
            conn.execute(f"UPDATE rate_limit.overrides SET {change}")
    conn.execute("SELECT rl_pause('api', '1 h'); TRUNCATE rate_limit.overrides")
    assert (limits(conn), modes(conn)) == (USUAL, ["enforce"] * 3)


def test_rows_that_have_ended_go_by_themselves(conn: Conn) -> None:
    conn.define("api", [{**USER, "storage": "memory"}])
    start = datetime.now(UTC) - timedelta(hours=1)
    conn.at(start)
    put(conn, "exempt", OFFICE, until=start + timedelta(days=1))
    put(conn, "ban", ANN, until=start + timedelta(seconds=1))
    conn.one("SELECT rl_pause('api', '1 s')")
    eventually(lambda: limits(conn) is not None and rows(conn) == [("api", "exempt", None)])


def test_a_dump_keeps_them(db: Database, conn: Conn) -> None:
    define_api(conn)
    put(conn, "override", ANN, factor=2.5)
    put(conn, "exempt", OFFICE, rule="ip")
    target = db.server.create_database(extension=False).freeze()
    target.run("psql", "-v", "ON_ERROR_STOP=1", stdin=db.run("pg_dump"))
    assert limits(target.connect()) == {"user": 25, "global": 1000}
    target.drop()


def test_a_standby_and_a_subscriber_follow(new_server: NewServer) -> None:
    primary = new_server({"wal_level": "logical"})
    source, target = primary.create_database(), new_server().create_database()
    conn, subscriber = source.connect(), target.connect()
    for each in (conn, subscriber):
        each.define("api", [{**USER, "storage": "logged"}])
    # The publisher's row will take its place.
    put(subscriber, "override", ANN, factor=1)
    conn.execute("CREATE PUBLICATION p FOR TABLE rate_limit.overrides")
    subscriber.execute(f"CREATE SUBSCRIPTION s CONNECTION '{source.dsn}' PUBLICATION p")
    readers = [primary.standby().database(source.name).connect(), subscriber]

    def all_see(expected: object) -> None:
        eventually(lambda: all(limits(reader) == expected for reader in readers))

    all_see({"user": 10})
    for factor in (2, 3):
        put(conn, "override", ANN, factor=factor)
        all_see({"user": 10 * factor})
    put(conn, "ban", OFFICE)
    all_see("banned")
    put(conn, "lift", OFFICE)
    all_see({"user": 30})


@pytest.mark.parametrize(
    ("rename", "pause"),
    [
        ("SELECT rl_rename('api', 'new')", "SELECT rl_pause('api', '1 hour')"),
        ("SELECT rl_drop('api')", "SELECT rl_pause('api', '1 hour')"),
        ("SELECT rl_rename('api', 'new')", "SELECT rl_resume('api')"),
        (
            "UPDATE rate_limit.rules SET name = 'new' WHERE name = 'ip'",
            "SELECT rl_pause('api', '1 hour', 'ip')",
        ),
    ],
)
def test_a_pause_never_lands_under_a_name_that_is_going(
    db: Database, conn: Conn, rename: str, pause: str
) -> None:
    define_api(conn)
    other = db.connect()
    is_waiting = "SELECT count(*) FROM pg_locks WHERE pid = %s AND NOT granted"
    with ThreadPoolExecutor(1) as pool:
        with conn.transaction():
            conn.execute(rename)
            pausing = pool.submit(other.execute, pause)
            eventually(lambda: pausing.done() or conn.one(is_waiting, other.info.backend_pid))
        with raises("42704"):
            pausing.result()
    assert rows(conn) == []


@pytest.mark.parametrize(
    "query",
    [
        "SELECT rule -> 'override' FROM jsonb_array_elements(rl_explain('outer', %s)) rule",
        "SELECT override FROM rl_usage('outer', %s)",
    ],
)
def test_a_note_is_for_those_with_a_grant_on_its_own_set(
    db: Database, conn: Conn, query: str
) -> None:
    conn.define("inner", [IP])
    conn.define("outer", [{"include": "inner"}, USER])
    put(conn, "override", OFFICE, "inner", factor=2, note="suspected fraud")
    put(conn, "override", ANN, "outer", factor=3, note="launch week")
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('outer', 'app', manage => true)")
    app = db.connect("app")

    def seen_by(reader: Conn) -> list[tuple[int, str | None]]:
        return [(override["factor"], override["note"]) for (override,) in reader.rows(query, CALL)]

    assert seen_by(app) == [(2, None), (3, "launch week")]
    conn.execute("SELECT rl_grant('inner', 'app')")
    assert seen_by(app) == seen_by(conn) == [(2, "suspected fraud"), (3, "launch week")]
