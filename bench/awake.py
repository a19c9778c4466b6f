"""Gives Redis a second try, with the cores kept from going to sleep.

On a busy host, a virtual core that has slept is slow to wake. Redis and its client have a core each
and wait for one another, so that can cut their speed to a quarter, and give us a false win. Keeping
the cores awake has a price too, so the faster try counts.
"""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from .sample import Sample


@contextmanager
def _cores_awake() -> Iterator[None]:
    """Runs a loop on each core, which gives way to any other process."""
    with ExitStack() as loops:
        for core in os.sched_getaffinity(0):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
            os.sched_setscheduler(loop.pid, os.SCHED_IDLE, os.sched_param(0))
            os.sched_setaffinity(loop.pid, [core])
        yield


def best_of_two(measure: Callable[[], Iterable[Sample]]) -> Iterator[Sample]:
    plain = list(measure())
    with _cores_awake():
        awake = list(measure())
    return (max(pair, key=lambda it: it.per_second) for pair in zip(plain, awake, strict=True))
