"""rl_settle and rl_cancel, for every algorithm. Each test reserves 60 of 100 an hour."""

from typing import Any

import pytest

from harness import Conn, Database, eventually, in_parallel, raises
from harness.budgets import (
    BUCKETS,
    HOUR,
    SHAPER,
    WINDOWS,
    budget_rule,
    cancel,
    define_budget,
    every_algorithm,
    remaining,
    reserve,
    settle,
)

DAY = 24 * HOUR


@pytest.fixture
def reserved(solo: Conn, algorithm: str) -> Any:
    define_budget(solo, algorithm)
    return reserve(solo, 60)


@pytest.fixture
def other(solo_db: Database) -> Conn:
    return solo_db.connect()


def left_after(algorithm: str, cost: int) -> int:
    """The shaper never gives a slot back."""
    return 100 - (max(cost, 60) if algorithm == SHAPER else cost)


@every_algorithm
def test_settles_once_from_any_connection(
    solo: Conn, other: Conn, algorithm: str, reserved: Any
) -> None:
    assert settle(other, reserved, 25) == "settled"
    assert [settle(solo, reserved, 90), cancel(other, reserved)] == ["repeat", "repeat"]
    assert remaining(solo) == left_after(algorithm, 25)


@every_algorithm
def test_cancels_once(solo: Conn, algorithm: str, reserved: Any) -> None:
    solo.consume("budget", cost=30)
    statuses = [cancel(solo, reserved), cancel(solo, reserved), settle(solo, reserved, 90)]
    assert statuses == ["cancelled", "repeat", "repeat"]
    assert remaining(solo) == left_after(algorithm, 0) - 30


@every_algorithm
def test_overrun_is_debt(solo: Conn, algorithm: str, reserved: Any) -> None:
    assert settle(solo, reserved, 130) == "settled"
    assert not solo.consume("budget")["allowed"]
    assert solo.one("SELECT used FROM rate_limit.usage") == 130


@every_algorithm
def test_concurrent_settlements_take_effect_once(
    solo_db: Database, solo: Conn, algorithm: str, reserved: Any
) -> None:
    solo.consume("budget", cost=30)

    def settle_at_25(_: int) -> Any:
        client = solo_db.connect()
        return settle(client, reserved, 25)

    assert sorted(in_parallel(6, settle_at_25)) == ["repeat"] * 5 + ["settled"]
    assert remaining(solo) == left_after(algorithm, 25) - 30


@every_algorithm
def test_rolled_back_settlement_can_be_made_again(
    solo: Conn, other: Conn, algorithm: str, reserved: Any
) -> None:
    for cost in (10, 90):
        with solo.transaction(force_rollback=True):
            assert settle(solo, reserved, cost) == "settled"
            assert remaining(other) == 100 - max(cost, 60)
        assert remaining(other) == 40
    assert settle(other, reserved, 25) == "settled"
    assert remaining(solo) == left_after(algorithm, 25)


def test_rolled_back_cancel_of_attempts_is_not_given_back_twice(solo: Conn) -> None:
    define_budget(solo, counts="attempts")
    decision = reserve(solo, 30)
    solo.consume("budget", cost=70)
    for _ in range(3):
        with solo.transaction(force_rollback=True):
            cancel(solo, decision)
    cancel(solo, decision)
    assert remaining(solo) == 30


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
@pytest.mark.parametrize(("end", "status"), [("COMMIT", "repeat"), ("ROLLBACK", "settled")])
def test_second_settlement_waits_for_the_first(
    solo: Conn, other: Conn, isolation: str, end: str, status: str
) -> None:
    define_budget(solo)
    decision = reserve(solo, 60)
    waiter = other.info.backend_pid
    solo.execute("BEGIN")
    settle(solo, decision, 25)

    def act(index: int) -> Any:
        if index == 0:
            eventually(lambda: solo.one("SELECT pg_blocking_pids(%s) <> '{}'", waiter))
            return solo.one(end)
        with other.transaction():
            other.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
            return settle(other, decision, 25)

    assert in_parallel(2, act)[1] == status
    assert remaining(solo) == 75


@every_algorithm
def test_reserve_and_settle_in_one_transaction(solo: Conn, other: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    with solo.transaction():
        assert settle(solo, reserve(solo, 60), 25) == "settled"
    assert remaining(other) == left_after(algorithm, 25)


@every_algorithm
def test_nothing_is_given_to_a_later_window(solo: Conn, algorithm: str, reserved: Any) -> None:
    solo.at(2 * HOUR)
    solo.consume("budget", cost=50)
    assert settle(solo, reserved, 25) == "settled"
    assert remaining(solo) == 50


@every_algorithm
def test_late_overrun_ends_with_its_window_but_fills_a_bucket(
    solo: Conn, algorithm: str, reserved: Any
) -> None:
    solo.at(2 * HOUR)
    solo.consume("budget", cost=50)
    assert settle(solo, reserved, 80) == "settled"
    assert remaining(solo) == (50 if algorithm in WINDOWS else 30)


@pytest.mark.parametrize("algorithm", BUCKETS)
def test_bucket_gives_back_only_what_has_not_drained(
    solo: Conn, algorithm: str, reserved: Any
) -> None:
    solo.at(HOUR / 2)
    solo.consume("budget", cost=70)
    cancel(solo, reserved)
    assert remaining(solo) == 30


@pytest.mark.parametrize("algorithm", ["sliding_window"])
def test_sliding_window_settles_at_the_reserved_instant(solo: Conn, reserved: Any) -> None:
    solo.at(HOUR / 2)
    solo.consume("budget", cost=30)
    settle(solo, reserved, 25)
    assert remaining(solo) == 45
    solo.at(HOUR)
    assert remaining(solo) == 70


@pytest.mark.parametrize("algorithm", ["sliding_window_counter"])
def test_counter_settles_in_the_reserved_slice(solo: Conn, reserved: Any) -> None:
    solo.at(HOUR * 1.5)
    solo.consume("budget", cost=30)
    settle(solo, reserved, 20)
    assert remaining(solo) == 100 - 30 - 20 / 2


@every_algorithm
@pytest.mark.parametrize(("cost", "overrun"), [(25, 0), (80, 20)])
def test_past_ttl_the_estimate_stands_and_an_overrun_is_charged(
    solo: Conn, algorithm: str, cost: int, overrun: int
) -> None:
    define_budget(solo, algorithm)
    decision = reserve(solo, 60, ttl="30s")
    solo.at(36)
    before = remaining(solo)
    assert settle(solo, decision, cost) == "expired"
    assert settle(solo, decision, cost) in ("expired", "repeat")
    assert remaining(solo) == before - overrun


def test_default_ttl_is_15_minutes_and_overruns_end_a_day_later(solo: Conn) -> None:
    define_budget(solo, policy={"algorithm": "quota", "limit": 100})
    decisions = [solo.one("SELECT rl_reserve('budget', '{}', cost => 10)") for _ in range(4)]
    steps = [(899, 0, "settled", 70), (901, 0, "expired", 70)]
    steps += [(899 + DAY, 15, "expired", 65), (901 + DAY, 15, "expired", 65)]
    for decision, (now, cost, status, left) in zip(decisions, steps, strict=True):
        solo.at(now)
        assert (settle(solo, decision, cost), remaining(solo)) == (status, left)


def test_cancel_past_ttl_gives_nothing_back(solo: Conn) -> None:
    define_budget(solo)
    decision = reserve(solo, 60, ttl="30s")
    solo.at(31)
    assert (cancel(solo, decision), remaining(solo)) == ("expired", 40)


@every_algorithm
def test_settles_after_the_limit_was_raised(solo: Conn, algorithm: str, reserved: Any) -> None:
    policy = budget_rule(algorithm)["policy"]
    [size] = policy.keys() & {"limit", "capacity", "burst"}
    define_budget(solo, policy=policy | {size: 200})
    assert settle(solo, reserved, 25) == "settled"
    assert remaining(solo) == 100 + left_after(algorithm, 25)


@every_algorithm
@pytest.mark.parametrize(
    "edit", [{"policy": {"algorithm": "quota", "limit": 100}}, {"key": "new"}, {"name": "new"}]
)
def test_edit_to_another_counter_leaves_that_one_alone(
    solo: Conn, algorithm: str, reserved: Any, edit: dict[str, Any]
) -> None:
    solo.define("budget", [budget_rule(algorithm, **edit)])
    solo.consume("budget", cost=50)
    assert (settle(solo, reserved, 25), remaining(solo)) == ("settled", 50)
    define_budget(solo, algorithm)
    assert remaining(solo) == left_after(algorithm, 25)


def test_prices_with_the_cost_as_it_was_reserved(solo: Conn) -> None:
    define_budget(solo, cost="$.tokens")
    decision = reserve(solo, context={"tokens": 60})
    define_budget(solo, cost="$.tokens * 3")
    settle(solo, decision, context={"tokens": 25})
    assert solo.peek("budget", {"tokens": 0})["remaining"] == 75


def test_reservation_does_not_reach_a_rule_set_defined_again(solo: Conn) -> None:
    define_budget(solo)
    decision = reserve(solo, 60)
    solo.one("SELECT rl_drop('budget')")
    define_budget(solo)
    solo.consume("budget", cost=70)
    with raises("42704"):
        cancel(solo, decision)
    assert remaining(solo) == 30


def test_context_reprices_each_rule_against_the_reserved_keys(solo: Conn) -> None:
    rules = [
        budget_rule(name="calls", key="{user}", cost=1),
        budget_rule(name="tokens", key="{user}", cost="$.usage.tokens"),
        budget_rule(name="dollars", key="{user}", cost="$.usage.tokens * $.price"),
    ]
    solo.define("budget", rules)
    decision = reserve(solo, context={"user": "a", "price": 0.5, "usage": {"tokens": 60}})
    with raises("22023", "tokens"):
        settle(solo, decision, context={"usage": {"replaces": "the whole object"}})

    query = "SELECT rl_settle(%s, %s)"
    result = solo.one(query, decision["reservation"], {"usage": {"tokens": 20}})
    assert result.keys() == {"status", "rules"}
    assert [(each["name"], each["key"], each["remaining"]) for each in result["rules"]] == [
        ("calls", "a", 99),
        ("tokens", "a", 80),
        ("dollars", "a", 90),
    ]


def test_key_in_the_settling_context_moves_nothing(solo: Conn) -> None:
    define_budget(solo, key="{model}", cost=[{"when": '$.model == "big"', "cost": 50}, {"cost": 5}])
    settle(solo, reserve(solo, context={"model": "big"}), context={"model": "small"})
    assert solo.rows("SELECT key, used FROM rate_limit.usage") == [("big", 5)]


def test_without_arguments_the_estimate_is_the_cost(solo: Conn) -> None:
    define_budget(solo)
    assert (settle(solo, reserve(solo, 60)), remaining(solo)) == ("settled", 40)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"cost": 25}, "cost"),
        ({"context": {"token": 25}}, "token"),
        ({"context": {"tokens": -1}}, "tokens"),
        ({"context": [25]}, "context"),
    ],
)
def test_bad_or_unread_argument_leaves_the_reservation_open(
    solo: Conn, arguments: dict[str, Any], named: str
) -> None:
    define_budget(solo, cost="$.tokens")
    decision = reserve(solo, context={"tokens": 60})
    with raises("22023", named):
        settle(solo, decision, **arguments)
    assert settle(solo, decision, context={"tokens": 25}) == "settled"
