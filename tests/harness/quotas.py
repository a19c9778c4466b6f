"""One customer's quota, in the rule "n" of the rule set "r"."""

from datetime import datetime, timedelta
from typing import Any

from .client import T0, Conn
from .rules import Json, rule

DAY = 86_400


def day(number: float) -> datetime:
    return T0 + timedelta(days=number)


class Customer:
    """Its limit comes from the context, and is `limit` unless a call says otherwise."""

    def __init__(self, conn: Conn, limit: Any = 10, key: int = 7) -> None:
        self.conn, self.limit, self.key = conn, limit, {"id": key}

    def define(
        self, counts: str = "commits", storage: str | None = None, **parameters: Any
    ) -> "Customer":
        """A monthly quota that keeps its history. A parameter of None is left out."""
        policy = {"algorithm": "quota", "limit": "$.limit", "period": "month", "keep": "1 year"}
        policy = {name: it for name, it in (policy | parameters).items() if it is not None}
        fields = {"storage": storage} if storage else {}
        self.conn.define("r", [rule(policy, key="{id}", counts=counts, **fields)])
        return self

    def on(self, conn: Conn) -> "Customer":
        return Customer(conn, self.limit, self.key["id"])

    def context(self, limit: Any = None) -> Json:
        return self.key | {"limit": self.limit if limit is None else limit}

    def consume(self, cost: Any, limit: Any = None) -> Any:
        return self.conn.consume("r", self.context(limit), cost)

    def charge(self, cost: Any, event: str | None = None, at: Any = None) -> Any:
        sql = "SELECT rl_charge('r', %s, %s, %s, %s::timestamptz)"
        return self.conn.one(sql, self.context(), cost, event, at)

    def reserve(self, cost: Any, limit: Any = None, ttl: str = "30 days") -> Any:
        sql = "SELECT rl_reserve('r', %s, %s, ttl => %s) ->> 'reservation'"
        return self.conn.one(sql, self.context(limit), cost, ttl)

    def settle(self, token: str, cost: Any) -> Any:
        return self.conn.one("SELECT rl_settle(%s, cost => %s)", token, cost)

    def cancel(self, token: str) -> Any:
        return self.conn.one("SELECT rl_cancel(%s)", token)

    def refund(self, cost: Any = 1, event: str | None = None) -> None:
        self.conn.one("SELECT rl_refund('r', %s, %s, id => %s)", self.context(), cost, event)

    def reset(self) -> None:
        self.conn.one("SELECT rl_reset('r', %s)", self.key)

    def top_up(self, amount: Any, payment: str | None = None, expires_at: Any = None) -> Any:
        sql = "SELECT rl_credit('r', %s, %s, 'n', %s, %s::timestamptz)"
        return self.conn.one(sql, self.key, amount, payment, expires_at)

    def revoke(self, payment: str) -> Any:
        return self.conn.one("SELECT rl_revoke_credit('r', %s, 'n', %s)", self.key, payment)

    def left(self, limit: Any = None) -> Any:
        return self.conn.peek("r", self.context(limit), 0)["rules"][0]["remaining"]

    def credit(self) -> Any:
        return self.conn.one("SELECT credit FROM rl_usage('r', %s)", self.key)

    def credits(self, columns: str = "id, amount, remaining") -> list[tuple[Any, ...]]:
        return self.conn.rows(f"SELECT {columns} FROM rl_credits('r', %s)", self.key)

    def bills(self) -> list[tuple[Any, ...]]:
        """The used, credit used and overage of each period."""
        return self.conn.rows(
            "SELECT used, credit_used, overage FROM rl_history('r', %s)", self.key
        )
