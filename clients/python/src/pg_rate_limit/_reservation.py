"""An estimate that has been charged, from its making to its settlement."""

import math
from collections.abc import Generator, Mapping
from datetime import timedelta
from time import monotonic
from typing import Any, Self

from ._client import Client, logger
from ._decision import Decision
from ._errors import RateLimitExceeded, RateLimitUnavailable, ReservationClosed
from ._protocol import UNAVAILABLE, Amount, encode_context, encode_seconds, to_decision
from ._runtime import Timer, Work

#: A block renews when this share of the time that is left has passed, so it can try many times.
_RENEWAL_SHARE = 1 / 3
_SHORTEST_RENEWAL = 0.01

#: A `timedelta`, or seconds.
Duration = timedelta | float


class AsyncReservation:
    """An estimate that has been charged. `AsyncRateLimiter.reserve` makes it.

    As a context manager, it renews itself while the block runs, and frees its slots when the block
    ends, in whatever way. The estimate stands until `settle` or `cancel`.
    """

    decision: Decision

    def __init__(self, client: Client, ttl: Duration) -> None:
        self._client = client
        self._ttl = _seconds(ttl)
        #: None in an outage that was allowed to pass.
        self._token: str | None = None
        self._is_open = False
        self._is_abandoned = False
        #: The latest settlement or cancellation that may have taken effect.
        self._last_closing: tuple[str | None, ...] | None = None
        self._expires_at = math.inf
        self._closed_at = math.inf
        self._is_in_block = False
        self._renewal: Timer | None = None

    @property
    def lost(self) -> bool:
        """It expired before it was closed, so another job may have its slots."""
        return self._expires_at <= min(monotonic(), self._closed_at)

    async def settle(self, context: object = None, *, cost: Amount | None = None) -> str | None:
        """Replaces the estimate. Returns the status, or None if an outage was allowed to pass.

        Raises `ReservationClosed` if it is too late for that.
        """
        amount = None if cost is None else str(cost)
        return await self._close(self._client.statements.settle, encode_context(context), amount)

    async def cancel(self) -> str | None:
        """Gives the whole estimate back. Returns and raises as `settle` does."""
        return await self._close(self._client.statements.cancel)

    async def extend(self, ttl: Duration | None = None) -> bool:
        """Makes it last for `ttl` from now, by default its own. False if it is lost or closed."""
        if self._token is None:
            return True
        seconds, sent_at = self._ttl if ttl is None else _seconds(ttl), monotonic()
        values = [self._token, encode_seconds(seconds)]
        is_live = await self._client.fetch_or(None, self._client.statements.extend, values)
        if is_live:
            self._expires_at = sent_at + seconds
        elif is_live is False:
            self._expires_at = min(self._expires_at, monotonic())
        return self._is_open and not self.lost

    async def __aenter__(self) -> Self:
        self._is_in_block = True
        self._plan_renewal()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_in_block = False
        if self._renewal is not None:
            self._renewal.cancel()
        await self._free_slots()

    async def _open(self, rule_set: str, context: object, cost: Amount, id: str | None) -> Self:
        values = [rule_set, encode_context(context), str(cost), id, encode_seconds(self._ttl)]
        runtime = self._client.runtime
        try:
            await runtime.shield(self._reserve(values))
            if not self.decision:
                raise RateLimitExceeded(self.decision)
            # A shaper may have booked a slot that starts later.
            if wait := self.decision.retry_after:
                await self.extend(wait + self._ttl)
                await runtime.sleep(wait)
        except BaseException:
            self._is_abandoned = True
            await self._free_slots()
            raise
        return self

    async def _reserve(self, values: list[str | None]) -> None:
        sent_at = monotonic()
        answer = await self._client.fetch_or(UNAVAILABLE, self._client.statements.reserve, values)
        self.decision = to_decision(answer)
        if "reservation" in answer:
            self._token, self._is_open = answer["reservation"], True
            self._expires_at = sent_at + self._ttl
        # The caller's task was cancelled while the statement was under way.
        if self._is_abandoned:
            await self._free_slots()

    async def _close(self, statement: str, *values: str | None) -> str | None:
        if self._token is None:
            return None
        closing = (statement, *values)
        is_retry, self._last_closing = closing == self._last_closing, closing
        sent_at = monotonic()
        settlement = await self._client.fetch_or(None, statement, [self._token, *values])
        if settlement is None:
            return None
        self._is_open, self._closed_at = False, min(self._closed_at, sent_at)
        status: str = settlement["status"]
        changes_nothing = values == ("{}", None)
        if (
            status in ("settled", "cancelled")
            or changes_nothing
            or (is_retry and status == "repeat")
        ):
            return status
        self._last_closing = None
        raise ReservationClosed(status)

    async def _conclude(self, *, counts: bool) -> None:
        """Raises nothing, so that the outcome of the work is what the caller sees."""
        try:
            if self._is_open:
                await (self.settle() if counts else self.cancel())
        except Exception:
            logger.exception("could not close a reservation, so its estimate stands")

    async def _free_slots(self) -> None:
        """Only closing frees slots. Without any, it stays open for a `settle` that comes later."""
        if self._is_open and any(map(_holds_slots, self.decision.rules)):
            await self._conclude(counts=True)

    def _plan_renewal(self) -> None:
        if self._is_in_block and self._is_open and not self.lost:
            delay = max((self._expires_at - monotonic()) * _RENEWAL_SHARE, _SHORTEST_RENEWAL)
            self._renewal = self._client.runtime.spawn_later(delay, self._renew)

    async def _renew(self) -> None:
        if not (self._is_in_block and self._is_open):
            return
        try:
            await self.extend()
        except RateLimitUnavailable:
            pass  # It has been logged, and there may be time for another try.
        except Exception:
            logger.exception("could not renew a reservation")
        if self.lost:
            logger.error("a reservation expired while its block was running")
        self._plan_renewal()


class Reserving:
    """What `AsyncRateLimiter.reserve` returns: await it, or use it in `async with`."""

    def __init__(self, opening: Work[AsyncReservation]) -> None:
        self.opening = opening

    def __await__(self) -> Generator[Any, None, AsyncReservation]:
        return self.opening.__await__()

    async def __aenter__(self) -> AsyncReservation:
        self._reservation = await self.opening
        return await self._reservation.__aenter__()

    async def __aexit__(self, *_: object) -> None:
        await self._reservation.__aexit__()


def _holds_slots(rule: Mapping[str, Any]) -> bool:
    """Of the rules that have no window, only a concurrency rule comes free by itself."""
    has_no_window = rule["window"] is None and rule["limit"] is not None
    return has_no_window and rule["reset_at"] is not None and rule["cost"] > 0


def _seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration
