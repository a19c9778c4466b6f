"""rl_charge and its debt, rl_refund, and exact money."""

from datetime import timedelta
from decimal import Decimal
from typing import Any

import pytest

from budgets.support import (
    BUCKETS,
    HOUR,
    SHAPER,
    define_budget,
    every_algorithm,
    refundable_algorithms,
    remaining,
    rule,
)
from harness import T0, Conn, Database, raises


def charge(conn: Conn, cost: float) -> Any:
    return conn.one("SELECT rl_charge('budget', '{}', %s::numeric)", cost)


def refund(conn: Conn, cost: float, rule_name: str | None = None) -> None:
    conn.one("SELECT rl_refund('budget', '{}', %s::numeric, rule => %s)", cost, rule_name)


@every_algorithm
def test_charge_passes_the_limit_and_debt_denies_even_cost_zero(conn: Conn, algorithm: str) -> None:
    define_budget(conn, algorithm)
    decision = charge(conn, 150)
    assert (decision["allowed"], decision["remaining"]) == (True, 0)
    assert charge(conn, 50)["allowed"]
    assert conn.one("SELECT used FROM rate_limit.usage") == 200
    for cost in (0, 1):
        assert conn.consume("budget", cost=cost)["reason"] == "limit"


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
    conn: Conn, algorithm: str, seconds: float
) -> None:
    define_budget(conn, algorithm)
    charge(conn, 200)
    denial = conn.consume("budget", cost=50)
    assert denial["available_at"] == (T0 + timedelta(seconds=seconds)).isoformat()
    conn.at(seconds - 0.000001)
    assert not conn.consume("budget", cost=50)["allowed"]
    conn.at(seconds)
    assert conn.consume("budget", cost=50)["allowed"]


@pytest.mark.parametrize(("counts", "left"), [("commits", 100), ("attempts", 0)])
def test_charge_follows_counts(conn: Conn, counts: str, left: int) -> None:
    define_budget(conn, counts=counts)
    with conn.transaction(force_rollback=True):
        charge(conn, 150)
    assert remaining(conn) == left


def test_charge_reaches_every_rule_even_under_a_block(conn: Conn) -> None:
    conn.define("budget", [rule(name="blocked"), rule("gcra", name="open")])
    conn.at(0)
    conn.one("SELECT rl_block('budget', '{}', '1 min', 'blocked')")
    charge(conn, 30)
    conn.at(72)
    assert [each["remaining"] for each in conn.peek("budget")["rules"]] == [70, 72]


@pytest.mark.parametrize("algorithm", ["fixed_window", "token_bucket"])
def test_enormous_debt_never_wraps_into_an_allowance(conn: Conn, algorithm: str) -> None:
    define_budget(conn, algorithm)
    charge(conn, 10**15 - 1)
    with raises("54000", "debt"):
        conn.one("SELECT count(rl_charge('budget', '{}', 1e15 - 1)) FROM generate_series(1, 20000)")
    assert conn.consume("budget")["reason"] == "limit"


def test_a_million_millionths_spend_exactly_one(conn: Conn) -> None:
    define_budget(conn, policy={"algorithm": "quota", "limit": 1, "period": "1 month"})
    allowed = conn.one("""
        SELECT count(*) FILTER (WHERE rl_allow('budget', '{}', 0.000001))
        FROM generate_series(1, 1000001)""")
    assert allowed == 1_000_000
    assert conn.rows("SELECT used, remaining FROM rate_limit.usage") == [(1, 0)]


def test_cost_finer_than_a_millionth_rounds_up(conn: Conn) -> None:
    define_budget(conn)
    conn.one("SELECT rl_charge('budget', '{}', 0.1), rl_charge('budget', '{}', 0.2000000001)")
    assert conn.one("SELECT used FROM rate_limit.usage") == Decimal("0.300001")


@refundable_algorithms
def test_refund_gives_back_but_never_beyond_the_limit(conn: Conn, algorithm: str) -> None:
    define_budget(conn, algorithm)
    conn.consume("budget", cost=60)
    refund(conn, 25)
    assert remaining(conn) == 65
    refund(conn, 500)
    assert [conn.allow("budget", cost=100), conn.allow("budget")] == [True, False]


@refundable_algorithms
def test_refund_on_a_new_key_banks_nothing(conn: Conn, algorithm: str) -> None:
    define_budget(conn, algorithm)
    refund(conn, 50)
    assert [conn.allow("budget", cost=50) for _ in range(3)] == [True, True, False]


@refundable_algorithms
def test_refund_pays_off_debt_first(conn: Conn, algorithm: str) -> None:
    define_budget(conn, algorithm)
    charge(conn, 150)
    refund(conn, 60)
    assert remaining(conn) == 10


def test_shaper_slots_are_not_refunded(conn: Conn) -> None:
    define_budget(conn, SHAPER)
    conn.consume("budget", cost=60)
    refund(conn, 60)
    assert remaining(conn) == 40


def test_refund_takes_the_newest_charges(conn: Conn) -> None:
    define_budget(conn, "sliding_window")
    conn.consume("budget", cost=40)
    conn.at(HOUR / 2)
    conn.consume("budget", cost=30)
    refund(conn, 35)
    assert remaining(conn) == 65
    conn.at(HOUR)
    assert remaining(conn) == 100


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
    db: Database, conn: Conn, algorithm: str, counts: str, end: str, during: int, after: int
) -> None:
    define_budget(conn, algorithm, counts=counts)
    other = db.connect()
    other.at(0)
    conn.consume("budget", cost=60)
    conn.execute("BEGIN")
    refund(conn, 25)
    assert (remaining(conn), remaining(other)) == (65, during)
    conn.execute(end)
    assert remaining(other) == after


def test_refund_of_one_rule_at_that_rules_cost(conn: Conn) -> None:
    conn.define("budget", [rule(name="calls", cost=10), rule(name="tokens")])
    conn.at(0)
    for _ in range(2):
        conn.consume("budget", cost=30)
    refund(conn, 5, "tokens")
    refund(conn, 1)
    assert [each["remaining"] for each in conn.peek("budget")["rules"]] == [90, 46]


def test_plain_grant_may_charge_but_only_manage_may_refund(fresh: Conn) -> None:
    define_budget(fresh)
    fresh.execute("CREATE ROLE app; SELECT rl_grant('budget', 'app'); SET ROLE app")
    charge(fresh, 30)
    with raises("42501"):
        refund(fresh, 10)
    fresh.execute("RESET ROLE; SELECT rl_grant('budget', 'app', manage => true); SET ROLE app")
    refund(fresh, 10)
    assert remaining(fresh) == 80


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
def test_bad_arguments(conn: Conn, call: str, sqlstate: str) -> None:
    define_budget(conn)
    with raises(sqlstate):
        conn.one(f"SELECT {call}")
