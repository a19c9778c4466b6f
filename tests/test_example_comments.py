"""examples/comments."""

from harness import Database, raises
from harness.examples import load

WRITE = """
    INSERT INTO comments (post_id, author_id, body)
    SELECT %s, %s, 'hello' FROM generate_series(1, %s::int)"""


def test_five_a_minute_and_twenty_a_day_on_one_post(empty_db: Database) -> None:
    load(empty_db, "comments/schema.sql")
    conn = empty_db.connect()
    for minute in range(4):
        conn.at(60 * minute)
        conn.execute(WRITE, [1, 7, 5])
        with raises("PT429", '"author"'):
            conn.execute(WRITE, [2, 7, 1])

    conn.at(240)
    with raises("PT429", '"author_on_post"'):
        conn.execute(WRITE, [1, 7, 1])
    conn.execute(WRITE, [2, 7, 1])
    conn.execute(WRITE, [1, 8, 1])
    assert conn.one("SELECT count(*) FROM comments") == 22
