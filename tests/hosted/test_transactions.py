"""The tests of rollbacks and savepoints, through the relay."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import test_transactions
from harness import Conn, Database, eventually, raises
from harness.calls import define, left
from harness.hosted import Hosted, borrow_tests
from harness.rules import quota

LEFT_OUT = {
    "test_prepare_transaction_works_with_nothing_held": "postgres_fdw refuses to prepare",
    "test_a_commit_that_fails_after_its_record_gives_it_back": "the limiter commits first",
    "test_one_transaction_can_charge_more_keys_than_the_lock_table_holds": "30,000 round trips",
    "test_many_charges_on_one_key_write_one_record": "it locks a table of the limiter",
}
globals().update(borrow_tests(test_transactions, but=LEFT_OUT))


def test_rules_and_reservations_follow_the_transaction(solo: Conn) -> None:
    with solo.transaction(force_rollback=True):
        define(solo, quota(5))
    with raises("42704"):
        left(solo)
    define(solo, quota(5))
    reservation = solo.one("SELECT rl_reserve('r', '{}', 4)")["reservation"]
    with solo.transaction(force_rollback=True):
        solo.one("SELECT rl_cancel(%s)", reservation)
    assert left(solo) == 1


def test_a_read_only_transaction_writes_no_more_than_with_the_extension(solo: Conn) -> None:
    define(solo, quota(5))
    with solo.transaction():
        with solo.transaction():
            solo.execute("SET TRANSACTION READ ONLY")
            assert solo.allow("r")
            for call in ["rl_define('r', rl_export('r'))", "rl_reserve('r', '{}')"]:
                with raises("25006"), solo.transaction():
                    solo.execute(f"SELECT {call}")
        solo.execute("SELECT rl_reserve('r', '{}')")
    assert left(solo) == 3


@pytest.mark.parametrize(
    "call",
    [
        "rl_define('r', jsonb_set(rl_export('r'), '{0, description}', to_jsonb(random()::text)))",
        "rl_override('r', '{\"a\": 1}', rule => 'n', factor => 1 + random()::numeric(3, 2))",
        "rl_pause('r', '1 hour')",
        "rl_clear('r')",
        "rl_credit('r', '{}', 1, 'n', id => 'once')",
        "rl_extend(rl_reserve('r', '{}', id => 'once') ->> 'reservation', '1 hour')",
    ],
    ids=lambda call: call.partition("(")[0],
)
def test_the_limiters_older_snapshot_fails_no_change(
    solo_db: Database, solo: Conn, call: str
) -> None:
    """postgres_fdw runs the limiter's transaction at REPEATABLE READ."""
    define(solo, quota(5))
    solo.execute(f"SELECT {call}")
    with solo.transaction():
        solo.peek("r")
        solo_db.connect().execute(f"SELECT {call}")
        solo.execute(f"SELECT {call}")


def test_a_charge_whose_id_another_transaction_is_using_is_a_repeat(db: Hosted, conn: Conn) -> None:
    define(conn, quota(5))
    charge = "SELECT rl_charge('r', '{}', 2, id => 'once')"
    other, remote = db.connect(), db.limiter.connect()
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with ThreadPoolExecutor() as pool, conn.transaction():
        conn.one(charge)
        second = pool.submit(other.one, charge)
        eventually(lambda: second.done() or remote.one(waiting))
    assert (second.result()["repeat"], left(conn)) == (True, 3)
