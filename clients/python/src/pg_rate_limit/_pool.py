"""Statements on the limiter's own connections, each within a time-out.

psycopg_pool is not used because it waits ever longer between attempts to reconnect, and so would
go on refusing requests long after the database is back.
"""

import json
from asyncio import CancelledError
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from selectors import EVENT_READ
from time import monotonic
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from psycopg.pq.abc import PGconn

from . import _libpq
from ._errors import RateLimitError, RateLimitUnavailable, timed_out
from ._runtime import Parameters, Runtime, ready_within

#: A NAT drops an idle connection without a word, and a call that got no answer cannot be sent
#: again, since it may have been charged. So after this many seconds, an empty statement goes first.
_PROBE_AFTER = 1
#: The share of the time-out that the empty statement may take. The rest is for a new connection.
_PROBE_SHARE = 0.25


class Pool:
    def __init__(self, runtime: Runtime, parameters: Parameters, timeout: float, size: int) -> None:
        self._size = size
        self.timeout = timeout
        self._runtime = runtime
        self._parameters = parameters
        #: Each with the time of its last answer. The most recent is the last.
        self._idle: list[tuple[PGconn, float]] = []

    async def fetch(self, statement: str, values: Sequence[str | None], deadline: float) -> Any:
        """The JSON that the statement returns."""
        encoded = [None if value is None else _encode(value) for value in values]
        try:
            await self._runtime.take_slot(deadline)
            try:
                connection = await self._connection(deadline)
                return await self._fetch(connection, statement.encode(), encoded, deadline)
            finally:
                self._runtime.free_slot()
        except TimeoutError:
            raise timed_out(self.timeout) from None
        except psycopg.OperationalError as error:
            raise RateLimitUnavailable(str(error)) from error

    async def close(self) -> None:
        """Waits for the statements under way, each of which has a slot."""
        await self._runtime.drain()
        deadline = monotonic() + self.timeout
        with ExitStack() as taken, suppress(TimeoutError):
            for _ in range(self._size):
                await self._runtime.take_slot(deadline)
                taken.callback(self._runtime.free_slot)
        self._close_idle()

    def _close_idle(self) -> None:
        while idle := self._pop_idle():
            idle[0].finish()

    async def _connection(self, deadline: float) -> PGconn:
        if idle := self._pop_idle():
            connection, answered_at = idle
            if await self._is_alive(connection, answered_at, deadline):
                return connection
            # The others have been idle for longer still.
            connection.finish()
            self._close_idle()
        return await _libpq.connect(self._runtime, self._parameters, deadline)

    async def _is_alive(self, connection: PGconn, answered_at: float, deadline: float) -> bool:
        now = monotonic()
        # An idle connection has something to read when the server has closed it.
        if now - answered_at < _PROBE_AFTER:
            return not ready_within({connection.socket: EVENT_READ}, 0)
        try:
            deadline = min(deadline, now + self.timeout * _PROBE_SHARE)
            await _libpq.execute(self._runtime, connection, b"", [], deadline)
        except (TimeoutError, psycopg.OperationalError, RateLimitError):
            return False
        return True

    async def _fetch(
        self, connection: PGconn, statement: bytes, values: list[bytes | None], deadline: float
    ) -> Any:
        runtime = self._runtime
        try:
            result = await _libpq.execute(runtime, connection, statement, values, deadline)
        except (TimeoutError, CancelledError):
            runtime.spawn(_libpq.abandon(runtime, connection, monotonic() + self.timeout))
            raise
        except BaseException:
            self._put_back(connection)
            raise
        self._put_back(connection)
        return json.loads((result.get_value(0, 0) or b"null").decode())

    def _put_back(self, connection: PGconn) -> None:
        if connection.transaction_status == TransactionStatus.IDLE:
            self._idle.append((connection, monotonic()))
        else:
            connection.finish()

    def _pop_idle(self) -> tuple[PGconn, float] | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


def _encode(text: str) -> bytes:
    """libpq would cut the text short at a NUL. The server refuses a lone surrogate itself."""
    if "\0" in text:
        raise RateLimitError("text cannot hold a NUL character", "22021")
    return text.encode(errors="surrogatepass")
