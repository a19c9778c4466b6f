"""The attempts of a long sliding log are saved as journal records, not by rewriting its row."""

from typing import Any

import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually
from harness.calls import define, left
from harness.durability import crash_once
from harness.rules import fixed, log, rule
from harness.storage import journaled, wait_until_saved

LIMIT = 20_000
ROW = "SELECT xmin::text FROM rate_limit.logged_counters"


def with_long_log(new_server: NewServer, calls: int) -> tuple[Database, Conn]:
    """A call a second, all saved in the row."""
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define(conn, log(LIMIT, "1 day"), counts="attempts")
    conn.rows(
        """SELECT count(set_config('rate_limit.now', at::text, false) || rl_allow('r'))
           FROM generate_series(1, %s::int) n,
                LATERAL (SELECT timestamptz '2040-01-01 UTC' + n * interval '1 s') AS time(at)""",
        calls,
    )
    wait_until_saved(conn)
    return db, conn


def history(conn: Conn, calls: int) -> list[Any]:
    """What is left as the latest calls expire."""
    answers = []
    for second in range(calls - 3, calls + 30):
        conn.at(86_400 + second)
        answers.append(left(conn))
    return answers


# Past 10,000 cells, a charge moves the last cell's expiry.
@pytest.mark.parametrize("calls", [500, 10_050])
def test_a_crash_keeps_each_call_at_its_own_time(new_server: NewServer, calls: int) -> None:
    db, conn = with_long_log(new_server, calls)
    row = conn.one(ROW)
    for step in range(1, 7):
        conn.at(calls + 3 * step)
        conn.consume("r", cost=step)
        eventually(lambda: conn.one("SELECT unsaved = 0 FROM rate_limit.health"))
    eventually(lambda: journaled(conn) == 6 or conn.one(ROW) != row)
    assert conn.one("SELECT max(length(change)) FROM rate_limit.journal") < 100
    assert conn.one(ROW) == row
    before = history(conn, calls)
    assert before[0] < before[-1] == LIMIT
    assert history(crash_once(db, "unsaved = 0"), calls) == before


def test_a_refund_and_a_settlement_among_such_records_are_exact(new_server: NewServer) -> None:
    db, conn = with_long_log(new_server, 500)
    steps = [
        "SELECT rl_consume('r', cost => 5)",
        "CREATE TABLE jobs AS SELECT rl_reserve('r', '{}', 100) ->> 'reservation' AS token",
        "SELECT rl_consume('r', cost => 7)",
        "SELECT rl_settle(token, cost => 30) FROM jobs",
        "SELECT rl_consume('r', cost => 11)",
        "SELECT rl_refund('r', '{}', 13)",
        "SELECT rl_consume('r', cost => 17)",
    ]
    for second, step in enumerate(steps, 501):
        conn.at(second)
        conn.execute(step)
        eventually(lambda: conn.one("SELECT unsaved = 0 FROM rate_limit.health"))
    assert left(conn) == LIMIT - 500 - 5 - 30 - 7 - 11 + 13 - 17
    before = history(conn, 500)
    assert history(crash_once(db, "unsaved = 0"), 500) == before


def test_a_log_whose_calls_have_ended_is_folded_while_others_go_on(new_server: NewServer) -> None:
    db, conn = with_long_log(new_server, 500)
    conn.define("busy", [rule(fixed(10**9))])
    conn.at(501)
    conn.consume("r")
    eventually(lambda: conn.allow("busy") and journaled(conn) == 1)
    eventually(lambda: conn.allow("busy") and journaled(conn) == 0, timeout=60)
    assert left(db.connect()) == LIMIT - 501
