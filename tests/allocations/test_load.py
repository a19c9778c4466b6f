"""Usage equals the rows after many writers, kills, crashes, a dump, a promotion and a cutover."""

import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from harness import Conn, Database, NewServer, eventually, in_parallel
from harness.allocations import (
    MEMBERS,
    PARTITIONED_MEMBERS,
    assert_usage_equals_rows,
    join,
    seats,
    track,
)
from harness.durability import STANDBY_DOWN, stick_a_commit
from harness.replication import Link

LIMIT = 5
ACCOUNTS = 8
#: A denial, and what two writers of one row can do to each other.
EXPECTED = {"PT429", "40001", "40P01"}
SOME_ROW = """(SELECT id FROM members WHERE account = %(account)s
               ORDER BY random() LIMIT 1 FOR UPDATE SKIP LOCKED)"""
WRITES = [
    *["INSERT INTO members (account, team) VALUES (%(account)s, %(other)s %% 2)"] * 2,
    *[f"DELETE FROM members WHERE id = {SOME_ROW}"] * 2,
    f"UPDATE members SET account = %(other)s WHERE id = {SOME_ROW}",
    f"UPDATE members SET team = 1 - team WHERE id = {SOME_ROW}",
    f"UPDATE members SET bytes = %(other)s %% 3 WHERE id = {SOME_ROW}",
    f"UPDATE members SET deleted_at = now() WHERE id = {SOME_ROW}",
    f"UPDATE members SET deleted_at = NULL WHERE id = {SOME_ROW}",
]
FULLEST = """SELECT coalesce(max(sum), 0) FROM (
    SELECT sum(bytes) FROM members WHERE deleted_at IS NULL GROUP BY account) AS sums"""


class Churn:
    """Clients that write at random, and connect again when they are cut off."""

    def __init__(self, db: Database) -> None:
        self.db = db
        self.stop = threading.Event()
        self.transactions = self.denials = self.fullest = 0

    def client(self, seed: int) -> None:
        pick = random.Random(seed)
        while not self.stop.wait(0.05):
            with suppress(psycopg.OperationalError), Conn.connect(self.db.dsn) as conn:
                while not self.stop.is_set():
                    self.transaction(conn, pick)

    def transaction(self, conn: Conn, pick: random.Random) -> None:
        with conn.transaction(force_rollback=pick.random() < 0.2):
            self.fullest = max(conn.one(FULLEST), self.fullest)
            for _ in range(pick.randint(1, 3)):
                accounts = {name: pick.randrange(ACCOUNTS) for name in ("account", "other")}
                try:
                    with conn.transaction(force_rollback=pick.random() < 0.2):
                        conn.execute(pick.choice(WRITES), accounts)
                except psycopg.Error as error:
                    if error.sqlstate not in EXPECTED:
                        raise
                    self.denials += error.sqlstate == "PT429"
        self.transactions += 1

    def go_on(self, transactions: int = 200) -> None:
        enough = self.transactions + transactions
        eventually(lambda: self.transactions >= enough, timeout=60)


@contextmanager
def churning(db: Database, clients: int) -> Iterator[Churn]:
    churn = Churn(db)
    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(churn.client, seed) for seed in range(clients)]
        try:
            churn.go_on()
            yield churn
        finally:
            churn.stop.set()
    for client in running:
        client.result()
    assert churn.denials > 0
    assert 0 < churn.fullest <= LIMIT


def assert_exact_and_enforced(db: Database) -> None:
    conn = db.connect()
    others = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                AND backend_type = 'client backend' AND state <> 'idle'
                AND pid <> pg_backend_pid()"""
    eventually(lambda: conn.one(others) == 0)
    held = assert_usage_equals_rows(conn)
    assert held
    conn.one("SELECT setval('members_id_seq', max(id)) FROM members")
    for account in range(ACCOUNTS):
        join(conn, account, LIMIT - held.get(account, 0))
        assert not conn.peek("r", {"account": account, "bytes": 1})["allowed"]
    conn.execute("DELETE FROM members WHERE id % 2 = 0")
    assert_usage_equals_rows(conn)


def test_fifty_connections_with_kills_and_crashes(new_server: NewServer) -> None:
    db = new_server({"max_connections": 120, "deadlock_timeout": "50ms"}).create_database()
    track(db.connect(), LIMIT, PARTITIONED_MEMBERS)
    kill_some = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
                   WHERE backend_xid IS NOT NULL AND random() < 0.3"""
    with churning(db, 50) as churn:
        for _ in range(2):
            db.server.kill()
            db.server.start()
            killer = db.connect()
            for _ in range(3):
                churn.go_on()
                killer.one(kill_some)
    assert_exact_and_enforced(db)
    db.server.kill()
    db.server.start()
    assert_exact_and_enforced(db)


def test_counting_again_under_load(db: Database, conn: Conn) -> None:
    track(conn, LIMIT)
    with churning(db, 8) as churn:
        for _ in range(5):
            conn.one("SELECT rl_track('r', 'members')")
            churn.go_on(50)
    assert_exact_and_enforced(db)


def test_a_dump_under_load_and_a_promotion(new_server: NewServer) -> None:
    db = new_server({"deadlock_timeout": "50ms"}).create_database()
    track(db.connect(), LIMIT, PARTITIONED_MEMBERS)
    standby = db.server.standby()
    with churning(db, 8) as churn:
        dump = db.run("pg_dump")
        churn.go_on()
        standby.catch_up(db.server)
        db.server.kill()
    standby.promote()
    assert_exact_and_enforced(standby.database(db.name))
    copy = standby.create_database(extension=False)
    copy.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)
    assert_exact_and_enforced(copy)


def test_a_restore_may_make_the_triggers_before_it_loads_the_rules(
    db: Database, conn: Conn
) -> None:
    track(conn, LIMIT)
    join(conn, 1, 2)
    copy = db.server.create_database(extension=False)
    try:
        for part in (
            ["--section=pre-data"],
            ["--section=data", "--table=members"],
            ["--section=post-data"],
            ["--section=data", "--exclude-table=members"],
        ):
            dump = db.run("pg_dump", *part)
            copy.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)
        generations = "TABLE rate_limit.generations"
        assert copy.connect().rows(generations) == conn.rows(generations)
        assert_exact_and_enforced(copy)
    finally:
        copy.drop()


def test_a_logical_cutover(link: Link) -> None:
    for conn in (link.publisher, link.subscriber):
        track(conn, LIMIT, PARTITIONED_MEMBERS)
    with churning(link.source, 8) as churn:
        link.subscribe()
        churn.go_on()
        with suppress(psycopg.errors.DeadlockDetected):
            link.publisher.define("r", [seats(LIMIT, cost="$.bytes + 0")])
        for account in range(ACCOUNTS):
            link.subscriber.peek("r", {"account": account, "bytes": 1})
            churn.go_on(25)
    link.cut_over()
    assert_exact_and_enforced(link.target)


@pytest.mark.parametrize("order", [1, -1], ids=["publisher first", "subscriber first"])
@pytest.mark.parametrize("table_is_new", [False, True])
def test_migrations_may_run_on_both_sides(link: Link, order: int, table_is_new: bool) -> None:
    sides = (link.publisher, link.subscriber)[::order]

    def migrate(sql: str) -> None:
        for conn in sides:
            conn.execute(sql)
            link.catch_up()

    link.subscribe()
    migrate(MEMBERS)
    if not table_is_new:
        link.refresh()
        join(link.publisher, 1)
    for conn in sides:
        conn.define("r", [seats(LIMIT)])
        conn.one("SELECT rl_track('r', 'members')")
        link.catch_up()
    link.refresh()
    join(link.publisher, 1, 2)
    migrate("""UPDATE rate_limit.rules SET cost = '"$.bytes + 0"' """)
    migrate("SELECT rl_track('r', 'members')")
    join(link.publisher, 2)
    link.cut_over()
    assert_exact_and_enforced(link.target)


def test_a_subscriber_counts_a_table_of_its_own(link: Link) -> None:
    link.subscribe()
    conn = link.subscriber
    conn.execute(MEMBERS)
    join(conn, 1, 2)
    conn.define("r", [seats(LIMIT)])
    assert conn.one("SELECT rl_track('r', 'members')") == 2
    assert_exact_and_enforced(link.target)


def test_a_row_is_deleted_the_moment_that_its_commit_shows(db: Database, conn: Conn) -> None:
    """A commit on many keys shows its rows well before it has made all their charges final."""
    keys = 5000
    track(conn)
    conn.execute("""
        CREATE PROCEDURE pounce() LANGUAGE plpgsql AS $$
        BEGIN
            WHILE NOT EXISTS (SELECT FROM members WHERE id = 1) LOOP END LOOP;
            DELETE FROM members WHERE id <= 8;
        END $$""")
    insert = f"INSERT INTO members (id, account) SELECT n, n FROM generate_series(1, {keys}) AS n"
    sessions = [(db.connect(), insert), (db.connect(), "SET enable_seqscan = off; CALL pounce()")]
    for _ in range(5):
        in_parallel(2, lambda n: sessions[n][0].execute(sessions[n][1]))
        assert conn.one("SELECT sum(used) FROM rate_limit.usage") == keys - 8
        conn.execute("TRUNCATE members")


def test_a_delete_does_not_wait_for_a_commit_that_is_stuck(new_server: NewServer) -> None:
    db = new_server(STANDBY_DOWN).create_database()
    conn = db.connect()
    track(conn)
    join(conn, 1)
    conn.execute("""CREATE FUNCTION add() RETURNS void LANGUAGE sql
                    AS 'INSERT INTO members (account) VALUES (1)'""")
    pid = stick_a_commit(db, "add()")
    conn.execute("SET lock_timeout = '5s'; DELETE FROM members")
    conn.one("SELECT pg_cancel_backend(%s)", pid)
    eventually(lambda: conn.one("SELECT count(*) FROM members"))
    assert assert_usage_equals_rows(conn) == {1: 1}
