"""A stuck commit, a lock or a full disk holds up nobody, and nothing else is lost to one."""

from pathlib import Path

import psycopg
import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.calls import define, flood, left
from harness.durability import NO_WORKERS, STANDBY_DOWN, crash_once, stick_a_commit
from harness.rules import fixed, quota, rule
from harness.small_disk import ServerWithSmallDisk
from harness.storage import stored, wait_until_saved


def test_commits_on_a_key_pass_one_that_is_stuck(new_server: NewServer) -> None:
    db = new_server(STANDBY_DOWN).create_database()
    conn = db.connect()
    define(conn, quota(10**6), key="{id}")
    # This one has a key in every stripe.
    stick_a_commit(db, "rl_allow('r', jsonb_build_object('id', generate_series(0, 4999)))")
    conn.execute("SET lock_timeout = '1ms'")
    assert flood(conn, "r", 0, 5000) == 5000
    assert left(conn, {"id": 0}) == 10**6 - 2


def test_a_stuck_commit_keeps_nothing_else_from_being_saved(new_server: NewServer) -> None:
    db = new_server(STANDBY_DOWN).create_database()
    conn = db.connect()
    define(conn, quota(5), key="{id}")
    conn.define("tries", [rule(quota(1), key="{id}", counts="attempts")])
    stick_a_commit(db, """rl_allow('r', '{"id": 0}')""")
    flood(conn, "tries", 0, 5000)
    conn.execute("""SELECT rl_block('r', jsonb_build_object('id', id), '1 day', 'n')
                    FROM generate_series(1, 100) id""")
    conn.execute("""BEGIN READ ONLY; SELECT rl_allow('r', '{"id": 0}'); COMMIT""")
    conn = crash_once(db, "unsaved = 0")
    assert (flood(conn, "tries", 0, 5000), flood(conn, "r", 1, 100)) == (0, 0)
    assert left(conn, {"id": 0}) == 3


def test_a_stuck_commit_fills_no_memory_for_other_databases(new_server: NewServer) -> None:
    server = new_server({**STANDBY_DOWN, "rate_limit.max_memory": "4MB"})
    db, other = server.create_database(), server.create_database()
    connections = [db.connect(), other.connect()]
    for conn in connections:
        define(conn, quota(1), key="{id}", counts="attempts")
    connections[0].define("stuck", [rule(quota(5))])
    stick_a_commit(db, "rl_allow('stuck')")
    for conn in connections:
        assert sum(flood(conn, "r", first, 1000) for first in range(0, 25_000, 1000)) == 25_000


def test_backends_exit_past_a_stuck_commit_with_no_worker(new_server: NewServer) -> None:
    db = new_server({**STANDBY_DOWN, **NO_WORKERS, "max_connections": 20}).create_database()
    conn = db.connect()
    define(conn, quota(1000))
    conn.define("tries", [rule(quota(1), key="{id}", counts="attempts")])
    stick_a_commit(db, "rl_allow('r')")
    for number in range(40):
        with db.connect() as short:
            short.execute("SET default_transaction_read_only = on")
            assert flood(short, "tries", 100 * number, 100) == 100
    clients = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'"
    eventually(lambda: conn.one(clients) == 2)


def test_an_open_edit_of_one_table_keeps_no_block_from_the_other(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    define(conn, fixed(5), key="{id}")
    flood(conn, "r", 0, 1000)
    db.connect().execute("BEGIN; DELETE FROM rate_limit.unlogged_counters WHERE false")
    flood(conn, "r", 0, 1000)
    conn.one("SELECT rl_block('r', %s, '1 day', 'n')", {"id": 1})
    conn = crash_once(db, "(SELECT count(*) FROM rate_limit.logged_counters) = 2")
    assert conn.peek("r", {"id": 1})["reason"] == "blocked"


@pytest.mark.parametrize("settings", [{}, NO_WORKERS], ids=["a worker", "none"])
@pytest.mark.parametrize("table", ["logged_counters", "unlogged_counters", "journal"])
def test_a_prepared_lock_stalls_no_shutdown(
    new_server: NewServer, table: str, settings: dict[str, int]
) -> None:
    db = new_server({**FROZEN, **settings}).create_database()
    conn = db.connect()
    storages = ["logged", "unlogged"]
    conn.define("r", [rule(quota(9), name=it, storage=it, counts="attempts") for it in storages])
    conn.consume("r")
    db.connect().execute(f"BEGIN; LOCK rate_limit.{table}; PREPARE TRANSACTION 'forgotten'")
    conn.execute("SET lock_timeout = '1ms'")
    assert conn.allow("r")
    db.server.stop("fast")
    assert "database system is shut down" in db.server.log


@pytest.mark.parametrize("table", ["logged_counters", "journal"])
def test_a_locked_row_holds_up_no_other_and_no_shutdown(new_server: NewServer, table: str) -> None:
    db = new_server(FROZEN).create_database()
    conn, locker = db.connect(), db.connect()
    define(conn, quota(9), key="{id}")
    flood(conn, "r", 0, 1)
    wait_until_saved(conn)
    conn.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    flood(locker, "r", 0, 1)
    locker.execute(f"BEGIN; SELECT FROM rate_limit.{table} FOR SHARE; PREPARE TRANSACTION 'p'")
    conn.execute("COMMIT")
    flood(conn, "r", 0, 300)
    eventually(lambda: stored(conn, "logged") == 300)
    db.server.restart("fast")
    assert left(db.connect(), {"id": 0}) == 6


def test_a_row_that_cannot_be_written_holds_up_few_others(live: Conn) -> None:
    live.execute("CREATE UNIQUE INDEX ON rate_limit.logged_counters (key)")
    live.define("taken", [rule(quota(9), key="7")])
    live.consume("taken")
    wait_until_saved(live)
    define(live, quota(9), key="{id}", counts="attempts")
    flood(live, "r", 0, 1000)
    eventually(lambda: stored(live, "logged") > 950)
    last_error = "SELECT last_error FROM rate_limit.health"
    assert "duplicate key" in eventually(lambda: live.one(last_error))


def test_a_failed_commit_that_has_folded_leaves_no_record_behind(new_server: NewServer) -> None:
    db = new_server({**FROZEN, **NO_WORKERS}).create_database()
    conn, other = db.connect(), db.connect()
    define(conn, quota(1000), key="{id}")
    conn.execute("CREATE TABLE t (id int)")
    flood(conn, "r", 0, 200)
    for session in (conn, other):
        session.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; INSERT INTO t SELECT count(*) FROM t")
    flood(other, "r", 0, 200)
    conn.execute("COMMIT")
    with raises("40001"):
        other.execute("COMMIT")
    db.server.restart("fast")
    conn = db.connect()
    assert conn.rows("SELECT DISTINCT used FROM rate_limit.usage") == [(1,)]
    assert conn.one("SELECT journal_rows FROM rate_limit.health") == 0


def test_calls_go_on_from_memory_on_a_full_disk(scratch: Path) -> None:
    with ServerWithSmallDisk(str(scratch), "256k,mode=700", FROZEN) as server:
        conn = server.create_database().connect()
        conn.execute(f"CREATE TABLESPACE small LOCATION '{scratch}'")
        conn.execute("ALTER TABLE rate_limit.unlogged_counters SET TABLESPACE small")
        define(conn, fixed(1), key="{id}")
        conn.define("lasting", [rule(quota(5), counts="attempts")])
        assert flood(conn, "r", 0, 5000) == 5000
        failing = "SELECT worker_pid FROM rate_limit.health WHERE last_error ~ 'No space left'"
        worker = eventually(lambda: conn.one(failing))
        assert [flood(conn, "r", 0, 6000), conn.allow("lasting")] == [1000, True]
        eventually(lambda: stored(conn, "logged") == 1)
        assert conn.one(failing) == worker
        assert server.log.count("could not save") == 1

        conn.execute("ALTER TABLE rate_limit.unlogged_counters SET TABLESPACE pg_default")
        eventually(lambda: stored(conn, "unlogged") == 6000)
        eventually(lambda: conn.one("SELECT last_error IS NULL FROM rate_limit.health"))


def test_a_commit_that_cannot_do_the_workers_job_still_commits(new_server: NewServer) -> None:
    conn = new_server({**FROZEN, **NO_WORKERS}).create_database().connect()
    conn.execute("CREATE INDEX unwritable ON rate_limit.logged_counters (lower(key))")
    define(conn, quota(1), key="{id}", counts="attempts")
    assert [flood(conn, "r", 0, 500), flood(conn, "r", 0, 600)] == [500, 100]
    assert conn.one("SELECT unsaved FROM rate_limit.health WHERE last_error <> ''") == 600
    conn.execute("DROP INDEX rate_limit.unwritable")
    conn.define("other", [rule(quota(10**6))])
    eventually(lambda: conn.allow("other") and stored(conn, "logged") >= 600)


@pytest.mark.parametrize("guarded", [False, True])
def test_drop_extension_under_load(live_db: Database, live: Conn, guarded: bool) -> None:
    live.define("r", [rule(quota(10**9), key="{id}"), rule(fixed(10**9), name="m", key="{id}")])
    live.execute("CREATE TABLE t (id int)")
    if guarded:
        live.execute("""CREATE TRIGGER guard AFTER INSERT ON t
                        FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")
    clients = [live_db.connect() for _ in range(4)]

    def work(number: int) -> str | None:
        if number == len(clients):
            eventually(lambda: live.one("SELECT count(*) FROM t") > 100)
            return live.execute("DROP EXTENSION rate_limit CASCADE").statusmessage
        try:
            for id in range(number, 10**7, len(clients)):
                with clients[number].transaction():
                    clients[number].one("INSERT INTO t VALUES (%s)", id)
                    clients[number].one("SELECT rl_reserve('r', %s)", {"id": id})
                    clients[number].consume("r", {"id": -id})
        except psycopg.Error as error:
            return error.sqlstate
        return None

    *failures, dropped = in_parallel(len(clients) + 1, work)
    assert dropped == "DROP EXTENSION"
    assert set(failures) <= {"42704", "42883"}
