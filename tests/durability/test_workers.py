"""A few workers serve every database, and none stands in an administrator's way."""

from itertools import pairwise

import pytest

from harness import FROZEN, MAJOR, NewServer, eventually, raises
from harness.calls import define, flood, left
from harness.rules import fixed, quota, rule
from harness.storage import stored, workers

PIDS = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'rate_limit worker'"
RUNNING = f"SELECT count(*) FROM ({PIDS}) workers"


def most_at_once(looks: list[set[int]]) -> int:
    """A look takes time, but processes that two in a row have found were there together."""
    return max(len(before & after) for before, after in pairwise(looks))


@pytest.mark.parametrize(("cap", "databases"), [(2, 20), (1, 4)])
def test_databases_take_turns(new_server: NewServer, cap: int, databases: int) -> None:
    settings = {"max_worker_processes": 8} | ({"rate_limit.max_workers": 1} if cap == 1 else {})
    server = new_server({**FROZEN, **settings})
    connections = [server.create_database().connect() for _ in range(databases)]
    for conn in connections:
        define(conn, quota(1), key="{id}", counts="attempts")
    running: list[set[int]] = []
    serving: list[set[int]] = []

    def watch() -> None:
        running.append({pid for (pid,) in connections[0].rows(PIDS)})
        pids = {conn.one("SELECT worker_pid FROM rate_limit.health") for conn in connections}
        serving.append(pids - {None})

    def all_have(rows: int) -> bool:
        watch()
        return all(stored(conn, "logged") == rows for conn in connections)

    def all_have_left() -> bool:
        watch()
        return not running[-1]

    for round in range(1, 4):
        for conn in connections:
            assert conn.allow("r", {"id": round})
        eventually(lambda rows=round: all_have(rows))
    eventually(all_have_left)
    assert most_at_once(serving) == cap
    # A lone worker stops serving, starts its successor, and only then exits.
    assert most_at_once(running) <= 2


def test_a_higher_cap_lets_more_workers_run(new_server: NewServer) -> None:
    server = new_server({**FROZEN, "max_worker_processes": 8, "rate_limit.max_workers": 4})
    connections = [server.create_database().connect() for _ in range(4)]
    for conn in connections:
        define(conn, quota(10**6), counts="attempts")
    eventually(lambda: all(c.allow("r") for c in connections) and connections[0].one(RUNNING) == 4)


def test_a_shutdown_saves_the_databases_that_were_waiting_their_turn(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    databases = [server.create_database() for _ in range(6)]
    for number, db in enumerate(databases):
        conn = db.connect()
        conn.define("r", [rule(fixed(5)), rule(quota(5), name="m", counts="attempts")])
        conn.consume("r")
        if number % 2:
            conn.close()
    server.restart("fast")
    for db in databases:
        assert [each["remaining"] for each in db.connect().peek("r")["rules"]] == [4, 4]


def test_with_max_workers_at_zero_commits_do_the_saving(new_server: NewServer) -> None:
    conn = new_server({**FROZEN, "rate_limit.max_workers": 0}).create_database().connect()
    define(conn, quota(5), counts="attempts")
    conn.consume("r")
    assert (stored(conn, "logged"), workers(conn)) == (1, 0)


def test_drop_database_does_not_wait_for_a_long_save(new_server: NewServer) -> None:
    server = new_server({**FROZEN, "rate_limit.max_memory": "1GB"})
    db = server.create_database()
    with db.connect() as conn:
        define(conn, fixed(1), key="{id}")
        conn.execute("""CREATE INDEX ON rate_limit.unlogged_counters (key);
                        CREATE INDEX ON rate_limit.unlogged_counters (state, key)""")
        assert flood(conn, "r", 0, 800_000) == 800_000
    admin = server.database("postgres").connect()
    assert admin.execute(f"DROP DATABASE {db.name}").statusmessage == "DROP DATABASE"
    conn = server.create_database().connect()
    define(conn, quota(5))
    conn.consume("r")
    eventually(lambda: conn.one("SELECT counters FROM rate_limit.memory") == 1)


def test_a_drop_database_that_fails_loses_nothing(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn, admin = db.connect(), db.server.database("postgres").connect()
    define(conn, quota(5), counts="attempts")
    eventually(lambda: conn.allow("r", cost=0) and workers(conn))
    conn.consume("r")
    admin.execute("SET statement_timeout = '500ms'")
    with raises("57014"):
        admin.execute(f"DROP DATABASE {db.name}")
    eventually(lambda: stored(conn, "logged") == 1)


@pytest.mark.skipif(MAJOR >= 18, reason="from 18 on, no function is found without $libdir there")
def test_the_worker_starts_whatever_dynamic_library_path(new_server: NewServer) -> None:
    conn = new_server({"dynamic_library_path": "/nowhere"}).create_database().connect()
    define(conn, quota(5), counts="attempts")
    conn.consume("r")
    eventually(lambda: workers(conn) == 1 and stored(conn, "logged") == 1)
    assert left(conn) == 4


def test_a_time_out_ends_commits_that_do_the_workers_job(new_server: NewServer) -> None:
    conn = new_server({"max_worker_processes": 0}).create_database().connect()
    define(conn, fixed(10**9), key="{id}")
    # Most of its time goes into saving, so most time-outs arrive there.
    loop = """DO $$ BEGIN FOR round IN 1..2000 LOOP
        PERFORM rl_allow('r', jsonb_build_object('id', n)) FROM generate_series(1, 500) n;
        COMMIT; END LOOP; END $$"""
    for milliseconds in range(40, 50):
        conn.execute(f"SET statement_timeout = {milliseconds}")
        with raises("57014"):
            conn.execute(loop)
