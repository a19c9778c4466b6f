"""Shared memory under floods of new keys: it drops only what is expired or equals its row."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from threading import Event

import psycopg
import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.calls import define, flood, verdicts
from harness.rules import fixed, log, quota, rule
from harness.small_disk import ServerWithSmallDisk
from harness.storage import STORAGES, TABLES

SMALL = {"rate_limit.max_memory": "1MB"}
BATCH = 400


def memory(conn: Conn, column: str) -> int:
    return int(conn.one(f"SELECT {column} FROM rate_limit.memory"))


def lock_out(conn: Conn, storage: str) -> None:
    conn.define("login", [rule(log(1, 10), block_for="1 day", storage=storage)])
    conn.define("trial", [rule(quota(1), storage=storage)])
    for rule_set in ("login", "trial"):
        assert [conn.allow(rule_set), conn.allow(rule_set)] == [True, False]


def assert_locked_out(conn: Conn) -> None:
    assert [conn.consume(name)["reason"] for name in ("login", "trial")] == ["blocked", "limit"]


def fill(conn: Conn) -> int:
    """Floods the rule set until memory is full, and says how many keys fitted."""
    fitted = 0
    with raises("53200", "rate_limit.max_memory"):
        while fitted < 100_000:
            fitted += flood(conn, "r", fitted, BATCH)
    return fitted


def has_room(conn: Conn) -> bool:
    try:
        return flood(conn, "r", 10**6, BATCH) > 0
    except psycopg.errors.OutOfMemory:
        return False


@pytest.mark.parametrize("storage", TABLES)
@pytest.mark.parametrize("counts", ["commits", "attempts"])
@pytest.mark.parametrize("worker_slots", [8, 0])
def test_a_flood_frees_nobody(
    new_server: NewServer, storage: str, counts: str, worker_slots: int
) -> None:
    db = new_server({**FROZEN, **SMALL, "max_worker_processes": worker_slots}).create_database()
    conn, holder = db.connect(), db.connect()
    lock_out(conn, storage)
    define(conn, quota(1), key="{id}", storage=storage, counts=counts)
    holder.execute("BEGIN")
    assert holder.allow("r", {"id": "open"})
    keys = 24_000
    for expected in (BATCH, 0):
        for first in range(0, keys, BATCH):
            assert flood(conn, "r", first, BATCH) == expected
    assert memory(conn, "counters") < keys / 3
    assert memory(conn, "used_bytes") <= 2**20
    assert not conn.allow("r", {"id": "open"})
    assert_locked_out(conn)


def test_counts_stay_exact_while_concurrent_calls_evict_each_other(new_server: NewServer) -> None:
    db = new_server({**FROZEN, **SMALL}).create_database()
    conn = db.connect()
    conn.define("r", [rule(quota(2), key="{id}"), rule(fixed(3), name="brief", key="{id}")])

    def sweep(i: int) -> int:
        client = db.connect()
        starts = range(0, 8000, 50)
        return sum(flood(client, "r", first, 50) for first in (starts[::-1] if i % 2 else starts))

    assert sum(in_parallel(4, sweep)) == 2 * 8000


def test_memory_rules_fill_up_and_recover_as_they_expire(new_server: NewServer) -> None:
    conn = new_server(SMALL).create_database().connect()
    lock_out(conn, "memory")
    define(conn, log(1, 3), key="{id}", storage="memory", counts="attempts")
    fitted = fill(conn)
    assert fitted >= 800
    assert conn.consume("trial")["reason"] == "limit"

    eventually(lambda: has_room(conn))
    assert_locked_out(conn)


def test_one_expired_key_among_a_few_large_ones_makes_room(new_server: NewServer) -> None:
    db = new_server(SMALL).create_database()
    conn = db.connect()
    define(conn, log(1000, 3600), key="{id}", storage="memory", counts="attempts")
    call = "SELECT count(rl_allow('r', jsonb_build_object('id', %s::int + n / 200)))"
    call += " FROM generate_series(0, 99999) AS n"
    for key in range(10):
        with raises("53200"):
            conn.one(call, 1000 * key)
        conn.one("SELECT rl_reset('r', %s)", {"id": key})
        # A backend that has just looked for room in vain does not look everywhere again at once.
        assert db.connect().allow("r", {"id": f"new {key}"})


def test_a_key_that_has_just_expired_makes_room_at_once(new_server: NewServer) -> None:
    db = new_server(SMALL).create_database()
    conn, holder = db.connect(), db.connect()
    define(conn, log(1000, 3600), key="{id}", storage="memory")
    calls = "SELECT count(rl_allow('r', %s)) FROM generate_series(1, %s)"
    keys = itertools.count()
    for size in range(400, 0, -50):
        with holder.transaction(force_rollback=True):
            holder.one(calls, {"id": "rolled back"}, size)
            with raises("53200", "share"):
                for key in keys:
                    # One call a statement, since the error's rollback must not make room.
                    for _ in range(400):
                        conn.allow("r", {"id": key})
        assert conn.allow("r", {"id": f"new {size}"})


@pytest.mark.parametrize("first_storage", ["memory", "logged"])
def test_keys_can_be_reset_and_refunded_while_a_rule_has_no_room(
    new_server: NewServer, first_storage: str
) -> None:
    conn = new_server(SMALL).create_database().connect()
    for storage in (first_storage, "memory"):
        define(conn, quota(1), key="{id}", storage=storage, counts="attempts")
    fill(conn)
    unused = {"id": 10**6}
    assert conn.one("SELECT rl_reset('r', %s)", unused) == 0
    conn.one("SELECT rl_refund('r', %s)", unused)
    assert conn.one("SELECT rl_reset('r', %s)", {"id": 1}) == 1
    conn.one("SELECT rl_refund('r', %s)", {"id": 2})
    used = "SELECT used FROM rl_usage('r', %s)"
    assert [conn.one(used, {"id": key}) for key in (1, 2, 3)] == [0, 0, 1]


def test_credit_is_refunded_while_a_rule_has_no_room(new_server: NewServer) -> None:
    conn = new_server({"rate_limit.max_memory": "4MB"}).create_database().connect()
    cases = [{"when": "$.id < 0", **quota(0)}, quota(1)]
    define(conn, cases, key="{id}", storage="memory", counts="attempts")
    prepaid = {"id": -1}
    conn.one("SELECT rl_credit('r', %s, 2, 'n')", prepaid)
    assert verdicts(conn, 3, prepaid) == [True, True, False]
    fill(conn)
    with raises("53200", "share"):
        conn.consume("r", {"id": 10**6})
    conn.one("SELECT rl_refund('r', %s)", prepaid)
    assert conn.rows("SELECT used, credit FROM rl_usage('r', %s)", prepaid) == [(0, 1)]


def test_empty_counters_are_reset_and_refunded_while_memory_is_full(new_server: NewServer) -> None:
    server = new_server({**FROZEN, **SMALL})
    db = server.create_database()
    conn, expired, unused = db.connect(), {"id": 900_000}, {"id": 900_001}
    define(conn, log(1, 1), key="{id}", storage="logged")
    conn.define("q", [rule(quota(1), key="{id}")])
    assert conn.allow("r", expired)
    conn.one("SELECT rl_credit('q', %s, 1, 'n')", {"id": 0})
    server.restart()
    conn, holder = db.connect(), db.connect()
    conn.at(10)
    assert [conn.peek(name, {"id": 0})["remaining"] for name in "rq"] == [1, 2]
    with holder.transaction(force_rollback=True):
        for rule_set in "rq":
            with raises("53200", "full"):
                for key in itertools.count(100_000):
                    with holder.transaction():
                        holder.allow(rule_set, {"id": key})
        assert conn.one("SELECT rl_reset('r', %s)", expired) == 0
        conn.one("SELECT rl_refund('r', %s)", expired)
        conn.one("SELECT rl_refund('q', %s)", unused)
    assert conn.peek("q", unused)["remaining"] == 1


@contextmanager
def brief_keys_coming_and_going(db: Database, *tolerated: type[Exception]) -> Iterator[None]:
    conn, done = db.connect(), Event()
    conn.define("brief", [rule(log(1, 0.001), key="{id}", counts="attempts")])

    def churn() -> None:
        for first in itertools.count(step=BATCH):
            if done.is_set():
                return
            with suppress(*tolerated):
                flood(conn, "brief", first, BATCH)

    with ThreadPoolExecutor() as threads:
        churning = threads.submit(churn)
        try:
            yield
        finally:
            done.set()
        churning.result()


def test_a_rule_with_no_room_says_so_while_other_keys_keep_expiring(new_server: NewServer) -> None:
    db = new_server({"rate_limit.max_memory": "32MB", "statement_timeout": "20s"}).create_database()
    conn = db.connect()
    define(conn, quota(1), key="{id}", storage="memory", counts="attempts")
    fill(conn)
    with brief_keys_coming_and_going(db):
        for _ in range(20):
            with db.connect() as caller, raises("53200", "share"):
                caller.allow("r", {"id": "one too many"})


def test_a_log_that_cannot_fit_says_so_while_other_keys_keep_expiring(
    new_server: NewServer,
) -> None:
    server = new_server({"statement_timeout": "20s"})
    db = server.create_database()
    conn = db.connect()
    define(conn, log(20_000, 3600), storage="logged")
    assert flood(conn, "r", 0, 10_000) == 10_000
    conn.execute("ALTER SYSTEM SET rate_limit.max_memory = '1MB'")
    server.restart()
    conn = db.connect()
    conn.define("others", [rule(quota(1), key="{id}", storage="memory")])
    with raises("53200"):
        for first in itertools.count(step=50):
            flood(conn, "others", first, 50)
    # While the log is being loaded, it fills the cache for others too.
    with brief_keys_coming_and_going(db, psycopg.errors.OutOfMemory):
        for _ in range(20):
            with db.connect() as caller, raises("53200", "full"):
                caller.allow("r")


def test_a_full_memory_grows_when_the_setting_is_raised(new_server: NewServer) -> None:
    conn = new_server(SMALL).create_database().connect()
    define(conn, quota(1), key="{id}", storage="memory")
    fitted = fill(conn)
    conn.execute("ALTER SYSTEM SET rate_limit.max_memory = '16MB'")
    conn.execute("SELECT pg_reload_conf()")
    eventually(lambda: conn.one("SHOW rate_limit.max_memory") == "16MB")
    assert flood(conn, "r", 0, 3 * fitted) == 2 * fitted


def test_dropping_a_rule_set_frees_its_memory(new_server: NewServer) -> None:
    conn = new_server(SMALL).create_database().connect()
    define(conn, quota(1), key="{id}", storage="memory")
    fill(conn)
    conn.one("SELECT rl_drop('r')")
    define(conn, quota(1), key="{id}", storage="memory")
    eventually(lambda: has_room(conn))


def test_a_transaction_that_holds_too_much_fails_and_frees_it(new_server: NewServer) -> None:
    conn = new_server(SMALL).create_database().connect()
    define(conn, quota(1), key="{id}")
    with raises("53200", "rate_limit.max_memory"):
        flood(conn, "r", 0, 100_000)
    assert flood(conn, "r", 0, BATCH) == BATCH


def test_a_64_mb_dev_shm() -> None:
    with ServerWithSmallDisk("/dev/shm", "64m", FROZEN) as server:
        db = server.create_database()
        conn = db.connect()
        assert "size=65536k" in conn.one("SELECT pg_read_file('/proc/self/mounts')")
        lock_out(conn, "logged")
        wide = "x" * 4000 + "{id}"
        define(conn, quota(1), key=wide)
        for expected in (100, 0):
            for first in range(0, 24_000, 100):
                assert flood(conn, "r", first, 100) == expected
        assert_locked_out(db.connect())

        # Loading these counters into a memory rule's share comes to an end too.
        define(conn, quota(1), key=wide, storage="memory")
        with raises("53200", "share"):
            flood(conn, "r", 0, 24_000)
        conn.one("SELECT rl_drop('r')")
        define(conn, quota(1), key=wide, storage="memory")
        fill(conn)
        assert verdicts(db.connect(), 1, {"id": 0}) == [False]
        assert "terminated by signal" not in server.log


def test_a_flooded_memory_rule_fails_alone(new_server: NewServer) -> None:
    server = new_server({**FROZEN, "rate_limit.max_memory": "4MB"})
    conn, elsewhere = server.create_database().connect(), server.create_database().connect()
    define(conn, quota(1), key="{id}", storage="memory", counts="attempts")
    fitted = fill(conn)
    for other in (conn, elsewhere):
        for storage in STORAGES:
            other.define(storage, [rule(quota(1), key="{id}", storage=storage)])
            assert flood(other, storage, 0, BATCH) == BATCH
    with raises("53200", 'rule "n"', "share"):
        flood(conn, "r", fitted, 2 * BATCH)
    assert flood(conn, "r", 0, fitted) == 0


def test_the_statistics_of_deleted_rules_are_freed(new_server: NewServer) -> None:
    conn = new_server().create_database().connect()
    unlimited = [rule({"algorithm": "unlimited"}, name=str(n)) for n in range(250)]
    for number in range(8):
        conn.define(str(number), unlimited)
        conn.consume(str(number))
    full = memory(conn, "used_bytes")
    conn.execute("DELETE FROM rate_limit.rules")
    eventually(lambda: memory(conn, "used_bytes") < full / 10)
