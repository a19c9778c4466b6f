"""Windows from the first call, the shaper's burst, and quotas with no limit."""

import json

import pytest

from harness import Conn, raises
from harness.calls import define, left, pick, seconds
from harness.rules import Json, fixed, quota, rule, shaper

FIRST_CALL = fixed(2) | {"start": "first_call"}


@pytest.mark.parametrize("function", ["rl_allow('r')", "(rl_consume('r') -> 'allowed')::bool"])
def test_a_window_starts_at_the_first_charge_after_the_last(conn: Conn, function: str) -> None:
    define(conn, FIRST_CALL)
    answers = []
    for now in (50, 70, 109, 200, 259, 259.5, 260):
        conn.at(now)
        answers.append((conn.one(f"SELECT {function}"), seconds(conn.peek("r")["reset_at"])))
    first, second = [(True, 110), (True, 110), (False, 110)], [(True, 260), (True, 260)]
    assert answers == [*first, *second, (False, 260), (True, 320)]


def test_only_a_charge_that_stays_starts_a_window(conn: Conn) -> None:
    define(conn, FIRST_CALL)
    conn.consume("r", cost=0)
    conn.consume("r", cost=3)
    with conn.transaction(force_rollback=True):
        conn.consume("r")
    conn.at(30)
    assert seconds(conn.consume("r")["reset_at"]) == 90
    conn.at(40)
    conn.one("SELECT rl_reset('r', '{}', 'n')")
    assert seconds(conn.consume("r")["reset_at"]) == 100


def test_a_burst_starts_at_once_and_the_rest_is_paced(conn: Conn) -> None:
    define(conn, shaper(1, burst=3, capacity=5))
    waits = [pick(conn.consume("r"), "allowed", "retry_after") for _ in range(6)]
    assert waits == [(True, 0), (True, 0), (True, 0), (True, 1), (True, 2), (False, 1)]
    conn.at(4)
    assert [conn.allow("r") for _ in range(3)] == [True, True, False]
    conn.at(100)
    assert conn.consume("r", cost=5)["retry_after"] == 0


def test_an_unlimited_quota_counts_and_never_denies(conn: Conn) -> None:
    define(conn, quota("$.limit"))
    decision = conn.consume("r", {"limit": "unlimited"}, 10**9)
    assert pick(decision, "allowed", "limit", "remaining") == (True, None, None)
    assert conn.rows('SELECT "limit", used FROM rate_limit.usage') == [(None, 10**9)]
    assert left(conn, {"limit": 10**9 + 5}) == 5
    define(conn, quota("unlimited"))
    assert conn.allow("r", cost=10**12)


@pytest.mark.parametrize(
    ("policy", "field"),
    [
        (fixed("unlimited"), "limit"),
        (fixed(1) | {"start": "now"}, "start"),
        (shaper(1, burst=-1), "burst"),
        (quota(1) | {"keep": "1 year"}, "keep"),
        (quota(1) | {"period": "day", "keep": "-1 month"}, "keep"),
        ({"algorithm": "concurrency", "limit": 1, "held_by": "session"}, "held_by"),
    ],
)
def test_bad_options_are_refused(conn: Conn, policy: Json, field: str) -> None:
    with raises("22023", field):
        define(conn, policy)


def test_dry_runs_know_the_options(conn: Conn) -> None:
    policies = [FIRST_CALL, shaper(1, burst=3), quota("unlimited")]
    conn.define("r", [rule(policy, name=str(n)) for n, policy in enumerate(policies)])
    window, queue, total = (it["parameters"] for it in conn.one("SELECT rl_explain('r', '{}')"))
    assert (window["start"], queue["burst"], total["limit"]) == ("first_call", 3, "unlimited")
    rules = [rule(FIRST_CALL), rule({"algorithm": "concurrency", "limit": 1}, name="slots")]
    calls = "SELECT to_timestamp(at), '{}'::jsonb FROM unnest(ARRAY[50, 55, 70, 110]) at"
    rows = conn.rows("SELECT failed_rule FROM rl_simulate(%s::jsonb, %s)", json.dumps(rules), calls)
    assert rows == [(None,), (None,), ("n",), (None,)]
