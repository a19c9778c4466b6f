"""rl_guard under each way of writing a table."""

import json
from collections.abc import Callable

import psycopg
import pytest

from harness import Conn, Database, in_parallel, raises
from harness.calls import used
from harness.rules import per_minute
from harness.storage import durable

ATTACH = "CREATE TRIGGER guard {} EXECUTE FUNCTION rl_guard('posts')"


@pytest.fixture(autouse=True)
def posts(conn: Conn) -> None:
    """A table, and a rule set that allows each author three a minute."""
    conn.execute("CREATE TABLE posts (id int PRIMARY KEY, author text, body text)")
    conn.define("posts", [per_minute(3, "{author}")])


def guard(conn: Conn, events: str = "INSERT", each: str = "ROW") -> None:
    conn.execute(ATTACH.format(f"AFTER {events} ON posts FOR EACH {each}"))


def insert(conn: Conn, ids: range, author: str | None = "a") -> None:
    query = "INSERT INTO posts SELECT generate_series(%s::int, %s::int), %s"
    conn.execute(query, [ids.start, ids.stop - 1, author])


def copy(conn: Conn, ids: range, author: str = "a") -> None:
    with conn.cursor().copy("COPY posts (id, author) FROM STDIN") as stream:
        for number in ids:
            stream.write_row((number, author))


def count_posts(conn: Conn) -> int:
    return int(conn.one("SELECT count(*) FROM posts"))


def test_insert_raises_as_rl_enforce_does(conn: Conn) -> None:
    guard(conn)
    for number in range(3):
        insert(conn, range(number, number + 1))
    with raises("PT429") as refusal:
        insert(conn, range(3, 4))
    with raises("PT429") as enforced:
        conn.one("SELECT rl_enforce('posts', %s)", {"author": "a"})

    assert refusal.value.diag.message_primary == "rate limit exceeded"
    assert refusal.value.diag.message_detail == enforced.value.diag.message_detail
    detail = json.loads(refusal.value.diag.message_detail or "")
    assert (detail["failed_rule"], detail["retry_after"]) == ("minute", 60)
    assert "rules" not in detail

    insert(conn, range(3, 4), "b")
    conn.at(60)
    insert(conn, range(4, 5))
    assert count_posts(conn) == 5


@pytest.mark.parametrize("write", [insert, copy])
def test_refused_statement_stores_no_row_and_keeps_no_charge(
    conn: Conn, write: Callable[[Conn, range], None]
) -> None:
    guard(conn)
    with raises("PT429"):
        write(conn, range(4))
    assert (count_posts(conn), used(conn)) == (0, {})
    write(conn, range(3))
    assert (count_posts(conn), used(conn)) == (3, {"a": 3})


def test_refused_statement_keeps_its_attempts(conn: Conn) -> None:
    conn.define("posts", [per_minute(3, "{author}", counts="attempts")])
    guard(conn)
    with raises("PT429"):
        insert(conn, range(4))
    assert (count_posts(conn), used(conn)) == (0, {"a": 3})


def test_refusal_inside_a_savepoint_leaves_earlier_rows_charged(conn: Conn) -> None:
    guard(conn)
    with conn.transaction():
        insert(conn, range(1))
        with raises("PT429"), conn.transaction():
            insert(conn, range(1, 4))
    assert (count_posts(conn), used(conn)) == (1, {"a": 1})


def test_update_charges_the_new_row(conn: Conn) -> None:
    insert(conn, range(4))
    guard(conn, "UPDATE")
    conn.execute("UPDATE posts SET author = 'b' WHERE id < 2")
    with raises("PT429"):
        conn.execute("UPDATE posts SET author = 'b' WHERE id >= 2")
    assert used(conn) == {"b": 2}


def test_delete_charges_the_old_row(conn: Conn) -> None:
    insert(conn, range(5))
    guard(conn, "DELETE")
    conn.execute("DELETE FROM posts WHERE id < 2")
    with raises("PT429"):
        conn.execute("DELETE FROM posts")
    assert (count_posts(conn), used(conn)) == (3, {"a": 2})


def test_rows_skipped_by_on_conflict_cost_nothing(conn: Conn) -> None:
    guard(conn)
    for _ in range(5):
        conn.execute("INSERT INTO posts VALUES (1, 'a') ON CONFLICT DO NOTHING")
    assert used(conn) == {"a": 1}


def test_upsert_charges_the_operation_that_happened(conn: Conn) -> None:
    conn.define("posts", [per_minute(3, "{rl.op}")])
    guard(conn, "INSERT OR UPDATE")
    for _ in range(3):
        conn.execute("INSERT INTO posts VALUES (1, 'a') ON CONFLICT (id) DO UPDATE SET body = ''")
    assert used(conn) == {"INSERT": 1, "UPDATE": 2}


def test_merge_charges_each_action(conn: Conn) -> None:
    conn.define("posts", [per_minute(3, "{rl.op}")])
    insert(conn, range(3))
    guard(conn, "INSERT OR UPDATE OR DELETE")
    merge = """
        MERGE INTO posts USING generate_series(0, %s::int) AS n ON id = n
        WHEN MATCHED AND id = 0 THEN DELETE
        WHEN MATCHED THEN UPDATE SET body = 'merged'
        WHEN NOT MATCHED THEN INSERT VALUES (n, 'a')"""
    with raises("PT429"):
        conn.execute(merge, [6])
    assert (count_posts(conn), used(conn)) == (3, {})
    conn.execute(merge, [5])
    assert used(conn) == {"DELETE": 1, "UPDATE": 2, "INSERT": 3}


def test_partitions_share_counters_whatever_their_column_order(conn: Conn) -> None:
    conn.execute("""
        DROP TABLE posts;
        CREATE TABLE posts (id int, author text) PARTITION BY RANGE (id);
        CREATE TABLE early PARTITION OF posts FOR VALUES FROM (0) TO (2)""")
    guard(conn)
    conn.execute("""
        CREATE TABLE late (gone int, author text, id int);
        ALTER TABLE late DROP COLUMN gone;
        ALTER TABLE posts ATTACH PARTITION late DEFAULT""")
    insert(conn, range(3))
    with raises("PT429"):
        conn.execute("INSERT INTO late VALUES ('a', 9)")
    assert (count_posts(conn), used(conn)) == (3, {"a": 3})


def test_partitions_go_by_the_name_of_the_guarded_table(conn: Conn) -> None:
    conn.define("posts", [per_minute(3, "{rl.table}")])
    conn.execute("""
        DROP TABLE posts;
        CREATE TABLE posts (id int, author text) PARTITION BY RANGE (id);
        CREATE TABLE part PARTITION OF posts DEFAULT""")
    guard(conn)
    insert(conn, range(2))
    assert used(conn) == {"posts": 2}


def test_statement_trigger_charges_once(conn: Conn) -> None:
    conn.define("posts", [per_minute(2, "{rl.table}")])
    guard(conn, each="STATEMENT")
    insert(conn, range(10))
    copy(conn, range(10, 20))
    with raises("PT429"):
        insert(conn, range(20, 21))
    assert (count_posts(conn), used(conn)) == (20, {"posts": 2})


def test_statement_trigger_has_no_columns(conn: Conn) -> None:
    guard(conn, each="STATEMENT")
    with raises("22023", "author"):
        insert(conn, range(1))


@pytest.mark.parametrize("storage", ["logged", "unlogged", "memory"])
def test_deferred_trigger_decides_at_commit(conn: Conn, storage: str) -> None:
    conn.define("posts", [per_minute(3, "{author}", storage=storage)])
    conn.execute("""
        CREATE CONSTRAINT TRIGGER guard AFTER INSERT ON posts DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION rl_guard('posts')""")
    conn.execute("BEGIN")
    insert(conn, range(4))
    assert used(conn) == {}
    with raises("PT429"):
        conn.execute("COMMIT")
    assert (count_posts(conn), used(conn)) == (0, {})

    with conn.transaction():
        insert(conn, range(3))
    assert (count_posts(conn), used(conn)) == (3, {"a": 3})
    assert len(durable(conn)) == (storage == "logged")


def test_trigger_condition_exempts_rows(conn: Conn) -> None:
    conn.execute(ATTACH.format("AFTER INSERT ON posts FOR EACH ROW WHEN (NEW.author <> 'staff')"))
    insert(conn, range(9), "staff")
    insert(conn, range(9, 10))
    assert used(conn) == {"a": 1}


def test_concurrent_writers_store_exactly_the_limit(db: Database, conn: Conn) -> None:
    guard(conn)
    writers = [db.connect() for _ in range(12)]

    def write(number: int) -> str | None:
        writers[number].at(0)
        try:
            insert(writers[number], range(number, number + 1))
        except psycopg.Error as error:
            return error.sqlstate
        return None

    assert in_parallel(12, write).count("PT429") == 9
    assert count_posts(conn) == 3


def test_null_key_column_is_an_error_not_an_allowance(conn: Conn) -> None:
    guard(conn)
    with raises("22023", "minute", "author"):
        insert(conn, range(1), None)


def test_before_row_trigger_says_to_use_after(conn: Conn) -> None:
    conn.execute(ATTACH.format("BEFORE INSERT ON posts FOR EACH ROW"))
    with raises("39P01", "AFTER"):
        insert(conn, range(1))


@pytest.mark.parametrize(
    ("arguments", "sqlstate"),
    [
        ("", "39P01"),
        ("'posts', 'a', 'b'", "39P01"),
        ("'posts', 'more'", "22023"),
        ("'typo'", "42704"),
    ],
)
def test_bad_trigger_arguments_refuse_the_write(conn: Conn, arguments: str, sqlstate: str) -> None:
    conn.execute(
        "CREATE TRIGGER guard AFTER INSERT ON posts FOR EACH ROW "
        f"EXECUTE FUNCTION rl_guard({arguments})"
    )
    with raises(sqlstate):
        insert(conn, range(1))


def test_calling_the_guard_outside_a_trigger_is_an_error(conn: Conn) -> None:
    with raises("39P01"):
        conn.one("SELECT rl_guard()")
