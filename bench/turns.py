"""Measures several cases over the same stretch of time, by letting them take short turns.

A shared machine's speed wanders by more, from one second to the next, than some ratios can bear.
Only the clients are paused, so this is for cases that leave no rows for later.
"""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

from harness import Database

from . import pgbench
from .postgres import Pgbench, new_database
from .sample import Sample

TURN = 0.05
#: Long enough for pgbench to make its connections.
FIRST_TURN = 0.4
#: How many times as long as other cases each runs, since a new connection starts slowly.
STRETCH = 3


@dataclass
class _Player:
    run: pgbench.Run
    turns: list[float] = field(default_factory=list)

    def play(self, seconds: float) -> None:
        start = time.monotonic()
        self.run.process.send_signal(signal.SIGCONT)
        time.sleep(seconds)
        self.run.process.send_signal(signal.SIGSTOP)
        self.turns.append(time.monotonic() - start)


def measure(
    cases: Sequence[Pgbench], client_counts: Sequence[int], seconds: int
) -> Iterator[tuple[Pgbench, Sample]]:
    """One round, with a server for each case."""
    with ExitStack() as servers:
        dbs = [servers.enter_context(new_database(case.set_up, case.check))[0] for case in cases]
        for clients in client_counts:
            samples = _take_turns(cases, dbs, clients, seconds * STRETCH * len(cases))
            yield from zip(cases, samples, strict=True)


def _take_turns(
    cases: Sequence[Pgbench], dbs: Sequence[Database], clients: int, seconds: int
) -> list[Sample]:
    with ExitStack() as runs:
        # pgbench stops by the wall clock, whether or not it has been paused.
        first_stops = time.monotonic() + seconds
        players = []
        for case, db in zip(cases, dbs, strict=True):
            run = pgbench.start(db, case.script, case.sampling, clients, seconds)
            players.append(_Player(runs.enter_context(run)))
            players[-1].play(FIRST_TURN)
        last_stops = time.monotonic() + seconds
        while time.monotonic() + TURN * (len(players) + 1) < first_stops:
            for player in players:
                player.play(TURN)
        time.sleep(max(0, last_stops - time.monotonic()))
        for player in players:
            player.run.process.send_signal(signal.SIGCONT)
        pause = TURN * max(1, len(players) - 1)
        return [player.run.sample(player.turns, pause) for player in players]
