"""Databases, and connections with shorthands for the extension's functions."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg.rows import TupleRow
from psycopg.types.json import Jsonb

if TYPE_CHECKING:
    from .server import Server

#: Where frozen clocks start. It is in the future because cleanup follows the real clock.
T0 = datetime(2040, 1, 1, tzinfo=UTC)
#: A server setting that freezes every connection's clock.
FROZEN = {"rate_limit.now": T0.isoformat()}

Cost = int | float | Decimal | str


class Conn(psycopg.Connection[TupleRow]):
    """Dicts and lists are sent as jsonb. So is a string given as rules or as a context."""

    def rows(self, sql: str, *params: Any) -> list[TupleRow]:
        """The rows of a statement; none if it is not a query."""
        values = [Jsonb(value) if isinstance(value, dict | list) else value for value in params]
        cursor = self.execute(sql, values or None)
        return cursor.fetchall() if cursor.description is not None else []

    def one(self, sql: str, *params: Any) -> Any:
        """The first value of the first row, or None without one."""
        rows = self.rows(sql, *params)
        return rows[0][0] if rows else None

    def define(self, rule_set: str, rules: Any) -> None:
        self.one("SELECT rl_define(%s, %s::jsonb)", rule_set, rules)

    def consume(self, rule_set: str, context: Any = None, cost: Cost = 1) -> Any:
        return self._decide("rl_consume", rule_set, context, cost)

    def peek(self, rule_set: str, context: Any = None, cost: Cost = 1) -> Any:
        return self._decide("rl_peek", rule_set, context, cost)

    def allow(self, rule_set: str, context: Any = None, cost: Cost = 1) -> Any:
        return self._decide("rl_allow", rule_set, context, cost)

    def at(self, when: float | datetime | str) -> None:
        """Freezes this connection's clock at an instant, or at so many seconds after T0."""
        instant = when if isinstance(when, datetime | str) else T0 + timedelta(seconds=when)
        self.one("SELECT set_config('rate_limit.now', %s, false)", str(instant))

    def _decide(self, function: str, rule_set: str, context: Any, cost: Cost) -> Any:
        sql = f"SELECT {function}(%s, %s::jsonb, %s::numeric)"
        return self.one(sql, rule_set, {} if context is None else context, cost)


class Database:
    def __init__(self, server: Server, name: str) -> None:
        self.server = server
        self.name = name
        self._connections: list[Conn] = []

    @property
    def dsn(self) -> str:
        return self.url()

    def url(self, user: str = "postgres") -> str:
        return f"postgresql://{user}@127.0.0.1:{self.server.port}/{self.name}"

    def connect(self, user: str = "postgres", **options: Any) -> Conn:
        """An autocommit connection, closed with the database. Options go to psycopg."""
        conn = Conn.connect(self.dsn, user=user, **{"autocommit": True, **options})
        self._connections.append(conn)
        return conn

    def run(self, program: str, *args: str, stdin: str | None = None) -> str:
        """Runs a client such as psql, pg_dump or pgbench on this database; returns its output."""
        return self.server.run(program, *args, stdin=stdin, database=self.name)

    def create_extension(self) -> Database:
        with self.connect() as conn:
            conn.execute("CREATE EXTENSION rate_limit")
        return self

    def freeze(self) -> Database:
        """Starts the clock of every later connection at T0."""
        with self.connect() as conn:
            conn.execute(f"ALTER DATABASE {self.name} SET rate_limit.now = '{T0}'")
        return self

    def close(self) -> None:
        while self._connections:
            self._connections.pop().close()

    def drop(self) -> None:
        self.close()
        with self.server.database("postgres").connect() as admin:
            admin.execute(f'DROP DATABASE IF EXISTS "{self.name}" WITH (FORCE)')
