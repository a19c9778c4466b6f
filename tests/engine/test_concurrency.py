"""Many real connections on the same counters."""

import random
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import chain

import psycopg
import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, in_parallel
from harness.calls import define, left, verdicts
from harness.rules import COUNTING_ALGORITHMS, fixed, log, policies, quota, rule, shaper
from harness.storage import STORAGES, TABLES


@pytest.mark.parametrize("storage", TABLES)
def test_exactly_the_limit_commits_despite_rollbacks(
    db: Database, conn: Conn, storage: str
) -> None:
    define(conn, fixed(1000), storage=storage)
    conn.execute("CREATE TABLE orders ()")
    clients = [db.connect() for _ in range(32)]

    def order_until_denied(i: int) -> None:
        # Whoever rolls back tries again, so the last client to be denied meets no open charge.
        client, chance, placed = clients[i], random.Random(i), True
        while placed:
            with client.transaction(force_rollback=chance.random() < 0.3):
                placed = client.one("INSERT INTO orders SELECT WHERE rl_allow('r') RETURNING true")

    in_parallel(32, order_until_denied)
    assert conn.one("SELECT count(*) FROM orders") == 1000
    assert left(conn) == 0


def test_a_crowd_on_a_new_key_and_on_a_window_that_just_ended(db: Database, conn: Conn) -> None:
    clients = [db.connect() for _ in range(20)]
    for storage in TABLES:
        for algorithm in COUNTING_ALGORITHMS:
            define(conn, policies(5)[algorithm], key=storage, storage=storage)
            allowed = in_parallel(20, lambda i: clients[i].allow("r"))
            assert sum(allowed) == 5, (storage, algorithm)
    define(conn, fixed(5))
    for client in clients:
        client.at(60)
    assert sum(in_parallel(20, lambda i: clients[i].allow("r"))) == 5


@pytest.mark.parametrize("storage", TABLES)
def test_two_keys_in_opposite_orders(db: Database, conn: Conn, storage: str) -> None:
    define(conn, fixed(1000), key="{id}", storage=storage)

    def charge(i: int) -> None:
        client = db.connect()
        for _ in range(100):
            with client.transaction():
                for id in ("ab", "ba")[i]:
                    assert client.allow("r", {"id": id})

    in_parallel(2, charge)
    assert [left(conn, {"id": id}) for id in "ab"] == [800, 800]


@pytest.mark.parametrize("level", ["read committed", "repeatable read", "serializable"])
@pytest.mark.parametrize("storage", TABLES)
def test_any_key_order_at_any_isolation_level(
    db: Database, conn: Conn, level: str, storage: str
) -> None:
    define(conn, quota(10_000), key="{id}", storage=storage)

    def charge(i: int) -> list[int]:
        client, chance, kept = db.connect(), random.Random(i), []
        for _ in range(30):
            client.execute(f"BEGIN ISOLATION LEVEL {level}")
            ids = chance.sample(range(6), 4)
            for id in ids[:3]:
                assert client.allow("r", {"id": id})
            client.execute("SAVEPOINT extra")
            assert client.allow("r", {"id": ids[3]})
            ending, count = chance.choice(
                [("COMMIT", 4), ("ROLLBACK TO extra; COMMIT", 3), ("ROLLBACK", 0)]
            )
            client.execute(ending)
            kept += ids[:count]
        return kept

    kept = list(chain.from_iterable(in_parallel(8, charge)))
    for id in range(6):
        assert left(conn, {"id": id}) == 10_000 - kept.count(id)


def test_no_two_calls_share_a_shaper_slot(db: Database, conn: Conn) -> None:
    define(conn, shaper(10))

    def book(i: int) -> list[str]:
        client, chance, kept = db.connect(), random.Random(i), []
        for _ in range(40):
            commit = chance.random() < 0.7
            with client.transaction(force_rollback=not commit):
                kept += [client.consume("r")["available_at"]] * commit
        return kept

    slots = list(chain.from_iterable(in_parallel(8, book)))
    assert len(set(slots)) == len(slots) > 150


def test_a_block_denies_nobody_who_fits(new_server: NewServer) -> None:
    db = new_server({"max_connections": 110}).create_database()
    clients = [db.connect() for _ in range(100)]
    define(clients[0], fixed(1000, 20), block_for=20)
    for client in clients:
        client.at(0)
    results = in_parallel(100, lambda i: verdicts(clients[i], 11 if i == 0 else 10))
    assert list(chain.from_iterable(results)).count(False) == 1


def test_edits_under_load_lose_no_charge(db: Database, conn: Conn) -> None:
    define(conn, quota(1000))

    def work(i: int) -> None:
        client = db.connect()
        for step in range(50):
            if i == 0:
                define(client, quota(1000 + step))
            else:
                assert client.allow("r")

    in_parallel(5, work)
    assert left(conn) == 1049 - 200


def test_advisory_locks_of_the_application_cannot_stall_a_commit(db: Database, conn: Conn) -> None:
    define(conn, quota(5))
    db.connect().execute("""SELECT pg_advisory_lock(i::bigint), pg_advisory_lock(0, i)
                            FROM generate_series(0, 1023) i""")
    conn.execute("SET lock_timeout = '10s'")
    assert conn.allow("r")


def test_interruptions_at_random_moments_lose_and_leak_no_charge(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "rate_limit.max_memory": "1MB"}).create_database()
    conn, limit = db.connect(), 10**6
    rules = [rule(log(limit), name=storage, storage=storage) for storage in STORAGES]
    conn.define("r", [*rules, rule(quota(1), name="churn", key="{id}")])
    conn.execute("CREATE TABLE orders ()")
    order = """INSERT INTO orders SELECT FROM generate_series(1, 20) i
               WHERE rl_allow('r', jsonb_build_object('id', gen_random_uuid()))"""

    def work(client: Conn, chance: random.Random) -> None:
        for _ in range(250):
            with suppress(psycopg.OperationalError):
                if client.closed:
                    client = db.connect(application_name="client")
                client.execute(order + chance.choice(["", "", "; ROLLBACK"]))

    connections = [db.connect(application_name="client") for _ in range(3)]
    chance = random.Random(0)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(work, client, random.Random(i)) for i, client in enumerate(connections)]
        while wait(jobs, timeout=chance.uniform(0, 0.004)).not_done:
            signal = "terminate" if chance.random() < 0.1 else "cancel"
            conn.execute(f"""SELECT pg_{signal}_backend(pid) FROM (
                SELECT pid FROM pg_stat_activity WHERE application_name = 'client'
                ORDER BY md5(pid || '{chance.random()}') LIMIT 1) victim""")
    for job in jobs:
        job.result()
    clients = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'client'"
    db.close()
    conn = db.connect()
    eventually(lambda: conn.one(clients) == 0)
    rows = conn.one("SELECT count(*) FROM orders")
    entries = conn.peek("r", {"id": 0})["rules"]
    assert [limit - entry["remaining"] for entry in entries[:3]] == [rows] * 3
    assert conn.one("SELECT count(*) FROM rate_limit.usage WHERE rule = 'churn'") == rows > 0
