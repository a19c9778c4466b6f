"""When a call that a key's account has denied would pass."""

import random
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import pytest

from harness import T0, Conn
from harness.quotas import Customer, day


def available_at(customer: Customer, cost: int) -> datetime | None:
    decision: Any = customer.conn.peek("r", customer.context(), cost)
    assert not decision["allowed"]
    return decision["available_at"] and datetime.fromisoformat(decision["available_at"])


def test_a_large_cost_waits_until_enough_has_rolled_over(conn: Conn) -> None:
    ann = Customer(conn).define(period="day", rollover=3)
    ann.consume(1)
    waits = [available_at(ann, cost) for cost in (10, 19, 20, 29, 30, 39, 40, 41)]
    assert waits == [day(1), day(1), day(2), day(2), day(3), day(3), day(4), None]


def test_nothing_will_roll_over_for_a_key_that_has_had_no_charge(conn: Conn) -> None:
    assert available_at(Customer(conn).define(period="day", rollover=3), 11) is None


@pytest.mark.parametrize(("expires", "expected"), [(0.5, None), (1, None), (1.5, day(1))])
def test_credit_helps_only_if_it_outlasts_the_period(
    conn: Conn, expires: float, expected: datetime | None
) -> None:
    ann = Customer(conn).define(period="day")
    ann.consume(3)
    ann.top_up(5, expires_at=day(expires))
    assert available_at(ann, 15) == expected


@pytest.mark.parametrize("rollover", [1, None])
def test_the_old_plan_rolls_over_after_a_downgrade(conn: Conn, rollover: int | None) -> None:
    ann = Customer(conn, 100).define(period="day", rollover=1)
    ann.consume(1)
    ann.limit = 10
    ann.define(period="day", rollover=rollover)
    assert (available_at(ann, 109), ann.consume(109)["reason"]) == (day(1), "limit")
    assert (available_at(ann, 111), ann.consume(111)["reason"]) == (None, "cost")


@pytest.mark.parametrize(("old", "new", "passes"), [("day", "month", 1), ("month", "day", 31)])
def test_a_period_of_another_length_still_rolls_over(
    conn: Conn, old: str, new: str, passes: int
) -> None:
    ann = Customer(conn).define(period=old, rollover=1)
    ann.consume(1)
    assert available_at(ann.define(period=new, rollover=1), 15) == day(passes)


def test_rollover_from_a_shorter_period_comes_before_the_next_allowance(conn: Conn) -> None:
    ann = Customer(conn).define(rollover=1)
    ann.consume(10)
    ann.define(period="day", rollover=1).consume(1)
    assert available_at(ann.define(rollover=1), 5) == day(1)


def test_a_period_that_credit_has_paid_for_rolls_over(conn: Conn) -> None:
    ann = Customer(conn).define(period="day", rollover=1)
    ann.consume(10)
    ann.top_up(1)
    ann.define(period="day", rollover=1, anchor=day(0.5).isoformat()).consume(1)
    assert available_at(ann.define(period="day", rollover=1), 5) == day(0.5)


@pytest.mark.parametrize("change", [Customer.consume, Customer.top_up])
def test_a_sum_from_before_rollover_was_added_rolls_over_after_the_next_change(
    conn: Conn, change: Callable[[Customer, int], object]
) -> None:
    ann = Customer(conn).define(period="day", keep=None)
    ann.consume(1)
    assert available_at(ann.define(period="day", keep=None, rollover=1), 15) is None
    change(ann, 1)
    assert available_at(ann, 15) == day(1)
    conn.at(day(1))
    assert ann.consume(15)["allowed"]


@pytest.mark.parametrize(
    ("factor", "until", "cost", "passes"), [(2, 1.5, 45, 3), (0.5, 2.5, 19, 3), (0.5, 2.5, 28, 4)]
)
def test_idle_periods_roll_over_under_an_override_until_it_ends(
    conn: Conn, factor: float, until: float, cost: int, passes: int
) -> None:
    ann = Customer(conn).define(period="day", rollover=3)
    conn.one("SELECT rl_override('r', %s, %s::numeric, until => %s)", ann.key, factor, day(until))
    ann.consume(5)
    assert available_at(ann, cost) == day(passes)
    for now in (passes - 0.1, passes):
        conn.at(day(now))
        assert conn.peek("r", ann.context(), cost)["allowed"] == (now == passes)


@pytest.mark.parametrize("seed", range(5))
def test_a_call_passes_when_it_is_said_to_and_no_sooner(conn: Conn, seed: int) -> None:
    chance = random.Random(seed)
    for key in range(12):
        ann = Customer(conn, key=key)
        policy = {"period": "day", "rollover": chance.randrange(4), "overage": chance.randrange(3)}
        now = T0
        for _ in range(chance.randint(1, 6)):
            anchor = T0 + timedelta(hours=chance.choice([0, 0, 0, 6, 18]))
            now += timedelta(hours=6 * chance.randrange(6))
            conn.at(now)
            ann.define(**policy, anchor=anchor.isoformat()).charge(chance.randint(1, 14))
            if chance.random() < 0.4:
                ann.top_up(chance.randint(1, 9), None, now + timedelta(days=chance.randint(1, 3)))
        ann.define(**policy, anchor=(T0 + timedelta(hours=chance.choice([0, 0, 12]))).isoformat())
        ann.limit = chance.choice([10, 10, 4])
        cost = chance.choice([8, 13, 16, 24, 33])
        said: Any = conn.peek("r", ann.context(), cost)["available_at"]
        passes = None
        for at in (now + timedelta(hours=6 * step) for step in range(32)):
            conn.at(at)
            if conn.peek("r", ann.context(), cost)["allowed"]:
                passes = at.isoformat()
                break
        assert said == passes, key
