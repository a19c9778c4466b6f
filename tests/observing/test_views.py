"""The views usage, stats, events and memory."""

from datetime import timedelta

import pytest

from harness import T0, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.rules import per_minute, per_user, shared

USAGE = "SELECT * FROM rate_limit.usage ORDER BY rule_set, rule, key"
STATS = "SELECT rule_set, rule, allowed, denied, shadow_denied FROM rate_limit.stats ORDER BY 1, 2"
EVENTS = "SELECT rule, key, allowed, remaining FROM rate_limit.events ORDER BY id"
MINUTE = T0 + timedelta(minutes=1)


@pytest.mark.parametrize("storage", ["unlogged", "logged", "memory"])
def test_usage_shows_each_live_counter(conn: Conn, storage: str):
    conn.define("api", [per_user(10, storage=storage)])
    conn.consume("api", {"id": 1}, 2.5)
    conn.consume("api", {"id": 2}, 10)
    conn.peek("api", {"id": 3})
    assert conn.rows(USAGE) == [
        ("api", "user", "user:1", 10, 2.5, 7.5, MINUTE, None, 0),
        ("api", "user", "user:2", 10, 10, 0, MINUTE, None, 0),
    ]
    conn.at(60)
    assert conn.rows(USAGE) == []


def test_usage_follows_a_refilling_bucket_and_shows_debt(conn: Conn):
    policy = {"algorithm": "token_bucket", "capacity": 10, "refill_rate": 1}
    conn.define("api", [{"name": "bucket", "key": "k", "policy": policy}])
    conn.one("SELECT rl_charge('api', '{}', 14)")
    for seconds, used, remaining in [(0, 14, 0), (6, 8, 2)]:
        conn.at(seconds)
        assert conn.rows("SELECT used, remaining, reset_at FROM rate_limit.usage") == [
            (used, remaining, T0 + timedelta(seconds=14))
        ]


def test_usage_shows_the_limit_of_each_keys_case_and_follows_an_edit(conn: Conn):
    window = {"algorithm": "fixed_window", "window": 60}
    cases = [{"when": "$.id == 1", "limit": 100, **window}, {"limit": "$.max", **window}]
    conn.define("api", [per_user(0, policy=cases), shared(50)])
    conn.consume("api", {"id": 1})
    conn.consume("api", {"id": 2, "max": 7})
    conn.define("api", [per_user(0, policy=cases), shared(60)])
    conn.consume("api", {"id": 1})
    limits = conn.rows('SELECT key, "limit", remaining FROM rate_limit.usage ORDER BY key')
    assert limits == [("global", 60, 57), ("user:1", 100, 98), ("user:2", 7, 6)]


def test_usage_shows_a_block_once_and_for_as_long_as_it_lasts(conn: Conn):
    conn.define("api", [per_user(1, block_for="5 minutes")])
    assert [conn.allow("api", {"id": 1}) for _ in range(2)] == [True, False]
    blocks = "SELECT key, remaining, blocked_until FROM rate_limit.usage"
    for seconds in (0, 299):
        conn.at(seconds)
        assert conn.rows(blocks) == [("user:1", 0, T0 + timedelta(minutes=5))]
    conn.at(300)
    assert conn.rows(blocks) == []


def test_usage_counts_a_hold_until_it_is_rolled_back(db: Database, conn: Conn):
    conn.define("api", [shared(10)])
    other = db.connect()
    with other.transaction(force_rollback=True):
        other.consume("api", cost=4)
        assert conn.one("SELECT used FROM rate_limit.usage") == 4
    assert conn.rows(USAGE) == []


def test_usage_shows_only_a_digest_of_a_hashed_value(conn: Conn):
    conn.define("api", [per_minute(1, "{token|hash}", "user")])
    assert [conn.allow("api", {"token": "secret"}) for _ in range(2)] == [True, False]
    digest = conn.one("SELECT encode(sha256('secret'), 'hex')")
    assert conn.one("SELECT key FROM rate_limit.usage") == digest
    assert conn.one("SELECT key FROM rate_limit.events") == digest


def test_usage_reads_counters_that_are_only_on_disk(new_server: NewServer):
    db = new_server().create_database()
    conn = db.connect()
    conn.at(0)
    conn.define("api", [per_user(10), shared(10, storage="logged")])
    conn.consume("api", {"id": 1}, 3)
    before = conn.rows(USAGE)
    db.server.restart()
    conn = db.connect()
    conn.at(0)
    assert len(before) == 2
    assert conn.rows(USAGE) == before
    conn.consume("api", {"id": 1})
    assert conn.rows("SELECT used FROM rate_limit.usage") == [(4,), (4,)]


def test_a_dropped_rule_set_leaves_usage_and_stats(conn: Conn):
    conn.define("api", [shared(10)])
    conn.consume("api")
    conn.one("SELECT rl_drop('api')")
    assert (conn.rows(USAGE), conn.rows(STATS)) == ([], [])
    conn.define("api", [shared(10)])
    conn.consume("api")
    assert conn.rows(STATS) == [("api", "global", 1, 0, 0)]


def test_stats_count_under_the_rule_set_that_defines_the_rule(conn: Conn):
    conn.define("public", [shared(100)])
    conn.define("api", [{"include": "public"}, per_user(2)])
    assert [conn.allow("api", {"id": 1}) for _ in range(3)] == [True, True, False]
    conn.consume("public")
    conn.peek("api", {"id": 1})
    assert conn.rows(STATS) == [("api", "user", 2, 1, 0), ("public", "global", 3, 0, 0)]


def test_stats_lose_no_concurrent_call_and_outlast_connections(db: Database, conn: Conn):
    conn.define("api", [shared(1000)])

    def call(_: int) -> None:
        with db.connect() as caller:
            caller.at(0)
            caller.one("SELECT count(rl_allow('api')) FROM generate_series(1, 500)")

    in_parallel(8, call)
    assert conn.rows(STATS) == [("api", "global", 1000, 3000, 0)]


def test_a_rollback_erases_neither_stats_nor_events(conn: Conn):
    conn.define("api", [shared(1)])
    with raises("PT429"), conn.transaction():
        conn.one("SELECT rl_enforce('api')")
        conn.one("SELECT rl_enforce('api')")
    assert conn.rows(STATS) == [("api", "global", 1, 1, 0)]
    assert conn.rows("SELECT at, rule_set, allowed FROM rate_limit.events") == [(T0, "api", False)]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("DEFAULT", [(False, 0)]),
        ("'all'", [(True, 1), (True, 0), (False, 0)]),
        ("'none'", []),
    ],
)
def test_log_events_chooses_the_events(conn: Conn, setting: str, expected: list[tuple[bool, int]]):
    conn.define("api", [per_user(2)])
    conn.execute(f"SET rate_limit.log_events = {setting}")
    for _ in range(3):
        conn.consume("api", {"id": 1})
    conn.peek("api", {"id": 1})
    assert conn.rows(EVENTS) == [("user", "user:1", *event) for event in expected]


def test_events_keep_only_the_latest(conn: Conn):
    conn.define("api", [per_user(0)])
    conn.one(
        "SELECT count(rl_allow('api', jsonb_build_object('id', n)))"
        " FROM generate_series(1, 50000) AS n"
    )
    numbers = [int(key.removeprefix("user:")) for _, key, _, _ in conn.rows(EVENTS)]
    assert 100 <= len(numbers) < 50_000
    assert numbers == list(range(50_001 - len(numbers), 50_001))


def test_a_long_key_is_logged_as_valid_text(conn: Conn):
    conn.define("api", [per_user(0)])
    conn.consume("api", {"id": "€" * 20_000})
    assert conn.one("SELECT key FROM rate_limit.events").startswith("user:" + "€" * 10)


def test_each_database_sees_only_its_own(db: Database, conn: Conn):
    conn.define("api", [shared(1)])
    assert [conn.allow("api") for _ in range(2)] == [True, False]
    elsewhere = db.server.create_database()
    other = elsewhere.connect()
    other.at(0)
    other.define("api", [shared(1)])
    assert (other.rows(USAGE), other.rows(EVENTS)) == ([], [])
    assert other.one("SELECT coalesce(sum(allowed + denied), 0) FROM rate_limit.stats") == 0
    elsewhere.drop()


def test_memory_grows_with_the_counters(new_server: NewServer):
    conn = new_server().create_database().connect()
    conn.at(0)
    conn.define("api", [per_user(5, storage="memory")])
    memory = "SELECT counters, used_bytes, reserved_bytes FROM rate_limit.memory"
    ((counters_before, used_before, _),) = conn.rows(memory)
    conn.one(
        "SELECT count(rl_allow('api', jsonb_build_object('id', n)))"
        " FROM generate_series(1, 20000) AS n"
    )
    ((counters, used, reserved),) = conn.rows(memory)
    assert 20_000 <= counters - counters_before < 20_010
    assert used_before < used <= reserved <= 256 * 2**20


@pytest.mark.parametrize("view", ["usage", "stats", "events", "memory"])
def test_views_are_for_administrators_and_pg_monitor(db: Database, conn: Conn, view: str):
    conn.define("api", [per_minute(1, "global", "user", policy={"algorithm": "quota", "limit": 1})])
    assert [conn.allow("api") for _ in range(2)] == [True, False]
    conn.execute("""
        CREATE ROLE monitor LOGIN IN ROLE pg_monitor; CREATE ROLE admin LOGIN;
        CREATE ROLE caller LOGIN; CREATE ROLE stranger LOGIN;
        GRANT ALL ON rate_limit.rules TO admin; SELECT rl_grant('api', 'caller', manage => true)""")
    count = f"SELECT count(*) FROM rate_limit.{view}"
    assert [db.connect(role).one(count) for role in ("monitor", "admin")] == [1, 1]
    for role in ("caller", "stranger"):
        with raises("42501"):
            db.connect(role).one(count)

    conn.execute("""
        GRANT USAGE ON SCHEMA rate_limit TO PUBLIC;
        GRANT SELECT ON ALL TABLES IN SCHEMA rate_limit TO PUBLIC;
        GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA rate_limit TO PUBLIC""")
    with raises("42501"):
        db.connect("stranger").one(count)


def test_one_rule_sets_usage_reads_no_others_rows(db: Database, conn: Conn) -> None:
    policy = {"algorithm": "quota", "limit": 10}
    for name, keys in [("few", 3), ("many", 2000)]:
        conn.define(name, [{"name": "n", "key": "{id}", "policy": policy}])
        calls = (
            "SELECT count(rl_allow(%s, jsonb_build_object('id', n))) FROM generate_series(1, %s) n"
        )
        conn.one(calls, name, keys)
    eventually(lambda: conn.one("SELECT count(*) FROM rate_limit.logged_counters") == 2003)
    reader = db.connect()
    reader.execute("BEGIN")
    assert reader.allow("few", {"id": 4})
    shown = reader.rows("SELECT key, used FROM rate_limit.usage_rows('few') ORDER BY key")
    assert shown == [(str(key), 1) for key in range(1, 5)]
    read = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_all_tables
              WHERE relname = 'logged_counters'"""
    assert reader.one(read) == 3
