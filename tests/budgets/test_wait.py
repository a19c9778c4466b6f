"""rl_wait. Times are only ever bounded from below, so a slow machine changes no result."""

import time
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import pytest

from budgets.support import SHAPER, define_budget, remaining, rule
from harness import T0, Conn, Database, eventually, in_parallel, raises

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
    conn.define("budget", [rule(policy={"algorithm": algorithm, **EVERY_100_MS[algorithm]})])


def define_nearly_spent(conn: Conn, algorithm: str) -> None:
    """Makes a cost of 20 wait some minutes."""
    define_budget(conn, algorithm, **({"policy": LONG_QUEUE} if algorithm == SHAPER else {}))
    conn.consume("budget", cost=90)


@pytest.mark.parametrize("algorithm", EVERY_100_MS)
def test_sleeps_until_the_call_fits(conn: Conn, algorithm: str) -> None:
    define_fast(conn, algorithm)
    conn.at(0)
    assert wait(conn, "0")["available_at"] == T0.isoformat()
    started = time.monotonic()
    decision = wait(conn, "10s")
    assert time.monotonic() - started >= 0.1
    assert decision["allowed"]
    assert datetime.fromisoformat(decision["available_at"]) >= T0 + timedelta(seconds=0.1)


@pytest.mark.parametrize("algorithm", ["gcra", SHAPER])
def test_waiters_on_the_real_clock_start_an_interval_apart(
    db: Database, conn: Conn, algorithm: str
) -> None:
    define_fast(conn, algorithm)

    def start(_: int) -> datetime:
        client = db.connect()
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
    conn: Conn, algorithm: str, call: str
) -> None:
    define_nearly_spent(conn, algorithm)
    before = remaining(conn)
    conn.execute("SET statement_timeout = '5s'")
    denial = conn.one(f"SELECT rl_wait('budget', cost => 20, {call})")
    assert (denial["allowed"], denial["reason"]) == (False, "limit")
    assert denial["retry_after"] > 300
    assert remaining(conn) == before


def test_cost_that_can_never_fit_is_denied_at_once(conn: Conn) -> None:
    define_budget(conn)
    assert wait(conn, "1 day", 101)["reason"] == "cost"


def test_waits_for_every_rule_and_charges_each_once(conn: Conn) -> None:
    fast = rule(name="fast", policy={"algorithm": "gcra", **EVERY_100_MS["gcra"]})
    conn.define("budget", [rule(), fast])
    conn.at(0)
    conn.consume("budget")
    assert wait(conn, "10s")["rules"][0]["remaining"] == 98


def test_waiting_starts_no_block_and_counts_as_one_allowed_call(fresh: Conn) -> None:
    policy = {"algorithm": "gcra", **EVERY_100_MS["gcra"]}
    define_budget(fresh, policy=policy, block_for="1 hour")
    assert [wait(fresh, "10s")["allowed"] for _ in range(2)] == [True, True]
    assert fresh.rows("SELECT allowed, denied FROM rate_limit.stats") == [(2, 0)]


@fitting_and_booking
def test_obeys_statement_timeout(conn: Conn, algorithm: str) -> None:
    define_nearly_spent(conn, algorithm)
    before = remaining(conn)
    with raises("57014", "statement timeout"), conn.transaction():
        conn.execute("SET LOCAL statement_timeout = '100ms'")
        wait(conn, "1 hour", 20)
    assert remaining(conn) == before


@fitting_and_booking
@pytest.mark.parametrize(
    ("stop", "sqlstate"), [("pg_cancel_backend", "57014"), ("pg_terminate_backend", "57P01")]
)
def test_sleeper_holds_up_nobody_and_can_be_stopped(
    db: Database, conn: Conn, algorithm: str, stop: str, sqlstate: str
) -> None:
    define_nearly_spent(conn, algorithm)
    before = remaining(conn)
    sleeper = db.connect()
    sleeper.at(0)
    pid = sleeper.info.backend_pid
    asleep = """
        SELECT state = 'active' AND wait_event_type IN ('Extension', 'Timeout')
        FROM pg_stat_activity WHERE pid = %s"""

    def act(index: int) -> None:
        if index == 0:
            with raises(sqlstate):
                wait(sleeper, "1 hour", 20)
        else:
            eventually(lambda: conn.one(asleep, pid))
            with conn.transaction(force_rollback=True):
                assert conn.consume("budget")["allowed"]
            conn.one(f"SELECT {stop}(%s)", pid)

    in_parallel(2, act)
    eventually(lambda: remaining(conn) == before)


@pytest.mark.parametrize(("timeout", "sqlstate"), [("NULL", "22004"), ("'-1s'", "22023")])
def test_bad_timeout(conn: Conn, timeout: str, sqlstate: str) -> None:
    define_budget(conn)
    with raises(sqlstate, "timeout"):
        conn.one(f"SELECT rl_wait('budget', timeout => {timeout})")
