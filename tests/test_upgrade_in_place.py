"""A database that 0.1.0 itself has written is upgraded, and dumped, with every answer the same."""

from pathlib import Path
from typing import Any

from harness import Conn, Installation, Server, raises
from harness.releases import RELEASES, Release
from harness.specimen import USER, peek, populate

RELEASE = Release(RELEASES / "0.1.0")
USAGE = """SELECT jsonb_agg(jsonb_build_array(rule_set, rule, key, used, reset_at, blocked_until)
                            ORDER BY rule_set, rule, key)
           FROM rate_limit.usage WHERE rule_set <> 'brief'"""


def ask(conn: Conn, questions: list[tuple[int, str]]) -> list[Any]:
    answers = []
    with conn.transaction(force_rollback=True):
        for seconds, query in questions:
            conn.at(seconds)
            answers.append(conn.one(query))
    return answers


def test_in_place_and_from_its_dump(scratch: Path) -> None:
    installation = RELEASE.install(scratch)
    with Server(installation=installation) as server:
        db = server.create_database()
        conn = db.connect()
        assert conn.one("SELECT extversion FROM pg_extension ORDER BY oid DESC") == "0.1.0"
        questions = [(2100, USAGE), *populate(conn)]
        policy = {"algorithm": "sliding_window", "limit": 5, "window": "10 min"}
        conn.define("brief", [{"name": "brief", "key": "{user}", "policy": policy}])
        conn.execute(f"CREATE VIEW uses_it AS SELECT rl_allow('brief', {USER}, 2)")
        conn.execute("REVOKE EXECUTE ON FUNCTION rl_allow FROM PUBLIC; TABLE uses_it")
        server.restart()
        dump, conn = db.run("pg_dump"), db.connect()
        unlogged = [(2100, peek("brief", 1))]
        expected = ask(conn, questions), ask(conn, unlogged)

        server.stop()
        installation.copy_extension_from(Installation.staged())
        conn = server.start().database(db.name).connect()
        for call in ("rl_allow('brief')", "rl_consume('brief')", "* FROM rate_limit.usage"):
            with raises("55000", "ALTER EXTENSION rate_limit UPDATE"):
                conn.one(f"SELECT {call}")
        conn.execute("ALTER EXTENSION rate_limit UPDATE")
        assert (ask(conn, questions), ask(conn, unlogged)) == expected
        assert not conn.one("SELECT has_function_privilege('app', 'rl_allow'::regproc, 'execute')")
        conn.at(2100)
        assert [conn.one("TABLE uses_it"), conn.one("TABLE uses_it")] == [True, False]

        restored = server.create_database(extension=False)
        restored.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)
        assert ask(restored.connect(), questions) == expected[0]


def test_two_builds_never_share_memory(scratch: Path) -> None:
    installation = RELEASE.install(scratch)
    with Server(installation=installation) as server:
        with server.create_database().connect() as old:
            old.one("TABLE rate_limit.memory")
        installation.copy_extension_from(Installation.staged())
        with raises("55006", "Restart the server"):
            server.create_database().connect().one("TABLE rate_limit.memory")
