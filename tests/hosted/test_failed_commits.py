"""Tracked writes whose commit fails after the limiter's has succeeded."""

import json
import os
import random
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from harness import Conn, eventually, raises
from harness.allocations import (
    PARTITIONED_MEMBERS,
    WAITING,
    assert_usage_equals_rows,
    join,
    seats,
    track,
)
from harness.calls import used
from harness.hosted import Hosted, fail_commit, peeked, usage

DELETE = "DELETE FROM members WHERE id = 1"
INSERT = "INSERT INTO members (account) VALUES (1)"
RECOUNT = "SELECT rl_track('r', 'members')"
RECEIPTS = "SELECT count(*) FROM rate_limit_relay.receipts"
GIVE_BACKS = "SELECT count(*) FROM rate_limit.give_backs"
NOTED_KEYS = "SELECT DISTINCT key FROM rate_limit.give_backs WHERE key IS NOT NULL"
LOCK_WAITS = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
FORGET = """SELECT rl_forget('r', '{"account": 1}')"""


@pytest.fixture
def conn(conn: Conn) -> Conn:
    """Account 1 is at its limit of 3."""
    track(conn, table=PARTITIONED_MEMBERS)
    join(conn, 1, 3)
    return conn


@pytest.fixture
def remote(db: Hosted) -> Conn:
    return db.limiter.connect()


def fail_at_commit(conn: Conn, statements: str) -> None:
    conn.execute(f"BEGIN; {statements}")
    fail_commit(conn)


def test_a_report_in_an_open_transaction_holds_up_no_charging_again(
    db: Hosted, conn: Conn, remote: Conn
) -> None:
    fail_at_commit(conn, "DELETE FROM members")
    reader = db.connect()
    reader.execute("""BEGIN READ ONLY; SELECT rl_peek('r', '{"account": 1, "bytes": 0}')""")
    conn.execute(DELETE)
    assert remote.one("SELECT used FROM rate_limit.usage") == 2


@contextmanager
def report_under_way(db: Hosted, remote: Conn) -> Iterator[None]:
    """Stops a peek as it begins to read the notes."""
    with ThreadPoolExecutor() as pool:
        with remote.transaction():
            remote.execute("LOCK rate_limit.give_backs")
            report = pool.submit(peeked, db.connect(), 1)
            waiting = """SELECT pid FROM pg_locks
                         WHERE relation = 'rate_limit.give_backs'::regclass AND NOT granted"""
            eventually(lambda: remote.rows(waiting))
            pid = remote.one(waiting)
            os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)
        report.result()


def test_a_report_has_no_row_refused_that_fits(db: Hosted, conn: Conn, remote: Conn) -> None:
    fail_at_commit(conn, "DELETE FROM members")
    with ThreadPoolExecutor() as pool:
        with report_under_way(db, remote):
            running = pool.submit(conn.execute, f"{DELETE}; {INSERT}")
            eventually(lambda: running.done() or remote.rows(LOCK_WAITS))
        running.result()
    assert assert_usage_equals_rows(conn) == {1: 3}


@pytest.mark.parametrize(
    "statement", [FORGET, """SELECT rl_usage('r', '{"account": 1, "bytes": 0}')"""]
)
def test_a_report_makes_no_call_skip_its_charging_again(
    db: Hosted, conn: Conn, remote: Conn, statement: str
) -> None:
    fail_at_commit(conn, DELETE)
    with ThreadPoolExecutor() as pool:
        with report_under_way(db, remote):
            running = pool.submit(conn.execute, statement)
            eventually(lambda: running.done() or remote.rows(LOCK_WAITS))
        running.result()
    assert (remote.one("SELECT used FROM rate_limit.usage"), remote.one(GIVE_BACKS)) == (3, 0)


def test_a_report_that_is_cancelled_as_its_wait_ends_keeps_no_lock(
    db: Hosted, conn: Conn, remote: Conn
) -> None:
    fail_at_commit(conn, DELETE)
    reader = db.connect()
    with ThreadPoolExecutor() as pool, ExitStack() as stopped:
        with report_under_way(db, remote):
            write = pool.submit(conn.execute, DELETE)
            eventually(lambda: remote.rows(LOCK_WAITS))
            report = pool.submit(peeked, reader, 1)
            eventually(lambda: len(remote.rows(LOCK_WAITS)) == 2)
            pid = remote.one(f"{LOCK_WAITS} AND mode = 'ShareLock'")
            os.kill(pid, signal.SIGSTOP)
            stopped.callback(os.kill, pid, signal.SIGCONT)
        write.result()
        os.kill(pid, signal.SIGINT)
        stopped.close()
        with raises("57014"):
            report.result()
    assert remote.rows("SELECT FROM pg_locks WHERE locktype = 'advisory' AND pid = %s", pid) == []


def test_the_retry_of_a_serialization_failure_gives_back_once(db: Hosted, conn: Conn) -> None:
    conn.execute("CREATE TABLE skew ()")
    begin = "BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE skew; INSERT INTO skew DEFAULT VALUES"
    conn.execute(f"{begin}; DELETE FROM members")
    db.connect().execute(f"{begin}; COMMIT")
    with raises("40001"):
        conn.execute("COMMIT")
    with raises("PT429"):
        join(conn, 1)
    conn.execute(f"{begin}; {DELETE}; COMMIT")
    assert assert_usage_equals_rows(conn) == {1: 2}


@pytest.mark.parametrize(
    "statements",
    [
        DELETE,
        "UPDATE members SET bytes = 0",
        "UPDATE members SET deleted_at = now()",
        "UPDATE members SET account = 2",
        f"{DELETE}; DELETE FROM members; {INSERT}",
        f"SAVEPOINT a; DELETE FROM members; ROLLBACK TO a; {DELETE}",
        f"{DELETE}; SAVEPOINT a; DELETE FROM members; ROLLBACK TO a",
        f"{DELETE}; {RECOUNT}",
        "TRUNCATE members",
        f"{DELETE}; TRUNCATE team_0; {INSERT}",
        f"ALTER TABLE members DETACH PARTITION team_0; {RECOUNT}",
        "SELECT rl_untrack('r', 'members')",
    ],
)
def test_what_it_gave_back_is_charged_again(conn: Conn, remote: Conn, statements: str) -> None:
    fail_at_commit(conn, statements)
    assert remote.one(f"{GIVE_BACKS} WHERE receipt IS NOT NULL") == 1
    assert used(remote).get("1", 0) < 3
    with raises("PT429"):
        join(conn, 1)
    assert usage(conn, 1) == 3
    assert used(remote)["1"] == 3
    conn.execute(DELETE)
    join(conn, 1)
    assert usage(conn, 1) == 3


@pytest.mark.parametrize(
    "statements",
    [
        f"DELETE FROM members WHERE id = 2; {INSERT}",
        f"{INSERT}; DELETE FROM members WHERE id = 2",
        f"{INSERT}; SAVEPOINT a; DELETE FROM members; ROLLBACK TO a; DELETE FROM members",
        f"SAVEPOINT a; {INSERT}; ROLLBACK TO a; DELETE FROM members",
        "UPDATE members SET team = 1",
    ],
)
def test_what_it_took_of_the_same_key_is_set_off(conn: Conn, statements: str) -> None:
    conn.execute(DELETE)
    fail_at_commit(conn, statements)
    assert usage(conn, 1) == 2


@pytest.mark.parametrize("retry", ["DELETE FROM members", "TRUNCATE members"])
def test_a_retry_empties_the_key(conn: Conn, retry: str) -> None:
    fail_at_commit(conn, retry)
    fail_at_commit(conn, retry)
    conn.execute(retry)
    assert usage(conn, 1) == 0


def test_a_count_makes_up_for_it_unless_that_fails_too(conn: Conn) -> None:
    fail_at_commit(conn, DELETE)
    fail_at_commit(conn, "TRUNCATE members")
    assert usage(conn, 1) == 3
    fail_at_commit(conn, DELETE)
    conn.execute(RECOUNT)
    assert usage(conn, 1) == 3


def test_a_count_commits_durably_with_the_triggers_off(conn: Conn) -> None:
    conn.execute("SET session_replication_role = replica; SET synchronous_commit = off")
    conn.execute(f"BEGIN; {RECOUNT}; SET CONSTRAINTS ALL IMMEDIATE")
    assert conn.one("SHOW synchronous_commit") == "local"


def test_a_read_only_transaction_sees_the_usage(conn: Conn) -> None:
    fail_at_commit(conn, DELETE)
    conn.execute("SET default_transaction_read_only = on")
    assert conn.one("SELECT used FROM rl_key_usage('r', '1')") == 3


@pytest.mark.parametrize("cost", [0, 1, 2, 4])
@pytest.mark.parametrize("failed", ["DELETE FROM members WHERE id = 2", "TRUNCATE members"])
def test_no_answer_changes(conn: Conn, remote: Conn, failed: str, cost: int) -> None:
    context = json.dumps({"account": 1, "bytes": cost})
    questions = [
        f"SELECT rl_peek('r', '{context}')",
        f"SELECT rl_peek('outer', '{context}')",
        f"SELECT rl_explain('r', '{context}')",
        f"SELECT * FROM rl_usage('outer', '{context}')",
        "SELECT * FROM rl_key_usage('outer', '1')",
    ]
    conn.define("outer", [{"include": "r"}])
    conn.execute(DELETE)
    answers = [remote.rows(question) for question in questions]
    assert [conn.rows(question) for question in questions] == answers
    fail_at_commit(conn, failed)
    conn.execute("SET default_transaction_read_only = on")
    assert [conn.rows(question) for question in questions] == answers


@pytest.mark.parametrize(
    "change",
    [
        f"rl_define('r', '{json.dumps([seats(2)])}')",
        f"rl_define('r', '{json.dumps([seats(0)])}')",
        f"rl_define('r', '{json.dumps([seats(2, mode='shadow')])}')",
        """rl_override('r', '{"account": 1}', 2)""",
        """rl_exempt('r', '{"account": 1}')""",
        """rl_ban('r', '{"account": 1}')""",
        "rl_pause('r', '1 hour')",
    ],
)
def test_no_answer_changes_under_another_limit(conn: Conn, remote: Conn, change: str) -> None:
    questions = [
        f"SELECT {function}('r', '{json.dumps({'account': 1, 'bytes': cost})}')"
        for function in ["rl_peek", "rl_explain", "* FROM rl_usage"]
        for cost in [0, 1]
    ]
    conn.execute(f"SELECT {change}")
    answers = [remote.rows(question) for question in questions]
    fail_at_commit(conn, "DELETE FROM members")
    assert [conn.rows(question) for question in questions] == answers


def test_a_peek_sees_its_own_transactions_deletes(conn: Conn) -> None:
    fail_at_commit(conn, "DELETE FROM members WHERE id = 2")
    with conn.transaction():
        conn.execute(DELETE)
        assert peeked(conn, 1) == 2


def test_an_older_snapshot_tells_a_failure_from_a_commit(db: Hosted, conn: Conn) -> None:
    old = db.connect()
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT rl_request()")
    conn.execute(DELETE)
    fail_at_commit(conn, "DELETE FROM members")
    join(old, 1)
    with raises("PT429"), old.transaction():
        join(old, 1)
    old.execute("COMMIT")
    assert usage(conn, 1) == 3


def test_a_reset_of_the_statistics_is_not_taken_for_a_crash(db: Hosted, conn: Conn) -> None:
    old = db.connect()
    old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT rl_request()")
    conn.execute(DELETE)
    db.connect("postgres").execute("SELECT pg_stat_reset_shared('bgwriter')")
    join(old, 1)
    old.execute("COMMIT")
    assert assert_usage_equals_rows(conn) == {1: 3}


def test_nobody_waits_for_the_one_that_charges_it_again(db: Hosted, conn: Conn) -> None:
    fail_at_commit(conn, DELETE)
    with conn.transaction(force_rollback=True):
        assert usage(conn, 1) == 3
        with raises("PT429"):
            join(db.connect(), 1)
    with raises("PT429"):
        join(conn, 1)
    assert usage(conn, 1) == 3


@pytest.mark.parametrize("then", ["SELECT", RECOUNT, "TRUNCATE team_1; FAIL"])
@pytest.mark.parametrize("second_ends", ["COMMIT", "ROLLBACK", "FAIL"])
@pytest.mark.parametrize("first_ends", ["COMMIT", "ROLLBACK", "FAIL"])
def test_a_delete_gives_back_while_another_charges_again(
    db: Hosted, conn: Conn, remote: Conn, first_ends: str, second_ends: str, then: str
) -> None:
    def run(writer: Conn, statements: str) -> None:
        writer.execute(f"{statements.removesuffix('FAIL')};")
        if statements.endswith("FAIL"):
            fail_commit(writer)

    fail_at_commit(conn, "DELETE FROM members")
    first, second = db.connect(), db.connect()
    first.execute(f"BEGIN; {DELETE}")
    run(second, f"BEGIN; DELETE FROM members WHERE id > 1; {second_ends}")
    # What the counter lacks has yet to be committed, so this write must leave the loan.
    join(conn, 2)
    conn.execute("DELETE FROM members WHERE account = 2")
    run(first, first_ends)
    run(conn, f"BEGIN; {then}" if then.endswith("FAIL") else then)
    rows = conn.one("SELECT count(*) FROM members")
    assert peeked(conn, 1) == rows
    join(conn, 1, 3 - rows)
    with raises("PT429"):
        join(conn, 1)
    assert usage(conn, 1) == 3
    conn.execute("DELETE FROM members")
    join(conn, 1)
    assert (used(remote), remote.one(GIVE_BACKS)) == ({"1": 1}, 0)


def test_deletes_that_each_fit_the_counter_all_give_back(db: Hosted, conn: Conn) -> None:
    fail_at_commit(conn, "DELETE FROM members WHERE id > 1")
    writers = {member: db.connect() for member in (1, 2, 3)}
    for member, writer in writers.items():
        writer.execute(f"BEGIN; DELETE FROM members WHERE id = {member}")
    for writer in reversed(writers.values()):
        writer.execute("COMMIT")
    assert peeked(conn, 1) == 0
    join(conn, 1, 3)
    assert assert_usage_equals_rows(conn) == {1: 3}


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_open_writers_share_what_a_commit_has_freed(db: Hosted, conn: Conn, level: str) -> None:
    """Nor do they fail each other. Rows are found by ctid, which takes no wider predicate lock."""
    join(conn, 2, 3)
    conn.execute("DELETE FROM members WHERE account = 1")
    conn.execute("VACUUM ANALYZE rate_limit_relay.receipts")
    writers = {db.connect(): place for (place,) in conn.rows("SELECT ctid::text FROM members")}
    for step in [
        f"BEGIN ISOLATION LEVEL {level}; SET LOCAL enable_seqscan = off",
        INSERT,
        "DELETE FROM team_0 WHERE ctid = '{}'",
        "COMMIT",
    ]:
        for writer, place in writers.items():
            writer.execute(step.format(place))
    assert assert_usage_equals_rows(conn) == {1: 3}


def test_many_keys_are_cleared_up_in_batches(conn: Conn, remote: Conn) -> None:
    conn.execute(f"""
        ALTER TABLE members DISABLE TRIGGER USER;
        INSERT INTO members (account, bytes) SELECT generate_series(2, 2500), 3; {RECOUNT}""")
    fail_at_commit(conn, "TRUNCATE members")
    for account in range(2, 12):
        with conn.transaction(force_rollback=True):
            assert usage(conn, account) == 3
    for account in range(2, 8):
        with raises("PT429"):
            join(conn, account)
    for account in range(2, 8):
        conn.one("DELETE FROM members WHERE account = %s", account)
    assert len(used(remote)) == 2494
    assert set(used(remote).values()) == {3}
    assert remote.one(GIVE_BACKS) == 2
    conn.execute(RECOUNT)
    assert conn.one(RECEIPTS) == 1


@pytest.mark.parametrize("outcome", ["visible", "aborted"])
def test_clearing_up_reads_each_note_a_few_times(remote: Conn, outcome: str) -> None:
    notes, resolve = 20_000, "SELECT rate_limit.relayed_resolve('r', %s) -> 'receipts'"
    read = "SELECT pg_stat_get_xact_tuples_returned('rate_limit.give_backs_pkey'::regclass)"
    remote.define("r", [seats()])
    remote.execute(f"""
        SELECT count(rate_limit.relayed_write('r', jsonb_build_object('account', n, 'bytes', 1),
                                              NULL, false, NULL, NULL, 'a', '{{}}'))
        FROM generate_series(1, {notes}) AS n""")
    with remote.transaction():
        with remote.transaction(force_rollback=True):
            remote.one(resolve, {"a": outcome})
        before = remote.one(read)
        while remote.one(resolve, {"a": outcome}):
            pass
        assert remote.one(read) - before < 5 * notes
    assert remote.one(GIVE_BACKS) == 0


def test_only_the_last_commit_stays_noted(conn: Conn, remote: Conn) -> None:
    for _ in range(3):
        conn.execute("DELETE FROM members")
        assert (conn.one(RECEIPTS), remote.one(GIVE_BACKS)) == (1, 4)
        join(conn, 1, 3)
        assert (conn.one(RECEIPTS), remote.one(GIVE_BACKS)) == (0, 0)
    conn.execute("SELECT rl_untrack('r', 'members'); SELECT rl_drop('r')")
    assert remote.one(GIVE_BACKS) == 0


def test_an_insert_on_another_key_makes_one_call(db: Hosted, conn: Conn) -> None:
    conn.execute(DELETE)
    db.connect("postgres").execute("GRANT SET ON PARAMETER track_functions TO owner")
    conn.execute("BEGIN; SET LOCAL track_functions = pl")
    join(conn, 2)
    assert conn.one("SELECT calls FROM pg_stat_xact_user_functions WHERE funcname = 'call'") == 1


def test_a_commit_between_a_rows_calls_frees_its_room(db: Hosted, conn: Conn) -> None:
    conn.execute(DELETE)
    join(conn, 2)
    conn.execute("""
        CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NEW; END $$;
        CREATE TRIGGER stall BEFORE INSERT ON rate_limit_relay.receipts
            FOR EACH ROW EXECUTE FUNCTION stall();
        SELECT pg_advisory_lock(1)""")
    mover, joiner = db.connect(), db.connect()
    with ThreadPoolExecutor() as pool, joiner.transaction():
        moving = pool.submit(mover.execute, "UPDATE members SET account = 1 WHERE account = 2")
        try:
            eventually(lambda: conn.one(WAITING, mover.info.backend_pid))
            conn.execute("DELETE FROM members WHERE id = 2")
            join(joiner, 1)
        finally:
            conn.execute("SELECT pg_advisory_unlock(1)")
        moving.result()
    assert assert_usage_equals_rows(conn) == {1: 3}


def test_writers_that_take_back_their_own_seats_are_never_refused(db: Hosted, conn: Conn) -> None:
    def leave_and_join(member: int) -> None:
        writer = db.connect()
        for _ in range(150):
            writer.one("DELETE FROM members WHERE id = %s", member)
            writer.one("INSERT INTO members (id, account) VALUES (%s, 1)", member)

    with ThreadPoolExecutor() as pool:
        list(pool.map(leave_and_join, [1, 2, 3]))
    assert assert_usage_equals_rows(conn) == {1: 3}


def test_usage_follows_the_rows_while_many_commits_fail(db: Hosted, conn: Conn) -> None:
    some = "(SELECT id FROM members ORDER BY random() LIMIT 2 FOR UPDATE SKIP LOCKED)"
    delete = f"DELETE FROM members WHERE id = ANY (ARRAY{some})"
    conn.define("r", [seats(10**6)])

    def write(seed: int) -> None:
        writer, pick = db.connect(), random.Random(seed)
        for _ in range(60):
            fail_at_commit(writer, delete)
            with writer.transaction(force_rollback=pick.random() < 0.3):
                writer.execute(pick.choice([delete, f"{delete}; {INSERT}", f"{INSERT}; {INSERT}"]))

    with ThreadPoolExecutor() as pool:
        writing = [pool.submit(write, seed) for seed in range(4)]
        while not all(writer.done() for writer in writing):
            before, shown = set(conn.rows("SELECT id FROM members")), peeked(conn, 1)
            assert shown >= len(before & set(conn.rows("SELECT id FROM members")))
        for writer in writing:
            writer.result()
    assert peeked(conn, 1) == conn.one("SELECT count(*) FROM members")
    join(conn, 1)
    assert_usage_equals_rows(conn)


@pytest.mark.parametrize(
    "statements",
    [
        "DELETE FROM members",
        "TRUNCATE members",
        "SELECT rl_untrack('r', 'members')",
        f"DELETE FROM members; SELECT rl_define('r', '{json.dumps([seats(name='m', key='all')])}')",
    ],
)
@pytest.mark.parametrize("then", ["COMMIT; BEGIN", "SELECT"])
def test_rl_forget_erases_the_notes(conn: Conn, remote: Conn, statements: str, then: str) -> None:
    join(conn, 2)
    conn.execute(f"BEGIN; {statements}; {then}; {FORGET}; COMMIT")
    assert remote.rows(f"{NOTED_KEYS} AND key <> 'all'") == [("2",)]


def test_rl_forget_erases_the_notes_of_an_included_set(conn: Conn, remote: Conn) -> None:
    conn.execute("DELETE FROM members")
    remote.define("outer", [{"include": "r"}])
    assert remote.one(FORGET.replace("'r'", "'outer'")) > 0
    assert remote.rows(NOTED_KEYS) == []


def test_rl_forget_first_charges_again(conn: Conn, remote: Conn) -> None:
    fail_at_commit(conn, DELETE)
    conn.execute(FORGET)
    assert remote.rows(NOTED_KEYS) == []
    assert assert_usage_equals_rows(conn) == {1: 3}


@pytest.mark.parametrize("then", ["SELECT", f"BEGIN; {RECOUNT}", "BEGIN; TRUNCATE members"])
@pytest.mark.parametrize("way", ["including set", "limiter", "same transaction"])
def test_rl_forget_loses_no_failed_commit(conn: Conn, remote: Conn, way: str, then: str) -> None:
    conn.define("outer", [{"include": "r"}])
    fail_at_commit(conn, f"{DELETE}; {FORGET}" if way == "same transaction" else DELETE)
    if way == "including set":
        conn.execute(FORGET.replace("'r'", "'outer'"))
    elif way == "limiter":
        remote.execute(FORGET)
    assert remote.rows(NOTED_KEYS) == []
    conn.execute(then)
    if then.startswith("BEGIN"):
        fail_commit(conn)
    assert (peeked(conn, 1), usage(conn, 1)) == (3, 3)
    with raises("PT429"):
        join(conn, 1)
    conn.execute(DELETE)
    join(conn, 1)
    assert assert_usage_equals_rows(conn) == {1: 3}
    assert remote.one(GIVE_BACKS) == 0


def test_rl_forget_loses_no_key_of_a_large_failed_commit(conn: Conn, remote: Conn) -> None:
    conn.execute(f"""
        ALTER TABLE members DISABLE TRIGGER USER;
        INSERT INTO members (account, bytes) SELECT generate_series(2, 2500), 3; {RECOUNT}""")
    fail_at_commit(conn, "TRUNCATE members")
    last = remote.one("SELECT key::int FROM rate_limit.give_backs ORDER BY id DESC LIMIT 1")
    conn.one("SELECT rl_forget('r', %s)", {"account": last})
    assert (str(last),) not in remote.rows(NOTED_KEYS)
    assert [usage(conn, last) for _ in range(3)] == [3, 3, 3]
    assert remote.rows(NOTED_KEYS) == []


def test_rl_forget_loses_no_loan(db: Hosted, conn: Conn, remote: Conn) -> None:
    fail_at_commit(conn, "DELETE FROM members")
    other = db.connect()
    with other.transaction():
        assert usage(other, 1) == 3
        conn.execute(DELETE)
    remote.execute(FORGET)
    assert (remote.rows(NOTED_KEYS), peeked(conn, 1)) == ([], 2)
    # A writer of another key cannot repay the loan, and must not keep this one from doing so.
    with other.transaction():
        join(other, 2)
        join(conn, 1)
    assert assert_usage_equals_rows(conn) == {1: 3, 2: 1}


@pytest.mark.parametrize(
    "statements", [RECOUNT, FORGET, "SELECT rl_untrack('r', 'members'); SELECT rl_drop('r')"]
)
def test_no_note_outlives_a_report_that_rolls_back(
    db: Hosted, conn: Conn, remote: Conn, statements: str
) -> None:
    fail_at_commit(conn, DELETE)
    failed = remote.rows("SELECT id FROM rate_limit.give_backs WHERE key IS NOT NULL")
    reader, waiting = db.connect(), "SELECT count(*) FROM pg_locks WHERE NOT granted"
    with ThreadPoolExecutor() as pool:
        with reader.transaction(force_rollback=True):
            assert usage(reader, 1) == 3
            running = pool.submit(conn.execute, statements)
            eventually(lambda: running.done() or remote.one(waiting))
        running.result()
    if statements == FORGET:
        assert remote.rows(NOTED_KEYS) == []
    else:
        assert not set(failed) & set(remote.rows("SELECT id FROM rate_limit.give_backs"))
    if statements in (RECOUNT, FORGET):
        assert usage(conn, 1) == 3


@pytest.mark.parametrize(
    "statements",
    [
        """SELECT rl_reset('r', '{"account": 1}'), rl_clear('r')""",
        f"SELECT rl_define('r', '{json.dumps([seats(name='m', renamed_from='n')])}')",
        f"""SELECT rl_define('r', '{json.dumps([seats(name="m")])}');
            SELECT rl_define('r', '{json.dumps([seats()])}')""",
        f"SELECT rl_untrack('r', 'members'); {RECOUNT}",
    ],
)
def test_it_is_charged_once_whatever_comes_between(conn: Conn, statements: str) -> None:
    fail_at_commit(conn, DELETE)
    conn.execute(statements)
    assert usage(conn, 1) == 3
