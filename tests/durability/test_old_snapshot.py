"""Folded records that an old snapshot keeps from vacuum cost a reader nothing."""

import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually
from harness.calls import define, left
from harness.rules import quota
from harness.storage import journaled, wait_until_saved

RECORDS = 3000
COMMITS = f"""DO $$ BEGIN FOR n IN 1..{RECORDS} LOOP
                PERFORM rl_allow('r'); COMMIT;
              END LOOP; END $$"""


def pages_read(conn: Conn, query: str) -> int:
    """Of the journal and its index."""
    pages = """SELECT pg_stat_get_xact_blocks_fetched('rate_limit.journal'::regclass)
                    + pg_stat_get_xact_blocks_fetched('rate_limit.journal_pkey'::regclass)"""
    with conn.transaction():
        before = conn.one(pages)
        conn.one(query)
        return int(conn.one(pages) - before)


@pytest.fixture
def folded(new_server: NewServer) -> Database:
    """One key, whose deleted records a prepared transaction keeps."""
    db = new_server({**FROZEN, "max_prepared_transactions": 1}).create_database()
    conn = db.connect()
    define(conn, quota(10_000))
    conn.execute("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'old'")
    conn.execute(COMMITS)
    wait_until_saved(conn)
    return db


def test_loading_a_key_passes_none_of_them(folded: Database) -> None:
    folded.server.restart()
    conn = folded.connect()
    assert pages_read(conn, "SELECT rl_peek('r')") < 8
    assert left(conn) == 10_000 - RECORDS


def test_a_peek_on_a_standby_passes_none_of_them(folded: Database) -> None:
    folded.connect().allow("r")
    replica = folded.server.standby().database(folded.name).connect()
    assert pages_read(replica, "SELECT rl_peek('r')") < 12
    eventually(lambda: left(replica) == 10_000 - RECORDS - 1)


def test_health_passes_none_of_them_and_counts_those_that_wait(folded: Database) -> None:
    conn, stall = folded.connect(), folded.connect()
    with stall.transaction():
        stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
        for _ in range(3):
            conn.allow("r")
        assert conn.one("SELECT journal_rows FROM rate_limit.health") == journaled(conn) == 3
        assert pages_read(conn, "TABLE rate_limit.health") == 0


@pytest.mark.parametrize("last", ["journal", "logged_counters"])
def test_a_record_from_outside_counts_however_low_its_number(db: Database, last: str) -> None:
    conn, stall = db.connect(), db.connect()
    define(conn, quota(100))
    with stall.transaction():
        stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
        conn.consume("r", cost=10)
        conn.execute("CREATE TABLE journal AS TABLE rate_limit.journal")
    wait_until_saved(conn)
    conn.execute("CREATE TABLE logged_counters AS TABLE rate_limit.logged_counters")
    conn.execute("TRUNCATE rate_limit.logged_counters")
    with conn.transaction():
        for table in sorted(["journal", "logged_counters"], key=lambda table: table == last):
            conn.execute(f"INSERT INTO rate_limit.{table} TABLE {table}")
    assert left(conn) == 80
