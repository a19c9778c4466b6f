"""Measures two sides over the same stretch of time, by letting them take short turns.

A shared machine's speed wanders by more, from one second to the next, than a ratio can bear.
Postgres is paused outside its side's turns, so its background work counts against that side.

A driver reads the length of each turn from a line of its input. It answers with two lines: how long
the turn took, and the latency of each request. All are in seconds.
"""

import math
import os
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

from harness import Server

TURN = 0.1
WARM_UP = 0.5


class Player:
    """A running driver, and what it has measured so far."""

    def __init__(self, command: list[str], servers: set[Server], before_turn: Callable[[], object]):
        pipe = subprocess.PIPE
        self._driver = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, bufsize=1)
        self._servers = servers
        self._before_turn = before_turn
        #: How many requests each turn had, and how long it took.
        self.turns: list[tuple[int, float]] = []
        self.latencies: list[float] = []
        #: The processor time that Postgres has used in those turns.
        self.server_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._signal(signal.SIGCONT)
        self._driver.kill()
        self._driver.communicate()

    def play(self, seconds: float) -> tuple[float, list[float]]:
        assert self._driver.stdin and self._driver.stdout
        self._signal(signal.SIGCONT)
        self._before_turn()
        print(seconds, file=self._driver.stdin)
        taken = self._driver.stdout.readline()
        if not taken:
            raise RuntimeError(f"this driver failed: {self._driver.args!r}")
        self._signal(signal.SIGSTOP)
        return float(taken), [float(word) for word in self._driver.stdout.readline().split()]

    def take_turn(self) -> None:
        before = self._processor_times()
        taken, latencies = self.play(TURN)
        after = self._processor_times()
        self.server_seconds += sum(after[pid] - before.get(pid, 0) for pid in after)
        self.turns.append((len(latencies), taken))
        self.latencies += latencies

    def _signal(self, number: signal.Signals) -> list[int]:
        return [pid for server in self._servers for pid in server.signal_all(number)]

    def _processor_times(self) -> dict[int, float]:
        times = {}
        for pid in self._signal(signal.SIGSTOP):
            with suppress(FileNotFoundError, ProcessLookupError):
                times[pid] = int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9
        return times

    @property
    def per_second(self) -> float:
        return sum(count for count, _ in self.turns) / sum(taken for _, taken in self.turns)


def take_turns(one: Player, other: Player, seconds: float) -> None:
    """Each plays for so many seconds in all. Who goes first alternates."""
    os.sync()
    one.play(WARM_UP)
    other.play(WARM_UP)
    for number in range(round(seconds / TURN)):
        for player in (one, other) if number % 2 else (other, one):
            player.take_turn()


def margin(one: Player, other: Player) -> float:
    """Two standard errors of the ratio of their speeds, from how much pairs of turns differ."""
    ones, others = ([count / taken for count, taken in player.turns] for player in (one, other))
    ratio = one.per_second / other.per_second
    residuals = [a - ratio * b for a, b in zip(ones, others, strict=True)]
    return 2 * statistics.stdev(residuals) / math.sqrt(len(residuals)) / other.per_second


@contextmanager
def cores_awake() -> Iterator[None]:
    """Runs a loop on each core, which gives way to any other process."""
    with ExitStack() as loops:
        for core in os.sched_getaffinity(0):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
            os.sched_setscheduler(loop.pid, os.SCHED_IDLE, os.sched_param(0))
            os.sched_setaffinity(loop.pid, [core])
        yield
