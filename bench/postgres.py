"""Cases that run on PostgreSQL: through pgbench, or as one timed statement."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace

from harness import Conn, Database, Server

from . import pgbench
from .distant_standby import distant_standby
from .sample import Footprint, Sample, WrongWorkloadError

SETTINGS = {"fsync": "on", "shared_buffers": "512MB", "max_wal_size": "4GB"}

Step = Callable[[Conn], object]


@contextmanager
def new_database(
    set_up: Step, check: str, *, standby: bool = False
) -> Iterator[tuple[Database, Conn]]:
    """A new server, so that no case inherits another's dirty pages, vacuuming or counters."""
    with Server(SETTINGS) as server, ExitStack() as stack:
        db = server.database("postgres")
        conn = db.connect()
        conn.execute("CREATE EXTENSION rate_limit")
        set_up(conn)
        if standby:
            stack.enter_context(distant_standby(server))
        os.sync()
        yield db, conn
        if not conn.one(check):
            raise WrongWorkloadError(f"this does not hold (try fewer --seconds): {check}")


@dataclass(frozen=True)
class Pgbench:
    label: str
    script: str
    set_up: Step = lambda conn: None
    #: A query that is true afterwards if the calls were answered as the load says.
    check: str = "SELECT true"
    #: Called before each run with its number of clients.
    before_run: Callable[[Conn, int], object] = lambda conn, clients: None
    #: What goes on beside each run.
    beside: Callable[[Database], AbstractContextManager[object]] = lambda db: nullcontext()
    #: Read after the set-up.
    footprint: Callable[[Conn], Footprint] | None = None
    #: Its own numbers of clients, if it has any.
    clients: tuple[int, ...] = ()
    #: How many calls each transaction makes. Throughput is of calls.
    calls: int = 1
    #: Whether commits wait for a synchronous standby that is 20 ms away.
    standby: bool = False
    #: Seconds of the same load before the first measurement.
    lead_in: int = 0
    #: Runs this many times as long as other cases.
    stretch: int = 1
    #: The share of transactions whose latency is logged. Logging all would slow pgbench down.
    sampling: float = 0.05

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        counts = self.clients or client_counts
        with new_database(self.set_up, self.check, standby=self.standby) as (db, conn):
            footprint = self.footprint(conn) if self.footprint else None
            if self.lead_in:
                self.run(db, counts[0], self.lead_in)
            for clients in counts:
                self.before_run(conn, clients)
                yield replace(self.run(db, clients, seconds * self.stretch), footprint=footprint)

    def run(self, db: Database, clients: int, seconds: int) -> Sample:
        with (
            self.beside(db),
            pgbench.start(db, self.script, self.sampling, clients, seconds) as run,
        ):
            sample = run.sample()
        return replace(sample, per_second=sample.per_second * self.calls)


@dataclass(frozen=True)
class Statement:
    """Rows a second of one statement, its commit included."""

    label: str
    sql: str
    set_up: Step
    check: str = "SELECT true"

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        with new_database(self.set_up, self.check) as (_, conn):
            start = time.perf_counter()
            rows = conn.execute(self.sql).rowcount
            yield Sample(clients=1, per_second=rows / (time.perf_counter() - start))
