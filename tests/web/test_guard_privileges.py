"""rl_guard runs on the rights of the table's owner, whoever writes."""

import pytest

from harness import Conn, raises
from harness.calls import used
from harness.rules import per_minute


@pytest.fixture(autouse=True)
def roles(conn: Conn) -> None:
    """`app` owns a guarded table and may use its rule set. `writer` may only write the table."""
    conn.define("posts", [per_minute(2, "{author}")])
    conn.execute("""
        CREATE ROLE app;
        CREATE ROLE writer;
        GRANT CREATE ON SCHEMA public TO app, writer;
        SELECT rl_grant('posts', 'app');
        SET ROLE app;
        CREATE TABLE posts (author text);
        CREATE TRIGGER guard AFTER INSERT ON posts FOR EACH ROW EXECUTE FUNCTION rl_guard('posts');
        GRANT INSERT ON posts TO writer;
        RESET ROLE""")


def as_writer(conn: Conn, statement: str) -> None:
    with conn.transaction():
        conn.execute("SET LOCAL ROLE writer")
        conn.execute(statement)


def test_writer_is_limited_without_any_right_on_the_limiter(conn: Conn) -> None:
    as_writer(conn, "INSERT INTO posts VALUES ('a'), ('a')")
    with raises("PT429"):
        as_writer(conn, "INSERT INTO posts VALUES ('a')")
    with raises("42501"):
        as_writer(conn, "INSERT INTO posts VALUES ('b'); SELECT rl_peek('posts')")
    assert used(conn) == {"a": 2}


def test_row_level_security_keeps_a_writer_to_its_own_key(conn: Conn) -> None:
    conn.define("posts", [per_minute(2, "{author}", counts="attempts")])
    conn.execute("""
        ALTER TABLE posts ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON posts FOR INSERT WITH CHECK (author = current_user)""")
    with raises("42501", "row-level security"):
        as_writer(conn, "INSERT INTO posts VALUES ('writer'), ('victim')")
    as_writer(conn, "INSERT INTO posts VALUES ('writer'), ('writer')")
    with raises("PT429"):
        as_writer(conn, "INSERT INTO posts VALUES ('writer')")
    assert used(conn) == {"writer": 2}


@pytest.mark.parametrize("kind", ["", "TEMPORARY"])
@pytest.mark.parametrize("rule_set", ["posts", "missing"])
def test_own_table_gives_no_access_to_a_rule_set(conn: Conn, kind: str, rule_set: str) -> None:
    as_writer(
        conn,
        f"""CREATE {kind} TABLE mine (author text);
            CREATE TRIGGER guard AFTER INSERT ON mine
            FOR EACH ROW EXECUTE FUNCTION rl_guard('{rule_set}')""",
    )
    with raises("42501"):
        as_writer(conn, "INSERT INTO mine VALUES ('victim')")
    with raises("42501"):
        conn.execute("INSERT INTO mine VALUES ('written by a superuser')")
    assert used(conn) == {}


@pytest.mark.parametrize(
    "change", ["SELECT rl_revoke('posts', 'app')", "ALTER TABLE posts OWNER TO writer"]
)
def test_guard_refuses_writes_once_the_owner_has_no_grant(conn: Conn, change: str) -> None:
    as_writer(conn, "INSERT INTO posts VALUES ('a')")
    conn.execute(change)
    with raises("42501", "posts"):
        as_writer(conn, "INSERT INTO posts VALUES ('a')")


def test_role_in_the_context_is_the_writer_not_the_owner(conn: Conn) -> None:
    conn.define("posts", [per_minute(2, "{rl.role}")])
    as_writer(conn, "INSERT INTO posts VALUES ('a')")
    assert used(conn) == {"writer": 1}
