"""What one transaction, rule set or database does to shared memory and saving stays with it."""

from collections.abc import Iterator

import psycopg
import pytest

from harness import FROZEN, Conn, Database, NewServer, raises
from harness.calls import define, flood, left
from harness.rules import fixed, log, quota, rule
from harness.storage import wait_until_saved

SMALL = {**FROZEN, "rate_limit.max_memory": "16MB"}
TINY = {**FROZEN, "rate_limit.max_memory": "4MB"}


def with_customers(db: Database) -> Conn:
    """Has 100 keys that are saved, and so may be evicted."""
    conn = db.connect()
    conn.define("customers", [rule(quota(10), key="{id}")])
    flood(conn, "customers", 0, 100)
    return conn


def assert_customers_are_served(conn: Conn) -> None:
    assert flood(conn, "customers", 0, 100) == 100
    assert flood(conn, "customers", 100, 100) == 100
    assert left(conn, {"id": 0}, "customers") == 8


def insert_until_full(conn: Conn, key_bytes: int) -> int:
    """Each statement has a savepoint, so the transaction keeps all that has fitted."""
    rows, step = 0, 256
    while step:
        try:
            with conn.transaction():
                conn.rows(
                    """INSERT INTO notes SELECT repeat('k', %s) || n
                       FROM generate_series(%s::int, %s::int) n""",
                    *(key_bytes, rows, rows + step - 1),
                )
            rows += step
        except psycopg.errors.OutOfMemory:
            step //= 16
    return rows


@pytest.fixture
def guarded(new_server: NewServer) -> Iterator[Database]:
    """The role `writer` may only insert into the guarded table `notes`."""
    db = new_server(SMALL).create_database()
    conn = db.connect()
    define(conn, quota(10), key="{author}")
    conn.execute("""CREATE TABLE notes (author text); CREATE ROLE writer LOGIN;
        CREATE TRIGGER guard AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION rl_guard('r');
        GRANT INSERT ON notes TO writer""")
    yield db


@pytest.mark.parametrize("key_bytes", [[60_000, 10], [8200, 1000, 10], [10]])
def test_a_transaction_cannot_take_the_last_of_the_cache(
    guarded: Database, key_bytes: list[int]
) -> None:
    here, elsewhere = with_customers(guarded), with_customers(guarded.server.create_database())
    writer = guarded.connect("writer")
    with writer.transaction():
        writer.execute("SELECT")
        assert sum(insert_until_full(writer, size) for size in key_bytes) > 100
        assert here.one("SELECT used_bytes FROM rate_limit.memory") > 12 * 2**20
        assert_customers_are_served(elsewhere)
        assert_customers_are_served(here)


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK"])
def test_whoever_was_refused_is_admitted_once_the_filler_has_ended(
    guarded: Database, end: str
) -> None:
    filler, other = guarded.connect(), guarded.connect()
    other.define("customers", [rule(quota(10), key="{id}")])
    filler.execute("BEGIN")
    insert_until_full(filler, 60_000)
    with raises("53200"):
        flood(other, "customers", 0, 1000)
    filler.execute(end)
    assert flood(other, "customers", 0, 1000) == 1000


def test_a_call_on_a_long_log_does_not_make_a_transaction_large(guarded: Database) -> None:
    conn, filler = guarded.connect(), guarded.connect()
    conn.define("long", [rule(log(20_000, "1 day"))])
    conn.rows(
        """SELECT set_config('rate_limit.now', at::text, false), rl_allow('long')
           FROM generate_series(timestamptz '2040-01-01 UTC', '2040-01-01 00:30 UTC', '1 s') at"""
    )
    with conn.transaction(), filler.transaction():
        assert conn.allow("long")
        insert_until_full(filler, 60_000)
        assert conn.allow("r", {"author": "ann"})


def test_a_full_transaction_leaves_the_events_of_another_database(guarded: Database) -> None:
    elsewhere, filler = guarded.server.create_database().connect(), guarded.connect()
    define(elsewhere, quota(0))
    elsewhere.consume("r")
    with filler.transaction():
        insert_until_full(filler, 60_000)
    assert elsewhere.one("SELECT count(*) FROM rate_limit.events") == 1


def test_the_events_of_a_large_database_make_way_for_calls(new_server: NewServer) -> None:
    server = new_server(TINY)
    denying, customers = server.create_database().connect(), server.create_database().connect()
    define(customers, quota(10), key="{id}")
    for number in range(4):
        denying.define(f"d{number}", [rule(quota(0), key="{id}")])
        for first in range(0, 900, 20):
            flood(denying, f"d{number}", first, 20)
    assert denying.one("SELECT count(*) FROM rate_limit.events") > 3000
    assert flood(customers, "r", 0, 3000) == 3000


def test_a_transaction_on_a_few_long_logs_leaves_room_for_a_small_one(
    new_server: NewServer,
) -> None:
    db = new_server(TINY).create_database()
    conn, other = db.connect(), db.connect()
    conn.define("long", [rule(log(20_000, "1 day"), key="{id}")])
    define(conn, quota(10), key="{id}")
    for key in range(120):
        conn.rows(
            """SELECT set_config('rate_limit.now', at::text, false), rl_allow('long', %s)
               FROM generate_series(timestamptz '2040-01-01Z', '2040-01-01 00:08Z', '1 s') at""",
            {"id": key},
        )
    wait_until_saved(conn)
    with conn.transaction():
        with raises("53200"):
            for key in range(120):
                with conn.transaction():
                    conn.allow("long", {"id": key})
        assert flood(other, "r", 0, 50) == 50


def test_a_database_that_cannot_save_leaves_room_for_another(new_server: NewServer) -> None:
    server = new_server({**SMALL, "rate_limit.max_workers": 0})
    reader, elsewhere = server.create_database().connect(), server.create_database()
    customers = with_customers(elsewhere)
    define(reader, quota(10), key="{id}")
    reader.execute("SET default_transaction_read_only = on")
    with raises("53200"):
        for first in range(0, 100_000, 100):
            flood(reader, "r", first, 100)
    assert_customers_are_served(customers)


def test_the_memory_rules_of_a_database_leave_room_for_another(new_server: NewServer) -> None:
    server = new_server(SMALL)
    greedy, customers = server.create_database().connect(), with_customers(server.create_database())
    for number in range(12):
        greedy.define(f"r{number}", [rule(fixed(1), key="{id}", storage="memory")])
        with raises("53200"):
            for first in range(0, 100_000, 50):
                flood(greedy, f"r{number}", first, 50)
    assert_customers_are_served(customers)


def test_a_flood_is_saved_after_the_charges_and_blocks_of_other_sets(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn, stall = db.connect(), db.connect()
    for name in ("flooded", "quiet"):
        conn.define(name, [rule(quota(1), key="{id}", counts="attempts", block_for="1 day")])
    with stall.transaction():
        stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
        flood(conn, "flooded", 0, 10_000)
        assert [flood(conn, "quiet", 0, 20), flood(conn, "quiet", 0, 20)] == [20, 0]
        flood(conn, "flooded", 10_000, 10_000)
    wait_until_saved(conn)
    saved_no_later = conn.one("""
        WITH saved AS (SELECT rule_set, xmin::text::bigint AS batch FROM rate_limit.logged_counters)
        SELECT count(*) FROM saved
        WHERE batch <= (SELECT max(batch) FROM saved WHERE rule_set = 'quiet')""")
    assert saved_no_later < 4000
    assert conn.one("SELECT count(*) FROM rate_limit.usage") == 20_020
