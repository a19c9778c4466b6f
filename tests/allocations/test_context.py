"""Context functions, and whose rights a tracked table uses."""

import pytest

from harness import Conn, Database, raises
from harness.allocations import (
    MEMBERS,
    PARTITIONED_MEMBERS,
    PLAN_OF,
    assert_usage_equals_rows,
    join,
    seats,
)
from harness.calls import define, used
from harness.rules import quota

TRACK = "SELECT rl_track('r', 'members', 'plan_of')"


def set_up(conn: Conn, table: str = MEMBERS) -> None:
    conn.execute(f"{table}; {PLAN_OF}; INSERT INTO accounts VALUES (1, 2), (2, 5)")
    conn.define("r", [seats("$.seats")])


def replace_function(conn: Conn, body: str) -> None:
    conn.execute(f"""CREATE OR REPLACE FUNCTION plan_of(members) RETURNS jsonb
                     LANGUAGE plpgsql AS $$ BEGIN {body}; END $$""")


@pytest.fixture
def writer(db: Database, conn: Conn) -> Conn:
    """`owner` has the tables and may manage the rule set. `writer` may only write members."""
    conn.execute("CREATE ROLE owner LOGIN; CREATE ROLE writer LOGIN")
    conn.execute("GRANT CREATE ON SCHEMA public TO owner, writer")
    set_up(conn)
    conn.execute("""ALTER TABLE members OWNER TO owner; ALTER TABLE accounts OWNER TO owner;
        ALTER FUNCTION plan_of OWNER TO owner; REVOKE ALL ON FUNCTION plan_of FROM PUBLIC;
        GRANT SELECT, INSERT, DELETE, TRUNCATE ON members TO writer;
        GRANT USAGE ON members_id_seq TO writer;
        SELECT rl_grant('r', 'owner', manage => true)""")
    db.connect("owner").one(TRACK)
    return db.connect("writer")


@pytest.mark.parametrize("table", [MEMBERS, PARTITIONED_MEMBERS], ids=["plain", "partitioned"])
def test_the_plan_is_looked_up(conn: Conn, table: str) -> None:
    set_up(conn, table)
    conn.one(TRACK)
    conn.execute(
        "INSERT INTO members (account, team) VALUES (1, 0), (1, 1), (2, 1), (2, 1), (2, 0)"
    )
    with raises("PT429"):
        conn.execute("INSERT INTO members (account, team) VALUES (1, 1)")
    conn.execute("UPDATE accounts SET seats = 3 WHERE id = 1")
    join(conn, 1)
    conn.execute("""WITH new AS (INSERT INTO accounts VALUES (3, 1) RETURNING id)
                    INSERT INTO members (account) SELECT id FROM new""")
    with raises("22023", "seats"):
        join(conn, 4)
    assert assert_usage_equals_rows(conn) == {1: 3, 2: 3, 3: 1}


def test_it_is_called_only_for_a_row_that_takes(conn: Conn) -> None:
    set_up(conn, PARTITIONED_MEMBERS)
    join(conn, 1, 4)
    replace_function(conn, "RAISE SQLSTATE 'PT402'")
    conn.one(TRACK)
    conn.execute("""UPDATE members SET team = 1; UPDATE members SET bytes = 0 WHERE id = 1;
        UPDATE members SET deleted_at = now() WHERE id = 2; DELETE FROM members WHERE id = 3;
        INSERT INTO members (account, deleted_at) VALUES (1, now())""")
    with raises("PT402"):
        join(conn, 1)
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_the_rows_own_columns_win(conn: Conn) -> None:
    set_up(conn)
    conn.define("r", [seats("$.seats + $.team")])
    conn.one(TRACK)
    replace_function(conn, """RETURN '{"seats": 1, "team": 9, "account": 7, "deleted_at": 1}'""")
    join(conn, 1)
    with raises("PT429"):
        join(conn, 1)
    assert used(conn) == {"1": 1}


def test_a_function_that_does_not_fit(conn: Conn) -> None:
    set_up(conn)
    conn.execute("""CREATE FUNCTION of_int(int) RETURNS jsonb RETURN '{}'::jsonb;
        CREATE FUNCTION gives_text(members) RETURNS text RETURN '{}';
        CREATE FUNCTION gives_many(members) RETURNS SETOF jsonb
            LANGUAGE sql AS 'SELECT NULL::jsonb'""")
    for function in ["of_int", "gives_text", "gives_many"]:
        with raises("22023", f"{function}(public.members)"):
            conn.one("SELECT rl_track('r', 'members', %s::regproc)", function)
    conn.one(TRACK)
    replace_function(conn, "RETURN '[]'")
    with raises("22023", "must return a JSON object"):
        join(conn, 1)
    conn.execute("DROP FUNCTION plan_of")
    with raises("22023", "no function public.plan_of"):
        join(conn, 1)


def test_it_runs_with_the_writers_rights(conn: Conn, writer: Conn) -> None:
    with raises("42501", "table accounts"):
        join(writer, 1)
    conn.execute("ALTER FUNCTION plan_of SECURITY DEFINER")
    join(writer, 1)
    replace_function(conn, "PERFORM rl_reset('r', '{\"account\": 1}')")
    with raises("42501", 'rule set "r"'):
        join(writer, 1)
    replace_function(conn, "RAISE '%', current_user")
    with raises("P0001", "writer"):
        join(writer, 1)


def test_the_tables_owner_must_be_allowed_to_execute_it(conn: Conn, writer: Conn) -> None:
    conn.execute("ALTER FUNCTION plan_of OWNER TO postgres")
    with raises("42501", "function public.plan_of"):
        join(writer, 1)


def test_rl_guard_takes_one_and_no_writer_can_stand_in_for_it(conn: Conn, writer: Conn) -> None:
    conn.one("SELECT rl_untrack('r', 'members')")
    define(conn, quota("$.seats"), key="{account}")
    conn.execute("""GRANT SELECT ON accounts TO writer; CREATE SCHEMA writer AUTHORIZATION writer;
        CREATE TRIGGER guard AFTER INSERT ON members
            FOR EACH ROW EXECUTE FUNCTION rl_guard('r', 'plan_of')""")
    writer.execute("""CREATE FUNCTION writer.plan_of(members) RETURNS jsonb
                      RETURN '{"seats": 99}'::jsonb""")
    join(writer, 1, 2)
    with raises("PT429"):
        join(writer, 1)
    conn.execute("""CREATE OR REPLACE TRIGGER guard AFTER INSERT ON members
                    EXECUTE FUNCTION rl_guard('r', 'plan_of')""")
    with raises("39P01", "FOR EACH ROW"):
        join(writer, 2)


def test_it_needs_the_tables_owner_and_manage(db: Database, conn: Conn, writer: Conn) -> None:
    calls = [TRACK, "SELECT rl_untrack('r', 'members')"]
    conn.one("SELECT rl_grant('r', 'writer', true), rl_grant('r', 'owner', false)")
    for call in calls:
        with raises("42501", "must be owner"):
            writer.one(call)
        with raises("42501", "manage"):
            db.connect("owner").one(call)
    with raises("42501", "the owner of table public.members"):
        conn.one(TRACK)


def test_the_triggers_do_nothing_on_a_strangers_table(conn: Conn, writer: Conn) -> None:
    join(conn, 1, 2)
    conn.one("SELECT rl_grant('r', 'writer')")
    writer.execute("""CREATE TABLE own AS TABLE members;
        CREATE TRIGGER a AFTER DELETE ON own
            FOR EACH ROW EXECUTE FUNCTION rate_limit.follow_row('r');
        CREATE TRIGGER b BEFORE TRUNCATE ON own EXECUTE FUNCTION rate_limit.follow_truncate('r');
        CREATE TRIGGER c AFTER TRUNCATE ON own EXECUTE FUNCTION rate_limit.follow_truncate('r')""")
    with raises("42501"):
        writer.execute("DELETE FROM own")
    conn.one(TRACK)
    assert assert_usage_equals_rows(conn) == {1: 2}
    generations = conn.rows("TABLE rate_limit.generations")
    writer.execute("TRUNCATE own")
    assert conn.rows("TABLE rate_limit.generations") == generations


@pytest.mark.parametrize("manages_another", [False, True])
def test_a_strangers_trigger_stops_no_edit(conn: Conn, writer: Conn, manages_another: bool) -> None:
    conn.define("s", [seats()])
    conn.one("SELECT rl_grant('s', 'writer', %s)", manages_another)
    writer.execute("""CREATE TABLE own (a int); CREATE TEMP TABLE a_temp (a int);
        CREATE TRIGGER a AFTER INSERT ON a_temp
            FOR EACH ROW EXECUTE FUNCTION rate_limit.follow_row('s');
        DO $$ BEGIN
            EXECUTE format('CREATE TRIGGER a AFTER INSERT ON own FOR EACH ROW
                            EXECUTE FUNCTION rate_limit.follow_row(%L)', repeat('a', 34000000));
        END $$""")
    join(conn, 1)
    conn.define("r", [seats(key="k{account}")])
    assert used(conn) == {"k1": 1}
    conn.execute("SELECT rl_drop('s'); TRUNCATE members")
    assert used(conn) == {}


def test_a_strangers_table_is_dropped_with_no_effect(conn: Conn, writer: Conn) -> None:
    name = conn.one("SELECT tgname FROM pg_trigger WHERE tgname ~ '^RL_track.*row$'")
    conn.one("SELECT rl_untrack('r', 'members')")
    generations = conn.rows("TABLE rate_limit.generations")
    writer.execute(f"""CREATE TABLE own (a int);
        CREATE TRIGGER "{name}" AFTER INSERT ON own
            FOR EACH ROW EXECUTE FUNCTION rate_limit.follow_row('r');
        DROP TABLE own""")
    assert conn.rows("TABLE rate_limit.generations") == generations


def test_drop_owned_gives_back(conn: Conn, writer: Conn) -> None:
    join(conn, 1)
    conn.execute("DROP OWNED BY owner")
    assert used(conn) == {}


def test_dropping_what_is_not_tracked_needs_nothing_of_the_extension(
    conn: Conn, writer: Conn
) -> None:
    conn.execute("""REVOKE ALL ON ALL TABLES IN SCHEMA pg_catalog FROM PUBLIC;
        REVOKE ALL ON SCHEMA rate_limit FROM PUBLIC; REVOKE ALL ON LANGUAGE plpgsql FROM PUBLIC;
        CREATE SCHEMA own AUTHORIZATION writer""")
    with conn.transaction(force_rollback=True):
        conn.execute("DROP EXTENSION rate_limit CASCADE")
        writer.execute("""SET lock_timeout = '5s'; CREATE TABLE own.a (); CREATE TABLE own.b ();
            DROP TABLE own.a; DROP SCHEMA own CASCADE""")
    assert conn.one("SELECT to_regnamespace('own')") is None


def test_row_level_security_hides_no_row_from_the_limit(
    db: Database, conn: Conn, writer: Conn
) -> None:
    join(conn, 1)
    conn.execute("""ALTER FUNCTION plan_of SECURITY DEFINER;
        ALTER TABLE members ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY own ON members USING (id > 1) WITH CHECK (account = 1)""")
    assert db.connect("owner").one(TRACK) == 1
    with raises("42501", "row-level security"):
        join(writer, 2)
    join(writer, 1)
    with raises("PT429"):
        join(writer, 1)
    writer.execute("DELETE FROM members")
    assert assert_usage_equals_rows(conn) == {1: 1}
    writer.execute("TRUNCATE members")
    assert used(conn) == {}


def test_counting_lends_the_editors_rights_to_no_cast(
    db: Database, conn: Conn, writer: Conn
) -> None:
    db.connect("owner").execute("""CREATE TYPE tier AS ENUM ('a');
        CREATE FUNCTION whoami(tier) RETURNS json RETURN to_json(current_user::text);
        CREATE CAST (tier AS json) WITH FUNCTION whoami;
        ALTER TABLE members ADD tier tier DEFAULT 'a'""")
    join(conn, 1)
    conn.define("r", [seats(key="{tier}")])
    assert used(conn) == {"owner": 1}
