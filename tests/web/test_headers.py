"""rl_headers: a decision as HTTP headers."""

from typing import Any

import pytest

from harness import T0, Conn, raises
from harness.postgrest import parse_policies
from harness.rules import per_minute

EPOCH = int(T0.timestamp())


def headers(conn: Conn, cost: float = 1) -> Any:
    return conn.one("SELECT rl_headers(rl_consume('api', '{}', %s::numeric))", cost)


def define_policy(conn: Conn, **policy: Any) -> None:
    conn.define("api", [{"name": "api", "key": "all", "policy": policy}])
    conn.at(0)


def test_allowed_then_denied(conn: Conn) -> None:
    conn.define("api", [per_minute(20, "all", "api")])
    conn.at(48)
    allowed = {
        "RateLimit-Policy": '"api";q=20;w=60',
        "RateLimit": '"api";r=4;t=12',
        "X-RateLimit-Limit": "20",
        "X-RateLimit-Remaining": "4",
        "X-RateLimit-Reset": str(EPOCH + 60),
    }
    assert headers(conn, 16) == allowed
    assert headers(conn, 5) == allowed | {"Retry-After": "12"}


def test_lists_have_an_item_for_each_enforced_rule(conn: Conn) -> None:
    rules = [
        per_minute(100, "all", "wide"),
        per_minute(1, "all", "trial", mode="shadow"),
        per_minute(5, "all", "narrow"),
    ]
    conn.define("api", rules)
    sent = headers(conn)
    assert sent["RateLimit-Policy"] == '"wide";q=100;w=60, "narrow";q=5;w=60'
    assert sent["RateLimit"] == '"wide";r=99;t=60, "narrow";r=4;t=60'
    assert (sent["X-RateLimit-Limit"], sent["X-RateLimit-Remaining"]) == ("5", "4")


def test_times_round_up(conn: Conn) -> None:
    define_policy(conn, algorithm="token_bucket", capacity=1, per=2)
    conn.at(0.25)
    headers(conn)
    conn.at(0.75)
    sent = headers(conn)
    assert (sent["Retry-After"], sent["RateLimit"]) == ("2", '"api";r=0;t=2')
    assert sent["X-RateLimit-Reset"] == str(EPOCH + 3)


def test_amounts_round_down_and_a_window_is_above_zero(conn: Conn) -> None:
    define_policy(conn, algorithm="fixed_window", limit=2.5, window="100ms")
    sent = headers(conn, 0.75)
    assert (sent["RateLimit-Policy"], sent["RateLimit"]) == ('"api";q=2;w=1', '"api";r=1;t=1')
    assert (sent["X-RateLimit-Limit"], sent["X-RateLimit-Remaining"]) == ("2", "1")


def test_never_has_no_time(conn: Conn) -> None:
    define_policy(conn, algorithm="quota", limit=1)
    headers(conn)
    assert headers(conn) == {
        "RateLimit-Policy": '"api";q=1',
        "RateLimit": '"api";r=0',
        "X-RateLimit-Limit": "1",
        "X-RateLimit-Remaining": "0",
    }


def test_cost_that_can_never_fit_has_no_retry_after(conn: Conn) -> None:
    define_policy(conn, algorithm="fixed_window", limit=10, window=60)
    assert "Retry-After" not in headers(conn, 11)


def test_largest_limit_is_still_a_structured_field_integer(conn: Conn) -> None:
    define_policy(conn, algorithm="fixed_window", limit=10**15 - 1, window=60)
    assert parse_policies(headers(conn)["RateLimit-Policy"]) == [
        ("api", {"q": 10**15 - 1, "w": 60})
    ]


@pytest.mark.parametrize(
    "rule",
    [
        per_minute(1, "all", when="$.never == true"),
        {"name": "free", "key": "all", "policy": {"algorithm": "unlimited"}},
    ],
)
def test_no_limit_no_headers(conn: Conn, rule: dict[str, Any]) -> None:
    conn.define("api", [rule])
    assert headers(conn) == {}


def test_detail_of_a_refusal_gives_the_headers_that_need_no_rules(conn: Conn) -> None:
    define_policy(conn, algorithm="fixed_window", limit=1, window=60)
    headers(conn)
    with raises("PT429") as refusal:
        conn.one("SELECT rl_enforce('api')")
    sent = conn.one("SELECT rl_headers(%s::jsonb)", refusal.value.diag.message_detail)
    assert (sent["Retry-After"], sent["X-RateLimit-Remaining"]) == ("60", "0")


@pytest.mark.parametrize(
    ("argument", "sqlstate"),
    [
        (None, "22004"),
        ("[]", "22023"),
        ("{}", "22023"),
        ('{"allowed": false, "limit": 1, "remaining": 0, "retry_after": "1\\r\\nX: y"}', "22023"),
    ],
)
def test_what_is_not_a_decision_is_an_error(
    conn: Conn, argument: str | None, sqlstate: str
) -> None:
    with raises(sqlstate):
        conn.one("SELECT rl_headers(%s::jsonb)", argument)
