"""The limiter for threads. It runs the asyncio one's code on the caller's own thread."""

from datetime import datetime
from typing import Any, Self, cast

import psycopg

from ._async import DEFAULT_TTL, AsyncRateLimiter
from ._decision import Decision
from ._protocol import Amount
from ._reservation import AsyncReservation, Duration
from ._runtime import Threads, complete

Connection = psycopg.Connection[Any]


class _BlockingLimiter(AsyncRateLimiter):
    _RUNTIME = Threads


class Reservation:
    """`AsyncReservation` without `await`. `RateLimiter.reserve` makes it."""

    def __init__(self, reservation: AsyncReservation) -> None:
        self.decision = reservation.decision
        self._reservation = reservation

    def __enter__(self) -> Self:
        complete(self._reservation.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        complete(self._reservation.__aexit__())

    @property
    def lost(self) -> bool:
        """It expired before it was closed, so another job may have its slots."""
        return self._reservation.lost

    def settle(self, context: object = None, *, cost: Amount | None = None) -> str | None:
        """Replaces the estimate, or raises `ReservationClosed` if it is too late for that."""
        return complete(self._reservation.settle(context, cost=cost))

    def cancel(self) -> str | None:
        """Gives the whole estimate back, or raises as `settle` does."""
        return complete(self._reservation.cancel())

    def extend(self, ttl: Duration | None = None) -> bool:
        """Makes it last for `ttl` from now, by default its own. False if it is lost or closed."""
        return complete(self._reservation.extend(ttl))

    def _conclude(self, *, counts: bool) -> None:
        complete(self._reservation._conclude(counts=counts))


class RateLimiter:
    """`AsyncRateLimiter` without `await`. Threads may share it, and it survives a fork."""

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
        self._limiter = _BlockingLimiter(
            conninfo,
            timeout=timeout,
            allow_when_unavailable=allow_when_unavailable,
            schema=schema,
            brief=brief,
            max_connections=max_connections,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def consume(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        headers: bool = False,
        book: bool = False,
        transaction: Connection | None = None,
    ) -> Decision:
        """Charges the call if every rule allows it. See `AsyncRateLimiter.consume`."""
        own = cast(Any, transaction)
        return complete(
            self._limiter.consume(
                rule_set, context, cost=cost, headers=headers, book=book, transaction=own
            )
        )

    def enforce(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        transaction: Connection | None = None,
    ) -> Decision:
        """Like `consume` with headers, but a denial raises `RateLimitExceeded`."""
        own = cast(Any, transaction)
        return complete(self._limiter.enforce(rule_set, context, cost=cost, transaction=own))

    def peek(self, rule_set: str, context: object = None, *, cost: Amount = 1) -> Decision:
        """The decision that `consume` would make, with its rules and headers. Charges nothing."""
        return complete(self._limiter.peek(rule_set, context, cost=cost))

    def charge(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        id: str | None = None,
        at: datetime | None = None,
        transaction: Connection | None = None,
    ) -> Decision:
        """Charges for work that is done, even past the limit. See `AsyncRateLimiter.charge`."""
        own = cast(Any, transaction)
        return complete(
            self._limiter.charge(rule_set, context, cost=cost, id=id, at=at, transaction=own)
        )

    def reset(self, rule_set: str, context: object, *, rule: str | None = None) -> int:
        """Clears a key's usage and blocks, and returns how many. It needs a `manage` grant."""
        return complete(self._limiter.reset(rule_set, context, rule=rule))

    def usage(self, rule_set: str, context: object) -> list[dict[str, Any]]:
        """The rows of `rl_usage`: one for each rule whose key the context supplies."""
        return complete(self._limiter.usage(rule_set, context))

    def reserve(
        self,
        rule_set: str,
        context: object = None,
        *,
        cost: Amount = 1,
        id: str | None = None,
        ttl: Duration = DEFAULT_TTL,
    ) -> Reservation:
        """Charges an estimate, or raises `RateLimitExceeded`. Use it in `with`, or keep it."""
        reserving = self._limiter.reserve(rule_set, context, cost=cost, id=id, ttl=ttl)
        return Reservation(complete(reserving.opening))

    def close(self) -> None:
        """Waits for the calls under way, and closes this process's connections."""
        complete(self._limiter.close())
