"""A renamed rule or rule set keeps its usage, blocks and reservations."""

from collections.abc import Callable

import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, raises
from harness.calls import define, left
from harness.rules import quota, rule
from harness.storage import STORAGES, stored, wait_until_saved

USAGE = "SELECT rule_set, rule, key, used FROM rate_limit.usage WHERE used > 0 ORDER BY 1, 2"
ANN, BOB = {"u": "ann"}, {"u": "bob"}


def by_update(conn: Conn) -> tuple[str, str]:
    conn.execute("UPDATE rate_limit.rules SET name = 'm'")
    return "r", "m"


def by_document(conn: Conn) -> tuple[str, str]:
    (line,) = conn.one("SELECT rl_export('r')")
    for _ in range(2):
        conn.define("r", [{**line, "name": "m", "renamed_from": "n"}])
    return "r", "m"


def by_function(conn: Conn) -> tuple[str, str]:
    conn.execute("SELECT rl_rename('r', 's')")
    return "s", "n"


Rename = Callable[[Conn], tuple[str, str]]
renames = pytest.mark.parametrize("rename", [by_update, by_document, by_function])


@renames
@pytest.mark.parametrize("storage", STORAGES)
def test_all_follows_the_new_name(db: Database, rename: Rename, storage: str) -> None:
    conn, other = db.connect(), db.connect()
    define(conn, quota(100), key="{u}", storage=storage)
    token = other.one("SELECT rl_reserve('r', %s, 80, 'job')", ANN)["reservation"]
    conn.one("SELECT rl_block('r', %s, '1 hour', 'n')", BOB)
    with conn.transaction(force_rollback=True):
        assert left(conn, ANN, rename(conn)[0]) == 20
        assert other.rows(USAGE) == [("r", "n", "ann", 80)]
    assert conn.rows(USAGE) == [("r", "n", "ann", 80)]

    rule_set, name = rename(conn)
    assert other.rows("SELECT rule_set, rule, allowed FROM rate_limit.stats") == [
        (rule_set, name, 1)
    ]
    assert other.peek(rule_set, BOB)["reason"] == "blocked"
    retry = other.one("SELECT rl_reserve(%s, %s, 80, 'job')", rule_set, ANN)
    assert retry["reservation"] == token
    (settled,) = other.one("SELECT rl_settle(%s, cost => 30)", token)["rules"]
    assert (settled["name"], settled["remaining"]) == (name, 70)
    assert other.rows(USAGE) == [(rule_set, name, "ann", 30)]

    # What takes the old name starts afresh, even once the renamed rule is gone.
    document = conn.one("SELECT rl_export(%s)", rule_set)
    conn.execute("DELETE FROM rate_limit.rules")
    define(conn, quota(100), key="{u}", storage=storage)
    assert (left(other, ANN), other.allow("r", BOB, 0)) == (100, True)
    conn.define(rule_set, document)
    assert left(other, ANN, rule_set) == 70

    conn.one("SELECT rl_drop(%s)", rule_set)
    conn.define(rule_set, document)
    assert left(other, ANN, rule_set) == 100
    with raises("42704"):
        other.one("SELECT rl_cancel(%s)", token)


def test_names_can_be_swapped(conn: Conn) -> None:
    conn.define("r", [rule(quota(9), name="a", cost=1), rule(quota(9), name="b", cost=2)])
    conn.allow("r")
    conn.execute("UPDATE rate_limit.rules SET name = CASE name WHEN 'a' THEN 'b' ELSE 'a' END")
    assert conn.rows(USAGE) == [("r", "a", "k", 2), ("r", "b", "k", 1)]
    with raises("22023", "renamed_from"):
        conn.define("r", [rule(quota(9), name=name, renamed_from="a") for name in "xy"])


def test_a_set_takes_its_grants_and_includers_along(db: Database, conn: Conn) -> None:
    conn.execute("CREATE ROLE app LOGIN; CREATE ROLE stranger LOGIN")
    conn.define("s", [rule(quota(1))])
    conn.execute("SELECT rl_grant('s', 'stranger'); DELETE FROM rate_limit.rules")
    define(conn, quota(9))
    conn.define("outer", [{"include": "r", "when": "$.a == null"}])
    conn.execute("SELECT rl_grant('r', 'app', manage => true); SELECT rl_allow('outer')")
    for arguments, code in [
        ("'r', 'outer'", "22023"),
        ("'r', ' '", "22023"),
        ("'x', 'y'", "42704"),
    ]:
        with raises(code):
            conn.one(f"SELECT rl_rename({arguments})")
    with raises("42501"):
        by_function(db.connect("app"))
    by_function(conn)
    assert conn.rows("SELECT rule_set, role::text, manage FROM rate_limit.grants") == [
        ("s", "app", True)
    ]
    assert conn.one("SELECT rl_export('outer')") == [{"include": "s", "when": "$.a == null"}]
    assert left(db.connect("app"), rule_set="s") == left(conn, rule_set="outer") == 8
    conn.execute("SELECT rl_rename('s', 'r')")
    assert left(conn) == 8


@renames
def test_it_survives_cleanup_and_a_dump(new_server: NewServer, rename: Rename) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    conn = db.connect()
    for rule_set in ("r", "dropped"):
        conn.define(rule_set, [rule(quota(100))])
        conn.allow(rule_set, cost=60)
    wait_until_saved(conn)
    rule_set, name = rename(conn)
    conn.execute("SELECT rl_drop('dropped')")
    eventually(lambda: stored(conn, "logged") == 1)
    for options in ([], ["--inserts"]):
        restored = server.create_database(extension=False)
        restored.run("psql", "-X", "--set=ON_ERROR_STOP=1", stdin=db.run("pg_dump", *options))
        assert restored.connect().rows(USAGE) == [(rule_set, name, "k", 60)]
