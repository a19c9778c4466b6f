"""pg_dump keeps rules, includes, grants and logged counters."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from harness import Conn, Database, eventually, raises
from harness.calls import define, left, names
from harness.rules import bucket, fixed, log, quota, rule
from harness.storage import stored

CONTEXT = {"id": 'it\'s a "key"\t\\ é'}


@pytest.fixture
def target(db: Database) -> Iterator[Database]:
    target = db.server.create_database(extension=False).freeze()
    yield target
    target.drop()


def populate(conn: Conn) -> None:
    # Dropped once, so that stale rows exist and must stay stale.
    define(conn, quota(10), key="{id}")
    conn.consume("r", CONTEXT, 9)
    conn.one("SELECT rl_drop('r')")
    # An including set comes first in the table, before the set that it includes.
    conn.define("r", [rule(fixed(1))])
    conn.define("base", [rule(log(10, "1 day"), name="daily")])
    own = [rule(quota(10), key="{id}"), rule(fixed(10), name="brief")]
    conn.define("r", [{"include": "base"}, *own])
    conn.define("base", [rule(log(10, "1 day"), name="daily", when="$.id != null")])
    # Logged only because it once was slow.
    for rate in (0.001, 1):
        conn.define("moved", [rule(bucket(10, refill_rate=rate))])
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('r', 'app', true)")
    conn.consume("r", CONTEXT, 3)
    conn.consume("moved", cost=4)
    rows = "SELECT count(*) FROM rate_limit.logged_counters WHERE key = 'banned'"
    conn.one("SELECT rl_block('r', %s, '1 day', 'n')", {"id": "banned"})
    eventually(lambda: conn.one(rows))


def copy(source: Database, target: Database, method: str, folder: Path) -> None:
    if method in ("plain", "inserts"):
        script = source.run("pg_dump", *["--inserts"] * (method == "inserts"))
        target.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=script)
    else:
        source.run("pg_dump", "--format=directory", "--jobs=2", f"--file={folder}")
        mode = "--jobs=4" if method == "parallel" else "--single-transaction"
        target.run("pg_restore", "--exit-on-error", mode, f"--dbname={target.name}", str(folder))


@pytest.mark.parametrize("method", ["plain", "inserts", "parallel", "one transaction"])
def test_dump_and_restore(
    db: Database, conn: Conn, target: Database, method: str, tmp_path: Path
) -> None:
    populate(conn)
    copy(db, target, method, tmp_path / "dump")

    restored, app = target.connect(), target.connect("app")
    for rule_set in ("r", "base", "moved"):
        export = "SELECT rl_export(%s)"
        assert restored.one(export, rule_set) == conn.one(export, rule_set)
    assert stored(restored, "unlogged") == 0
    decision = app.consume("r", CONTEXT)
    assert names(decision) == ["daily", "n", "brief"]
    assert [entry["remaining"] for entry in decision["rules"]] == [6, 6, 9]
    assert left(restored, rule_set="moved") == 6
    assert app.consume("r", {"id": "banned"})["reason"] == "blocked"
    app.one("SELECT rl_reset('r', %s)", {"id": "banned"})
    with raises("42501"):
        app.consume("base")
    with raises("2BP01"):
        restored.one("SELECT rl_drop('base')")
    assert left(conn, CONTEXT) == 7


def test_a_grant_to_a_dropped_role_does_not_spoil_a_dump(
    db: Database, conn: Conn, target: Database, tmp_path: Path
) -> None:
    define(conn, quota(1))
    conn.execute("CREATE ROLE gone; SELECT rl_grant('r', 'gone'); DROP ROLE gone")
    copy(db, target, "plain", tmp_path)
    assert target.connect().allow("r")


def test_a_restore_over_a_database_in_use_brings_back_the_dumped_usage(
    db: Database, conn: Conn, tmp_path: Path
) -> None:
    define(conn, quota(10))
    conn.consume("r", cost=3)
    db.run("pg_dump", "--format=custom", f"--file={tmp_path}/dump")
    conn.consume("r", cost=5)
    db.run("pg_restore", "--exit-on-error", "--clean", f"--dbname={db.name}", f"{tmp_path}/dump")
    assert left(conn) == 7


@pytest.mark.parametrize("options", [[], ["--data-only", "--disable-triggers"]], ids=str)
def test_a_restore_warns_of_absent_roles_and_keeps_the_other_grants(
    db: Database, conn: Conn, target: Database, options: list[str]
) -> None:
    define(conn, quota(10))
    for role in ("absent", "also_absent", "present"):
        conn.execute(f"CREATE ROLE {role} LOGIN; SELECT rl_grant('r', '{role}')")
    conn.consume("r", cost=3)
    script = db.run("pg_dump", "--no-owner", "--no-acl", *options)
    conn.execute("DROP ROLE absent, also_absent")
    target.connect().execute("CREATE EXTENSION rate_limit")
    target.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=script)

    assert "WARNING:  role also_absent does not exist" in db.server.log
    assert left(target.connect("present")) == 7
    conn.execute("CREATE ROLE absent LOGIN")
    for database in (db, target):
        with raises("42501"):
            database.connect("absent").peek("r")


def test_a_grant_follows_a_renamed_role_into_a_dump(
    db: Database, conn: Conn, target: Database, tmp_path: Path
) -> None:
    define(conn, quota(10))
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('r', 'app')")
    conn.execute('ALTER ROLE app RENAME TO "10"; CREATE ROLE app LOGIN')
    copy(db, target, "inserts", tmp_path)
    assert left(target.connect("10")) == 10
    with raises("42501"):
        target.connect("app").peek("r")


def test_the_owner_of_a_database_can_restore_it_whole(
    db: Database, conn: Conn, target: Database, tmp_path: Path
) -> None:
    populate(conn)
    token = conn.one("SELECT rl_reserve('r', %s, 2) ->> 'reservation'", CONTEXT)
    conn.one("SELECT rl_ban('r', %s)", {"id": "abuser"})
    conn.execute("CREATE ROLE owner LOGIN")
    for database in (db, target):
        conn.execute(f"ALTER DATABASE {database.name} OWNER TO owner")
    target.connect().execute("CREATE EXTENSION rate_limit")
    dump = str(tmp_path / "dump")
    db.run("pg_dump", "--username=owner", "--format=custom", f"--file={dump}")
    # Only its owner may comment on an extension, whichever that is.
    options = ["--username=owner", "--exit-on-error", "--no-comments"]
    target.run("pg_restore", *options, f"--dbname={target.name}", dump)

    app = target.connect("app")
    assert app.consume("r", {"id": "abuser"})["reason"] == "banned"
    assert left(app, CONTEXT) == 5
    app.one("SELECT rl_cancel(%s)", token)
    assert left(app, CONTEXT) == 7
    assert app.consume("r", {"id": "banned"})["reason"] == "blocked"


def test_the_event_trigger_leaves_other_tables_alone(db: Database, conn: Conn) -> None:
    conn.execute("CREATE ROLE app LOGIN; GRANT CREATE ON SCHEMA public TO app")
    app = db.connect("app")
    app.execute("""
        CREATE TABLE orders (id int);
        CREATE TRIGGER own BEFORE UPDATE ON orders
          FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
        ALTER TABLE orders DISABLE TRIGGER USER;
        ALTER TABLE orders ENABLE TRIGGER USER""")
    assert app.one("SELECT tgenabled FROM pg_trigger WHERE tgname = 'own'") == "O"
