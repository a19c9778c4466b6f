"""A storage for `limits`, and so for slowapi and Flask-Limiter.

Importing this module makes `postgresql://` and `async+postgresql://` valid storage addresses. The
limits stay in the application's code, and the rule set of `STORES_SQL` serves them all.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import Any, ClassVar

import limits.aio.storage
import limits.storage
from limits.limits import GRANULARITIES
from limits.storage.base import TimestampedSlidingWindow

from ._client import Client
from ._decision import Decision
from ._errors import RateLimitError, RateLimitUnavailable
from ._protocol import STORES_SQL, encode_call, encode_context, to_decision
from ._runtime import EventLoop, Runtime, Threads, complete

__all__ = ["AsyncPostgresStorage", "PostgresStorage"]

_RULE_SET = "stores"
#: `limits` compares a fixed window's count with the limit itself, so the rule only has to count.
_NO_LIMIT = 10**12
#: An unknown rule set, or no grant on it.
_NOT_SET_UP = ("42704", "42501")
_ERRORS = (RateLimitError, RateLimitUnavailable)

_Context = dict[str, object]


class AsyncPostgresStorage(
    limits.aio.storage.Storage,
    limits.aio.storage.MovingWindowSupport,
    limits.aio.storage.SlidingWindowCounterSupport,
):
    """For `limits.aio`. The options are those of `AsyncRateLimiter`."""

    STORAGE_SCHEME = ["async+postgresql", "async+postgres"]  # noqa: RUF012
    _RUNTIME: ClassVar[type[Runtime]] = EventLoop

    def __init__(
        self,
        uri: str,
        wrap_exceptions: bool = False,
        *,
        timeout: float = 1,
        schema: str | None = None,
        max_connections: int = 4,
    ) -> None:
        super().__init__(uri, wrap_exceptions=wrap_exceptions)
        # slowapi's options are strings.
        self._client = Client(
            self._RUNTIME,
            uri.removeprefix("async+"),
            timeout=float(timeout),
            schema=schema,
            max_connections=int(max_connections),
        )

    @property
    def base_exceptions(self) -> tuple[type[Exception], ...]:
        return _ERRORS

    async def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        return _count(await self._consume(_fixed(key, expiry), amount))

    async def get(self, key: str) -> int:
        return _count(await self._peek(_fixed(key, _window_of(key))))

    async def get_expiry(self, key: str) -> float:
        return _timestamp((await self._peek(_fixed(key, _window_of(key)))).reset_at)

    async def clear(self, key: str) -> None:
        await self._reset(_fixed(key, _window_of(key)) | {"moving": _NO_LIMIT})

    async def reset(self) -> None:
        await self._fetch(self._client.statements.clear)

    async def check(self) -> bool:
        try:
            await self._peek(_fixed("check", 1))
        except _ERRORS:
            return False
        return True

    async def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        return (await self._consume(_moving(key, limit, expiry), amount)).allowed

    async def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        """When the oldest entry was made, and how many there are."""
        [rule] = (await self._peek(_moving(key, limit, expiry))).rules
        if not rule["used"]:
            return time.time(), 0
        return _timestamp(rule["refill_at"]) - expiry, rule["used"]

    # `limits` reads the two counts of a sliding window counter apart, so each is a fixed window.

    async def acquire_sliding_window_entry(
        self, key: str, limit: int, expiry: int, amount: int = 1
    ) -> bool:
        now = time.time()
        previous, current = _halves(key, expiry, now)
        room = limit - math.floor(_count(await self._peek(previous)) * _left(expiry, now) / expiry)
        if _count(await self._peek(current)) + amount > room:
            return False
        if _count(await self._consume(current, amount)) <= room:
            return True
        # Another process took the room in between.
        await self._fetch(self._client.statements.refund, encode_context(current), str(amount))
        return False

    async def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        """The previous window's count and for how long it still weighs, then the current one's."""
        now = time.time()
        previous, current = [_count(await self._peek(half)) for half in _halves(key, expiry, now)]
        left = _left(expiry, now)
        return previous, left if previous else 0, current, left + expiry

    async def clear_sliding_window(self, key: str, expiry: int) -> None:
        for half in _halves(key, expiry, time.time()):
            await self._reset(half)

    async def _consume(self, context: _Context, cost: int) -> Decision:
        with _explaining_set_up():
            call = encode_call(_RULE_SET, context, cost, headers=False, book=False)
            return to_decision(await self._client.submit(call))

    async def _peek(self, context: _Context) -> Decision:
        peek = self._client.statements.peek
        return to_decision(await self._fetch(peek, encode_context(context), "0"))

    async def _reset(self, context: _Context) -> None:
        for rule in ("fixed", "moving"):
            if rule in context:
                await self._fetch(self._client.statements.reset, encode_context(context), rule)

    async def _fetch(self, statement: str, *values: str) -> Any:
        with _explaining_set_up():
            return await self._client.fetch(statement, [_RULE_SET, *values])


class _BlockingStorage(AsyncPostgresStorage):
    _RUNTIME = Threads


class PostgresStorage(
    limits.storage.Storage,
    limits.storage.MovingWindowSupport,
    limits.storage.SlidingWindowCounterSupport,
):
    """`AsyncPostgresStorage` without `await`."""

    STORAGE_SCHEME = ["postgresql", "postgres"]  # noqa: RUF012

    def __init__(self, uri: str, wrap_exceptions: bool = False, **options: Any) -> None:
        super().__init__(uri, wrap_exceptions=wrap_exceptions)
        self._storage = _BlockingStorage(uri, **options)

    @property
    def base_exceptions(self) -> tuple[type[Exception], ...]:
        return _ERRORS

    def incr(self, key: str, expiry: int, amount: int = 1) -> int:
        return complete(self._storage.incr(key, expiry, amount))

    def get(self, key: str) -> int:
        return complete(self._storage.get(key))

    def get_expiry(self, key: str) -> float:
        return complete(self._storage.get_expiry(key))

    def clear(self, key: str) -> None:
        complete(self._storage.clear(key))

    def reset(self) -> None:
        complete(self._storage.reset())

    def check(self) -> bool:
        return complete(self._storage.check())

    def acquire_entry(self, key: str, limit: int, expiry: int, amount: int = 1) -> bool:
        return complete(self._storage.acquire_entry(key, limit, expiry, amount))

    def get_moving_window(self, key: str, limit: int, expiry: int) -> tuple[float, int]:
        return complete(self._storage.get_moving_window(key, limit, expiry))

    def acquire_sliding_window_entry(
        self, key: str, limit: int, expiry: int, amount: int = 1
    ) -> bool:
        return complete(self._storage.acquire_sliding_window_entry(key, limit, expiry, amount))

    def get_sliding_window(self, key: str, expiry: int) -> tuple[int, float, int, float]:
        return complete(self._storage.get_sliding_window(key, expiry))

    def clear_sliding_window(self, key: str, expiry: int) -> None:
        complete(self._storage.clear_sliding_window(key, expiry))


@contextmanager
def _explaining_set_up() -> Iterator[None]:
    try:
        yield
    except RateLimitError as error:
        if error.sqlstate not in _NOT_SET_UP:
            raise
        raise RateLimitError(
            f"{error}. To set up the store, run this as the database's owner,"
            f" with your application's role:\n{STORES_SQL}\n"
            f"SELECT rl_grant('{_RULE_SET}', 'your_role', manage => true);",
            error.sqlstate,
        ) from None


def _fixed(key: str, expiry: int) -> _Context:
    return {"key": _escape(key), "window": expiry, "fixed": _NO_LIMIT}


def _moving(key: str, limit: int, expiry: int) -> _Context:
    return {"key": _escape(key), "window": expiry, "moving": limit}


def _halves(key: str, expiry: int, now: float) -> list[_Context]:
    """The previous window and the current one. Each has to last until the end of the next."""
    keys = TimestampedSlidingWindow.sliding_window_keys(key, expiry, now)
    return [_fixed(half, 2 * expiry) for half in keys]


def _left(expiry: int, now: float) -> float:
    """Seconds to the end of the current window."""
    return expiry - now % expiry


def _escape(key: str) -> str:
    """A key can have a client's path in it, and so a character that the database cannot hold."""
    return key.encode("unicode_escape").decode()


def _window_of(key: str) -> int:
    """`limits` passes no window when it reads or clears, but its keys end in one: `/1/minute`."""
    *_, multiples, unit = "", *key.split("/")
    if not (multiples.isdecimal() and unit in GRANULARITIES):
        raise ValueError(f"{key!r} is not the key of a RateLimitItem")
    return int(multiples) * GRANULARITIES[unit].GRANULARITY.seconds


def _count(decision: Decision) -> int:
    return _NO_LIMIT - int(decision.remaining or 0)


def _timestamp(instant: str | None) -> float:
    return time.time() if instant is None else datetime.fromisoformat(instant).timestamp()
