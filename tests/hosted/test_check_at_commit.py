"""The check that the relay adds on older releases of PostgreSQL, turned on whatever this one is."""

import pytest

from engine import test_transactions
from harness import Conn, Database, raises
from harness.calls import define, left
from harness.hosted import PASSWORD, Hosted, check_at_commit
from harness.rules import quota
from web import test_guard

CALL = "SELECT rl_allow('r')"
EARLY = "SET CONSTRAINTS ALL IMMEDIATE"

test_an_exception_block = test_transactions.test_an_exception_block_is_a_rollback
test_a_deferred_charge = test_transactions.test_a_charge_made_by_a_deferred_trigger_is_written
test_a_refusal = test_guard.test_refusal_inside_a_savepoint_leaves_earlier_rows_charged
posts = test_guard.posts


@pytest.fixture
def db(db: Hosted) -> Database:
    return check_at_commit(db)


@pytest.mark.parametrize(
    "steps",
    [
        [CALL],
        [EARLY, CALL],
        [CALL, EARLY, EARLY],
        [CALL, "SAVEPOINT a", EARLY, "ROLLBACK TO a"],
        ["SAVEPOINT a", CALL, "ROLLBACK TO a", CALL],
        ["SET session_replication_role = replica", CALL],
    ],
    ids=range(6),
)
def test_only_a_transaction_that_has_kept_its_connection_commits(
    db: Hosted, conn: Conn, steps: list[str]
) -> None:
    define(conn, quota(5))
    db.connect("postgres").execute("GRANT SET ON PARAMETER session_replication_role TO owner")
    conn.execute("; ".join(["BEGIN", *steps, "COMMIT"]))
    assert left(conn) == 4

    conn.execute("; ".join(["BEGIN", *steps]))
    # On any release, a new mapping gets a new connection, which has none of the charges.
    db.connect().execute(f"""
        DROP USER MAPPING FOR owner SERVER rate_limit;
        CREATE USER MAPPING FOR owner SERVER rate_limit
            OPTIONS (user 'relay', password '{PASSWORD}')""")
    conn.execute(f"LOCK notes; {CALL}")
    with raises("08006", "were lost"):
        conn.execute("COMMIT")
    assert left(conn) == 4
    assert conn.rows("TABLE rate_limit_relay.transactions") == []


def test_serializable_transactions_do_not_fail_each_other(db: Database, conn: Conn) -> None:
    define(conn, quota(100))
    conn.execute("VACUUM ANALYZE rate_limit_relay.transactions")
    connections = [db.connect() for _ in range(3)]
    for step in ["BEGIN ISOLATION LEVEL SERIALIZABLE", CALL, EARLY, CALL, "COMMIT"]:
        for each in connections:
            each.execute(step)
    assert left(conn) == 94


def test_only_a_transaction_that_starts_read_only_goes_unchecked(conn: Conn) -> None:
    define(conn, quota(5))
    conn.execute(f"BEGIN READ ONLY; {CALL}; COMMIT")
    with raises("25006"):
        conn.execute(f"BEGIN; {CALL}; SET TRANSACTION READ ONLY; COMMIT")
    assert left(conn) == 4
