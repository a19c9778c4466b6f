"""What decisions, their headers and rl_reset tell of a counter, on every algorithm."""

from typing import Any

import pytest

from harness import T0, Conn
from harness.budgets import (
    BUCKETS,
    HOUR,
    PARAMETERS,
    budget_rule,
    define_budget,
    every_algorithm,
    refundable_algorithms,
    reserve,
)

ENTRY_POINTS = {
    "rl_headers": "SELECT rl_headers(rl_consume('budget', '{}', %s::numeric))",
    "rl_batch": """SELECT rl_batch(jsonb_build_array(jsonb_build_object(
        'rule_set', 'budget', 'cost', %s::numeric, 'headers', true))) -> 0 -> 'headers'""",
    "rl_enforce_request": "SELECT pg_temp.request_headers(%s::numeric)",
}


@pytest.fixture(params=ENTRY_POINTS)
def headers(solo: Conn, request: pytest.FixtureRequest) -> str:
    """A query that makes a call of some cost, and gives its headers."""
    solo.execute("""
        CREATE FUNCTION pg_temp.request_headers(cost numeric) RETURNS jsonb LANGUAGE plpgsql AS $$
        DECLARE detail text;
        BEGIN
            PERFORM rl_enforce_request('budget', cost => cost);
            RETURN (SELECT coalesce(jsonb_object_agg(key, value), '{}')
                    FROM jsonb_array_elements(current_setting('response.headers')::jsonb)
                             AS headers (header),
                         jsonb_each(header));
        EXCEPTION WHEN SQLSTATE 'PGRST' THEN
            GET STACKED DIAGNOSTICS detail = PG_EXCEPTION_DETAIL;
            RETURN detail::jsonb -> 'headers';
        END $$""")
    return ENTRY_POINTS[request.param]


@refundable_algorithms
def test_the_rule_with_the_fewest_calls_left_speaks(solo: Conn, algorithm: str) -> None:
    burst = budget_rule(
        name="burst", policy={"algorithm": "fixed_window", "limit": 3, "window": 10}
    )
    solo.define("budget", [burst, budget_rule(algorithm)])
    solo.at(0)
    solo.execute("SELECT rl_charge('budget', '{}', 90), rl_reset('budget', '{}', 'burst')")
    decisions = [solo.consume("budget") for _ in range(3)]
    assert [(it["limit"], it["remaining"]) for it in decisions] == [(3, 2), (3, 1), (3, 0)]


def test_calls_left_are_counted_at_each_rules_own_cost(solo: Conn) -> None:
    few = {"algorithm": "quota", "limit": 5}
    solo.define("budget", [budget_rule(name="calls", policy=few, cost=1), budget_rule(cost=30)])
    assert solo.consume("budget")["remaining"] == 70


@every_algorithm
def test_used_is_above_the_limit_in_debt(solo: Conn, algorithm: str) -> None:
    define_budget(solo, algorithm)
    token = reserve(solo, 40)["reservation"]
    assert solo.peek("budget")["rules"][0]["used"] == 40
    [settled] = solo.one("SELECT rl_settle(%s, cost => 130)", token)["rules"]
    assert (settled["used"], settled["remaining"]) == (130, 0)


@pytest.mark.parametrize("algorithm", BUCKETS)
def test_t_is_the_time_until_a_bucket_has_more(solo: Conn, algorithm: str, headers: str) -> None:
    define_budget(solo, algorithm)
    assert solo.one(headers, 100)["RateLimit"] == '"spend";r=0;t=36'
    for cost, retry_after in [(1, "36"), (5, "180")]:
        sent = solo.one(headers, cost)
        assert (sent["RateLimit"], sent["Retry-After"]) == ('"spend";r=0;t=36', retry_after)


def test_t_is_the_time_until_a_logs_oldest_call_expires(solo: Conn, headers: str) -> None:
    define_budget(solo, "sliding_window")
    solo.one(headers, 1)
    solo.at(600)
    assert solo.one(headers, 1)["RateLimit"] == '"spend";r=98;t=3000'


@refundable_algorithms
def test_reset_is_never_before_the_retry(solo: Conn, algorithm: str, headers: str) -> None:
    second = budget_rule(
        name="second", policy={"algorithm": "fixed_window", "limit": 100, "window": 1}
    )
    solo.define("budget", [second, budget_rule(algorithm)])
    solo.at(0.5)
    solo.one(headers, 100)
    sent = solo.one(headers, 100)
    assert int(sent["Retry-After"]) >= HOUR - 1
    assert int(sent["X-RateLimit-Reset"]) >= T0.timestamp() + int(sent["Retry-After"])


@every_algorithm
def test_a_limit_below_one_is_left_out(solo: Conn, algorithm: str, headers: str) -> None:
    size = ({"limit", "capacity", "burst"} & PARAMETERS[algorithm].keys()).pop()
    policy: Any = {"algorithm": algorithm, **PARAMETERS[algorithm], size: 0.9}
    define_budget(solo, policy=policy)
    assert solo.one(headers, 0.1) == {}
    assert solo.one(headers, 0.9).keys() == {"Retry-After"}


@every_algorithm
def test_reset_counts_what_it_clears(solo: Conn, algorithm: str) -> None:
    solo.define(
        "budget", [budget_rule(algorithm, key="{id}"), budget_rule(name="other", key="{id}")]
    )
    solo.consume("budget", {"id": 1})
    solo.one("SELECT rl_block('budget', %s, '1 hour', 'spend')", {"id": 1})
    cleared = [solo.one("SELECT rl_reset('budget', %s)", {"id": id}) for id in (2, 1, 1)]
    assert cleared == [0, 3, 0]
