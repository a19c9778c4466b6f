"""Shared memory never outlives, or leaks out of, the database and tables that it caches."""

import pytest

from harness import Conn, Database, eventually, raises
from harness.calls import define, left
from harness.rules import quota, rule
from harness.storage import STORAGES, TABLES, stored, wait_until_saved, workers


def spend(conn: Conn, cost: int) -> list[int]:
    """Charges a rule of each storage, and says what each has left."""
    conn.define("r", [rule(quota(10), name=storage, storage=storage) for storage in STORAGES])
    return [entry["remaining"] for entry in conn.consume("r", cost=cost)["rules"]]


def test_two_databases_share_no_counter(db: Database, conn: Conn) -> None:
    other = db.server.create_database()
    assert spend(conn, 3) == [7, 7, 7]
    assert spend(other.connect(), 1) == [9, 9, 9]
    other.drop()
    assert spend(conn, 1) == [6, 6, 6]


def test_a_copy_of_a_template_starts_from_its_rows_and_goes_its_own_way(db: Database) -> None:
    with db.connect() as conn:
        spend(conn, 3)
    copy = db.server.create_database(extension=False, options=f"TEMPLATE {db.name}")
    assert spend(copy.freeze().connect(), 1) == [6, 6, 9]
    assert spend(db.connect(), 2) == [5, 5, 5]
    copy.drop()


def test_drop_database_straight_after_a_call(db: Database) -> None:
    with db.connect() as conn, db.server.database("postgres").connect() as admin:
        oid = conn.one("SELECT oid FROM pg_database WHERE datname = current_database()")
        spend(conn, 3)
        conn.close()
        admin.execute(f"DROP DATABASE {db.name}")
    db.server.create_database(db.name, options=f"OID {oid}")
    assert spend(db.connect(), 1) == [9, 9, 9]


def test_reinstalling_starts_afresh_in_an_open_connection(db: Database, conn: Conn) -> None:
    other = db.connect()
    spend(other, 3)
    conn.execute("DROP EXTENSION rate_limit")
    assert conn.one("SELECT to_regclass('rate_limit.rules')") is None
    conn.execute("CREATE EXTENSION rate_limit")
    with raises("42704"):
        other.consume("r")
    assert spend(other, 1) == [9, 9, 9]


def test_dropping_the_extension_with_a_charge_held(conn: Conn) -> None:
    spend(conn, 3)
    with conn.transaction(force_rollback=True):
        conn.execute("SELECT rl_consume('r'); DROP EXTENSION rate_limit")
    assert spend(conn, 1) == [6, 6, 6]
    with conn.transaction():
        conn.execute("SELECT rl_consume('r'); DROP EXTENSION rate_limit")
    eventually(lambda: workers(conn) == 0)
    conn.execute("CREATE EXTENSION rate_limit")
    assert spend(conn, 1) == [9, 9, 9]


@pytest.mark.parametrize("table", TABLES)
def test_truncate_forgets_the_counters_of_that_table(db: Database, conn: Conn, table: str) -> None:
    other = db.connect()
    spend(other, 3)
    with conn.transaction(force_rollback=True):
        conn.execute(f"TRUNCATE rate_limit.{table}_counters")
    assert spend(other, 1) == [6, 6, 6]
    conn.execute(f"TRUNCATE rate_limit.{table}_counters")
    assert spend(other, 1) == [9 if storage == table else 5 for storage in STORAGES]


def test_deleting_a_row_forgets_its_counter(conn: Conn) -> None:
    define(conn, quota(10), key="{id}")
    for id in (1, 2):
        conn.consume("r", {"id": id}, 3)
    wait_until_saved(conn)
    conn.execute("DELETE FROM rate_limit.logged_counters WHERE key = '1'")
    assert [left(conn, {"id": id}) for id in (1, 2)] == [10, 7]


def test_vacuum_full_loses_no_charge_and_doubles_no_row(db: Database, conn: Conn) -> None:
    for _ in range(3):
        spend(conn, 1)
    tables = "rate_limit.rules, rate_limit.logged_counters, rate_limit.unlogged_counters"
    conn.execute(f"VACUUM FULL {tables}")
    assert spend(conn, 1) == [6, 6, 6]
    eventually(lambda: workers(conn) == 0)
    assert [stored(conn, table) for table in TABLES] == [1, 1]
    assert spend(db.connect(), 1) == [5, 5, 5]


def test_a_charge_held_across_vacuum_full_is_kept(db: Database, conn: Conn) -> None:
    spend(conn, 1)
    other = db.connect()
    other.execute("SET lock_timeout = '20s'")
    with conn.transaction():
        conn.consume("r")
        other.execute("VACUUM FULL rate_limit.logged_counters")
    assert spend(other, 1) == [7, 7, 7]
