"""The tests of allocations and context functions, through the relay, and what differs there."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from allocations import test_context, test_load, test_rows, test_rules, test_tracking, test_truncate
from allocations.test_context import set_up
from harness import Conn, eventually, raises
from harness.allocations import (
    MEMBERS,
    PARTITIONED_MEMBERS,
    assert_usage_equals_rows,
    join,
    seats,
    track,
)
from harness.calls import define, used
from harness.hosted import Hosted, borrow_tests
from harness.rules import quota

DROPS = "a hosted database has no event trigger"
ROLES = "it makes roles with grants of their own"
EDITS = "plain SQL on the limiter cannot count the hosted rows"
LEFT_OUT = {
    "test_it_runs_with_the_writers_rights": ROLES,
    "test_the_tables_owner_must_be_allowed_to_execute_it": ROLES,
    "test_rl_guard_takes_one_and_no_writer_can_stand_in_for_it": ROLES,
    "test_it_needs_the_tables_owner_and_manage": ROLES,
    "test_the_triggers_do_nothing_on_a_strangers_table": ROLES,
    "test_row_level_security_hides_no_row_from_the_limit": ROLES,
    "test_counting_lends_the_editors_rights_to_no_cast": ROLES,
    "test_an_edit_of_what_rows_hold_counts_again": EDITS,
    "test_a_rule_that_is_added_put_back_or_turned_on_is_counted": EDITS,
    "test_a_strangers_trigger_stops_no_edit": ROLES,
    "test_a_strangers_table_is_dropped_with_no_effect": ROLES,
    "test_a_table_can_be_untracked_once_its_writes_fail": ROLES,
    "test_a_migration_that_starts_like_a_dump_is_counted": EDITS,
    "test_a_rule_set_that_takes_the_name_of_a_deleted_one_is_counted": EDITS,
    "test_rl_forget_passes_over_a_count_that_commits_while_it_waits": "it watches a local wait",
    "test_dropping_the_last_table_gives_all_back": DROPS,
    "test_dropping_a_schema_with_all_the_tables_gives_all_back": DROPS,
    "test_dropping_some_of_the_rows_warns": DROPS,
    "test_a_tracked_table_can_go_with_the_extension": DROPS,
    "test_drop_owned_gives_back": DROPS,
    "test_it_keeps_to_a_table_that_is_renamed_while_it_waits": "it fails there, and does nothing",
    "test_dropping_what_is_not_tracked_needs_nothing_of_the_extension": DROPS,
    "test_it_waits_for_writers_and_counts_what_they_commit": "only READ COMMITTED can count",
    "test_counting_takes_no_shared_memory": "it has a server of its own",
}
globals().update(borrow_tests(test_rows, test_rules, test_tracking, test_context, but=LEFT_OUT))


def test_any_role_can_move_rows_on_a_key_over_its_limit(db: Hosted, conn: Conn) -> None:
    test_rows.exceed_limit(conn)
    db.connect("authenticator", options="-c role=anon").execute("UPDATE members SET team = 1")
    assert assert_usage_equals_rows(conn) == {1: 5}


@pytest.mark.parametrize("field", test_tracking.EDITS)
def test_rl_define_counts_again(conn: Conn, field: str) -> None:
    test_tracking.test_an_edit_of_what_rows_hold_counts_again(conn, field, plain_sql=False)
    join(conn, 5)


def test_a_count_waits_for_writers(db: Hosted, conn: Conn) -> None:
    test = test_tracking.test_it_waits_for_writers_and_counts_what_they_commit
    test(db, conn, "READ COMMITTED")
    conn.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    with raises("0A000", "READ COMMITTED"):
        conn.one("SELECT rl_track('r', 'members')")


def test_counting_again_under_load(db: Hosted, conn: Conn) -> None:
    test_load.test_counting_again_under_load(db, conn)


@pytest.mark.parametrize("key", ["{account}", "a{account}"])
def test_a_transaction_that_began_before_a_count_follows_it(
    db: Hosted, conn: Conn, key: str
) -> None:
    track(conn)
    join(conn, 1, 2)
    writer = db.connect()
    with writer.transaction():
        writer.peek("r", {"account": 1, "bytes": 1})
        join(conn, 1)
        conn.define("r", [seats(key=key)])
        conn.one("SELECT rl_track('r', 'members')")
        writer.execute("DELETE FROM members WHERE id = 1")
        join(writer, 1)
    assert used(conn) == {key.format(account=1): 3}


def test_a_truncate_counts_after_another_transaction_has(db: Hosted, conn: Conn) -> None:
    track(conn)
    with conn.transaction():
        conn.peek("r", {"account": 1, "bytes": 1})
        other = db.connect()
        join(other, 1, 2)
        other.one("SELECT rl_track('r', 'members')")
        conn.execute("TRUNCATE members")
        join(conn, 1)
    assert used(conn) == {"1": 1}


def test_a_truncate_takes_new_partitions_along(conn: Conn) -> None:
    test_truncate.test_a_partition_that_is_newer_than_rl_track_goes_with_its_parent(conn)


def test_a_failed_truncate_gives_nothing_back(conn: Conn) -> None:
    test_truncate.test_a_failed_one_gives_nothing_back(conn)


@pytest.mark.parametrize("timing", ["BEFORE", "AFTER"])
@pytest.mark.parametrize("name", ['"A"', "z"], ids=["earlier", "later"])
def test_a_truncate_may_have_triggers_that_write(conn: Conn, timing: str, name: str) -> None:
    body = """INSERT INTO members (account) VALUES (1); DELETE FROM members WHERE id = 1;
              INSERT INTO invitations VALUES (1)"""
    test_truncate.test_it_may_have_other_triggers(conn, timing, name, body)


def test_a_trigger_cannot_truncate_while_rows_have_yet_to_take(conn: Conn) -> None:
    with raises("55006", "Use DELETE"):
        test_truncate.test_it_may_run_while_rows_have_yet_to_take(conn)
    assert used(conn) == {"1": 2}


def test_a_rule_set_that_is_dropped_on_the_limiter_can_be_untracked(db: Hosted, conn: Conn) -> None:
    track(conn)
    db.limiter.connect().one("SELECT rl_drop('r')")
    with raises("42704"):
        join(conn, 1)
    conn.one("SELECT rl_untrack('r', 'members')")
    join(conn, 1)


def test_two_tables_that_are_tracked_at_once_both_count(db: Hosted, conn: Conn) -> None:
    conn.execute(f"{MEMBERS}; CREATE TABLE invitations AS SELECT 1 AS account, 1 AS bytes")
    conn.define("r", [seats(when=None)])
    join(conn, 1)
    other, observer = db.connect(), db.connect()
    with ThreadPoolExecutor() as pool, conn.transaction():
        conn.one("SELECT rl_track('r', 'members')")
        second = pool.submit(other.one, "SELECT rl_track('r', 'invitations')")
        eventually(lambda: observer.one(test_tracking.WAITING, other.info.backend_pid))
    assert (second.result(), used(conn)) == (1, {"1": 2})


def test_another_limit_neither_counts_nor_waits(db: Hosted, conn: Conn) -> None:
    track(conn)
    writer = db.connect()
    conn.execute("SET lock_timeout = '5s'")
    with writer.transaction():
        join(writer, 1)
        conn.define("r", [seats(7)])
        join(writer, 1, 6)
    assert assert_usage_equals_rows(conn) == {1: 7}


def test_an_edit_on_the_limiter_stops_what_takes_until_the_next_count(
    db: Hosted, conn: Conn
) -> None:
    track(conn)
    join(conn, 1, 3)
    db.limiter.connect().define("r", [seats(key="a{account}")])
    with raises("55000", "rl_track"):
        join(conn, 1)
    conn.execute("DELETE FROM members WHERE id = 1")
    conn.one("SELECT rl_track('r', 'members')")
    join(conn, 1)
    assert used(conn) == {"a1": 3}


def test_a_rule_set_that_is_made_anew_on_the_limiter_must_be_counted(
    db: Hosted, conn: Conn
) -> None:
    track(conn)
    join(conn, 1, 3)
    remote = db.limiter.connect()
    remote.one("SELECT rl_drop('r')")
    remote.define("r", [seats()])
    with raises("55000", "rl_track"):
        join(conn, 1)
    conn.one("SELECT rl_track('r', 'members')")
    assert used(conn) == {"1": 3}


def test_a_deadlock_across_the_two_servers_ends(db: Hosted, conn: Conn) -> None:
    track(conn)
    editor, observer = db.connect(), db.connect()
    with ThreadPoolExecutor() as pool:
        with raises("55P03"), conn.transaction():
            join(conn, 1)
            edit = pool.submit(editor.define, "r", [seats(key="a{account}")])
            eventually(lambda: observer.one(test_tracking.WAITING, editor.info.backend_pid))
            conn.define("other", [seats()])
        edit.result()
    join(conn, 1)
    assert used(conn) == {"a1": 1}


def test_repeating_it_repairs_drift_in_many_batches(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.execute("""
        ALTER TABLE members ADD note text DEFAULT repeat('x', 1000), DISABLE TRIGGER USER;
        INSERT INTO members (account, team) SELECT n % 3, n % 2 FROM generate_series(1, 4500) n""")
    assert conn.one("SELECT rl_track('r', 'members')") == 4500
    assert assert_usage_equals_rows(conn) == {0: 1500, 1: 1500, 2: 1500}
    with raises("PT429"):
        join(conn, 1)


def test_a_guards_context_function_must_be_the_owners(db: Hosted, conn: Conn) -> None:
    set_up(conn)
    define(conn, quota("$.seats"), key="{account}")
    conn.execute("""CREATE TRIGGER guard AFTER INSERT ON members
                    FOR EACH ROW EXECUTE FUNCTION rl_guard('r', 'plan_of')""")
    anon = db.connect("authenticator", options="-c role=anon")
    join(anon, 1, 2)
    with raises("PT429"):
        join(anon, 1)
    db.connect("postgres").execute("ALTER FUNCTION plan_of OWNER TO anon")
    with raises("42501", 'must belong to role "owner"'):
        join(anon, 2)


def test_tracking_needs_the_tables_owner_manage_and_every_row(db: Hosted, conn: Conn) -> None:
    track(conn)
    conn.execute("GRANT EXECUTE ON FUNCTION rl_track, rl_untrack TO anon")
    anon = db.connect("authenticator", options="-c role=anon")
    for function in ("rl_track", "rl_untrack"):
        with raises("42501", "must be owner"):
            anon.one(f"SELECT {function}('r', 'members')")
    with raises("42501", "row-level security"), conn.transaction():
        conn.execute("ALTER TABLE members ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        conn.one("SELECT rl_track('r', 'members')")
    remote = db.limiter.connect()
    remote.execute("REVOKE ALL ON rate_limit.rules FROM relay; SELECT rl_grant('r', 'relay')")
    with raises("42501", "manage"):
        join(conn, 1)
    relay = db.limiter.connect(options="-c role=relay")
    for call in [
        "write('r', '{}', NULL, false, NULL, NULL, NULL, NULL)",
        "resolve('r', '{}')",
        "count('r', 'SELECT', '{}', false, 'a', '{}')",
    ]:
        with raises("42501", "manage"):
            relay.execute(f"SELECT rate_limit.relayed_{call}")


def test_a_rule_set_follows_the_tables_of_one_database(db: Hosted, conn: Conn) -> None:
    track(db.limiter.connect())
    conn.execute(MEMBERS)
    with raises("2BP01", "tracks table"):
        conn.one("SELECT rl_track('r', 'members')")


REPLACE = """WITH gone AS (DELETE FROM {} WHERE id = 1 RETURNING account)
             INSERT INTO members (account) TABLE gone"""


@pytest.mark.parametrize("name", ["00_skip", "skip"])
@pytest.mark.parametrize("event", ["UPDATE", "DELETE"])
def test_a_skipped_move_makes_no_later_delete_one(conn: Conn, event: str, name: str) -> None:
    test_rows.exceed_limit(conn)
    conn.execute(f"""
        CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER "{name}" BEFORE {event} ON members FOR EACH ROW
            WHEN (current_setting('app.skips') = 'on') EXECUTE FUNCTION skip()""")
    with raises("PT429"):
        conn.execute(f"""
            SET app.skips = on; UPDATE members SET team = 1 WHERE id = 1;
            SET app.skips = off; {REPLACE.format("team_0")}""")


@pytest.mark.parametrize("table", ["members", "team_0"])
def test_no_setting_makes_a_delete_a_move(db: Hosted, conn: Conn, table: str) -> None:
    test_rows.exceed_limit(conn)
    prefix = conn.one("SELECT rate_limit_relay.trigger_name('r', '')")
    writer = db.connect("authenticator", options="-c role=anon")
    writer.execute("UPDATE members SET team = 1 WHERE id = 2")
    writer.execute("BEGIN")
    for step in ["updated", "deleted_1", "moved", "updated_1", "moved_1"]:
        for name in [step, prefix + step]:
            writer.execute(f"""
                SELECT set_config('rate_limit_relay.{name}', concat(tableoid, ctid), true)
                FROM members WHERE id = 1""")
    with raises("PT429"):
        writer.execute(REPLACE.format(table))


def test_a_row_in_the_place_of_an_updated_one_has_not_moved(conn: Conn) -> None:
    test_rows.exceed_limit(conn)
    with raises("PT429"):
        conn.execute("""
            UPDATE members SET bytes = 1 WHERE id = 1; CLUSTER team_0 USING team_0_pkey;
            DELETE FROM team_0 WHERE ctid = '(0,1)'; INSERT INTO members (account) VALUES (1)""")


def test_a_row_moves_under_two_rule_sets_and_leaves_no_trigger(conn: Conn) -> None:
    test_rows.exceed_limit(conn)
    conn.define("other", [seats(2)])
    conn.execute("SELECT rl_track('other', 'members'); UPDATE members SET team = 1")
    assert assert_usage_equals_rows(conn) == {1: 5}
    conn.execute("SELECT rl_untrack('r', 'members'), rl_untrack('other', 'members')")
    assert conn.one("SELECT count(*) FROM pg_trigger WHERE tgname ~ 'RL_track'") == 0
