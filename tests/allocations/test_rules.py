"""An allocation among the other functions: defining it, asking about it and overriding it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from harness import Conn, Database, eventually, raises
from harness.allocations import WAITING, allocation, assert_usage_equals_rows, join, seats, track
from harness.calls import pick, used
from harness.rules import fixed, rule

FORGET = """SELECT rl_forget('r', '{"account": 1}')"""
ONE = {"account": 1, "bytes": 1}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"counts": "attempts"}, "counts"),
        ({"storage": "unlogged"}, "storage"),
        ({"block_for": "1 hour"}, "block_for"),
        ({"policy": allocation(1) | {"period": "1 month"}}, "period"),
        (
            {"policy": [allocation(1) | {"when": "$.a == 1"}, {"algorithm": "unlimited"}]},
            "all must",
        ),
    ],
)
def test_what_an_allocation_cannot_be(solo: Conn, fields: dict[str, Any], cause: str) -> None:
    with raises("22023", cause):
        solo.define("r", [seats() | fields])


def test_only_rows_change_it(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    for function in ["consume", "allow", "enforce", "wait", "charge", "reserve", "refund"]:
        with raises("22023", "only with the rows"):
            conn.one(f"SELECT rl_{function}('r', %s)", ONE)
    for call in ["rl_block('r', %s, '1 hour', 'n')", "rl_credit('r', %s, 1, 'n')"]:
        with raises("22023"):
            conn.one(f"SELECT {call}", ONE)
    conn.execute("""CREATE TABLE t (account int, bytes int);
        CREATE TRIGGER guard AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")
    with raises("22023", "rl_track"):
        conn.execute("INSERT INTO t VALUES (1, 1)")
    assert assert_usage_equals_rows(conn) == {1: 2}


@pytest.mark.parametrize(
    "call",
    [
        "rl_reset('r', '{\"account\": 1}')",
        "rl_reset_key('r', 'rate 1'), rl_reset_key('r', '1', 'n')",
        "rl_clear('r'), rl_clear('r', 'n')",
        "rl_forget('r', '{\"account\": 1}')",
    ],
)
def test_resets_pass_over_it(conn: Conn, call: str) -> None:
    track(conn)
    conn.define("r", [seats(), rule(fixed(5), name="rate", key="rate {account}")])
    join(conn, 1, 2)
    assert used(conn) == {"1": 2, "rate 1": 2}
    conn.one(f"SELECT {call}")
    assert used(conn) == {"1": 2}


@pytest.mark.parametrize("rule_name", ["n", "new"])
def test_rl_forget_passes_over_a_count_that_has_yet_to_commit(
    db: Database, conn: Conn, rule_name: str
) -> None:
    track(conn, 9)
    join(conn, 1, 4)
    with conn.transaction():
        conn.define("r", [seats(9, name=rule_name, cost=None)])
        join(conn, 1)
        assert db.connect().one(FORGET) == 0
    assert used(conn) == {"1": 5}


def test_rl_forget_passes_over_a_count_that_commits_while_it_waits(
    db: Database, conn: Conn
) -> None:
    track(conn, 9)
    join(conn, 1, 4)
    conn.one("SELECT rl_override('r', %s, factor => 2)", {"account": 1})
    eraser, observer = db.connect(), db.connect()
    with ThreadPoolExecutor() as pool:
        with conn.transaction():
            conn.one("SELECT rl_override('r', %s, factor => 3)", {"account": 1})
            forgetting = pool.submit(eraser.one, FORGET)
            eventually(lambda: observer.one(WAITING, eraser.info.backend_pid))
            conn.one("SELECT rl_track('r', 'members')")
        forgetting.result()
    assert assert_usage_equals_rows(conn) == {1: 4}


def test_rl_forget_erases_an_allocation_whose_rule_is_gone(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    conn.one("SELECT rl_track('r', 'members')")
    conn.define("r", [rule(allocation(9), name="m", key="all")])
    assert conn.one(FORGET) > 0
    assert conn.rows("SELECT key FROM rate_limit.logged_counters") == [("all",)]


def test_it_never_expires(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 3)
    conn.execute("SET rate_limit.now = '9700-01-01'; DELETE FROM members WHERE id = 1")
    conn.execute("RESET rate_limit.now")
    assert assert_usage_equals_rows(conn) == {1: 2}


def test_reports(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 3)
    decision = conn.peek("r", ONE)
    expected = (False, "limit", 3, 0, None)
    assert pick(decision, "allowed", "reason", "limit", "remaining", "retry_after") == expected
    conn.one("SELECT rl_track('r', 'members')")
    sql = """SELECT "limit", used, remaining, credit, reset_at FROM rl_usage('r', %s)"""
    assert conn.rows(sql, {"account": 1}) == [(3, 3, 0, None, None)]
    assert conn.rows('SELECT "limit", used, remaining FROM rate_limit.usage') == [(3, 3, 0)]
    [explained] = conn.one("SELECT rl_explain('r', %s)", ONE)
    assert pick(explained, "parameters", "counts", "storage") == (
        allocation(3),
        "commits",
        "logged",
    )
    assert explained["state"]["used"] == 3


def test_an_override_changes_the_limit(conn: Conn) -> None:
    track(conn)
    conn.one("SELECT rl_override('r', %s, factor => 2)", {"account": 1})
    join(conn, 1, 6)
    for account, count in [(1, 1), (2, 4)]:
        with raises("PT429"):
            join(conn, account, count)


def test_a_ban_refuses_only_what_takes(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    conn.one("SELECT rl_ban('r', %s)", {"account": 1})
    with raises("PT429", "banned"):
        join(conn, 1)
    conn.execute("UPDATE members SET team = 1; DELETE FROM members WHERE id = 1")
    assert used(conn) == {"1": 1}


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("SELECT rl_pause('r', '1 hour')", "SELECT rl_resume('r')"),
        ("SELECT rl_exempt('r', '{\"account\": 1}')", "SELECT rl_lift('r', '{\"account\": 1}')"),
        ("UPDATE rate_limit.rules SET mode = 'shadow'", "UPDATE rate_limit.rules SET mode = NULL"),
        (
            """UPDATE rate_limit.rules SET policy = policy || '{"limit": "unlimited"}'""",
            """UPDATE rate_limit.rules SET policy = policy || '{"limit": 3}'""",
        ),
    ],
    ids=["paused", "exempt", "shadow", "unlimited"],
)
def test_rows_count_also_while_the_limit_is_not_enforced(conn: Conn, start: str, end: str) -> None:
    track(conn)
    conn.execute(start)
    join(conn, 1, 6)
    conn.execute("DELETE FROM members WHERE id = 1")
    conn.execute(end)
    assert assert_usage_equals_rows(conn) == {1: 5}
    with raises("PT429"):
        join(conn, 1)
