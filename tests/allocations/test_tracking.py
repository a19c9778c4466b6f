"""rl_track and rl_untrack, and when rows are counted again."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Conn, Database, NewServer, eventually, raises
from harness.allocations import (
    MEMBERS,
    PARTITIONED_MEMBERS,
    WAITING,
    allocation,
    assert_usage_equals_rows,
    join,
    seats,
    track,
)
from harness.calls import used
from harness.rules import quota, rule
from harness.storage import stored

TRACK = "SELECT rl_track('r', 'members')"
TRIGGERS = "SELECT count(*) FROM pg_trigger WHERE tgname LIKE 'RL_track%%'"


def test_the_rows_that_exist_are_counted(conn: Conn) -> None:
    conn.execute(MEMBERS)
    join(conn, 1, 5)
    join(conn, 2, 2)
    conn.execute("UPDATE members SET deleted_at = now() WHERE id = 7")
    conn.define("r", [seats()])
    assert conn.one(TRACK) == 7
    assert assert_usage_equals_rows(conn) == {1: 5, 2: 1}
    with raises("PT429"):
        join(conn, 1)
    join(conn, 2, 2)


def test_both_follow_the_transaction(conn: Conn) -> None:
    conn.execute(MEMBERS)
    conn.define("r", [seats()])
    join(conn, 1, 2)
    with conn.transaction(force_rollback=True):
        conn.one(TRACK)
        join(conn, 1)
        assert used(conn) == {"1": 3}
    assert (used(conn), conn.one(TRIGGERS)) == ({}, 0)
    with conn.transaction():
        conn.one(TRACK)
        join(conn, 1)
        conn.one(TRACK)
        with conn.transaction(force_rollback=True):
            conn.one("SELECT rl_untrack('r', 'members')")
        conn.execute("DELETE FROM members WHERE id = 1")
    assert assert_usage_equals_rows(conn) == {1: 2}
    conn.one("SELECT rl_untrack('r', 'members')")
    join(conn, 1, 9)
    assert (used(conn), conn.one(TRIGGERS)) == ({}, 0)
    with raises("42704", "does not track"):
        conn.one("SELECT rl_untrack('r', 'members')")


@pytest.mark.parametrize(
    "drift",
    [
        "ALTER TABLE members DISABLE TRIGGER USER; DELETE FROM members WHERE id = 1",
        "SET session_replication_role = replica; DELETE FROM members; RESET ALL",
        "ALTER TABLE members DETACH PARTITION team_1",
        "DROP TABLE team_1",
        """CREATE TABLE team_2 (LIKE members);
           INSERT INTO team_2 VALUES (8, 1, 1, NULL, 2);
           ALTER TABLE members ATTACH PARTITION team_2 FOR VALUES IN (2)""",
        """CREATE TABLE team_2 PARTITION OF members FOR VALUES IN (2);
           UPDATE members SET team = 2; TRUNCATE team_2""",
        "ALTER TABLE members ALTER bytes TYPE bigint USING bytes * 2",
    ],
    ids=["disabled", "replica", "detached", "dropped", "attached", "new partition", "rewritten"],
)
def test_repeating_it_repairs_what_no_trigger_sees(conn: Conn, drift: str) -> None:
    track(conn, 9, PARTITIONED_MEMBERS)
    conn.execute("INSERT INTO members (account, team) VALUES (1, 0), (1, 1)")
    conn.execute(drift)
    assert conn.one("SELECT coalesce(sum(bytes), 0) FROM members") != used(conn)["1"]
    conn.one(TRACK)
    assert_usage_equals_rows(conn)
    join(conn, 1)
    assert_usage_equals_rows(conn)
    eventually(lambda: stored(conn, "logged") <= 1)


def test_a_detached_partition_is_on_its_own(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.execute("ALTER TABLE members DETACH PARTITION team_1")
    conn.execute("SELECT rl_untrack('r', 'members'); SELECT rl_drop('r'); TRUNCATE team_1")
    assert used(conn) == {}


def test_several_tables_feed_one_rule_set(conn: Conn) -> None:
    track(conn, cost=None)
    conn.execute("CREATE TABLE invitations (account int); INSERT INTO invitations VALUES (1), (2)")
    join(conn, 1)
    assert conn.one("SELECT rl_track('r', 'invitations')") == 2
    conn.execute("INSERT INTO invitations VALUES (1)")
    with raises("PT429"):
        join(conn, 1)
    conn.execute("TRUNCATE members")
    assert used(conn) == {"1": 2, "2": 1}
    join(conn, 1)
    conn.one("SELECT rl_untrack('r', 'invitations')")
    assert used(conn) == {"1": 1}


def test_a_rule_can_be_for_one_of_the_tables(conn: Conn) -> None:
    conn.execute(f"{PARTITIONED_MEMBERS}; CREATE TABLE files (owner text, size int)")
    conn.execute("INSERT INTO files VALUES ('ann', 4); INSERT INTO members (account) VALUES (1)")
    of_files = {"key": "{owner}", "cost": "$.size", "when": '$.rl.table == "files"'}
    conn.define("r", [seats(when='$.rl.table == "members"'), seats(9, name="m", **of_files)])
    conn.execute("SELECT rl_track('r', 'members'), rl_track('r', 'files')")
    conn.execute("INSERT INTO files VALUES ('ann', 5); INSERT INTO members (account) VALUES (1)")
    assert used(conn) == {"1": 2, "ann": 9}


def test_a_condition_may_test_the_columns_of_a_table_that_is_not_tracked_yet(conn: Conn) -> None:
    when = '($.rl.table == "members" && $.team == 0) || ($.rl.table == "files" && $.kept == true)'
    track(conn, when=when, cost=None)
    conn.execute("CREATE TABLE files (account int, kept bool); SELECT rl_track('r', 'files')")
    conn.execute("INSERT INTO files VALUES (1, true), (1, false)")
    join(conn, 1)
    assert used(conn) == {"1": 2}


@pytest.mark.parametrize("when", ["$.team == 0", "$.team < 0.5", "$.account > 0 && $.team != null"])
def test_a_condition_cannot_need_a_column_of_another_table(conn: Conn, when: str) -> None:
    track(conn, when=when, cost=None)
    conn.execute("CREATE TABLE invitations (account int)")
    with raises("22023", '"team"', '"invitations"'):
        conn.one("SELECT rl_track('r', 'invitations')")
    conn.define("r", [seats(1, when=f'$.rl.table == "invitations" || ({when})', cost=None)])
    conn.execute("SELECT rl_track('r', 'invitations'); INSERT INTO invitations VALUES (1)")
    with raises("22023", '"team"', '"invitations"'):
        conn.define("r", [seats(when=when, cost=None)])
    with raises("PT429"):
        join(conn, 1)


@pytest.mark.parametrize(
    ("columns", "supplied"), [("team int", '{"account": 1}'), ("account int", '{"deleted_at": 1}')]
)
def test_a_context_function_cannot_stand_in_for_a_column(
    conn: Conn, columns: str, supplied: str
) -> None:
    track(conn, cost=None)
    conn.execute(f"""CREATE TABLE invitations ({columns});
        CREATE FUNCTION more(invitations) RETURNS jsonb RETURN '{supplied}'::jsonb;
        SELECT rl_track('r', 'invitations', 'more')""")
    with raises("22023", "context function"):
        conn.execute("INSERT INTO invitations SELECT 1 FROM generate_series(1, 9)")


def test_one_table_feeds_several_rule_sets(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.define("it's \\ all", [rule(allocation(2), key="all")])
    conn.one("SELECT rl_track(%s, 'members')", "it's \\ all")
    join(conn, 1, 2)
    conn.execute("UPDATE members SET team = 1")
    with raises("PT429"):
        join(conn, 2)
    assert used(conn) == {"1": 2, "all": 2}
    conn.execute("TRUNCATE members")
    assert used(conn) == {}


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_it_waits_for_writers_and_counts_what_they_commit(
    db: Database, conn: Conn, isolation: str
) -> None:
    track(conn)
    writer, observer = db.connect(), db.connect()
    conn.execute(f"BEGIN ISOLATION LEVEL {isolation}; SELECT 1")
    with ThreadPoolExecutor() as pool:
        with writer.transaction():
            join(writer, 1, 2)
            counting = pool.submit(conn.one, TRACK)
            eventually(lambda: observer.one(WAITING, conn.info.backend_pid))
        assert counting.result() == 2
        # Readers and calls go on, and writers wait.
        assert assert_usage_equals_rows(observer) == {1: 2}
        joining = pool.submit(join, writer, 1)
        eventually(lambda: observer.one(WAITING, writer.info.backend_pid))
        conn.execute("COMMIT")
        joining.result()
    assert assert_usage_equals_rows(observer) == {1: 3}


def test_it_keeps_to_a_table_that_is_renamed_while_it_waits(db: Database, conn: Conn) -> None:
    conn.execute(MEMBERS)
    join(conn, 1, 2)
    conn.define("r", [seats()])
    migration, observer = db.connect(), db.connect()
    with ThreadPoolExecutor() as pool:
        with migration.transaction():
            migration.execute("ALTER TABLE members RENAME TO old; CREATE TABLE members (LIKE old)")
            counting = pool.submit(conn.one, TRACK)
            eventually(lambda: observer.one(WAITING, conn.info.backend_pid))
        assert counting.result() == 2
    assert conn.one(f"{TRIGGERS} AND tgrelid = 'old'::regclass") == conn.one(TRIGGERS) == 3


def test_it_is_refused_while_a_statement_writes_the_table(conn: Conn) -> None:
    track(conn)
    with raises("55006"):
        conn.execute("INSERT INTO members (account) VALUES (1) RETURNING rl_track('r', 'members')")


def test_counting_takes_no_shared_memory(new_server: NewServer) -> None:
    keys = 30_000
    settings = {"rate_limit.max_memory": "4MB", "maintenance_work_mem": "1MB", "work_mem": "64kB"}
    conn = new_server(settings).create_database().connect()
    conn.execute(MEMBERS)
    conn.execute(
        f"INSERT INTO members (account) SELECT n % {keys} FROM generate_series(1, 60000) n"
    )
    conn.define("r", [seats()])
    assert conn.one(TRACK) == 2 * keys
    assert conn.rows("SELECT used, count(*) FROM rate_limit.usage GROUP BY 1") == [(2, keys)]
    conn.execute("TRUNCATE members")
    assert used(conn) == {}


EDITS = {
    "key": ({"key": "t{team}"}, {"t0": 5}),
    "cost": ({"cost": None}, {"1": 1, "2": 1}),
    "when": ({"when": "$.bytes > 2"}, {"2": 3, "3": 4}),
}


@pytest.mark.parametrize("field", EDITS)
@pytest.mark.parametrize("plain_sql", [False, True], ids=["rl_define", "plain SQL"])
def test_an_edit_of_what_rows_hold_counts_again(conn: Conn, field: str, plain_sql: bool) -> None:
    track(conn, 9)
    conn.execute("""INSERT INTO members (account, bytes, deleted_at)
                    VALUES (1, 2, NULL), (2, 3, NULL), (3, 4, now())""")
    change, expected = EDITS[field]

    def edit() -> None:
        if plain_sql:
            conn.one(f'UPDATE rate_limit.rules SET "{field}" = %s', change[field])
        else:
            conn.define("r", [seats(9, **change)])

    with conn.transaction(force_rollback=True):
        edit()
        assert used(conn) == expected
    assert_usage_equals_rows(conn)
    edit()
    assert used(conn) == expected


def test_other_edits_neither_count_nor_wait(db: Database, conn: Conn) -> None:
    track(conn)
    writer = db.connect()
    conn.execute("SET lock_timeout = '5s'")
    with writer.transaction():
        join(writer, 1)
        conn.define("r", [seats(7, mode="shadow")])
        conn.define("r", [seats(7, name="m", renamed_from="n")])
        conn.execute("UPDATE rate_limit.rules SET name = 'n'")
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_a_rule_that_is_added_put_back_or_turned_on_is_counted(conn: Conn) -> None:
    track(conn)
    other = rule(allocation(9), name="m", key="all")
    for absence in ([other], [other, seats(mode="off")]):
        conn.define("r", absence)
        join(conn, 1, 4)
        conn.define("r", [seats()])
        assert_usage_equals_rows(conn)
    with conn.transaction():
        conn.execute("DELETE FROM rate_limit.rules")
        sql = (
            "INSERT INTO rate_limit.rules (rule_set, name, key, policy) VALUES ('r', 'm', 'k', %s)"
        )
        conn.one(sql, allocation(9))
    assert used(conn) == {"k": 8}


def test_a_migration_that_starts_like_a_dump_is_counted(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    conn.execute("SET check_function_bodies = off")
    sql = """INSERT INTO rate_limit.rules (rule_set, position, name, key, policy)
             VALUES ('r', 2, 'm', 'all', %s)"""
    conn.one(sql, allocation(9))
    assert used(conn) == {"1": 2, "all": 2}


@pytest.mark.parametrize(
    ("change", "sqlstate"),
    [
        ("ALTER TABLE members OWNER TO pg_read_all_stats", "42501"),
        ("ALTER TABLE members OWNER TO pg_read_all_stats; SELECT rl_drop('r')", "42501"),
        ("DELETE FROM rate_limit.rules", "42704"),
    ],
    ids=["owner", "dropped", "deleted"],
)
def test_a_table_can_be_untracked_once_its_writes_fail(
    conn: Conn, change: str, sqlstate: str
) -> None:
    track(conn)
    join(conn, 1)
    conn.execute(change)
    with raises(sqlstate, "rl_untrack"):
        conn.execute("DELETE FROM members")
    conn.execute("SELECT rl_untrack('r', 'members'); DELETE FROM members")
    assert (used(conn), conn.one(TRIGGERS)) == ({}, 0)


def test_a_rule_set_that_takes_the_name_of_a_deleted_one_is_counted(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    conn.execute("DELETE FROM rate_limit.rules")
    conn.define("s", [seats()])
    conn.one("SELECT rl_rename('s', 'r')")
    assert assert_usage_equals_rows(conn) == {1: 2}


@pytest.mark.parametrize("table", [MEMBERS, PARTITIONED_MEMBERS], ids=["plain", "partitioned"])
def test_dropping_the_last_table_gives_all_back(conn: Conn, table: str) -> None:
    track(conn, table=table)
    join(conn, 1, 2)
    with conn.transaction(force_rollback=True):
        conn.execute("DROP TABLE members")
    assert used(conn) == {"1": 2}
    conn.execute("DROP TABLE members")
    assert used(conn) == {}


def test_dropping_a_schema_with_all_the_tables_gives_all_back(conn: Conn) -> None:
    track(conn)
    conn.execute("""CREATE SCHEMA app; CREATE TABLE app.invitations (LIKE members);
        SELECT rl_track('r', 'app.invitations'); ALTER TABLE members SET SCHEMA app;
        INSERT INTO app.members (account) VALUES (1); DROP SCHEMA app CASCADE""")
    assert used(conn) == {}


@pytest.mark.parametrize("dropped", ["team_1", "invitations"])
def test_dropping_some_of_the_rows_warns(conn: Conn, dropped: str) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.execute("CREATE TABLE invitations (LIKE members); SELECT rl_track('r', 'invitations')")
    notices: list[str] = []
    conn.add_notice_handler(lambda notice: notices.append(str(notice.message_primary)))
    conn.execute(f"DROP TABLE {dropped}")
    assert notices == ['rule set "r" keeps what the dropped rows held until rl_track is repeated']


def test_a_tracked_table_can_go_with_the_extension(conn: Conn) -> None:
    track(conn)
    join(conn, 1)
    conn.execute("DROP SCHEMA public CASCADE")
    assert conn.rows("SELECT FROM pg_extension WHERE extname = 'rate_limit'") == []


def test_a_table_that_has_become_unlogged_takes_nothing(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    conn.execute("ALTER TABLE members SET UNLOGGED; DELETE FROM members WHERE id = 1")
    with raises("0A000", "SET LOGGED"):
        join(conn, 1)
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_a_tracked_rule_set_keeps_its_name(conn: Conn) -> None:
    track(conn)
    for call in ["rl_drop('r')", "rl_rename('r', 's')"]:
        with raises("2BP01", "public.members", "rl_untrack"):
            conn.one(f"SELECT {call}")
    conn.execute("DROP TABLE members; SELECT rl_drop('r')")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"key": "{acount}"}, '"acount"'),
        ({"when": '$.plan == "free"'}, '"plan"'),
        ({"cost": "$.size"}, '"size"'),
        ({"when": '$.rl.table == "members" && $.plan == "free"'}, '"plan"'),
        ({"when": '$.plan == "free" && !($.rl.table == "files")'}, '"plan"'),
        ({"when": '$.rl.table == "members" && $.plan.size() > 1'}, '"plan"'),
        (
            {
                "when": '$.rl.table == "members"',
                "cost": [{"when": '$.plan == "free"', "cost": 1}, {"cost": 0}],
            },
            '"plan"',
        ),
        ({"key": "{rl.jwt.sub}"}, "rl.jwt.sub"),
        ({"key": "{deleted_at}"}, 'table "members"'),
    ],
)
def test_key_cost_and_when_must_fit_the_rows(
    conn: Conn, fields: dict[str, str], cause: str
) -> None:
    track(conn)
    join(conn, 1)
    with raises("22023", cause):
        conn.define("r", [seats(**fields)])
    conn.define("s", [seats(**fields)])
    with raises("22023", cause):
        conn.one("SELECT rl_track('s', 'members')")
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_what_cannot_be_tracked(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.execute("""CREATE VIEW a_view AS TABLE members;
        CREATE UNLOGGED TABLE an_unlogged (LIKE members);
        CREATE TEMP TABLE a_temp (LIKE members)""")
    for table, cause in [
        ("a_view", "not a table"),
        ("members_pkey", "not a table"),
        ("an_unlogged", "unlogged"),
        ("a_temp", "temporary"),
        ("team_0", "partition"),
    ]:
        with raises("22023", cause):
            conn.one("SELECT rl_track('r', %s::regclass)", table)
    with raises("42704"):
        conn.one("SELECT rl_track('r', 0)")
    conn.define("s", [rule(quota(1))])
    with raises("22023", "rl_guard"):
        conn.one("SELECT rl_track('s', 'members')")
    conn.define("s", [{"include": "r"}])
    with raises("0A000", 'Track "r"'):
        conn.one("SELECT rl_track('s', 'members')")
