"""Measures several cases over the same stretch of time, by letting them take short turns.

A shared machine's speed wanders by more, from one second to the next, than some ratios can bear.
A case's server is paused along with its clients, so its background work is done in its own turns.
The clock runs on meanwhile, so over a long run the worker makes more passes for each call.
"""

import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace

from harness import Database, Server

from . import pgbench
from .postgres import Pgbench, new_database
from .sample import Sample

TURN = 0.2
#: Long enough for pgbench to make its connections.
FIRST_TURN = 0.6
#: The least that each case is stretched, since a new connection starts slowly.
STRETCH = 3


@dataclass
class _Player:
    run: pgbench.Run
    server: Server
    turns: list[float] = field(default_factory=list)

    def signal(self, number: signal.Signals) -> None:
        self.run.process.send_signal(number)
        self.server.signal_all(number)

    def play(self, seconds: float) -> None:
        start = time.monotonic()
        self.signal(signal.SIGCONT)
        time.sleep(seconds)
        self.signal(signal.SIGSTOP)
        self.turns.append(time.monotonic() - start)


def measure(
    cases: Sequence[Pgbench], client_counts: Sequence[int], seconds: int
) -> Iterator[tuple[Pgbench, Sample]]:
    """One round, with a server for each case."""
    with ExitStack() as servers:
        dbs = [servers.enter_context(new_database(case.set_up, case.check))[0] for case in cases]
        for case, db in zip(cases, dbs, strict=True):
            if case.lead_in:
                case.run(db, (case.clients or client_counts)[0], case.lead_in)
        for clients in sorted({n for case in cases for n in case.clients or client_counts}):
            playing = [
                (case, db)
                for case, db in zip(cases, dbs, strict=True)
                if clients in (case.clients or client_counts)
            ]
            length = seconds * sum(max(case.stretch, STRETCH) for case, _ in playing)
            samples = _take_turns(playing, clients, length)
            yield from zip((case for case, _ in playing), samples, strict=True)


def _take_turns(
    cases: Sequence[tuple[Pgbench, Database]], clients: int, seconds: int
) -> list[Sample]:
    with ExitStack() as runs:
        # pgbench stops by the wall clock, whether or not it has been paused.
        first_stops = time.monotonic() + seconds
        players = []
        for case, db in cases:
            runs.enter_context(case.beside(db))
            run = pgbench.start(db, case.script, case.sampling, clients, seconds)
            players.append(_Player(runs.enter_context(run), db.server))
            runs.callback(players[-1].signal, signal.SIGCONT)
            players[-1].play(FIRST_TURN)
        last_stops = time.monotonic() + seconds
        while time.monotonic() + TURN * (len(players) + 1) < first_stops:
            for player in players:
                player.play(TURN)
        time.sleep(max(0, last_stops - time.monotonic()))
        for player in players:
            player.signal(signal.SIGCONT)
        pause = TURN * max(1, len(players) - 1)
        samples = (player.run.sample(player.turns, pause) for player in players)
        return [
            replace(sample, per_second=sample.per_second * case.calls)
            for sample, (case, _) in zip(samples, cases, strict=True)
        ]
