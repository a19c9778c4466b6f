"""A bucket whose capacity and rate come from the context, as a customer changes plans."""

from decimal import Decimal
from typing import Any

import pytest

from harness import Conn

POLICIES = {
    "token_bucket": {"capacity": "$.limit", "per": 60},
    "leaky_bucket": {"capacity": "$.limit", "leak_rate": "$.limit", "per": 60},
    "gcra": {"burst": "$.limit", "interval": "$.interval"},
}
LARGE, SMALL = {"limit": 10_000, "interval": 0.006}, {"limit": 10, "interval": 6}


@pytest.fixture(params=POLICIES, autouse=True)
def plans(solo: Conn, request: pytest.FixtureRequest) -> None:
    policy = {"algorithm": request.param, **POLICIES[request.param]}
    solo.define("plans", [{"name": "plan", "key": "all", "policy": policy}])


def left_on(conn: Conn, plan: Any) -> Any:
    return conn.peek("plans", plan, 0)["remaining"]


@pytest.mark.parametrize("function", ["rl_consume", "rl_peek", "rl_reserve", "rl_wait"])
def test_a_downgrade_waits_only_as_long_as_the_old_rate_takes(solo: Conn, function: str) -> None:
    solo.consume("plans", LARGE, 5000)
    wait = solo.one(f"SELECT ({function}('plans', %s) -> 'retry_after')::numeric", SMALL)
    assert wait == Decimal("29.946")
    solo.at(29.946)
    assert solo.allow("plans", SMALL)
    assert solo.consume("plans", SMALL)["retry_after"] == 6


@pytest.mark.parametrize(
    "function", ["rl_consume", "rl_allow", "rl_peek", "rl_reserve", "rl_charge", "rl_refund"]
)
def test_a_call_that_finds_the_level_above_its_capacity_slows_nothing(
    solo: Conn, function: str
) -> None:
    solo.consume("plans", LARGE, 9990)
    solo.execute(f"SELECT {function}('plans', %s::jsonb)", ['{"limit": 10, "interval": 6}'])
    solo.at(120)
    assert left_on(solo, LARGE) == 10_000


def test_a_denied_call_speeds_a_bucket_up(solo: Conn) -> None:
    solo.one("SELECT rl_charge('plans', %s, 20000)", SMALL)
    assert not solo.allow("plans", LARGE)
    solo.at(120)
    assert left_on(solo, SMALL) == 10


def test_a_rolled_back_reset_leaves_no_high_level_at_a_low_rate(solo: Conn) -> None:
    solo.consume("plans", LARGE, 9990)
    with solo.transaction(force_rollback=True):
        solo.one("SELECT rl_reset('plans', %s, 'plan')", SMALL)
        assert solo.allow("plans", SMALL)
    solo.at(120)
    assert left_on(solo, LARGE) == 10_000
