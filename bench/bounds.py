"""Figures that have a bound: how time grows with the work, delays, memory and WAL.

To add one, add a line to GROWTH, or a function to BOUNDS.
"""

import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import Conn, Server, eventually
from harness.storage import wait_until_saved

from .loads import PLENTY, overrides

ROUNDS = 5
MOST_TIMES_A_TENTH = 12
BUCKET = {"algorithm": "token_bucket", "capacity": PLENTY, "refill_rate": 1, "per": "1 hour"}
LOG = {"algorithm": "sliding_window", "limit": PLENTY, "window": "1 hour"}
QUOTA = {"algorithm": "quota", "limit": PLENTY}
HOURLY = QUOTA | {"period": "1 hour", "keep": "2 years"}
WALLET = {"algorithm": "quota", "limit": 0, "period": "1 month"}
SLOTS = {"algorithm": "concurrency", "limit": PLENTY}
WINDOW = {"algorithm": "fixed_window", "limit": PLENTY, "window": "10 min"}

# In the select list generate_series streams, so the statement itself keeps no rows in memory.
CALLS = """SELECT count({function}('r', context)) FROM (
    SELECT jsonb_build_object('id', generate_series({first}, {last}) % {keys}) AS context) calls"""


def calls(count: int, *, first: int = 1, keys: int = PLENTY, function: str = "rl_allow") -> str:
    return CALLS.format(function=function, first=first, last=first + count - 1, keys=keys)


@dataclass(frozen=True)
class Bound:
    #: With {} for the figure.
    sentence: str
    figure: float
    most: float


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


@dataclass(frozen=True)
class Growth:
    """Work that may take little more than ten times as long as a tenth of it."""

    what: str
    size: int
    #: Of the rule `n` in the set `r`.
    policy: dict[str, Any]
    #: The SQL that is timed, and the SQL that comes before it, for a given size.
    work: Callable[[int], str]
    before: Callable[[int], str] = lambda _: "SELECT rl_peek('r', '{\"id\": 0}')"
    key: str = "all"


def each(call: str) -> Callable[[int], str]:
    return lambda size: f"SELECT count({call}) FROM generate_series(1, {size}) AS n"


def savepoints(size: int) -> str:
    return "BEGIN;" + "SAVEPOINT s; SELECT rl_allow('r');" * size


def reservations(size: int) -> str:
    reserved = "rl_reserve('r', '{}', 2) ->> 'reservation' AS token"
    return f"CREATE TABLE calls AS SELECT {reserved} FROM generate_series(1, {size})"


CHARGES = each("rl_allow('r')")
RESETS = each("rl_allow('r')::text || rl_reset('r', '{}', 'n')::text")
SETTLE = "SELECT count(rl_settle(token, cost => 1)) FROM calls"
RESERVE = each("rl_reserve('r', '{}')")
TOP_UPS = each("rl_credit('r', '{}', 1000, 'n', expires_at => now() + n * interval '1 day')")


def hours(size: int) -> str:
    return f"""DO $$ BEGIN FOR n IN 1..{size} LOOP
      PERFORM set_config('rate_limit.now', to_timestamp(2e9 + 3600 * n)::text, true);
      PERFORM set_config('synchronous_commit', 'off', true), rl_allow('r');
      COMMIT;
    END LOOP; END $$"""


GROWTH = [
    Growth("rows on one key", 10**6, BUCKET, calls),
    Growth("rows on distinct logged keys", 200_000, BUCKET, calls, key="{id}"),
    Growth("settlements on one log", 10_000, LOG, lambda _: SETTLE, before=reservations),
    Growth("refunds on one log", 10_000, LOG, each("rl_refund('r', '{}')"), before=CHARGES),
    Growth("resets on one log", 10_000, LOG, RESETS, before=CHARGES),
    Growth("open reservations on one concurrency key", 10_000, SLOTS, RESERVE),
    Growth("top-ups of one key, each with its own expiry,", 3000, WALLET, TOP_UPS),
    Growth("periods of one key's history", 8760, HOURLY, hours),
    Growth("nested savepoints", 10_000, BUCKET, savepoints),
    Growth("savepoints rolled back", 10_000, BUCKET, lambda _: "ROLLBACK", before=savepoints),
]


def growth() -> Iterator[Bound]:
    with Server({"rate_limit.max_memory": "1GB"}) as server:
        for case in GROWTH:
            times: dict[int, list[float]] = {case.size // 10: [], case.size: []}
            for size in list(times) * ROUNDS:
                with connect(server, case.policy, case.key) as conn:
                    conn.execute(case.before(size))
                    times[size].append(processor_seconds(conn, case.work(size)))
            # Whatever disturbs a run makes it longer.
            tenth, whole = map(min, times.values())
            sentence = f"{case.size:,} {case.what} take {{}} times as long as {case.size // 10:,}"
            yield Bound(sentence, whole / tenth, MOST_TIMES_A_TENTH)


def many_credits() -> Iterator[Bound]:
    def seconds(server: Server, credits: int) -> float:
        with connect(server, WALLET, "all") as conn:
            conn.execute(TOP_UPS(credits))
            return min(processor_seconds(conn, CHARGES(10_000)) for _ in range(ROUNDS))

    with Server() as server:
        ratio = seconds(server, 3000) / seconds(server, 300)
    yield Bound("A call takes {} times as long with 3,000 credits as with 300", ratio, 2)


#: Calls about one customer, whose key is `n`.
CUSTOMER_CALLS = [
    "rl_usage('r', jsonb_build_object('id', n))",
    "rl_key_usage('r', n::text)",
    "rl_reset_key('r', n::text)",
    "rl_clear('r')",
]


def _customer_seconds(keys: int) -> Iterator[float]:
    with Server({"rate_limit.max_memory": "1GB"}) as server:
        conn = connect(server, QUOTA, storage="unlogged")
        for first in range(0, keys, 1000):
            conn.execute(calls(1000, first=first))
        for call in CUSTOMER_CALLS:
            times = []
            for _ in range(ROUNDS):
                with conn.transaction(force_rollback=True):
                    sql = f"SELECT {call} FROM generate_series(1, 200) AS n"
                    times.append(processor_seconds(conn, sql))
            yield statistics.median(times)


def one_customer() -> Iterator[Bound]:
    times = list(_customer_seconds(1000)), list(_customer_seconds(10**6))
    for call, few, many in zip(CUSTOMER_CALLS, *times, strict=True):
        name = call.partition("(")[0]
        sentence = f"`{name}` takes {{}} times as long among 1,000,000 keys as among 1,000"
        yield Bound(sentence, many / few, 2)


def private_kb(conn: Conn) -> int:
    status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
    return int(re.findall(r"RssAnon:\s+(\d+)", status)[0])


def memory() -> Iterator[Bound]:
    with Server({"rate_limit.max_memory": "1GB"}) as server:
        conn = connect(server, BUCKET, when="$.id >= 0", cost="$.id + 1")
        sizes = []
        for _ in range(3):
            conn.execute(calls(10**6, keys=1000, function="rl_consume"))
            sizes.append(private_kb(conn))
        sentence = "A backend grows by {} kB from 1 to 3 million calls"
        yield Bound(sentence, max(sizes) - sizes[0], 1024)

        conn = connect(server, WINDOW)
        conn.execute(calls(10**6))
        with Conn.connect(conn.info.dsn) as reader, ThreadPoolExecutor() as pool:
            sizes = [private_kb(reader)]
            reading = pool.submit(reader.one, "SELECT count(*) FROM rate_limit.usage")
            while not reading.done():
                sizes.append(private_kb(reader))
                time.sleep(0.01)
        grown = (max(sizes) - sizes[0]) / 1024
        yield Bound(f"Reading `usage` of {reading.result():,} keys takes {{}} MB", grown, 16)


def _seconds_until(condition: Callable[[], object]) -> float:
    start = time.monotonic()
    eventually(condition)
    return time.monotonic() - start


def _time_to_save(connections: list[Conn], id: int) -> float:
    """From an `attempts` charge in each database until all are in their tables."""
    for conn in connections:
        conn.allow("tries", {"id": id})
    saved = f"""SELECT count(*) FROM rate_limit.logged_counters
                WHERE rule_set = 'tries' COLLATE "C" AND key = '{id}'"""
    return _seconds_until(lambda: all(conn.one(saved) for conn in connections))


def delays() -> Iterator[Bound]:
    tries = [{"name": "n", "key": "{id}", "policy": QUOTA, "counts": "attempts"}]
    with Server({"max_worker_processes": 8}) as server:
        connections = [connect(server, QUOTA) for _ in range(20)]
        for conn in connections:
            conn.define("tries", tries)
        slowest = max(_time_to_save(connections, id) for id in range(5))
        yield Bound("An `attempts` charge is saved in each of 20 databases after {} s", slowest, 1)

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
        sentence = "Under 50,000 new unlogged keys a second, such a charge is saved after {} s"
        yield Bound(sentence, max(waits), 1)

    with Server() as server, ThreadPoolExecutor(4) as pool:
        conn = connect(server, QUOTA, counts="attempts")
        conn.define("tries", tries)

        def flood_logged(client: int) -> None:
            with Conn.connect(conn.info.dsn, autocommit=True) as own:
                end, first = time.monotonic() + 10, client * 10**8
                while time.monotonic() < end:
                    own.execute(calls(500, first=first))
                    first += 500

        floods, waits = [pool.submit(flood_logged, client) for client in range(4)], [0.0]
        while not floods[0].done():
            waits.append(_time_to_save([conn], len(waits)))
        for flooding in floods:
            flooding.result()
        sentence = "While 4 clients flood another set with new logged keys, it is saved after {} s"
        yield Bound(sentence, max(waits), 1)

    with Server({"rate_limit.max_memory": "1GB"}) as server, ThreadPoolExecutor() as pool:
        conn = connect(server, QUOTA)
        conn.define("other", [{"name": "n", "key": "k", "policy": QUOTA}])
        with Conn.connect(conn.info.dsn) as big:
            big.execute(calls(500_000))
            committing, waits = pool.submit(big.commit), [0.0]
            while not committing.done():
                waits.append(_seconds_until(lambda: conn.allow("other")))
        sentence = "The slowest commit beside one of 500,000 logged keys takes {} s"
        yield Bound(sentence, max(waits), 0.1)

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
        sentence = (
            "With no worker, 700,000 cached keys make short connections take {} times as long"
        )
        yield Bound(sentence, with_keys / without, 1.25)


def many_overrides() -> Iterator[Bound]:
    context = """jsonb_build_object(
        'id', n, 'ip', host('0.0.0.0'::inet + n * 2654435761 % 4294967296))"""

    def over(function: str, first: int, last: int) -> str:
        numbers = f"(SELECT generate_series({first}::bigint, {last}) AS n) AS numbers"
        return f"SELECT count({function}('bench', {context})) FROM {numbers}"

    def measure(server: Server, count: int) -> tuple[float, int]:
        """The time of a new connection's first call, and a backend's size after many."""
        db = server.create_database()
        conn = db.connect()
        conn.define("bench", [{"name": "n", "key": "{id}", "policy": WINDOW}])
        conn.execute(overrides(count))
        conn.execute("VACUUM rate_limit.overrides")
        times = []
        for n in range(25):
            with db.connect() as new:
                times.append(processor_seconds(new, over("rl_allow", n, n)))
        caller = db.connect()
        caller.execute(over("rl_peek", 1, 100_000))
        return statistics.median(times), private_kb(caller)

    with Server() as server:
        (bare, _), (_, small), (first, large) = (measure(server, n) for n in (0, 100, 100_000))
    sentence = "100,000 overrides and 100,000 bans make a first call take {} times as long"
    yield Bound(sentence, first / bare, 2)
    yield Bound("A backend grows by {} kB from 100 of them to 100,000", max(large - small, 0), 1024)


def _wal_per_call(counts: str, per_second: int, seconds: int) -> float:
    """The clock ticks once a call, so that one call leaves the log as another enters."""
    size = 10_000
    policy = {"algorithm": "sliding_window", "limit": size, "window": f"{size * 10} ms"}
    with Server() as server:
        conn = connect(server, policy, "all", storage="logged", counts=counts)

        def position() -> float:
            return float(conn.one("SELECT pg_current_wal_insert_lsn() - '0/0'"))

        def call(tick: int) -> None:
            conn.at(tick / 100)
            assert conn.allow("r")

        with conn.transaction():
            for tick in range(size):
                call(tick)
        wait_until_saved(conn)
        # Autovacuum would first analyze a new server's template during the run, and write 270 kB.
        with server.database("template1").connect() as template:
            template.execute("VACUUM ANALYZE")
        start = position()
        for tick in range(size, size + per_second * seconds):
            call(tick)
            time.sleep(1 / per_second)
        wait_until_saved(conn)
        return (position() - start) / (per_second * seconds)


def wal() -> Iterator[Bound]:
    sentence = "At 200 calls a second, a logged log of 10,000 writes {} bytes of WAL a call"
    yield Bound(sentence, _wal_per_call("commits", 200, 20), 1000)
    # Each run ends with a fold of the whole log. While calls go on, one is due every 104 s.
    for seconds in (30, 120):
        load = f"At 3 calls a second that count `attempts`, for {seconds} s"
        figure = _wal_per_call("attempts", 3, seconds)
        yield Bound(f"{load}, it writes {{}} bytes a call", figure, 1000)


def old_snapshot() -> Iterator[Bound]:
    records = 10**6
    commits = (
        f"DO $$ BEGIN FOR n IN 1..{records} LOOP PERFORM rl_allow('r'); COMMIT; END LOOP; END $$"
    )
    with Server({"max_prepared_transactions": 1, "synchronous_commit": "off"}) as server:
        conn = connect(server, QUOTA, "all")
        conn.execute("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'old'")
        conn.execute(commits)
        wait_until_saved(conn)
        health = min(processor_seconds(conn, "TABLE rate_limit.health") for _ in range(ROUNDS))
        replica = server.standby().database(conn.info.dbname).connect()
        peek = min(processor_seconds(replica, "SELECT rl_peek('r')") for _ in range(ROUNDS))
    beside = f"While an old snapshot keeps {records:,} folded records"
    yield Bound(f"{beside}, a standby reads their key in {{}} ms", peek * 1000, 2)
    yield Bound(f"{beside}, `health` takes {{}} ms", health * 1000, 5)


def tracking() -> Iterator[Bound]:
    """At default settings, by the wall clock. A key's rows are spread over the whole table."""
    rows, keys = 10**7, 10**6
    with Server({"fsync": "on"}) as server:
        conn = connect(server, {"algorithm": "allocation", "limit": PLENTY})
        conn.execute(f"""CREATE TABLE t AS SELECT n, (n * 2654435761 % {keys})::int AS id
                         FROM (SELECT generate_series(1::bigint, {rows}) AS n) AS numbers""")
        conn.execute("VACUUM ANALYZE t")
        conn.execute("CHECKPOINT")
        group_by = "SELECT count(taken) FROM (SELECT count(*) AS taken FROM t GROUP BY id) AS sums"
        grouping = _seconds_until(lambda: conn.one(group_by) == keys)
        counting = _seconds_until(lambda: conn.one("SELECT rl_track('r', 't')") == rows)
    sentence = f"`rl_track` of {rows:,} rows on {keys:,} keys takes {{}} times their `GROUP BY`"
    yield Bound(sentence, counting / grouping, 5)


BOUNDS: dict[str, Callable[[], Iterator[Bound]]] = {
    "growth": growth,
    "many-credits": many_credits,
    "one-customer": one_customer,
    "memory": memory,
    "many-overrides": many_overrides,
    "delays": delays,
    "wal": wal,
    "old-snapshot": old_snapshot,
    "tracking": tracking,
}
