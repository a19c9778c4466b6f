"""Gathers the calls that wait for the database into one statement. A lone call leaves at once."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from time import monotonic
from typing import Any, cast

from ._errors import RateLimitUnavailable, timed_out
from ._pool import Pool
from ._protocol import encode_batch
from ._runtime import Runtime

#: With two batches under way, the server decides one while this process reads the other.
_MAX_RUNNING = 2
_MAX_BATCH = 1000
#: During a stall, the waiting tasks are gone through at most once in so many seconds.
_EXPIRY_STEP = 0.01

Answer = dict[str, Any]
#: A task's call, its answer and its deadline.
_Waiter = tuple[str, asyncio.Future[Answer], float]


class TaskBatcher:
    """For the tasks of one event loop. A lone call is sent by its caller, which saves two turns of
    the loop. Those that come meanwhile are sent by a task of the batcher's, which no caller's
    cancellation can reach."""

    def __init__(self, runtime: Runtime, pool: Pool, statement: str) -> None:
        self._runtime = runtime
        self._pool = pool
        self._statement = statement
        self._queue: deque[_Waiter] = deque()
        #: The batch that each draining task has under way, by its identity.
        self._running: dict[int, list[_Waiter]] = {}
        #: One for all calls, since a timer costs more than the rest of a call.
        self._timer: asyncio.TimerHandle | None = None
        self._has_lone_call = False

    async def submit(self, call: str) -> Answer:
        if self._has_lone_call or self._running:
            return await self._enqueue(call)
        self._has_lone_call = True
        try:
            deadline = monotonic() + self._pool.timeout
            answers = await self._pool.fetch(self._statement, [encode_batch([call])], deadline)
        finally:
            self._has_lone_call = False
        return cast(Answer, answers[0])

    def _enqueue(self, call: str) -> asyncio.Future[Answer]:
        """The call leaves in the next turn of the event loop, unless both batches are under way."""
        answer: asyncio.Future[Answer] = asyncio.Future()
        self._queue.append((call, answer, monotonic() + self._pool.timeout))
        if len(self._running) < _MAX_RUNNING:
            batch: list[_Waiter] = []
            self._running[id(batch)] = batch
            self._runtime.spawn(self._drain(batch))
        if self._timer is None:
            self._expire_in(self._pool.timeout)
        return answer

    def _expire_in(self, seconds: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, self._expire)

    def _expire(self) -> None:
        self._queue = deque(self._still_waiting(self._queue))
        running = self._still_waiting(chain(*self._running.values()))
        deadlines = [deadline for _, _, deadline in chain(running, self._queue)]
        self._timer = None
        if deadlines:
            self._expire_in(max(min(deadlines) - monotonic(), _EXPIRY_STEP))

    def _still_waiting(self, waiters: Iterable[_Waiter]) -> list[_Waiter]:
        """Fails the calls that are late, and leaves out those and the cancelled ones."""
        now, waiting = monotonic(), []
        for waiter in waiters:
            _, answer, deadline = waiter
            if answer.done():
                continue
            if deadline > now:
                waiting.append(waiter)
            else:
                answer.set_exception(timed_out(self._pool.timeout))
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
        calls = encode_batch([call for call, _, _ in batch])
        _, _, last_deadline = batch[-1]
        try:
            results = await self._pool.fetch(self._statement, [calls], last_deadline)
        except Exception as error:
            _fail(batch, error)
        else:
            for (_, answer, _), result in zip(batch, results, strict=True):
                if not answer.done():
                    answer.set_result(result)


def _fail(batch: list[_Waiter], error: Exception) -> None:
    for _, answer, _ in batch:
        if not answer.done():
            answer.set_exception(error)


@dataclass(slots=True, eq=False)
class _Turn:
    """A thread's call, and what has come of it."""

    call: str
    outcome: Answer | Exception | None = None


class ThreadBatcher:
    """For the threads of one process, with no thread of its own.

    The thread that came last sends the calls of all that wait. Its deadline is the latest, so it
    can wait for as long as any of them.
    """

    def __init__(self, _: Runtime, pool: Pool, statement: str) -> None:
        self._pool = pool
        self._statement = statement
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: list[_Turn] = []
        self._running = 0

    async def submit(self, call: str) -> Answer:
        turn, deadline = _Turn(call), monotonic() + self._pool.timeout
        if batch := self._wait(turn):
            await self._send(batch, deadline)
        if turn.outcome is None:
            raise timed_out(self._pool.timeout)
        if isinstance(turn.outcome, Exception):
            raise turn.outcome
        return turn.outcome

    def _wait(self, turn: _Turn) -> list[_Turn]:
        """Returns the batch that this thread is to send. Without one, it is answered or late."""
        queue = self._queue

        def may_go_on() -> bool:
            is_last = bool(queue) and queue[-1] is turn
            return turn.outcome is not None or (is_last and self._running < _MAX_RUNNING)

        with self._lock:
            queue.append(turn)
            try:
                if not self._changed.wait_for(may_go_on, self._pool.timeout) or turn.outcome:
                    return []
                batch = queue[-_MAX_BATCH:]
                del queue[-_MAX_BATCH:]
                self._running += 1
                return batch
            finally:
                # A call that has timed out or been interrupted must not be charged later.
                if turn.outcome is None and turn in queue:
                    queue.remove(turn)
                    self._changed.notify_all()

    async def _send(self, batch: list[_Turn], deadline: float) -> None:
        outcomes: list[Answer | Exception] = []
        try:
            calls = encode_batch([turn.call for turn in batch])
            outcomes = await self._pool.fetch(self._statement, [calls], deadline)
        except Exception as error:
            outcomes = [error] * len(batch)
        finally:
            # If this thread was interrupted, there are no outcomes, and the others time out.
            with self._lock:
                for turn, outcome in zip(batch, outcomes, strict=False):
                    turn.outcome = outcome
                self._running -= 1
                self._changed.notify_all()
