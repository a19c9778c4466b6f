"""A rule's counters are its own, whatever becomes of its row and whatever others are called."""

from collections.abc import Callable

import pytest

from harness import FROZEN, Conn, Database, NewServer, raises
from harness.calls import define, left, verdicts
from harness.rules import Json, bucket, quota, rule
from harness.storage import wait_until_saved

Edit = Callable[[Conn, list[Json]], object]

EDITS = {
    "named": (rule(quota(3), storage="unlogged"), rule(quota(3), storage="logged")),
    "from memory": (rule(quota(3), storage="memory"), rule(quota(3))),
    "default": (rule(bucket(3, per="1 minute")), rule(bucket(3, per="1 day"))),
    "stays logged": (rule(bucket(3, per="1 day")), rule(bucket(3, per="1 minute"))),
}
REMOVALS = {
    "delete": "DELETE FROM rate_limit.rules",
    "truncate": "TRUNCATE rate_limit.rules",
    "move": "UPDATE rate_limit.rules SET rule_set = 'other'",
    "leave out": """SELECT rl_define(
        'r', '[{"name": "m", "key": "k", "policy": {"algorithm": "unlimited"}}]')""",
}
RETURNS: dict[str, Edit] = {
    "define": lambda conn, rules: conn.define("r", rules),
    "insert": lambda conn, rules: conn.rows(
        """INSERT INTO rate_limit.rules (rule_set, name, key, policy, storage)
           SELECT 'r', name, key, policy, storage
           FROM jsonb_populate_recordset(NULL::rate_limit.rules, %s)""",
        rules,
    ),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("removal", REMOVALS)
@pytest.mark.parametrize("comeback", RETURNS)
def test_a_rule_that_is_put_back_has_its_usage(
    conn: Conn, edit: str, removal: str, comeback: str
) -> None:
    for version in EDITS[edit]:
        conn.define("r", [version])
    assert verdicts(conn, 3) == [True] * 3
    exported = conn.one("SELECT rl_export('r')")
    conn.execute(REMOVALS[removal])
    RETURNS[comeback](conn, exported)
    assert verdicts(conn, 1) == [False]


def test_so_has_one_that_comes_back_with_another_storage_after_a_dump(db: Database) -> None:
    conn = db.connect()
    define(conn, quota(3))
    assert verdicts(conn, 3) == [True] * 3
    conn.execute("DELETE FROM rate_limit.rules")
    restored = db.server.create_database(extension=False)
    restored.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=db.run("pg_dump"))
    conn = restored.freeze().connect()
    define(conn, quota(3), storage="unlogged")
    assert verdicts(conn, 1) == [False]
    restored.drop()


def test_the_tables_can_be_emptied_one_by_one_and_filled_again(conn: Conn) -> None:
    define(conn, quota(3))
    conn.one("SELECT rl_clear('r')")
    conn.consume("r")
    with conn.transaction():
        for table in ("generations", "rules"):
            conn.execute(f"CREATE TEMP TABLE saved_{table} AS TABLE rate_limit.{table}")
        conn.execute("DELETE FROM rate_limit.generations; DELETE FROM rate_limit.rules")
        for table in ("generations", "rules"):
            conn.execute(f"INSERT INTO rate_limit.{table} TABLE saved_{table}")
    assert left(conn) == 2


@pytest.mark.parametrize("other", ["x#cleared:1", "x#cleared:0", "x#cleared:-5", "x#cleared:+7"])
def test_clearing_a_rule_leaves_one_whose_name_looks_cleared(conn: Conn, other: str) -> None:
    conn.define("r", [rule(quota(100), name="x"), rule(quota(10), name=other)])
    token = conn.one("SELECT rl_reserve('r', '{}', 4) ->> 'reservation'")
    wait_until_saved(conn)
    conn.one("SELECT rl_clear('r', 'x')")
    conn.consume("r")
    wait_until_saved(conn)
    assert left(conn) == 5
    conn.one("SELECT rl_cancel(%s)", token)
    assert left(conn) == 9
    conn.one("SELECT rl_clear('r', %s)", other)
    assert left(conn) == 10


def test_a_name_that_a_clearing_could_give_is_refused(conn: Conn) -> None:
    name = "x#cleared:1798000000000000"
    with raises("22023", "rl_clear"):
        define(conn, quota(1), name=name)
    define(conn, quota(1))
    with raises("22023", "rl_clear"):
        conn.one("UPDATE rate_limit.rules SET name = %s", name)


@pytest.mark.parametrize("edit", ["definition", "clearing"])
def test_a_transaction_that_has_used_its_own_new_rule_cannot_be_prepared(
    new_server: NewServer, edit: str
) -> None:
    conn = new_server({**FROZEN, "max_prepared_transactions": 1}).create_database().connect()
    if edit == "clearing":
        define(conn, quota(1), block_for="1 day")
    conn.execute("BEGIN")
    define(conn, quota(1), block_for="1 day")
    if edit == "clearing":
        conn.one("SELECT rl_clear('r')")
    assert verdicts(conn, 2) == [True, False]
    with raises("0A000", "defined or cleared"):
        conn.execute("PREPARE TRANSACTION 'new'")

    conn.execute("BEGIN")
    define(conn, quota(1), block_for="1 day")
    conn.execute("PREPARE TRANSACTION 'new'")
    conn.execute("COMMIT PREPARED 'new'")
    conn.execute("BEGIN")
    assert verdicts(conn, 2) == [True, False]
    conn.execute("PREPARE TRANSACTION 'known'")
    conn.execute("COMMIT PREPARED 'known'")
    assert conn.consume("r")["reason"] == "blocked"
