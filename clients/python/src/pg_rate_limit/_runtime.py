"""All that differs between asyncio and threads: the ways to wait.

The rest of the package is written once, as coroutines that await nothing but a `Runtime`. Those of
`Threads` block and never suspend, so `complete` runs such a coroutine on the caller's own thread,
with no event loop. Under gevent, they block only the caller's greenlet.

Deadlines are on the clock of `time.monotonic`.
"""

import asyncio
import os
import queue
import select
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from selectors import EVENT_READ, EVENT_WRITE
from time import monotonic
from typing import Any, Protocol, TypeVar

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_attempts_async
from psycopg.rows import tuple_row

T = TypeVar("T")
Work = Coroutine[Any, Any, T]
#: The parameters of a connection, by libpq's names.
Parameters = dict[str, Any]

_NO_TIMER = nullcontext()


class Timer(Protocol):
    def cancel(self) -> None: ...


class Runtime(ABC):
    """One event loop, or the threads of one process. It has a slot for each connection."""

    @abstractmethod
    def __init__(self, slots: int) -> None: ...

    @staticmethod
    @abstractmethod
    def current() -> Hashable:
        """Tells the caller's event loop or process from the others."""

    @abstractmethod
    def has_ended(self) -> bool:
        """No caller will come from it again."""

    @abstractmethod
    async def wait(self, sockets: Mapping[int, int], deadline: float) -> list[int]:
        """The sockets that are ready for their events, or none if the deadline comes first."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def take_slot(self, deadline: float) -> None:
        """Raises `TimeoutError` at the deadline."""

    @abstractmethod
    def free_slot(self) -> None: ...

    @abstractmethod
    async def resolve(self, parameters: Parameters, deadline: float) -> list[Parameters]:
        """The parameters for each address of each host, in the order in which to try them."""

    @abstractmethod
    async def fetch_in(self, transaction: Any, statement: str, values: Sequence[object]) -> Any:
        """The one value that a statement gives on the application's own connection."""

    @abstractmethod
    def spawn(self, work: Work[None]) -> object:
        """Runs `work` in the background."""

    @abstractmethod
    def spawn_later(self, delay: float, work: Callable[[], Work[None]]) -> Timer: ...

    @abstractmethod
    async def shield(self, work: Work[T]) -> T:
        """Runs `work` to its end, even if the caller's task is cancelled."""

    @abstractmethod
    async def drain(self) -> None:
        """Waits for the work that `spawn` and `shield` have started, if the runtime needs that."""


class EventLoop(Runtime):
    def __init__(self, slots: int) -> None:
        self._loop = asyncio.get_running_loop()
        self._slots = asyncio.Semaphore(slots)
        self._tasks: set[asyncio.Task[Any]] = set()

    @staticmethod
    def current() -> Hashable:
        return asyncio.get_running_loop()

    def has_ended(self) -> bool:
        return self._loop.is_closed()

    async def wait(self, sockets: Mapping[int, int], deadline: float) -> list[int]:
        loop = self._loop
        ready: asyncio.Future[list[int]] = loop.create_future()

        def wake(*ready_sockets: int) -> None:
            if not ready.done():
                ready.set_result(list(ready_sockets))

        timer = loop.call_later(deadline - monotonic(), wake)
        try:
            for socket, events in sockets.items():
                if events & EVENT_READ:
                    loop.add_reader(socket, wake, socket)
                if events & EVENT_WRITE:
                    loop.add_writer(socket, wake, socket)
            return await ready
        finally:
            timer.cancel()
            for socket, events in sockets.items():
                if events & EVENT_READ:
                    loop.remove_reader(socket)
                if events & EVENT_WRITE:
                    loop.remove_writer(socket)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def take_slot(self, deadline: float) -> None:
        # A timer is set only if it may be needed.
        async with asyncio.timeout(deadline - monotonic()) if self._slots.locked() else _NO_TIMER:
            await self._slots.acquire()

    def free_slot(self) -> None:
        self._slots.release()

    async def resolve(self, parameters: Parameters, deadline: float) -> list[Parameters]:
        async with asyncio.timeout(deadline - monotonic()):
            return await conninfo_attempts_async(parameters)

    async def fetch_in(self, transaction: Any, statement: str, values: Sequence[object]) -> Any:
        async with psycopg.AsyncRawCursor(transaction, row_factory=tuple_row) as cursor:
            await cursor.execute(statement, values, prepare=False)
            [(value,)] = await cursor.fetchall()
        return value

    def spawn(self, work: Work[T]) -> asyncio.Task[T]:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def spawn_later(self, delay: float, work: Callable[[], Work[None]]) -> Timer:
        return self._loop.call_later(delay, lambda: self.spawn(work()))

    async def shield(self, work: Work[T]) -> T:
        return await asyncio.shield(self.spawn(work))

    async def drain(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)


class Threads(Runtime):
    def __init__(self, slots: int) -> None:
        self._pid = os.getpid()
        # A queue of tokens is several times as quick as a `threading.Semaphore`.
        self._slots: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(slots):
            self.free_slot()

    @staticmethod
    def current() -> Hashable:
        return os.getpid()

    def has_ended(self) -> bool:
        return self._pid != os.getpid()

    async def wait(self, sockets: Mapping[int, int], deadline: float) -> list[int]:
        return ready_within(sockets, deadline - monotonic())

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def take_slot(self, deadline: float) -> None:
        try:
            self._slots.get(timeout=max(deadline - monotonic(), 0))
        except queue.Empty:
            raise TimeoutError from None

    def free_slot(self) -> None:
        self._slots.put(None)

    async def resolve(self, parameters: Parameters, deadline: float) -> list[Parameters]:
        # The system's resolver has its own time-outs, and cannot be interrupted.
        return conninfo_attempts(parameters)

    async def fetch_in(self, transaction: Any, statement: str, values: Sequence[object]) -> Any:
        with psycopg.RawCursor(transaction, row_factory=tuple_row) as cursor:
            [(value,)] = cursor.execute(statement, values, prepare=False)
        return value

    def spawn(self, work: Work[None]) -> object:
        return self.spawn_later(0, lambda: work)

    def spawn_later(self, delay: float, work: Callable[[], Work[None]]) -> Timer:
        timer = threading.Timer(delay, lambda: complete(work()))
        timer.daemon = True
        timer.start()
        return timer

    async def shield(self, work: Work[T]) -> T:
        return await work

    async def drain(self) -> None:
        """Its background work is on daemon threads, and keeps no slot."""


def complete(work: Work[T]) -> T:
    """The result of a coroutine whose runtime is `Threads`."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call was suspended")


def ready_within(sockets: Mapping[int, int], seconds: float) -> list[int]:
    """`selectors` would add a tenth to the time of a call."""
    seconds = max(seconds, 0)
    # Windows has only `select`, which elsewhere fails in a process with over 1,024 files.
    if not hasattr(select, "poll"):
        reading = [socket for socket, events in sockets.items() if events & EVENT_READ]
        writing = [socket for socket, events in sockets.items() if events & EVENT_WRITE]
        return list(chain(*select.select(reading, writing, writing, seconds)))
    poll = select.poll()
    for socket, events in sockets.items():
        reads = select.POLLIN if events & EVENT_READ else 0
        poll.register(socket, reads | (select.POLLOUT if events & EVENT_WRITE else 0))
    return [socket for socket, _ in poll.poll(1000 * seconds)]
