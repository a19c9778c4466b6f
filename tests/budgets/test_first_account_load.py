"""A quota gets its accounts while many clients charge it, and loses or repeats no usage."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Conn, Database, eventually
from harness.quotas import Customer

KEYS, CLIENTS, LIMIT = 3, 5, 1_000_000


def work(conn: Conn, chance: random.Random, stop: threading.Event) -> None:
    """Each transaction has one key, and a row for each change of its usage."""
    reserved: list[tuple[int, str]] = []
    while not stop.is_set():
        key, cost, kind = chance.randrange(KEYS), chance.randint(1, 9), chance.randrange(3)
        commits = chance.random() < 0.75
        with conn.transaction(force_rollback=not commits):
            if kind == 0 and reserved:
                key, token = reserved.pop(0) if commits else reserved[0]
                Customer(conn, LIMIT, key).settle(token, cost)
                cost -= 5
            elif kind == 1:
                cost, token = 5, Customer(conn, LIMIT, key).reserve(5)
                reserved += [(key, token)] * commits
            else:
                Customer(conn, LIMIT, key).consume(cost)
            conn.execute("INSERT INTO jobs VALUES (%s, %s)", [key, cost])


@pytest.mark.parametrize("first", ["keep", "top-up"])
def test_history_equals_the_committed_rows(db: Database, conn: Conn, first: str) -> None:
    customers = [Customer(conn, LIMIT, key) for key in range(KEYS)]
    customers[0].define(keep=None)
    conn.execute("CREATE TABLE jobs (key int, cost int)")
    stop = threading.Event()

    def wait_for_jobs() -> None:
        enough = conn.one("SELECT count(*) + 100 FROM jobs")
        eventually(lambda: conn.one("SELECT count(*) FROM jobs") >= enough)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(work, db.connect(), random.Random(n), stop) for n in range(CLIENTS)]
        try:
            wait_for_jobs()
            if first == "top-up":
                customers[0].top_up(7)
                wait_for_jobs()
            customers[0].define()
            wait_for_jobs()
        finally:
            stop.set()
    for client in clients:
        client.result()
    jobs = conn.rows("SELECT key, sum(cost) FROM jobs GROUP BY 1 ORDER BY 1")
    assert conn.rows("SELECT key::int, used FROM rate_limit.usage ORDER BY 1") == jobs
    assert conn.rows("SELECT key::int, used FROM rate_limit.history ORDER BY 1") == jobs
