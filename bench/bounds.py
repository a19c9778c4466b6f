"""Figures that have a bound: how time grows with the work, delays, memory and WAL."""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from harness import Conn, Server, eventually

from . import pgbench
from .cases import full_log
from .postgres import new_database

Row = tuple[str, str, str, str]

ROUNDS = 5
MOST_TIMES_A_TENTH = 12
PLENTY = 10**9
BUCKET = {"algorithm": "token_bucket", "capacity": PLENTY, "refill_rate": 1, "per": "1 hour"}
LOG = {"algorithm": "sliding_window", "limit": PLENTY, "window": "1 hour"}
QUOTA = {"algorithm": "quota", "limit": PLENTY}
WINDOW = {"algorithm": "fixed_window", "limit": PLENTY, "window": "10 min"}

# In the select list generate_series streams, so the statement itself keeps no rows in memory.
CALLS = """SELECT count({function}('r', context)) FROM (
    SELECT jsonb_build_object('id', generate_series({first}, {last}) % {keys}) AS context) calls"""


def calls(count: int, *, first: int = 1, keys: int = PLENTY, function: str = "rl_allow") -> str:
    return CALLS.format(function=function, first=first, last=first + count - 1, keys=keys)


def row(title: str, figure: float, bound: float, unit: str = "") -> Row:
    shown = f"{figure:,.0f}" if figure >= 100 else f"{figure:.3g}"
    return title, f"{shown}{unit}", f"{bound:,}{unit}", "yes" if figure <= bound else "**no**"


def connect(server: Server, policy: dict[str, Any], key: str = "{id}", **fields: Any) -> Conn:
    conn = server.create_database().connect()
    conn.define("r", [{"name": "n", "key": key, "policy": policy, **fields}])
    return conn


def processor_seconds(conn: Conn, sql: str) -> float:
    """How long the backend runs. Unlike the wall clock, other processes hardly disturb it."""
    path = Path(f"/proc/{conn.info.backend_pid}/schedstat")
    start = int(path.read_text().split()[0])
    conn.execute(sql)
    # The kernel brings the figure up to date when the backend next sleeps.
    time.sleep(0.005)
    return (int(path.read_text().split()[0]) - start) / 1e9


def growth() -> Iterator[Row]:
    """Each is the time for all of the work, over the time for a tenth of it."""

    def each(call: str) -> Callable[[int], str]:
        return lambda n: f"SELECT count({call}) FROM generate_series(1, {n});"

    def savepoints(n: int) -> str:
        return "BEGIN;" + "SAVEPOINT s; SELECT rl_allow('r');" * n

    def nothing(_: int) -> str:
        return "SELECT rl_peek('r', '{\"id\": 0}')"

    def reserve(n: int) -> str:
        reserved = "rl_reserve('r', '{}', 2) ->> 'reservation' AS token"
        return f"CREATE TABLE calls AS SELECT {reserved} FROM generate_series(1, {n})"

    charge, settle = each("rl_allow('r')"), "SELECT count(rl_settle(token, cost => 1)) FROM calls"
    reset = each("rl_allow('r')::text || rl_reset('r', '{}', 'n')::text")
    works: list[
        tuple[str, int, dict[str, Any], str, Callable[[int], str], Callable[[int], str]]
    ] = [
        ("rows on one key", 10**6, BUCKET, "all", nothing, calls),
        ("rows on distinct logged keys", 200_000, BUCKET, "{id}", nothing, calls),
        ("settlements on one log", 10_000, LOG, "all", reserve, lambda _: settle),
        ("refunds on one log", 10_000, LOG, "all", charge, each("rl_refund('r', '{}')")),
        ("resets on one log", 10_000, LOG, "all", charge, reset),
        ("nested savepoints on a bucket", 10_000, BUCKET, "all", nothing, savepoints),
        ("savepoints rolled back", 10_000, BUCKET, "all", savepoints, lambda _: "ROLLBACK"),
    ]
    with Server({"rate_limit.max_memory": "1GB"}) as server:
        for title, size, policy, key, before, work in works:
            times: dict[int, list[float]] = {size // 10: [], size: []}
            for n in list(times) * ROUNDS:
                with connect(server, policy, key) as conn:
                    conn.execute(before(n))
                    times[n].append(processor_seconds(conn, work(n)))
            # Whatever disturbs a run makes it longer.
            tenth, whole = map(min, times.values())
            yield row(f"Time of {size:,} {title}, over a tenth", whole / tenth, MOST_TIMES_A_TENTH)


def private_kb(conn: Conn) -> int:
    status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0])


def memory() -> Iterator[Row]:
    with Server({"rate_limit.max_memory": "1GB"}) as server:
        conn = connect(server, BUCKET, when="$.id >= 0", cost="$.id + 1")
        sizes = []
        for _ in range(3):
            conn.execute(calls(10**6, keys=1000, function="rl_consume"))
            sizes.append(private_kb(conn))
        yield row(
            "A backend's growth, from 1 to 3 million calls", max(sizes) - sizes[0], 1024, " kB"
        )

        conn = connect(server, WINDOW)
        conn.execute(calls(10**6))
        with Conn.connect(conn.info.dsn) as reader, ThreadPoolExecutor() as pool:
            sizes = [private_kb(reader)]
            reading = pool.submit(reader.one, "SELECT count(*) FROM rate_limit.usage")
            while not reading.done():
                sizes.append(private_kb(reader))
                time.sleep(0.01)
        grown = (max(sizes) - sizes[0]) / 1024
        yield row(f"Memory for `usage` of {reading.result():,} keys", grown, 16, " MB")


def _seconds_until(condition: Callable[[], object]) -> float:
    start = time.monotonic()
    eventually(condition)
    return time.monotonic() - start


def _time_to_save(connections: list[Conn], id: int) -> float:
    """From an `attempts` charge in each database until all are in their tables."""
    for conn in connections:
        conn.allow("tries", {"id": id})
    saved = f"SELECT count(*) FROM rate_limit.logged_counters WHERE key = '{id}'"
    return _seconds_until(lambda: all(conn.one(saved) for conn in connections))


def delays() -> Iterator[Row]:
    tries = [{"name": "n", "key": "{id}", "policy": QUOTA, "counts": "attempts"}]
    with Server({"max_worker_processes": 8}) as server:
        connections = [connect(server, QUOTA) for _ in range(20)]
        for conn in connections:
            conn.define("tries", tries)
        slowest = max(_time_to_save(connections, id) for id in range(5))
        yield row("Until an `attempts` charge is saved in each of 20 databases", slowest, 1, " s")

    with Server() as server, ThreadPoolExecutor() as pool:
        conn = connect(server, WINDOW)
        conn.define("tries", tries)

        def flood() -> None:
            with Conn.connect(conn.info.dsn, autocommit=True) as client:
                start = time.monotonic()
                for tenth in range(140):
                    client.execute(calls(5000, first=5000 * tenth))
                    time.sleep(max(0, start + (tenth + 1) / 10 - time.monotonic()))

        flooding, waits = pool.submit(flood), [0.0]
        while not flooding.done():
            waits.append(_time_to_save([conn], len(waits)))
        flooding.result()
        yield row("The same in one, under 50,000 new unlogged keys a second", max(waits), 1, " s")

    with Server() as server, ThreadPoolExecutor() as pool:
        conn = connect(server, QUOTA)
        conn.define("other", [{"name": "n", "key": "k", "policy": QUOTA}])
        with Conn.connect(conn.info.dsn) as big:
            big.execute(calls(500_000))
            committing, waits = pool.submit(big.commit), [0.0]
            while not committing.done():
                waits.append(_seconds_until(lambda: conn.allow("other")))
        yield row("The slowest commit beside one of 500,000 logged keys", max(waits), 0.1, " s")

    no_worker = {"max_worker_processes": 0}
    with Server(no_worker) as empty, Server(no_worker) as full:
        waits_by_dsn: dict[str, list[float]] = {}
        for server, keys in [(empty, 0), (full, 700_000)]:
            with connect(server, WINDOW) as conn:
                waits_by_dsn[conn.info.dsn] = []
                for first in range(0, keys, 10_000):
                    conn.execute(calls(10_000, first=first))
        time.sleep(1)
        for id in range(300):
            for dsn, waits in waits_by_dsn.items():
                start = time.monotonic()
                with Conn.connect(dsn, autocommit=True) as short:
                    short.allow("r", {"id": id})
                waits.append(time.monotonic() - start)
        without, with_keys = map(statistics.mean, waits_by_dsn.values())
        title = "Short connections with no worker: time with 700,000 cached keys, over none"
        yield row(title, with_keys / without, 1.25)


def wal() -> Iterator[Row]:
    case = full_log(10_000, storage="logged")
    position = "SELECT pg_current_wal_insert_lsn() - '0/0'"
    allowed = "SELECT sum(allowed) FROM rate_limit.stats"
    with new_database(case.set_up, case.check) as (db, conn):
        case.before_run(conn, 1)
        eventually(lambda: conn.one("SELECT journal_rows = 0 FROM rate_limit.health"))
        start, before = conn.one(position), conn.one(allowed)
        with pgbench.start(db, case.script, 1, clients=1, seconds=20, rate=200) as run:
            run.sample()
        eventually(lambda: conn.one("SELECT journal_rows = 0 FROM rate_limit.health"))
        each = float((conn.one(position) - start) / (conn.one(allowed) - before))
    yield row("WAL a call, on a logged log of 10,000 at 200 calls a second", each, 1000, " B")


BOUNDS: dict[str, Callable[[], Iterator[Row]]] = {
    "wal": wal,
    "growth": growth,
    "delays": delays,
    "backend-memory": memory,
}
