"""Settling never leaves more free than the real costs would have, and loses nothing needlessly."""

from collections.abc import Callable
from typing import Any

import pytest

from harness import Conn, Database, NewServer
from harness.budgets import (
    BUCKETS,
    HOUR,
    WINDOWS,
    budget_rule,
    cancel,
    define_budget,
    refundable_algorithms,
    remaining,
    reserve,
    settle,
)

Close = Callable[[Conn, Any], Any]
buckets = pytest.mark.parametrize("algorithm", BUCKETS)
closings = pytest.mark.parametrize(
    "close", [cancel, lambda conn, decision: settle(conn, decision, 0)], ids=["cancel", "settle"]
)
RESET = "SELECT rl_reset('budget', '{}', 'spend')"


@buckets
@closings
def test_an_estimate_that_drained_early_does_not_come_back(
    solo: Conn, algorithm: str, close: Close
) -> None:
    define_budget(solo, algorithm)
    first, second = reserve(solo, 50), reserve(solo, 50)
    close(solo, first)
    solo.at(HOUR / 2)
    assert solo.allow("budget", cost=100)
    close(solo, second)
    assert remaining(solo) == 0


@refundable_algorithms
@closings
@pytest.mark.parametrize(
    ("wipe", "left"), [(RESET, 0), ("SELECT rl_refund('budget', '{}', 50)", 30)]
)
@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_wiped_estimate_does_not_come_back(
    solo: Conn, algorithm: str, close: Close, wipe: str, left: int, in_transaction: bool
) -> None:
    define_budget(solo, algorithm)
    decision = reserve(solo, 80)
    solo.execute("BEGIN" if in_transaction else "")
    solo.execute(wipe)
    assert solo.allow("budget", cost=100 - left)
    close(solo, decision)
    solo.execute("COMMIT" if in_transaction else "")
    assert remaining(solo) == left


@refundable_algorithms
def test_a_reset_wipes_only_earlier_estimates_and_only_if_it_commits(
    solo: Conn, algorithm: str
) -> None:
    define_budget(solo, algorithm)
    wiped = reserve(solo, 30)
    solo.execute(RESET)
    later = reserve(solo, 60)
    with solo.transaction(force_rollback=True):
        solo.execute(RESET)
    cancel(solo, wiped)
    assert remaining(solo) == 40
    cancel(solo, later)
    assert remaining(solo) == 100


@refundable_algorithms
def test_a_refund_of_another_charge_leaves_an_estimate_whole(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    decision = reserve(solo, 50)
    solo.consume("budget", cost=30)
    solo.execute("SELECT rl_refund('budget', '{}', 30)")
    cancel(solo, decision)
    assert remaining(solo) == 100


@refundable_algorithms
def test_a_reset_that_overtakes_an_open_cancellation_wins(
    solo_db: Database, solo: Conn, algorithm: str
) -> None:
    define_budget(solo, algorithm)
    decision, other = reserve(solo, 80), solo_db.connect()
    with solo.transaction():
        cancel(solo, decision)
        other.execute(RESET)
        assert other.allow("budget", cost=100)
    assert remaining(solo) == 0


@buckets
def test_a_bucket_that_stays_fuller_than_its_estimates_gives_all_back(
    solo: Conn, algorithm: str
) -> None:
    define_budget(solo, algorithm)
    reserve(solo, 20, ttl="1s")
    first, second = reserve(solo, 30), reserve(solo, 30)
    solo.at(HOUR / 10)
    solo.consume("budget", cost=30)
    solo.at(HOUR / 2)
    assert remaining(solo) == 40
    cancel(solo, first)
    assert remaining(solo) == 70
    cancel(solo, second)
    assert remaining(solo) == 100


def test_a_crash_wipes_an_estimate_exactly_when_it_wipes_its_counter(new_server: NewServer) -> None:
    server = new_server()
    database = server.create_database()
    cases = [
        (algorithm, storage, counts)
        for algorithm in WINDOWS | BUCKETS
        for storage in ("logged", "unlogged", "memory")
        for counts in ("commits", "attempts")
    ]
    conn, decisions = database.connect(), {}
    conn.at(0)
    for case in cases:
        conn.define("-".join(case), [budget_rule(case[0], storage=case[1], counts=case[2])])
        decisions[case] = conn.one("SELECT rl_reserve(%s, '{}', 80)", "-".join(case))
    server.restart("immediate")
    conn = database.connect()
    conn.at(0)
    for case in cases:
        name, survives = "-".join(case), case[1] == "logged"
        assert conn.one("SELECT rl_reserve(%s, '{}', %s)", name, 20 if survives else 100)["allowed"]
        assert cancel(conn, decisions[case]) == "cancelled"
        assert conn.peek(name, cost=0)["remaining"] == (80 if survives else 0), name
