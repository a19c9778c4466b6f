"""rl_charge and its debt, rl_refund, and exact money."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

import pytest

from harness import T0, Conn, Database, raises
from harness.budgets import (
    BUCKETS,
    HOUR,
    SHAPER,
    budget_rule,
    define_budget,
    every_algorithm,
    refundable_algorithms,
    remaining,
)


def charge(conn: Conn, cost: float) -> Any:
    return conn.one("SELECT rl_charge('budget', '{}', %s::numeric)", cost)


def refund(conn: Conn, cost: float, rule_name: str | None = None) -> None:
    conn.one("SELECT rl_refund('budget', '{}', %s::numeric, rule => %s)", cost, rule_name)


@every_algorithm
def test_charge_passes_the_limit_and_debt_denies_even_cost_zero(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    decision = charge(solo, 150)
    assert (decision["allowed"], decision["remaining"]) == (True, 0)
    assert charge(solo, 50)["allowed"]
    assert solo.one("SELECT used FROM rate_limit.usage") == 200
    for cost in (0, 1):
        assert solo.consume("budget", cost=cost)["reason"] == "limit"


@pytest.mark.parametrize(
    ("algorithm", "seconds"),
    [
        ("fixed_window", HOUR),
        ("sliding_window", HOUR),
        ("quota", HOUR),
        ("sliding_window_counter", HOUR * 1.75),
        *((bucket, HOUR * 1.5) for bucket in [*BUCKETS, SHAPER]),
    ],
)
def test_debt_is_worked_off_or_ends_with_the_window(
    solo: Conn, algorithm: str, seconds: float
) -> None:
    define_budget(solo, algorithm)
    charge(solo, 200)
    denial = solo.consume("budget", cost=50)
    assert denial["available_at"] == (T0 + timedelta(seconds=seconds)).isoformat()
    solo.at(seconds - 0.000001)
    assert not solo.consume("budget", cost=50)["allowed"]
    solo.at(seconds)
    assert solo.consume("budget", cost=50)["allowed"]


@pytest.mark.parametrize(("counts", "left"), [("commits", 100), ("attempts", 0)])
def test_charge_follows_counts(solo: Conn, counts: str, left: int) -> None:
    define_budget(solo, counts=counts)
    with solo.transaction(force_rollback=True):
        charge(solo, 150)
    assert remaining(solo) == left


def test_charge_reaches_every_rule_even_under_a_block(solo: Conn) -> None:
    solo.define("budget", [budget_rule(name="blocked"), budget_rule("gcra", name="open")])
    solo.one("SELECT rl_block('budget', '{}', '1 min', 'blocked')")
    charge(solo, 30)
    solo.at(72)
    assert [each["remaining"] for each in solo.peek("budget")["rules"]] == [70, 72]


@pytest.mark.parametrize("algorithm", ["fixed_window", "token_bucket"])
def test_enormous_debt_never_wraps_into_an_allowance(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    charge(solo, 10**15 - 1)
    with raises("54000", "debt"):
        solo.one("SELECT count(rl_charge('budget', '{}', 1e15 - 1)) FROM generate_series(1, 20000)")
    assert solo.consume("budget")["reason"] == "limit"


def test_a_million_millionths_spend_exactly_one(solo: Conn) -> None:
    define_budget(solo, policy={"algorithm": "quota", "limit": 1, "period": "1 month"})
    allowed = solo.one("""
        SELECT count(*) FILTER (WHERE rl_allow('budget', '{}', 0.000001))
        FROM generate_series(1, 1000001)""")
    assert allowed == 1_000_000
    assert solo.rows("SELECT used, remaining FROM rate_limit.usage") == [(1, 0)]


def test_cost_finer_than_a_millionth_rounds_up(solo: Conn) -> None:
    define_budget(solo)
    solo.one("SELECT rl_charge('budget', '{}', 0.1), rl_charge('budget', '{}', 0.2000000001)")
    assert solo.one("SELECT used FROM rate_limit.usage") == Decimal("0.300001")


@refundable_algorithms
def test_refund_gives_back_but_never_beyond_the_limit(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    solo.consume("budget", cost=60)
    refund(solo, 25)
    assert remaining(solo) == 65
    refund(solo, 500)
    assert [solo.allow("budget", cost=100), solo.allow("budget")] == [True, False]


@refundable_algorithms
def test_refund_on_a_new_key_banks_nothing(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    refund(solo, 50)
    assert [solo.allow("budget", cost=50) for _ in range(3)] == [True, True, False]


@refundable_algorithms
def test_refund_pays_off_debt_first(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    charge(solo, 150)
    refund(solo, 60)
    assert remaining(solo) == 10


def test_shaper_slots_are_not_refunded(solo: Conn) -> None:
    define_budget(solo, SHAPER)
    solo.consume("budget", cost=60)
    refund(solo, 60)
    assert remaining(solo) == 40


def test_refund_takes_the_newest_charges(solo: Conn) -> None:
    define_budget(solo, "sliding_window")
    solo.consume("budget", cost=40)
    solo.at(HOUR / 2)
    solo.consume("budget", cost=30)
    refund(solo, 35)
    assert remaining(solo) == 65
    solo.at(HOUR)
    assert remaining(solo) == 100


@refundable_algorithms
@pytest.mark.parametrize(
    ("counts", "end", "during", "after"),
    [
        ("commits", "COMMIT", 40, 65),
        ("commits", "ROLLBACK", 40, 40),
        ("attempts", "ROLLBACK", 65, 65),
    ],
)
def test_refund_follows_counts(
    solo_db: Database, solo: Conn, algorithm: str, counts: str, end: str, during: int, after: int
) -> None:
    define_budget(solo, algorithm, counts=counts)
    other = solo_db.connect()
    solo.consume("budget", cost=60)
    solo.execute("BEGIN")
    refund(solo, 25)
    assert (remaining(solo), remaining(other)) == (65, during)
    solo.execute(end)
    assert remaining(other) == after


def test_refund_of_one_rule_at_that_rules_cost(solo: Conn) -> None:
    solo.define("budget", [budget_rule(name="calls", cost=10), budget_rule(name="tokens")])
    for _ in range(2):
        solo.consume("budget", cost=30)
    refund(solo, 5, "tokens")
    refund(solo, 1)
    assert [each["remaining"] for each in solo.peek("budget")["rules"]] == [90, 46]


def test_plain_grant_may_charge_but_only_manage_may_refund(conn: Conn) -> None:
    define_budget(conn)
    conn.execute("CREATE ROLE app; SELECT rl_grant('budget', 'app'); SET ROLE app")
    charge(conn, 30)
    with raises("42501"):
        refund(conn, 10)
    conn.execute("RESET ROLE; SELECT rl_grant('budget', 'app', manage => true); SET ROLE app")
    refund(conn, 10)
    assert remaining(conn) == 80


@pytest.mark.parametrize(
    ("call", "sqlstate"),
    [
        ("rl_charge('budget', '{}', -1)", "22023"),
        ("rl_charge('budget', '{}', 'NaN')", "22023"),
        ("rl_charge('budget', '{}', 1e16)", "54000"),
        ("rl_charge('budget', '{}', NULL)", "22004"),
        ("rl_refund('budget', '{}', -1)", "22023"),
        ("rl_refund('budget', '{}', NULL)", "22004"),
        ("rl_refund('budget', '{}', 1, 'typo')", "42704"),
    ],
)
def test_bad_arguments(solo: Conn, call: str, sqlstate: str) -> None:
    define_budget(solo)
    with raises(sqlstate):
        solo.one(f"SELECT {call}")
