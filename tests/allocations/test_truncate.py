"""TRUNCATE beside other transactions and other triggers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Conn, Database, NewServer, eventually, raises
from harness.allocations import (
    PARTITIONED_MEMBERS,
    WAITING,
    assert_usage_equals_rows,
    join,
    seats,
    track,
)
from harness.calls import used


def track_two(conn: Conn) -> None:
    track(conn, 9, cost=None)
    conn.execute("CREATE TABLE invitations (account int); SELECT rl_track('r', 'invitations')")


def add_trigger(conn: Conn, trigger: str, body: str) -> None:
    conn.execute(f"""
        CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {body}; RETURN NULL; END $$;
        CREATE TRIGGER {trigger} EXECUTE FUNCTION f()""")


def test_it_does_not_deadlock_with_a_writer_of_the_parent(db: Database, conn: Conn) -> None:
    track(conn, 9, PARTITIONED_MEMBERS)
    conn.execute("INSERT INTO members (account, team) VALUES (1, 0), (1, 0), (1, 1)")
    reader = db.connect()
    with ThreadPoolExecutor() as pool:
        running = []
        with reader.transaction():
            reader.execute("SELECT FROM team_1")
            for sql in ["TRUNCATE team_1", "DELETE FROM members WHERE id = 1"]:
                waiter = db.connect()
                running.append(pool.submit(waiter.execute, sql))
                eventually(lambda pid=waiter.info.backend_pid: conn.one(WAITING, pid))
        for statement in running:
            statement.result()
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_it_neither_waits_for_nor_holds_up_other_tables_and_edits(db: Database, conn: Conn) -> None:
    track_two(conn)
    conn.execute("INSERT INTO invitations VALUES (1), (2)")
    other = db.connect()
    for session in (conn, other):
        session.execute("SET lock_timeout = '5s'")
    other.execute("BEGIN")
    join(other, 1)
    with conn.transaction():
        conn.execute("TRUNCATE invitations")
        join(other, 2)
        other.define("r", [seats(8, cost=None)])
        other.execute("COMMIT")
    assert assert_usage_equals_rows(conn) == {1: 1, 2: 1}


def test_a_partition_that_is_newer_than_rl_track_goes_with_its_parent(conn: Conn) -> None:
    track(conn, 9, PARTITIONED_MEMBERS)
    conn.execute("""CREATE TABLE team_2 PARTITION OF members FOR VALUES IN (2);
        INSERT INTO members (account, team) VALUES (1, 0), (1, 1), (1, 2);
        TRUNCATE team_1, members""")
    assert used(conn) == {}


@pytest.mark.parametrize("timing", ["BEFORE", "AFTER"])
@pytest.mark.parametrize("name", ['"A"', "z"], ids=["earlier", "later"])
@pytest.mark.parametrize(
    "body",
    [
        "TRUNCATE invitations",
        "DELETE FROM members WHERE id = 1",
        "INSERT INTO members (account) VALUES (1)",
        "INSERT INTO invitations SELECT account FROM members",
    ],
)
def test_it_may_have_other_triggers(conn: Conn, timing: str, name: str, body: str) -> None:
    track_two(conn)
    join(conn, 1, 3)
    conn.execute("INSERT INTO invitations VALUES (1), (1)")
    add_trigger(conn, f"{name} {timing} TRUNCATE ON members", body)
    conn.execute("TRUNCATE members")
    rows = conn.one("SELECT (SELECT count(*) FROM members) + (SELECT count(*) FROM invitations)")
    assert used(conn).get("1", 0) == rows


def test_it_may_run_while_rows_have_yet_to_take(conn: Conn) -> None:
    track_two(conn)
    conn.execute("INSERT INTO invitations VALUES (1), (1)")
    trigger = "z AFTER INSERT ON members FOR EACH ROW WHEN (NEW.id = 1)"
    add_trigger(conn, trigger, "TRUNCATE invitations")
    join(conn, 1, 3)
    assert assert_usage_equals_rows(conn) == {1: 3}


def test_a_failed_one_gives_nothing_back(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    add_trigger(conn, "z BEFORE TRUNCATE ON members", "RAISE 'no'")
    with conn.transaction():
        with raises("P0001"), conn.transaction():
            conn.execute("TRUNCATE members")
        assert assert_usage_equals_rows(conn) == {1: 2}
        join(conn, 2)
        conn.execute("DROP TRIGGER z ON members; TRUNCATE members")
    assert used(conn) == {}


BLOCKERS = {
    "writing to public.members": lambda conn: join(conn, 1),
    "editing rules": lambda conn: conn.define("s", [seats()]),
}


@pytest.fixture
def crowded(new_server: NewServer) -> Database:
    """Its invitations have more keys than a TRUNCATE refunds one by one."""
    db = new_server({"rate_limit.max_memory": "4MB", "autovacuum": "off"}).create_database()
    conn = db.connect()
    track_two(conn)
    conn.execute("""ALTER TABLE invitations DISABLE TRIGGER USER;
        INSERT INTO invitations SELECT generate_series(1, 3000);
        SELECT rl_track('r', 'invitations')""")
    return db


@pytest.mark.parametrize("blocker", BLOCKERS)
def test_to_count_it_waits(crowded: Database, blocker: str) -> None:
    conn, other, observer = (crowded.connect() for _ in range(3))
    join(conn, 2)
    with ThreadPoolExecutor() as pool:
        with other.transaction():
            BLOCKERS[blocker](other)
            truncating = pool.submit(conn.execute, "TRUNCATE invitations")
            eventually(lambda: observer.one(WAITING, conn.info.backend_pid))
        truncating.result()
    assert assert_usage_equals_rows(conn)[2] == 1


@pytest.mark.parametrize("blocker", BLOCKERS)
def test_it_does_not_wait_for_one_who_waits_for_it(crowded: Database, blocker: str) -> None:
    conn, other, observer = (crowded.connect() for _ in range(3))
    with ThreadPoolExecutor() as pool, other.transaction():
        BLOCKERS[blocker](other)
        with raises("55006", blocker), conn.transaction():
            conn.execute("LOCK TABLE invitations")
            inviting = pool.submit(other.execute, "INSERT INTO invitations VALUES (2)")
            eventually(lambda: observer.one(WAITING, other.info.backend_pid))
            conn.execute("TRUNCATE invitations")
        inviting.result()
    assert used(conn)["2"] == 2


def test_it_counts_only_with_more_keys_than_fit(crowded: Database) -> None:
    conn, other = crowded.connect(), crowded.connect()
    join(conn, 1)
    add_trigger(conn, "z AFTER INSERT ON members FOR EACH ROW", "TRUNCATE invitations")
    with raises("55006", "members"):
        join(conn, 1, 2)
    conn.execute("TRUNCATE invitations")
    assert assert_usage_equals_rows(conn) == {1: 1}
    # Just fewer keys than that need no count, and so no lock.
    conn.execute("""ALTER TABLE invitations DISABLE TRIGGER USER;
        INSERT INTO invitations SELECT generate_series(1, 1000);
        SELECT rl_track('r', 'invitations')""")
    with other.transaction():
        other.define("s", [seats()])
        conn.execute("TRUNCATE invitations")
    assert assert_usage_equals_rows(conn) == {1: 1}
