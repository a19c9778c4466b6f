"""Policies that all allow 100 an hour, and shorthands for the budget functions."""

from typing import Any

import pytest

from .client import Conn
from .rules import Json

HOUR = 3600
WINDOWS: dict[str, Json] = {
    "fixed_window": {"limit": 100, "window": HOUR},
    "sliding_window": {"limit": 100, "window": HOUR},
    "sliding_window_counter": {"limit": 100, "window": HOUR},
    "quota": {"limit": 100, "period": "1 hour"},
}
BUCKETS: dict[str, Json] = {
    "token_bucket": {"capacity": 100, "per": HOUR},
    "leaky_bucket": {"capacity": 100, "leak_rate": 100, "per": HOUR},
    "gcra": {"burst": 100, "interval": HOUR // 100},
}
SHAPER = "shaping_leaky_bucket"
PARAMETERS = WINDOWS | BUCKETS | {SHAPER: {"capacity": 100, "leak_rate": 100, "per": HOUR}}

every_algorithm = pytest.mark.parametrize("algorithm", PARAMETERS)
refundable_algorithms = pytest.mark.parametrize("algorithm", WINDOWS | BUCKETS)


def budget_rule(algorithm: str = "fixed_window", **fields: Any) -> Json:
    policy = {"algorithm": algorithm, **PARAMETERS[algorithm]}
    return {"name": "spend", "key": "all", "policy": policy, **fields}


def define_budget(conn: Conn, algorithm: str = "fixed_window", **fields: Any) -> None:
    """Defines the rule set `budget`."""
    conn.define("budget", [budget_rule(algorithm, **fields)])


def remaining(conn: Conn, context: Any = None) -> Any:
    return conn.peek("budget", context, 0)["remaining"]


def reserve(
    conn: Conn, cost: float = 1, context: Any = None, id: str | None = None, ttl: str = "1 day"
) -> Any:
    query = "SELECT rl_reserve('budget', %s, %s::numeric, id => %s, ttl => %s)"
    return conn.one(query, context or {}, cost, id, ttl)


def settle(conn: Conn, decision: Any, cost: float | None = None, context: Any = None) -> Any:
    """Returns the status."""
    query = "SELECT rl_settle(%s, %s, %s::numeric) ->> 'status'"
    return conn.one(query, decision["reservation"], context or {}, cost)


def cancel(conn: Conn, decision: Any) -> Any:
    """Returns the status."""
    return conn.one("SELECT rl_cancel(%s) ->> 'status'", decision["reservation"])
