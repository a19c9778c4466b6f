"""Shorthands for calls and their decisions. Unless told, they use the rule set "r"."""

from datetime import datetime
from typing import Any

from .client import T0, Conn
from .rules import Json, rule


def define(conn: Conn, policy: Any, **fields: Any) -> None:
    conn.define("r", [rule(policy, **fields)])


def verdicts(conn: Conn, calls: int, context: Any = None) -> list[bool]:
    return [conn.consume("r", context)["allowed"] for _ in range(calls)]


def left(conn: Conn, context: Any = None, rule_set: str = "r") -> Any:
    return conn.peek(rule_set, context)["remaining"]


def flood(conn: Conn, rule_set: str, first: int, count: int) -> int:
    """Calls once for each of `count` values of `{id}`, in one statement; counts those allowed."""
    sql = """SELECT count(*) FILTER (WHERE rl_allow(%s, jsonb_build_object('id', id)))
             FROM generate_series(%s::int, %s::int) id"""
    return int(conn.one(sql, rule_set, first, first + count - 1))


def used(conn: Conn) -> dict[str, Any]:
    """What each key has used, leaving out the keys that have used nothing."""
    return dict(conn.rows("SELECT key, used FROM rate_limit.usage WHERE used > 0"))


def names(decision: Json) -> list[str]:
    return [entry["name"] for entry in decision["rules"]]


def pick(decision: Json, *keys: str) -> tuple[Any, ...]:
    return tuple(decision[key] for key in keys)


def seconds(instant: str) -> float:
    """A decision's instant, as seconds after T0."""
    return (datetime.fromisoformat(instant) - T0).total_seconds()
