"""A rule set "api" with a rule for each user, one for each address and a global one."""

from datetime import datetime, timedelta
from typing import Any

from .client import T0, Conn
from .rules import Json, fixed, rule

USER = rule(fixed(10), name="user", key="{user.id}")
IP = rule(fixed(100), name="ip", key="{ip|ip}")
GLOBAL = rule(fixed(1000), name="global", key="global")
ANN: Json = {"user": {"id": 7}}
OFFICE: Json = {"ip": "192.0.2.0/24"}
CALL: Json = {**ANN, "ip": "192.0.2.1"}
USUAL = {"user": 10, "ip": 100, "global": 1000}


def define_api(conn: Conn) -> None:
    conn.define("api", [USER, IP, GLOBAL])


def after(seconds: float) -> datetime:
    return T0 + timedelta(seconds=seconds)


def put(conn: Conn, function: str, match: Any, rule_set: str = "api", **named: Any) -> Any:
    """Calls `rl_<function>`."""
    casts = {"factor": "::numeric", "to_limit": "::numeric"}
    more = "".join(f", {name} => %s{casts.get(name, '')}" for name in named)
    return conn.one(f"SELECT rl_{function}(%s, %s::jsonb{more})", rule_set, match, *named.values())


def limits(conn: Conn, context: Json = CALL, rule_set: str = "api") -> Any:
    """The limit of each rule that applies, or "banned"."""
    decision = conn.peek(rule_set, context)
    if decision["reason"] == "banned":
        return "banned"
    return {entry["name"]: entry["limit"] for entry in decision["rules"]}


def rows(conn: Conn) -> list[tuple[Any, ...]]:
    return conn.rows("SELECT rule_set, kind, rule FROM rate_limit.overrides ORDER BY 1, 2, 3")
