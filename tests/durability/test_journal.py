"""A logged counter is its row plus its journal records, whatever happens between the two."""

import random
import time

import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, raises
from harness.calls import define, flood, left
from harness.durability import (
    LIMIT,
    NO_WORKERS,
    STANDBY_DOWN,
    assert_usage_equals_orders,
    crash_once,
    create_orders,
    ordering,
    stick_a_commit,
    wait_for_orders,
)
from harness.rules import ALGORITHMS, bucket, log, policies, quota, rule
from harness.storage import journaled, stored, wait_until_saved

KEEP_RECORDS = "BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE"


def wait_for_a_fold(db: Database) -> str:
    """Lets records pile up, and returns the id of the transaction that starts to fold them."""
    conn = db.connect()
    conn.execute(KEEP_RECORDS)
    wait_for_orders(conn, 1000)
    conn.execute("ROLLBACK")
    conn.execute("""CREATE FUNCTION pg_temp.folding() RETURNS xid LANGUAGE plpgsql AS $$
        DECLARE folding xid; BEGIN
          WHILE folding IS NULL LOOP
            PERFORM pg_stat_clear_snapshot();
            SELECT backend_xid INTO folding FROM pg_stat_activity
            WHERE backend_type = 'rate_limit worker';
          END LOOP;
          RETURN folding;
        END $$""")
    return str(conn.one("SELECT pg_temp.folding()::text"))


def add_a_bucket_and_a_log(conn: Conn) -> None:
    """The bucket refills too slowly to give back a whole unit during a test."""
    slow = {"algorithm": "token_bucket", "capacity": LIMIT, "refill_rate": 1, "per": "1 day"}
    others = [
        rule(slow, name="bucket", key="{tenant}"),
        rule(log(LIMIT, "1 day"), name="log", key="{tenant}"),
    ]
    conn.define("r", [rule(quota(LIMIT), key="{tenant}"), *others])


def assert_bucket_and_log_have_every_order(conn: Conn) -> None:
    usage = conn.rows("SELECT rule, key, ceil(used) FROM rate_limit.usage")
    used = {(rule, key): amount for rule, key, amount in usage}
    for tenant, count in conn.rows("SELECT tenant::text, count(*) FROM orders GROUP BY 1"):
        assert used["log", tenant] == count <= used["bucket", tenant]


def was_cut_short(conn: Conn, transaction: str) -> bool:
    """A restart hands out the id again if none of its WAL was written, so ask before that."""
    sql = """SELECT CASE WHEN id >= pg_snapshot_xmax(pg_current_snapshot()) THEN true
                         ELSE pg_xact_status(id) = 'aborted' END
             FROM CAST(%s AS xid8) id"""
    return bool(conn.one(sql, transaction))


def test_usage_equals_the_rows_committed_after_every_kill(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "shared_buffers": "16MB"}).create_database()
    conn, chance = db.connect(), random.Random(1)
    create_orders(conn)
    add_a_bucket_and_a_log(conn)
    has_cut_a_fold = False
    # A fold may commit just before the kill, so this goes on until one has not.
    for kill in range(60):
        if kill >= 20 and has_cut_a_fold:
            break
        fold = None
        with ordering(db):
            wait_for_orders(conn, 1)
            if kill % 3 == 2 or kill >= 20:
                fold = wait_for_a_fold(db)
            else:
                time.sleep(chance.uniform(0, 0.4))
            db.server.kill()
        db.close()
        conn = db.server.start().database(db.name).connect()
        has_cut_a_fold |= fold is not None and was_cut_short(conn, fold)
        assert_usage_equals_orders(conn)
        assert_bucket_and_log_have_every_order(conn)
    assert stored(conn, "logged") > 0
    assert has_cut_a_fold


def test_usage_equals_the_rows_on_a_standby_and_after_its_promotion(new_server: NewServer) -> None:
    db = new_server().create_database()
    conn = db.connect()
    create_orders(conn)
    add_a_bucket_and_a_log(conn)
    standby = db.server.standby()
    replica = standby.database(db.name).connect()
    with ordering(db):
        eventually(lambda: stored(replica, "logged") and journaled(replica))
        hot = "SELECT count(*) FROM orders WHERE tenant = 0"
        for _ in range(50):
            before = replica.one(hot)
            used = replica.peek("r", {"tenant": 0})["rules"][0]["used"]
            assert before <= used <= replica.one(hot)
        db.server.kill()
    standby.promote()
    assert_usage_equals_orders(replica)
    assert_bucket_and_log_have_every_order(replica)
    with ordering(standby.database(db.name)):
        wait_for_orders(replica, 100)
    wait_until_saved(replica)
    standby.restart()
    assert_usage_equals_orders(standby.database(db.name).connect())


def test_usage_equals_the_rows_in_a_dump_taken_under_load(new_server: NewServer) -> None:
    db = new_server().create_database()
    conn = db.connect()
    create_orders(conn)
    add_a_bucket_and_a_log(conn)
    with ordering(db):
        eventually(lambda: stored(conn, "logged"))
        dumps = [db.run("pg_dump") for _ in range(3)]
    for dump in dumps:
        copy = db.server.create_database(extension=False)
        copy.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)
        restored = copy.connect()
        assert journaled(restored) > 0
        assert_usage_equals_orders(restored)
        assert_bucket_and_log_have_every_order(restored)


@pytest.mark.parametrize("settings", [{}, NO_WORKERS], ids=["a worker", "none"])
def test_the_journal_levels_off(new_server: NewServer, settings: dict[str, int]) -> None:
    db = new_server(settings).create_database()
    conn = db.connect()
    create_orders(conn)
    with ordering(db):
        # Each row is one record. A key is folded at 256 of them, however long the load lasts.
        for _ in range(3):
            wait_for_orders(conn, 6000)
            eventually(lambda: journaled(conn) < 21 * 256)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_records_alone_bring_back_every_algorithm(new_server: NewServer, algorithm: str) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define(conn, policies(100, 1000)[algorithm], storage="logged")
    conn.consume("r", cost=20)
    wait_until_saved(conn)
    db.connect().execute(KEEP_RECORDS)
    for at, call in enumerate(["consume('r', '{}', 7.5)", "refund('r', '{}', 3)", "consume('r')"]):
        conn.at(50 * at)
        conn.one(f"SELECT rl_{call}")
    before = conn.peek("r", cost=90)
    conn = crash_once(db, "journal_rows >= 2")
    conn.at(100)
    assert conn.peek("r", cost=90) == before


def test_a_stuck_commit_is_counted_once_however_it_ends(new_server: NewServer) -> None:
    db = new_server(STANDBY_DOWN).create_database()
    conn = db.connect()
    define(conn, quota(100))
    released, _ = (stick_a_commit(db, f"rl_allow('r', '{{}}', {cost})") for cost in (10, 20))
    conn.consume("r")
    eventually(lambda: stored(conn, "logged") == 1 and journaled(conn) == 0)
    conn.one("SELECT pg_cancel_backend(%s)", released)
    eventually(lambda: journaled(conn) == 1)
    wait_until_saved(conn)
    assert left(conn) == 69
    assert left(crash_once(db, "true")) == 69


def test_records_from_before_a_crash_are_folded_with_no_call_on_their_keys(
    new_server: NewServer,
) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define(conn, quota(5), key="{id}")
    conn.define("dropped", [rule(quota(5))])
    db.connect().execute(KEEP_RECORDS)
    flood(conn, "r", 0, 2000)
    conn.execute("SELECT rl_consume('dropped')")
    conn.execute("SELECT rl_drop('dropped')")
    conn = crash_once(db, "journal_rows = 2001")
    conn.consume("r", {"id": "new"})
    wait_until_saved(conn)
    assert (stored(conn, "logged"), left(conn, {"id": 1999})) == (2001, 4)


def test_a_corrupt_record_fails_only_its_own_key(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define(conn, quota(5), key="{id}")
    db.connect().execute(KEEP_RECORDS)
    flood(conn, "r", 0, 20)
    conn = crash_once(db, "journal_rows = 20")
    conn.execute("UPDATE rate_limit.journal SET change = '\\x02ffff' WHERE key = '7'")
    with raises("XX001"):
        conn.peek("r", {"id": 7})
    eventually(lambda: conn.allow("r", {"id": 0}, 0) and journaled(conn) == 1)
    assert left(conn, {"id": 8}) == 4


def test_truncating_the_logged_table_forgets_the_journal_too(live_db: Database, live: Conn) -> None:
    define(live, quota(5))
    live.consume("r", cost=3)
    live.execute("TRUNCATE rate_limit.logged_counters")
    assert (journaled(live), left(live)) == (0, 5)


def test_health_shows_what_is_behind(live_db: Database, live: Conn) -> None:
    assert live.rows("TABLE rate_limit.health") == [(0, None, 0, None, None)]
    live.define("r", [rule(quota(5)), rule(quota(5), name="tries", counts="attempts")])
    locker = live_db.connect()
    locker.execute(KEEP_RECORDS)
    live.consume("r")
    behind = """SELECT unsaved = 1 AND journal_rows = 1 AND oldest_unsaved > '0.5 s'
                FROM rate_limit.health JOIN pg_stat_activity ON pid = worker_pid"""
    eventually(lambda: live.one(behind))
    locker.execute("ROLLBACK")
    wait_until_saved(live)
    live.execute("CREATE ROLE app LOGIN")
    with raises("42501"):
        live_db.connect("app").one("TABLE rate_limit.health")


def test_a_counter_is_unsaved_until_its_save_commits(conn: Conn) -> None:
    define(conn, quota(5), key="{id}", counts="attempts")
    keys = flood(conn, "r", 0, 5000)
    unsaved = keys
    while unsaved:
        unsaved = conn.one("SELECT unsaved FROM rate_limit.health")
        assert unsaved + stored(conn, "logged") >= keys


def test_records_are_replayed_in_order_whatever_the_session(new_server: NewServer) -> None:
    db = new_server({**FROZEN, **NO_WORKERS}).create_database()
    conn = db.connect()
    define(conn, bucket(100, per="1 day"))
    db.connect().execute(KEEP_RECORDS)
    for cost in (10, 20, 30):
        assert conn.allow("r", cost=cost)
    conn.execute("""WITH old AS (DELETE FROM rate_limit.journal RETURNING *)
                    INSERT INTO rate_limit.journal SELECT * FROM old ORDER BY sequence DESC""")
    db.server.kill()
    db.server.start()
    assert left(db.connect(options="-c ignore_system_indexes=on")) == 40
