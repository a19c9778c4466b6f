"""The limiter for asyncio."""

import time
from datetime import datetime, timedelta
from typing import Any, ClassVar, Self

import psycopg

from ._client import Client
from ._decision import Decision
from ._denials import Denials
from ._errors import RateLimitExceeded, RateLimitUnavailable
from ._protocol import (
    UNAVAILABLE,
    Amount,
    encode_batch,
    encode_call,
    encode_context,
    encode_instant,
    to_decision,
)
from ._reservation import AsyncReservation, Duration, Reserving
from ._runtime import EventLoop, Runtime

DEFAULT_TTL = timedelta(minutes=15)

Connection = psycopg.AsyncConnection[Any]


class AsyncRateLimiter:
    """Decides on connections of its own, which it opens as needed, for each event loop.

    A call may take `timeout` seconds, connecting included. `allow_when_unavailable` allows calls
    while the database is down or slow; other errors are still raised. `schema` is the extension's,
    if that is not on the role's search_path. A `brief` decision has no `rules`, and is faster.
    """

    _RUNTIME: ClassVar[type[Runtime]] = EventLoop

    def __init__(
        self,
        conninfo: str = "",
        *,
        timeout: float = 1,
        allow_when_unavailable: bool = False,
        schema: str | None = None,
        brief: bool = True,
        max_connections: int = 4,
    ) -> None:
        self._client = Client(
            self._RUNTIME,
            conninfo,
            timeout=timeout,
            allow_when_unavailable=allow_when_unavailable,
            schema=schema,
            brief=brief,
            max_connections=max_connections,
        )
        self._statements = self._client.statements
        self._denials = Denials()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def consume(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        headers: bool = False,
        book: bool = False,
        transaction: Connection | None = None,
    ) -> Decision:
        """Charges the call if every rule allows it, and returns the decision either way.

        `headers` adds the HTTP headers. `book` lets a shaper allow the call for later; the caller
        must then wait for `retry_after`. With `transaction`, the call is part of that connection's
        transaction, whose rollback gives the charge back.
        """
        call = encode_call(rule_set, context, cost, headers, book)
        if transaction is not None:
            calls = [encode_batch([call])]
            [answer] = await self._client.fetch(self._statements.batch, calls, transaction)
            return to_decision(answer)

        now = time.monotonic()
        if (denial := self._denials.get(call, now)) is not None:
            return denial
        try:
            decision = to_decision(await self._client.submit(call))
        except RateLimitUnavailable as error:
            self._client.tolerate(error)
            return to_decision(UNAVAILABLE)
        if not decision.allowed:
            self._denials.add(call, decision, now)
        return decision

    async def enforce(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        transaction: Connection | None = None,
    ) -> Decision:
        """Like `consume` with headers, but a denial raises `RateLimitExceeded`."""
        decision = await self.consume(
            rule_set, context, cost=cost, headers=True, transaction=transaction
        )
        if not decision:
            raise RateLimitExceeded(decision)
        return decision

    async def peek(self, rule_set: str, context: object = None, *, cost: Amount = 1) -> Decision:
        """The decision that `consume` would make, with its rules and headers. Charges nothing."""
        values = [rule_set, encode_context(context), str(cost)]
        return to_decision(await self._client.fetch_or(UNAVAILABLE, self._statements.peek, values))

    async def charge(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        id: str | None = None,
        at: datetime | None = None,
        transaction: Connection | None = None,
    ) -> Decision:
        """Charges for work that is done, even past the limit. The debt denies later calls.

        Another charge with the same `id`, on the same keys within 35 days, charges nothing. `at` is
        when the work was done. An outage always raises, so that no charge is lost unseen.
        """
        values = [rule_set, encode_context(context), str(cost), id, encode_instant(at)]
        return to_decision(await self._client.fetch(self._statements.charge, values, transaction))

    async def reset(self, rule_set: str, context: object, *, rule: str | None = None) -> int:
        """Clears a key's usage and blocks, and returns how many. It needs a `manage` grant."""
        values = [rule_set, encode_context(context), rule]
        cleared: int = await self._client.fetch(self._statements.reset, values)
        self._denials.clear()
        return cleared

    async def usage(self, rule_set: str, context: object) -> list[dict[str, Any]]:
        """The rows of `rl_usage`: one for each rule whose key the context supplies."""
        values = [rule_set, encode_context(context)]
        rows: list[dict[str, Any]] = await self._client.fetch(self._statements.usage, values)
        return rows

    def reserve(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        id: str | None = None,
        ttl: Duration = DEFAULT_TTL,
    ) -> Reserving:
        """Charges an estimate, or raises `RateLimitExceeded`.

        Use it in `async with`, or await it for a reservation that outlives the caller.
        """
        return Reserving(AsyncReservation(self._client, ttl)._open(rule_set, context, cost, id))

    async def close(self) -> None:
        """Waits for the calls under way, and closes this event loop's connections."""
        await self._client.close()
