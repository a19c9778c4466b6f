"""rl_wait. Times are only ever bounded from below, so a slow machine changes no result."""

import time
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import pytest

from harness import T0, Conn, Database, eventually, in_parallel, raises
from harness.budgets import SHAPER, budget_rule, define_budget, remaining

EVERY_100_MS: dict[str, dict[str, Any]] = {
    "fixed_window": {"limit": 1, "window": 0.1},
    "sliding_window": {"limit": 1, "window": 0.1},
    "sliding_window_counter": {"limit": 1, "window": 0.1},
    "token_bucket": {"capacity": 1, "per": 0.1},
    "leaky_bucket": {"capacity": 1, "leak_rate": 10},
    "gcra": {"burst": 1, "interval": 0.1},
    SHAPER: {"leak_rate": 10},
}
LONG_QUEUE = {"algorithm": SHAPER, "leak_rate": 100, "per": "1 hour", "capacity": 200}
fitting_and_booking = pytest.mark.parametrize("algorithm", ["token_bucket", SHAPER])


def wait(conn: Conn, timeout: str, cost: int = 1) -> Any:
    return conn.one("SELECT rl_wait('budget', cost => %s, timeout => %s)", cost, timeout)


def define_fast(conn: Conn, algorithm: str) -> None:
    conn.define("budget", [budget_rule(policy={"algorithm": algorithm, **EVERY_100_MS[algorithm]})])


def define_nearly_spent(conn: Conn, algorithm: str) -> None:
    """Makes a cost of 20 wait some minutes."""
    define_budget(conn, algorithm, **({"policy": LONG_QUEUE} if algorithm == SHAPER else {}))
    conn.consume("budget", cost=90)


@pytest.mark.parametrize("algorithm", EVERY_100_MS)
def test_sleeps_until_the_call_fits(solo: Conn, algorithm: str) -> None:
    define_fast(solo, algorithm)
    solo.at(0)
    assert wait(solo, "0")["available_at"] == T0.isoformat()
    started = time.monotonic()
    decision = wait(solo, "10s")
    assert time.monotonic() - started >= 0.1
    assert decision["allowed"]
    assert datetime.fromisoformat(decision["available_at"]) >= T0 + timedelta(seconds=0.1)


@pytest.mark.parametrize("algorithm", ["gcra", SHAPER])
def test_waiters_on_the_real_clock_start_an_interval_apart(
    live_db: Database, live: Conn, algorithm: str
) -> None:
    define_fast(live, algorithm)

    def start(_: int) -> datetime:
        client = live_db.connect()
        decision = wait(client, "1 min")
        assert decision["allowed"]
        slot = datetime.fromisoformat(decision["available_at"])
        assert client.one("SELECT clock_timestamp()") >= slot
        return slot

    slots = sorted(in_parallel(6, start))
    assert min(later - earlier for earlier, later in pairwise(slots)) >= timedelta(seconds=0.1)


@fitting_and_booking
@pytest.mark.parametrize("call", ["timeout => '5 min'", "context => '{}'"])
def test_denies_at_once_and_uncharged_beyond_the_timeout(
    solo: Conn, algorithm: str, call: str
) -> None:
    define_nearly_spent(solo, algorithm)
    before = remaining(solo)
    solo.execute("SET statement_timeout = '5s'")
    denial = solo.one(f"SELECT rl_wait('budget', cost => 20, {call})")
    assert (denial["allowed"], denial["reason"]) == (False, "limit")
    assert denial["retry_after"] > 300
    assert remaining(solo) == before


def test_cost_that_can_never_fit_is_denied_at_once(solo: Conn) -> None:
    define_budget(solo)
    assert wait(solo, "1 day", 101)["reason"] == "cost"


def test_waits_for_every_rule_and_charges_each_once(solo: Conn) -> None:
    fast = budget_rule(name="fast", policy={"algorithm": "gcra", **EVERY_100_MS["gcra"]})
    solo.define("budget", [budget_rule(), fast])
    solo.at(0)
    solo.consume("budget")
    assert wait(solo, "10s")["rules"][0]["remaining"] == 98


def test_waiting_starts_no_block_and_counts_as_one_allowed_call(conn: Conn) -> None:
    policy = {"algorithm": "gcra", **EVERY_100_MS["gcra"]}
    define_budget(conn, policy=policy, block_for="1 hour")
    assert [wait(conn, "10s")["allowed"] for _ in range(2)] == [True, True]
    assert conn.rows("SELECT allowed, denied FROM rate_limit.stats") == [(2, 0)]


@fitting_and_booking
def test_obeys_statement_timeout(solo: Conn, algorithm: str) -> None:
    define_nearly_spent(solo, algorithm)
    before = remaining(solo)
    with raises("57014", "statement timeout"), solo.transaction():
        solo.execute("SET LOCAL statement_timeout = '100ms'")
        wait(solo, "1 hour", 20)
    assert remaining(solo) == before


@fitting_and_booking
@pytest.mark.parametrize(
    ("stop", "sqlstate"), [("pg_cancel_backend", "57014"), ("pg_terminate_backend", "57P01")]
)
def test_sleeper_holds_up_nobody_and_can_be_stopped(
    solo_db: Database, solo: Conn, algorithm: str, stop: str, sqlstate: str
) -> None:
    define_nearly_spent(solo, algorithm)
    before = remaining(solo)
    sleeper = solo_db.connect()
    pid = sleeper.info.backend_pid
    asleep = """
        SELECT state = 'active' AND wait_event_type IN ('Extension', 'Timeout')
        FROM pg_stat_activity WHERE pid = %s"""

    def act(index: int) -> None:
        if index == 0:
            with raises(sqlstate):
                wait(sleeper, "1 hour", 20)
        else:
            eventually(lambda: solo.one(asleep, pid))
            with solo.transaction(force_rollback=True):
                assert solo.consume("budget")["allowed"]
            solo.one(f"SELECT {stop}(%s)", pid)

    in_parallel(2, act)
    eventually(lambda: remaining(solo) == before)


@pytest.mark.parametrize(("timeout", "sqlstate"), [("NULL", "22004"), ("'-1s'", "22023")])
def test_bad_timeout(solo: Conn, timeout: str, sqlstate: str) -> None:
    define_budget(solo)
    with raises(sqlstate, "timeout"):
        solo.one(f"SELECT rl_wait('budget', timeout => {timeout})")
