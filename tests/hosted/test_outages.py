"""A limiter that is down or silent, and either server killed under load."""

import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psycopg
import pytest

from harness import Conn, Server, eventually, raises
from harness.allocations import join, seats, track
from harness.calls import define, left, used
from harness.hosted import (
    Hosted,
    fail_commit,
    link,
    peeked,
    provide,
    start_limiter,
    start_service,
    usage,
)
from harness.network import network_to
from harness.rules import quota

GUARDED = """
    CREATE TABLE orders (batch bigint, account int);
    CREATE TRIGGER guard AFTER INSERT ON orders FOR EACH ROW EXECUTE FUNCTION rl_guard('r')"""
INSERT = "INSERT INTO orders (account) VALUES (1)"


@pytest.fixture(scope="module")
def own_pair() -> Iterator[Hosted]:
    """On servers that the tests may stop."""
    with start_limiter() as limiter, start_service() as service:
        hosted = link(provide(service), limiter.create_database())
        hosted.connect().execute(GUARDED)
        yield hosted


@pytest.fixture
def pair(own_pair: Hosted) -> Iterator[Hosted]:
    with own_pair.connect() as conn:
        define(conn, quota(10**9), key="{account}")
        conn.execute("TRUNCATE orders; SELECT rl_clear('r')")
    yield own_pair
    own_pair.close()


def test_an_outage_is_an_error_and_the_next_call_connects_again(pair: Hosted) -> None:
    owner, secret = pair.connect(), {"account": "a-secret-key"}
    owner.execute("GRANT EXECUTE ON FUNCTION rl_allow TO anon")
    anon = pair.connect("authenticator", options="-c role=anon")
    limiter = pair.limiter.server
    assert owner.allow("r", secret)
    limiter.restart()
    assert owner.allow("r", secret)
    limiter.stop()
    try:
        with raises("08006", "rate limiter unavailable", str(limiter.port)):
            owner.allow("r", secret)
        notices: list[object] = []
        anon.add_notice_handler(notices.append)
        anon.execute("SET client_min_messages = log")
        with raises("08006") as caught:
            anon.allow("r", secret)
        assert str(limiter.port) not in str(caught.value) and notices == []
    finally:
        limiter.start()
    assert anon.allow("r", secret)
    assert left(owner, secret) == 10**9 - 3
    assert "a-secret-key" not in pair.server.log + limiter.log


#: What an application goes on to do after an INSERT, whatever fails. CUT ends the connection.
CARRYING_ON = [
    "CUT",
    "CUT, SAVEPOINT a, INSERT, ROLLBACK TO a",
    "CUT" + ", SAVEPOINT a, INSERT, ROLLBACK TO a" * 3,
    "CUT" + ", SAVEPOINT a, INSERT, ROLLBACK TO a" * 2 + ", INSERT",
    "SAVEPOINT a, INSERT, CUT, ROLLBACK TO a, INSERT, ROLLBACK TO a",
    "SAVEPOINT a, INSERT, CUT, RELEASE a, ROLLBACK TO a, INSERT, ROLLBACK TO a",
    "SAVEPOINT a, SAVEPOINT b, INSERT, CUT, ROLLBACK TO b, RELEASE a, ROLLBACK TO a",
    "SET CONSTRAINTS ALL IMMEDIATE, CUT" + ", SAVEPOINT a, INSERT, ROLLBACK TO a" * 3,
    "CUT" + ", SAVEPOINT a, SET TRANSACTION READ ONLY, SELECT rl_request(), ROLLBACK TO a" * 3,
]


@pytest.mark.parametrize("steps", CARRYING_ON)
def test_a_transaction_whose_charges_are_lost_cannot_commit(pair: Hosted, steps: str) -> None:
    owner, remote = pair.connect(), pair.limiter.connect()
    for step in ["BEGIN", "INSERT", *steps.split(", "), "COMMIT"]:
        if step == "CUT":
            remote.execute("""SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity
                              WHERE usename = 'relay'""")
            continue
        with suppress(psycopg.OperationalError, psycopg.errors.InFailedSqlTransaction):
            owner.execute(INSERT if step == "INSERT" else step)
    owner.execute(INSERT)
    assert owner.one("SELECT count(*) FROM orders") == 1
    assert used(remote) == {"1": 1}


def test_a_transaction_outlives_an_outage_before_its_first_charge(pair: Hosted) -> None:
    owner = pair.connect()
    owner.execute("BEGIN")
    pair.limiter.server.stop()
    try:
        with raises("08006"), owner.transaction():
            owner.execute(INSERT)
    finally:
        pair.limiter.server.start()
    owner.execute(f"{INSERT}; {INSERT}; COMMIT")
    assert used(pair.limiter.connect()) == {"1": 2}


@pytest.mark.parametrize("is_connected", [False, True])
def test_the_manuals_time_outs_bound_a_limiter_that_never_answers(
    hosted: Hosted, owner: Conn, is_connected: bool
) -> None:
    define(owner, quota(5))
    with network_to(hosted.limiter) as network:
        owner.execute(f"""ALTER SERVER rate_limit
                          OPTIONS (SET port '{network.port}', ADD connect_timeout '2')""")
        if is_connected:
            assert left(owner) == 5
        network.state = "silent"
        owner.execute("SET statement_timeout = '300ms'")
        with pytest.raises(psycopg.OperationalError) as caught:
            owner.allow("r")
        assert caught.value.sqlstate in ("57014", "08006")
        network.state = "up"
        owner.execute("RESET statement_timeout")
        assert owner.consume("r")["remaining"] == 4


def await_idle_limiter(pair: Hosted) -> None:
    remote = pair.limiter.connect()
    open_transactions = """SELECT count(*) FROM pg_stat_activity
                           WHERE usename = 'relay' AND state <> 'idle'"""
    eventually(lambda: remote.one(open_transactions) == 0)


def kill_under_load(
    pair: Hosted, transact: Callable[[Conn, random.Random], None], committed: list[int]
) -> None:
    """`transact` runs one transaction, and adds to `committed` if that commits."""
    writers, stop = 4, threading.Event()

    def write(seed: int) -> None:
        pick = random.Random(seed)
        while not stop.is_set():
            with suppress(psycopg.OperationalError), pair.connect() as conn:
                while not stop.is_set():
                    transact(conn, pick)
            time.sleep(0.1)

    def await_commits(more: int) -> None:
        goal = len(committed) + more
        eventually(lambda: len(committed) >= goal)

    pick = random.Random(0)
    with ThreadPoolExecutor(writers) as pool:
        running = [pool.submit(write, seed) for seed in range(writers)]
        try:
            for server in pick.sample([pair.server, pair.limiter.server] * 3, 6):
                await_commits(pick.randint(10, 40))
                server.kill()
                server.start()
            await_commits(10)
        finally:
            stop.set()
        for writer in running:
            writer.result()
    await_idle_limiter(pair)


def test_usage_is_the_committed_rows_and_at_most_those_that_were_committing(pair: Hosted) -> None:
    batches = itertools.count()
    committed: list[int] = []
    #: By batch, the account and the number of rows of each transaction whose COMMIT failed.
    in_doubt: dict[int, tuple[int, int]] = {}

    def transact(conn: Conn, pick: random.Random) -> None:
        batch, account, rows = next(batches), pick.randrange(3), pick.randint(1, 3)
        insert = "INSERT INTO orders SELECT %s, %s FROM generate_series(1, %s::int)"
        conn.execute("BEGIN")
        conn.one(insert, batch, account, rows)
        # As an import does that skips the rows which fail.
        for _ in range(pick.randrange(4)):
            conn.execute("SAVEPOINT skipped")
            with suppress(psycopg.errors.ConnectionFailure):
                conn.one(insert, batch, account, 1)
            conn.execute("ROLLBACK TO skipped")
        if pick.random() < 0.2:
            conn.execute("ROLLBACK")
            return
        in_doubt[batch] = (account, rows)
        conn.execute("COMMIT")
        del in_doubt[batch]
        committed.append(batch)

    kill_under_load(pair, transact, committed)
    owner, remote = pair.connect(), pair.limiter.connect()
    stored = {batch for (batch,) in owner.rows("SELECT DISTINCT batch FROM orders")}
    assert set(committed) <= stored
    lost = [in_doubt[batch] for batch in in_doubt.keys() - stored]
    counted = used(remote)
    for account, rows in owner.rows("SELECT account, count(*) FROM orders GROUP BY 1"):
        allowance = sum(count for own, count in lost if own == account)
        assert rows <= counted[str(account)] <= rows + allowance


@pytest.fixture
def tracking(pair: Hosted) -> Iterator[Hosted]:
    """Account 1 is at its limit of 3."""
    with pair.connect() as conn:
        track(conn)
        join(conn, 1, 3)
    yield pair
    pair.close()
    pair.connect().execute("SELECT rl_untrack('r', 'members'); DROP TABLE members")


@contextmanager
def stalled_delete(pair: Hosted, server: Server) -> Iterator[int]:
    """Its commit is written on `server`, and waits for a standby. Yields the hosted backend."""

    def set_standbys(names: str) -> None:
        with server.database("postgres").connect() as admin:
            admin.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
            admin.execute("SELECT pg_reload_conf()")

    def delete() -> None:
        with suppress(psycopg.OperationalError):
            writer.execute("DELETE FROM members WHERE id = 1")

    set_standbys("absent")
    server.restart()
    writer, observer = pair.connect(), server.database("postgres").connect()
    pid = writer.info.backend_pid
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
    with observer, ThreadPoolExecutor() as pool:
        pool.submit(delete)
        try:
            eventually(lambda: observer.one(waiting))
            yield pid
        finally:
            set_standbys("")


def test_a_row_is_not_given_back_while_its_delete_is_committing(tracking: Hosted) -> None:
    with stalled_delete(tracking, tracking.server):
        owner = tracking.connect()
        assert used(tracking.limiter.connect()) == {"1": 2}
        assert owner.one("SELECT count(*) FROM members") == peeked(owner, 1) == usage(owner, 1) == 3
        with raises("PT429"), owner.transaction(force_rollback=True):
            join(owner, 1)
    join(owner, 1)
    assert usage(owner, 1) == 3


def test_a_standby_shows_the_usage_of_its_rows(tracking: Hosted) -> None:
    owner = tracking.connect()
    owner.execute("DELETE FROM members WHERE id = 1")
    owner.execute("BEGIN; UPDATE members SET bytes = 0")
    fail_commit(owner)
    standby = tracking.server.standby()
    reader = standby.database(tracking.name).connect("owner")
    assert peeked(reader, 1) == usage(reader, 1) == 2
    standby.stop()


@pytest.mark.parametrize("victim", ["server", "backend", "limiter"])
def test_a_crash_between_the_two_commits_gives_nothing_back(tracking: Hosted, victim: str) -> None:
    def is_back() -> bool:
        with suppress(psycopg.OperationalError), tracking.connect():
            return tracking.server.log.count("ready to accept") > starts
        return False

    starts = tracking.server.log.count("ready to accept")
    with stalled_delete(tracking, tracking.limiter.server) as backend:
        if victim == "backend":
            os.kill(backend, signal.SIGKILL)
            eventually(is_back)
        else:
            server = tracking.server if victim == "server" else tracking.limiter.server
            server.kill()
            server.start()
    await_idle_limiter(tracking)
    assert used(tracking.limiter.connect()) == {"1": 2}
    owner = tracking.connect()
    # A hosted database that has crashed gives one of these the id of the lost transaction.
    for _ in range(5):
        owner.execute("SELECT pg_current_xact_id()")
    with raises("PT429"):
        join(owner, 1)
    assert usage(owner, 1) == 3


@pytest.mark.parametrize("then", ["SELECT", "VACUUM FULL rate_limit_relay.receipts"])
def test_a_crash_after_both_commits_charges_nothing_again(tracking: Hosted, then: str) -> None:
    tracking.connect().execute("DELETE FROM members WHERE id = 1")
    tracking.server.kill()
    tracking.server.start()
    owner = tracking.connect()
    owner.execute(then)
    assert usage(owner, 1) == 2
    join(owner, 1)


@pytest.mark.parametrize(
    "statements",
    [
        "SET synchronous_commit = off; {delete}",
        "SET CONSTRAINTS ALL IMMEDIATE; {delete}; SET LOCAL synchronous_commit = off",
        """SET synchronous_commit = off;
           CREATE OR REPLACE FUNCTION leave() RETURNS void
               LANGUAGE sql SET synchronous_commit = off AS '{delete}';
           SELECT leave()""",
    ],
    ids=["session", "afterwards", "function"],
)
def test_an_asynchronous_commit_that_gave_back_is_not_lost(
    tracking: Hosted, statements: str
) -> None:
    owner, admin = tracking.connect(), tracking.connect("postgres")
    wal_writer = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'"
    os.kill(admin.one(wal_writer), signal.SIGSTOP)
    try:
        # The second confirms the first.
        for member in (1, 2):
            owner.execute(statements.format(delete=f"DELETE FROM members WHERE id = {member}"))
    finally:
        tracking.server.kill()
        tracking.server.start()
    owner = tracking.connect()
    assert usage(owner, 1) == owner.one("SELECT count(*) FROM members")


def test_no_kill_lets_a_tracked_key_pass_its_limit(tracking: Hosted) -> None:
    limit, accounts, batches = 12, 3, itertools.count()
    committed: list[int] = []
    #: By batch, the accounts that have taken in each transaction whose COMMIT failed.
    in_doubt: dict[int, list[int]] = {}
    excess = f"SELECT account FROM members GROUP BY 1 HAVING count(*) > {limit}"
    row = "(SELECT id FROM members ORDER BY random() LIMIT 1 FOR UPDATE SKIP LOCKED)"
    insert = "INSERT INTO members (account) VALUES ({}) RETURNING account"
    move = f"UPDATE members SET account = {{}} WHERE id = {row} RETURNING account"
    delete = f"DELETE FROM members WHERE id = {row} RETURNING NULL"
    tracking.connect().define("r", [seats(limit)])

    def transact(conn: Conn, pick: random.Random) -> None:
        assert conn.rows(excess) == []
        batch, taken = next(batches), []
        conn.execute("BEGIN")
        for write in pick.choices([insert, move, delete], [3, 1, 1], k=pick.randint(1, 3)):
            try:
                with conn.transaction():
                    taken += [it for (it,) in conn.rows(write.format(pick.randrange(accounts)))]
            except psycopg.Error as error:
                if error.sqlstate != "PT429":
                    raise
        if pick.random() < 0.2:
            conn.execute("ROLLBACK")
            return
        # Few kills come between the two commits.
        if set(taken) == {None} and pick.random() < 0.5:
            fail_commit(conn)
            return
        in_doubt[batch] = taken
        conn.execute("COMMIT")
        del in_doubt[batch]
        committed.append(batch)

    kill_under_load(tracking, transact, committed)
    owner = tracking.connect()
    rows = dict(owner.rows("SELECT account, count(*) FROM members GROUP BY 1"))
    takes = Counter(itertools.chain(*in_doubt.values()))
    for account in range(accounts):
        held = rows.get(account, 0)
        assert held <= peeked(owner, account) == usage(owner, account) <= held + takes[account]
    assert owner.rows(excess) == []
