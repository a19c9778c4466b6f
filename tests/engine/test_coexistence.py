"""The extension beside PostgreSQL's other features, and beside an administrator at work."""

from concurrent.futures import ThreadPoolExecutor

from harness import MAJOR, Conn, Database, NewServer, Server, eventually, raises
from harness.calls import define, left
from harness.rules import bucket, fixed, log, quota, rule
from harness.storage import durable, stored, workers


def test_keys_of_every_size_class_of_shared_memory(conn: Conn) -> None:
    conn.define("r", [rule(bucket(1, per=60), key="{k}"), rule(fixed(1), name="m", key="{k}")])
    calls = """SELECT count(*) FILTER (WHERE rl_allow('r', jsonb_build_object('k', key)))
               FROM generate_series(1, 9000, 31) length, generate_series(1, 3) n,
                    concat(n, repeat('x', length)) key"""
    assert [conn.one(calls), conn.one(calls)] == [291 * 3, 0]


def test_installing_runs_nothing_from_the_target_schema(empty_db: Database) -> None:
    conn = empty_db.connect()
    for lookalike in ["pg_extension_config_dump(text, text)", "format(text, name, text)"]:
        conn.execute(f"""CREATE FUNCTION public.{lookalike} RETURNS text LANGUAGE plpgsql
                         AS 'BEGIN RAISE division_by_zero; END'""")
    conn.execute("ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO PUBLIC")
    with conn.transaction():
        conn.execute("CREATE EXTENSION rate_limit")
        assert conn.one("SHOW search_path") == '"$user", public'
    dumped = "SELECT cardinality(extconfig) FROM pg_extension WHERE extname = 'rate_limit'"
    assert conn.one(dumped) == 7


def test_a_wrapper_that_claims_to_be_parallel_safe_is_refused(conn: Conn) -> None:
    define(conn, quota(5))
    conn.execute("""CREATE FUNCTION wrapper() RETURNS boolean PARALLEL SAFE LANGUAGE plpgsql
                    AS $$BEGIN RETURN rl_allow('r'); END$$""")
    conn.execute(f"SET {'force_parallel_mode' if MAJOR == 15 else 'debug_parallel_query'} = on")
    with raises("0A000", "parallel"):
        conn.one("SELECT wrapper()")
    assert left(conn) == 5


def test_an_edit_that_fails_halfway_leaves_no_rule_cached(conn: Conn) -> None:
    define(conn, quota(5))
    with raises("PT429"):
        edit = "UPDATE rate_limit.rules SET policy = %s RETURNING rl_enforce('r', '{}', 2000)"
        conn.one(edit, quota(1000))
    assert left(conn) == 5


def test_truncating_both_tables_in_any_order_deadlocks_no_commit(db: Database) -> None:
    administrator, caller = db.connect(), db.connect()
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND pid = %s"
    define(caller, log(5))
    define(caller, log(5), block_for="1 hour", counts="commits")
    for tables in [("logged", "unlogged"), ("unlogged", "logged")]:
        caller.execute("BEGIN; SELECT rl_allow('r')")
        with ThreadPoolExecutor() as pool:
            with administrator.transaction():
                for table in tables:
                    administrator.execute(f"TRUNCATE rate_limit.{table}_counters")
                    if table == "logged":
                        commit = pool.submit(caller.execute, "COMMIT")
                        eventually(lambda: administrator.one(waiting, caller.info.backend_pid))
            assert commit.result().statusmessage == "COMMIT"
        assert left(caller) == 5


def test_work_on_one_table_holds_up_no_commit_on_the_other(db: Database) -> None:
    administrator, caller = db.connect(), db.connect()
    define(caller, quota(5))
    caller.execute("SET lock_timeout = '5s'")
    with administrator.transaction():
        administrator.execute("DELETE FROM rate_limit.unlogged_counters")
        assert caller.allow("r")


def test_truncating_the_logged_table_clears_a_rule_that_was_moved_there(conn: Conn) -> None:
    define(conn, log(5))
    define(conn, log(5), block_for="1 hour", counts="commits")
    conn.consume("r", cost=3)
    conn.execute("TRUNCATE rate_limit.logged_counters")
    assert left(conn) == 5


def test_reading_usage_fails_no_serializable_transaction(db: Database) -> None:
    connections = [db.connect(), db.connect()]
    define(connections[0], quota(5), key="{id}")
    for number, conn in enumerate(connections):
        conn.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT * FROM rate_limit.usage")
        conn.allow("r", {"id": number})
    assert [conn.execute("COMMIT").statusmessage for conn in connections] == ["COMMIT"] * 2


def test_a_block_outlasts_the_edit_that_removes_block_for(conn: Conn) -> None:
    define(conn, fixed(1, 1), block_for="1 hour")
    assert [conn.allow("r"), conn.allow("r")] == [True, False]
    define(conn, fixed(1, 1))
    conn.at(3599)
    assert conn.consume("r")["reason"] == "blocked"
    conn.at(3600)
    assert conn.allow("r")


def test_an_owner_can_drop_a_database_by_force(conn: Conn, shared_server: Server) -> None:
    conn.execute("CREATE ROLE proprietor LOGIN")
    db = shared_server.create_database(options="OWNER proprietor")
    with db.connect() as caller:
        define(caller, quota(5))
        eventually(lambda: caller.allow("r", cost=0) and workers(caller) == 1)
    with shared_server.database("postgres").connect(user="proprietor") as owner:
        assert owner.execute(f"DROP DATABASE {db.name} WITH (FORCE)").statusmessage


def test_a_guard_reads_a_generated_column_or_says_that_it_cannot(conn: Conn) -> None:
    define(conn, quota(1), when="$.big == true")
    for kind, sqlstate in [("STORED", "PT429"), ("VIRTUAL", "0A000")][: 2 if MAJOR >= 18 else 1]:
        conn.execute(f"""
            CREATE TABLE {kind}_rows (n int, big boolean GENERATED ALWAYS AS (n > 10) {kind});
            CREATE TRIGGER guard AFTER INSERT ON {kind}_rows
            FOR EACH ROW EXECUTE FUNCTION rl_guard('r')""")
        with raises(sqlstate):
            conn.execute(f"INSERT INTO {kind}_rows VALUES (100), (100)")


def test_a_commit_that_does_the_workers_job_waits_for_no_table(new_server: NewServer) -> None:
    db = new_server({"max_worker_processes": 0, "lock_timeout": "5s"}).create_database()
    administrator, caller = db.connect(), db.connect()
    define(caller, quota(5))
    with administrator.transaction():
        administrator.execute("TRUNCATE rate_limit.unlogged_counters")
        assert caller.allow("r")
    assert len(durable(caller)) == 1


def test_attempts_beside_a_memory_rule_are_saved_with_no_worker(new_server: NewServer) -> None:
    conn = new_server({"max_worker_processes": 0}).create_database().connect()
    attempts = rule(quota(5), name="m", counts="attempts")
    conn.define("r", [rule(quota(5), storage="memory"), attempts])
    assert conn.allow("r")
    assert stored(conn, "logged") == 1


def test_a_rolled_back_delete_hides_no_block(new_server: NewServer) -> None:
    db = new_server().create_database()
    with db.connect() as conn:
        define(conn, log(5), key="{id}")
        conn.one("SELECT rl_block('r', %s, '1 day', 'n')", {"id": 1})
    db.server.restart("fast")
    conn = db.connect()
    with conn.transaction(force_rollback=True):
        conn.execute("DELETE FROM rate_limit.logged_counters")
        assert conn.allow("r", {"id": 2})
    assert conn.peek("r", {"id": 1})["reason"] == "blocked"
