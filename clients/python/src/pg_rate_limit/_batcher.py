"""Gathers concurrent calls into `rl_batch`."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

from ._database import Database
from ._errors import RateLimitError, RateLimitUnavailable, timed_out

#: With two batches under way, the server decides one while this process reads the other.
_MAX_RUNNING = 2
_MAX_BATCH = 1000
#: During a stall, the waiting calls are gone through at most once in so many seconds.
_EXPIRY_STEP = 0.01
#: Text that jsonb cannot hold, such as a NUL. It fails the batch before any call is decided.
_UNREADABLE = {"22P02", "22P05", "22021", "54001"}

Answer = asyncio.Future[dict[str, Any]]
#: A call, its answer, and its deadline on the clock of `time.monotonic`.
_Waiter = tuple[str, Answer, float]


def _fail(batch: list[_Waiter], error: Exception) -> None:
    for _, answer, _ in batch:
        if not answer.done():
            answer.set_exception(error)


class Batcher:
    def __init__(self, database: Database, statement: str) -> None:
        self._database = database
        self._statement = statement
        self._queue: deque[_Waiter] = deque()
        #: The batch that each draining task has under way, by its identity.
        self._running: dict[int, list[_Waiter]] = {}
        #: One for all calls, since a timer costs more than the rest of a call.
        self._timer: asyncio.TimerHandle | None = None

    def submit(self, call: str) -> Answer:
        """`call` is one element of the batch, as JSON.

        It leaves in the next turn of the event loop, unless both batches are under way.
        """
        answer: Answer = asyncio.Future()
        self._queue.append((call, answer, time.monotonic() + self._database.timeout))
        if len(self._running) < _MAX_RUNNING:
            batch: list[_Waiter] = []
            self._running[id(batch)] = batch
            self._database.spawn(self._drain(batch))
        if self._timer is None:
            self._expire_in(self._database.timeout)
        return answer

    def _expire_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        self._queue = deque(self._still_waiting(self._queue))
        running = self._still_waiting(chain(*self._running.values()))
        deadlines = [deadline for _, _, deadline in chain(running, self._queue)]
        self._timer = None
        if deadlines:
            self._expire_in(max(min(deadlines) - time.monotonic(), _EXPIRY_STEP))

    def _still_waiting(self, waiters: Iterable[_Waiter]) -> list[_Waiter]:
        """Fails the calls that are late, and leaves out those and the cancelled ones."""
        now, waiting = time.monotonic(), []
        for waiter in waiters:
            _, answer, deadline = waiter
            if answer.done():
                continue
            if deadline > now:
                waiting.append(waiter)
            else:
                answer.set_exception(timed_out(self._database.timeout))
        return waiting

    async def _drain(self, batch: list[_Waiter]) -> None:
        try:
            while self._queue:
                batch[:] = [self._queue.popleft() for _ in range(min(len(self._queue), _MAX_BATCH))]
                await self._send(batch)
        except asyncio.CancelledError:
            _fail(batch, RateLimitUnavailable("the limiter's task was cancelled"))
            raise
        finally:
            del self._running[id(batch)]
            if self._timer and not (self._running or self._queue):
                self._timer.cancel()
                self._timer = None

    async def _send(self, batch: list[_Waiter]) -> None:
        # A call that has timed out or been cancelled must not be charged later.
        batch = self._still_waiting(batch)
        if not batch:
            return
        calls = f"[{','.join([call for call, _, _ in batch])}]"
        try:
            results = await self._database.query(self._statement, [calls])
        except Exception as error:
            unreadable = isinstance(error, RateLimitError) and error.sqlstate in _UNREADABLE
            if unreadable and (half := len(batch) // 2):
                # Halving finds the call at fault, so that it fails alone.
                await self._send(batch[:half])
                await self._send(batch[half:])
                return
            _fail(batch, error)
        else:
            for (_, answer, _), result in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_result(result)
