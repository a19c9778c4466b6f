"""Defining, exporting and dropping rule sets, with the functions and with plain SQL."""

import psycopg
import pytest

from harness import Conn, Database, in_parallel, raises
from harness.calls import define, left, names, pick, verdicts
from harness.rules import fixed, quota, rule
from harness.storage import STORAGES

INSERT = "INSERT INTO rate_limit.rules (rule_set, name, key, policy) VALUES ('r', %s, 'k', %s)"
SET_POLICY = "UPDATE rate_limit.rules SET policy = %s"


def test_plain_sql_creates_orders_and_removes_rules(solo: Conn) -> None:
    for name in ("b", "a", "c"):
        solo.one(INSERT, name, fixed(5))
    assert names(solo.consume("r")) == ["b", "a", "c"]
    solo.execute("UPDATE rate_limit.rules SET position = 100 WHERE name = 'b'")
    solo.execute("DELETE FROM rate_limit.rules WHERE name = 'c'")
    assert names(solo.consume("r")) == ["a", "b"]
    assert left(solo) == 3


def test_rows_of_one_insert_keep_their_order(solo: Conn) -> None:
    sql = """INSERT INTO rate_limit.rules (rule_set, name, key, policy)
             SELECT 'r', unnest('{z,a,m}'::text[]), 'k', %s"""
    solo.one(sql, fixed(1))
    assert names(solo.consume("r")) == ["z", "a", "m"]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("key", "{id"),
        ("key", None),
        ("policy", '{"algorithm": "fixed_window"}'),
        ("cost", "-1"),
        ("when", "plan = 1"),
        ("counts", "calls"),
        ("storage", "disk"),
        ("block_for", "soon"),
        ("mode", "on"),
    ],
)
def test_plain_sql_is_checked(solo: Conn, column: str, value: str | None) -> None:
    define(solo, fixed(1), name="culprit")
    with raises("22023", "culprit", column):
        solo.one(f'UPDATE rate_limit.rules SET "{column}" = %s', value)
    with raises("22023", "second", "limit"):
        solo.one(INSERT, "second", fixed(-1))


def test_a_name_is_unique_among_included_rules_too(solo: Conn) -> None:
    solo.define("base", [rule(fixed(1), name="ip")])
    solo.define("r", [{"include": "base"}, rule(fixed(1), name="user")])
    for name in ("ip", "user"):
        with raises("22023", name):
            solo.one(INSERT, name, fixed(1))
    with raises("22023", "user"):
        solo.define("base", [rule(fixed(1), name="user")])


def test_an_open_connection_follows_edits(db: Database, conn: Conn) -> None:
    other = db.connect()
    define(conn, fixed(10, "1 hour"))
    other.consume("r", cost=8)
    conn.one(SET_POLICY, fixed(20, "1 hour"))
    assert left(other) == 12
    define(conn, fixed(5, "1 hour"))
    denied = other.consume("r")
    assert pick(denied, "allowed", "remaining") == (False, 0)
    define(conn, fixed(5, "1 hour"))
    assert other.consume("r") == denied
    with conn.transaction(force_rollback=True):
        conn.one(SET_POLICY, fixed(100, "1 hour"))
        assert left(conn) == 92
        assert other.consume("r") == denied
    assert conn.consume("r") == other.consume("r") == denied


def test_a_savepoint_undoes_an_edit(solo: Conn) -> None:
    with solo.transaction():
        define(solo, fixed(1))
        with solo.transaction(force_rollback=True):
            define(solo, fixed(9))
            assert left(solo) == 9
        assert left(solo) == 1


def test_an_old_snapshot_does_not_keep_an_old_rule_cached(db: Database, conn: Conn) -> None:
    define(conn, fixed(1))
    other = db.connect()
    other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    define(conn, fixed(9))
    other.peek("r")
    other.execute("COMMIT")
    assert left(other) == 9


def test_edits_are_seen_when_replication_turns_triggers_off(solo: Conn) -> None:
    define(solo, fixed(1))
    solo.peek("r")
    solo.execute("SET session_replication_role = replica")
    solo.one(SET_POLICY, fixed(9))
    assert left(solo) == 9


@pytest.mark.parametrize("empty", ["DELETE FROM rate_limit.rules", "TRUNCATE rate_limit.rules"])
def test_a_rule_set_with_no_rules_is_an_error(conn: Conn, empty: str) -> None:
    define(conn, fixed(5))
    conn.consume("r")
    conn.execute(empty)
    with raises("42704"):
        conn.consume("r")


def test_define_replaces_the_whole_set_and_keeps_counters(solo: Conn) -> None:
    solo.define("r", [rule(quota(5), name=name) for name in "abc"])
    solo.consume("r")
    solo.define("r", [rule(quota(5), name=name) for name in "cda"])
    entries = solo.peek("r")["rules"]
    assert [pick(entry, "name", "remaining") for entry in entries] == [("c", 4), ("d", 5), ("a", 4)]


def test_export_gives_what_define_took(solo: Conn) -> None:
    solo.define("base", [rule(fixed(1), name="base")])
    options = {"counts": "attempts", "storage": "logged", "block_for": "5 min", "mode": "shadow"}
    cases = [{"when": "$.a == 1", **fixed("$.n", "1 min")}, {"algorithm": "unlimited"}]
    document = [
        rule(cases, key="{a|lower}", cost=[{"cost": "$.c"}], when="$.b != null", **options),
        {"include": "base"},
        rule(quota(0.5), name="last", cost=0.25),
    ]
    solo.define("r", document)
    assert solo.one("SELECT rl_export('r')") == document


def test_includes_must_exist_and_form_no_cycle(solo: Conn) -> None:
    with raises("42704", "absent"):
        solo.define("r", [{"include": "absent"}])
    solo.define("base", [rule(fixed(1))])
    solo.define("r", [{"include": "base"}])
    for cycle in ("base", "r"):
        with raises("22023"):
            solo.define("base", [{"include": cycle}])


@pytest.mark.parametrize("level", ["read committed", "repeatable read"])
def test_concurrent_edits_form_no_cycle(db: Database, conn: Conn, level: str) -> None:
    for name in "ab":
        conn.define(name, [rule(fixed(1), name=name)])
    editors = [db.connect(), db.connect()]
    for editor in editors:
        editor.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")

    def include_the_other(i: int) -> bool:
        try:
            editors[i].define("ab"[i], [{"include": "ba"[i]}])
        except psycopg.Error:
            editors[i].execute("ROLLBACK")
            return False
        editors[i].execute("COMMIT")
        return True

    assert sorted(in_parallel(2, include_the_other)) == [False, True]
    assert [conn.allow("a"), conn.allow("b")] == [True, False]


def test_concurrent_migrations_define_one_set(db: Database, conn: Conn) -> None:
    editors = [db.connect() for _ in range(4)]
    in_parallel(4, lambda i: define(editors[i], fixed(1), name=f"n{i}"))
    assert len(conn.consume("r")["rules"]) == 1


def test_an_included_set_cannot_be_dropped(solo: Conn) -> None:
    solo.define("base", [rule(fixed(1))])
    solo.define("outer", [{"include": "base"}])
    with raises("2BP01", "outer"):
        solo.one("SELECT rl_drop('base')")
    with raises("2BP01", "outer"):
        solo.execute("DELETE FROM rate_limit.rules WHERE rule_set = 'base'")
    solo.execute("SELECT rl_drop('outer'); SELECT rl_drop('base')")
    for function in ("rl_consume", "rl_export", "rl_drop"):
        with raises("42704", "base"):
            solo.one(f"SELECT {function}('base')")


@pytest.mark.parametrize("storage", STORAGES)
def test_drop_forgets_counters_and_blocks_unless_rolled_back(solo: Conn, storage: str) -> None:
    fields = {"storage": storage, "block_for": 60}
    define(solo, quota(1), **fields)
    assert verdicts(solo, 2) == [True, False]
    with solo.transaction(force_rollback=True):
        solo.one("SELECT rl_drop('r')")
        define(solo, quota(2), **fields)
        assert solo.allow("r")
    assert solo.consume("r")["reason"] == "blocked"
    solo.one("SELECT rl_drop('r')")
    define(solo, quota(2), **fields)
    assert verdicts(solo, 3) == [True, True, False]


def test_a_charge_that_outlives_a_drop_does_not_reach_the_new_set(db: Database, conn: Conn) -> None:
    define(conn, quota(5))
    other = db.connect()
    with other.transaction():
        other.consume("r", cost=5)
        conn.one("SELECT rl_drop('r')")
        define(conn, quota(5))
    assert left(conn) == left(other) == 5


@pytest.mark.parametrize(
    "call",
    [
        "rl_define(NULL, '[]')",
        "rl_define('r', NULL)",
        "rl_export(NULL)",
        "rl_drop(NULL)",
        "rl_grant('r', NULL)",
        "rl_grant('r', 'postgres', NULL)",
        "rl_revoke(NULL, 'postgres')",
        "rl_reset('r', NULL)",
        "rl_block('r', '{}', NULL, 'n')",
        "rl_block('r', '{}', '1 min', NULL)",
    ],
)
def test_a_null_argument_is_an_error(solo: Conn, call: str) -> None:
    define(solo, fixed(1))
    with raises("22004"):
        solo.one(f"SELECT {call}")
