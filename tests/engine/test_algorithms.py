"""What each algorithm admits, and that its arithmetic is exact."""

from datetime import UTC, datetime
from typing import Any

import pytest

from harness import Conn, raises
from harness.calls import define, left, pick, seconds, verdicts
from harness.rules import (
    ALGORITHMS,
    COUNTING_ALGORITHMS,
    Json,
    bucket,
    counter,
    fixed,
    log,
    policies,
    quota,
    rule,
    shaper,
)

#: A policy, and calls as (time, cost, allowed, remaining, retry_after).
STORIES: dict[str, tuple[Json, list[tuple[float, Any, bool, float, float | None]]]] = {
    "a denial leaves what is left": (
        fixed(10),
        [(0, 4, True, 6, 0), (0, 7, False, 6, 60), (0, 6, True, 0, 0)],
    ),
    "a fixed window ends on its edge": (
        fixed(3),
        [
            (0, 1, True, 2, 0),
            (25, 1, True, 1, 0),
            (50, 1, True, 0, 0),
            (59, 1, False, 0, 1),
            (59.999999, 1, False, 0, 0.000001),
            (60, 1, True, 2, 0),
        ],
    ),
    "a bucket waits for the missing fraction": (
        bucket(1, per=2),
        [(0, 1, True, 0, 0), (0.5, 1, False, 0, 1.5), (2, 1, True, 0, 0)],
    ),
    "a bucket holds no more than its capacity": (
        bucket(3, refill_rate=1),
        [(0, 1, True, 2, 0), (1000, 3, True, 0, 0), (1000, 1, False, 0, 1)],
    ),
    "a third of a second rounds up": (
        bucket(1, refill_rate=3),
        [
            (0, 1, True, 0, 0),
            (0, 1, False, 0, 0.333334),
            (0.333333, 1, False, 0, 0.000001),
            (0.333334, 1, True, 0, 0),
        ],
    ),
    "a log waits for as many calls as the cost needs": (
        log(2),
        [
            (0, 1, True, 1, 0),
            (10, 1, True, 0, 0),
            (20, 1, False, 0, 40),
            (20, 2, False, 0, 50),
            (60, 1, True, 0, 0),
        ],
    ),
    "a counter weighs the last window by its overlap": (
        counter(100),
        [
            (0, 50, True, 50, 0),
            (66, 10, True, 45, 0),
            (66, 46, False, 45, 1.2),
            (66, 45, True, 0, 0),
        ],
    ),
    "only the oldest slice is weighed": (
        counter(10, slices=6),
        [(0, 10, True, 0, 0), (59, 1, False, 0, 2), (65, 5, True, 0, 0), (70, 5, True, 0, 0)],
    ),
    "gcra gives a burst, then one each interval": (
        {"algorithm": "gcra", "burst": 2, "interval": "5s"},
        [(0, 2, True, 0, 0), (1, 1, False, 0, 4), (5, 1, True, 0, 0), (5, 1, False, 0, 5)],
    ),
    "a leaky bucket drains by its own period": (
        {"algorithm": "leaky_bucket", "capacity": 4, "leak_rate": 2, "per": "1 min"},
        [(0, 4, True, 0, 0), (0, 1, False, 0, 30), (60, 2, True, 0, 0)],
    ),
    "a quota without a period never renews": (
        quota(2),
        [(0, 2, True, 0, 0), (0, 1, False, 0, None), (3e9, 1, False, 0, None)],
    ),
    "tenths add up": (
        fixed(0.3),
        [(0, "0.1", True, 0.2, 0), (0, "0.2", True, 0, 0), (0, "0.000001", False, 0, 60)],
    ),
    "a finer cost rounds up": (
        quota(0.000003),
        [(0, "1e-30", True, 0.000002, 0), (0, "0.0000011", True, 0, 0)],
    ),
    "the largest amount keeps its last digit": (
        quota(10**15),
        [(0, 10**15 - 1, True, 1, 0), (0, "1.000001", False, 1, None), (0, 1, True, 0, 0)],
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_arithmetic(solo: Conn, story: str) -> None:
    policy, calls = STORIES[story]
    define(solo, policy)
    for at, cost, *expected in calls:
        solo.at(at)
        decision = solo.consume("r", cost=cost)
        assert list(pick(decision, "allowed", "remaining", "retry_after")) == expected, (at, cost)


def test_a_slow_bucket_keeps_fractions_between_calls(solo: Conn) -> None:
    define(solo, bucket(10, refill_rate=10, per=30))
    waits = []
    for at in range(16):
        solo.at(at)
        waits.append(solo.consume("r")["retry_after"])
    assert waits == [0] * 14 + [1, 0]


def test_retry_after_header_rounds_up(solo: Conn) -> None:
    define(solo, bucket(1, per=2))
    solo.consume("r")
    solo.at(0.5)
    assert solo.one("SELECT rl_headers(rl_consume('r')) ->> 'Retry-After'") == "2"


def test_windows_are_aligned_to_the_unix_epoch(solo: Conn) -> None:
    define(solo, fixed(1, 7))
    solo.at(datetime.fromtimestamp(7 * 400_000_000 + 3, UTC))
    assert datetime.fromisoformat(solo.consume("r")["reset_at"]).timestamp() == 7 * 400_000_001


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_limit_of_one_admits_one(solo: Conn, algorithm: str) -> None:
    define(solo, policies(1, 10)[algorithm])
    assert pick(solo.consume("r"), "allowed", "remaining") == (True, 0)
    assert pick(solo.consume("r"), "allowed", "reason") == (False, "limit")


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_cost_above_the_limit_can_never_fit(solo: Conn, algorithm: str) -> None:
    define(solo, policies(10)[algorithm])
    solo.consume("r", cost=5)
    keys = ("allowed", "reason", "available_at", "retry_after", "remaining")
    assert pick(solo.consume("r", cost=100), *keys) == (False, "cost", None, None, 5)


@pytest.mark.parametrize("algorithm", COUNTING_ALGORITHMS)
def test_a_cost_of_zero_is_denied_only_in_debt(solo: Conn, algorithm: str) -> None:
    define(solo, policies(5)[algorithm])
    solo.consume("r", cost=5)
    assert solo.allow("r", cost=0)
    solo.one("SELECT rl_charge('r', '{}')")
    assert not solo.allow("r", cost=0)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_clock_that_steps_back_grants_nothing(solo: Conn, algorithm: str) -> None:
    define(solo, policies(2)[algorithm])
    solo.at(600)
    assert verdicts(solo, 2) == [True, True]
    for at in (599, 300, 0, 600):
        solo.at(at)
        assert not solo.consume("r")["allowed"], at


@pytest.mark.parametrize("algorithm", COUNTING_ALGORITHMS)
def test_a_charge_made_while_the_clock_is_behind_still_counts(solo: Conn, algorithm: str) -> None:
    define(solo, policies(2)[algorithm])
    allowed = 0
    for at in (600, 0, 600, 0, 600):
        solo.at(at)
        allowed += solo.allow("r")
    assert allowed == 2


def test_unlimited_admits_everything(solo: Conn) -> None:
    define(solo, [{"when": "$.staff == true", "algorithm": "unlimited"}, fixed(1)])
    for _ in range(3):
        assert solo.allow("r", {"staff": True}, cost=10**15)
    assert verdicts(solo, 2) == [True, False]


def spread_calls(conn: Conn, calls: int) -> int:
    """Makes one call each millisecond from T0, and counts those allowed."""
    sql = """SELECT count(*) FILTER (WHERE CASE WHEN set_config('rate_limit.now',
                 (timestamptz '2040-01-01Z' + i * interval '1 ms')::text, false) <> ''
                 THEN rl_allow('r') END)
             FROM generate_series(0, %s::int - 1) i"""
    return int(conn.one(sql, calls))


def test_a_log_is_exact_for_ten_thousand_calls(solo: Conn) -> None:
    define(solo, log(10_000))
    assert spread_calls(solo, 10_001) == 10_000
    for expired in (1, 2, 3, 4_999, 9_998, 10_000):
        solo.at(60 + (expired - 1) / 1000)
        assert left(solo) == expired


def test_a_longer_log_errs_toward_denial(solo: Conn) -> None:
    define(solo, log(25_000))
    assert spread_calls(solo, 25_001) == 25_000
    for expired in range(1, 25_000, 997):
        solo.at(60 + (expired - 1) / 1000)
        assert left(solo) <= expired
    solo.at(85)
    assert left(solo) == 25_000


def test_a_shaper_books_slots_until_its_queue_is_full(solo: Conn) -> None:
    define(solo, shaper(2, capacity=4))
    booked = [solo.consume("r", cost=cost) for cost in (1, 2, 1)]
    assert [seconds(decision["available_at"]) for decision in booked] == [0, 0.5, 1.5]
    assert [pick(decision, "allowed", "retry_after") for decision in booked] == [
        (True, 0),
        (True, 0.5),
        (True, 1.5),
    ]
    assert pick(solo.consume("r"), "allowed", "retry_after") == (False, 0.5)


def test_a_shaper_without_capacity_never_denies(solo: Conn) -> None:
    define(solo, shaper(1, per="1 min"))
    assert verdicts(solo, 100) == [True] * 100
    assert seconds(solo.consume("r")["available_at"]) == 6000


def test_callers_that_cannot_wait_book_no_future_slot(solo: Conn) -> None:
    define(solo, shaper(1, capacity=10))
    assert [solo.allow("r"), solo.allow("r")] == [True, False]
    with raises("PT429"):
        solo.one("SELECT rl_enforce('r')")
    assert seconds(solo.consume("r")["available_at"]) == 1


def test_a_rollback_moves_no_later_slot(solo: Conn) -> None:
    define(solo, shaper(1))
    solo.execute("BEGIN")
    solo.consume("r")
    with Conn.connect(solo.info.dsn, autocommit=True) as other:
        assert seconds(other.consume("r")["available_at"]) == 1
    solo.execute("ROLLBACK")
    assert seconds(solo.consume("r")["available_at"]) == 2


def test_shapers_in_one_call_book_one_start(solo: Conn) -> None:
    solo.define("r", [rule(shaper(1), name="all"), rule(shaper(0.1), name="one", key="{id}")])
    starts = [seconds(solo.consume("r", {"id": id})["available_at"]) for id in (1, 1, 2)]
    assert starts == [0, 10, 11]
