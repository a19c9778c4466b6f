"""The limiter for asyncio."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import Any, Self

from ._batcher import Batcher
from ._database import Connection, Database, fetch_json
from ._decision import Decision
from ._denials import Denials
from ._errors import RateLimitExceeded, RateLimitUnavailable
from ._protocol import Amount, Statements, encode_call, encode_context, to_decision

logger = logging.getLogger("pg_rate_limit")

DEFAULT_TTL = timedelta(minutes=15)
_LOG_INTERVAL = 1

_Query = Callable[[str, Sequence[object]], Awaitable[Any]]


class AsyncReservation:
    """An estimate that has been charged. `AsyncRateLimiter.reserve` makes it."""

    def __init__(self, answer: dict[str, Any], query: _Query, statements: Statements) -> None:
        self.decision = to_decision(answer)
        self._token: str | None = answer.get("reservation")
        self._query = query
        self._statements = statements
        self._open = self._token is not None

    async def settle(self, context: object = None, *, cost: Amount | None = None) -> str | None:
        """Replaces the estimate. Returns the status, or None if an outage was allowed to pass."""
        # Once settling has been tried the work is done, so even a failure must not make it free.
        self._open = False
        if self._token is None:
            return None
        values = [self._token, encode_context(context), None if cost is None else str(cost)]
        settlement = await self._query(self._statements.settle, values)
        return None if settlement is None else str(settlement["status"])

    async def _close(self, *, failed: bool) -> None:
        """Raises nothing, so that the outcome of the work is what the caller sees."""
        try:
            if self._open and failed:
                await self._query(self._statements.cancel, [self._token])
            elif self._open:
                await self.settle()
        except Exception:
            logger.exception("could not close a reservation, so its estimate stands")


class AsyncRateLimiter:
    """Decides on connections of its own, which it opens as needed. For one event loop.

    A call may take `timeout` seconds, connecting included. `allow_when_unavailable` allows calls
    while the database is down or slow; other errors are still raised. `schema` is the extension's,
    if that is not on the role's search_path. A `brief` decision has no `rules`, and is faster.
    """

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
        if not (timeout > 0 and max_connections > 0):
            raise ValueError("timeout and max_connections must be above zero")
        self._allow_when_unavailable = allow_when_unavailable
        self._statements = Statements(schema, brief)
        self._database = Database(conninfo, timeout, max_connections)
        self._batcher = Batcher(self._database, self._statements.batch)
        self._denials = Denials()
        self._logged_at = -math.inf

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
            [answer] = await fetch_json(transaction, self._statements.batch, [f"[{call}]"])
            return to_decision(answer)
        return await self._decide(call)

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

    @asynccontextmanager
    async def reserve(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        id: str | None = None,
        ttl: timedelta = DEFAULT_TTL,
    ) -> AsyncIterator[AsyncReservation]:
        """Reserves an estimate for the block, or raises `RateLimitExceeded`.

        If the block raises before it has settled, the reservation is cancelled. If it ends without
        settling, the estimate stands.
        """
        reservation = await self._reserve(rule_set, encode_context(context), cost, id, ttl)
        try:
            # A shaper may have booked a slot that starts later.
            await asyncio.sleep(reservation.decision.retry_after or 0)
            yield reservation
        except BaseException:
            # As a task, it outlives a cancellation of the request.
            await asyncio.shield(self._database.spawn(reservation._close(failed=True)))
            raise
        await asyncio.shield(self._database.spawn(reservation._close(failed=False)))

    async def close(self) -> None:
        """Waits for the calls under way, and closes the connections."""
        await self._database.close()

    async def _decide(self, call: str) -> Decision:
        now = time.monotonic()
        if (denial := self._denials.get(call, now)) is not None:
            return denial
        try:
            decision = to_decision(await self._batcher.submit(call))
        except RateLimitUnavailable as error:
            self._tolerate(error)
            return Decision(allowed=True, unavailable=True)
        if not decision.allowed:
            self._denials.add(call, decision, now)
        return decision

    async def _reserve(
        self, rule_set: str, context: str, cost: Amount, id: str | None, ttl: timedelta
    ) -> AsyncReservation:
        values = [rule_set, context, str(cost), id, ttl]
        answer = await self._query(self._statements.reserve, values)
        answer = answer or {"allowed": True, "unavailable": True}
        reservation = AsyncReservation(answer, self._query, self._statements)
        if not reservation.decision:
            raise RateLimitExceeded(reservation.decision)
        return reservation

    async def _query(self, statement: str, values: Sequence[object]) -> Any:
        try:
            return await self._database.query(statement, values)
        except RateLimitUnavailable as error:
            self._tolerate(error)
            return None

    def _tolerate(self, error: RateLimitUnavailable) -> None:
        """Raises the error again, unless the application allows outages."""
        if (now := time.monotonic()) - self._logged_at >= _LOG_INTERVAL:
            self._logged_at = now
            logger.error("rate limiter unavailable: %s", error)
        if not self._allow_when_unavailable:
            raise error
