"""What each kind of write takes and gives back."""

import pytest

from harness import Conn, Database, raises
from harness.allocations import (
    MEMBERS,
    PARTITIONED_MEMBERS,
    assert_usage_equals_rows,
    join,
    seats,
    track,
)
from harness.calls import used
from harness.rules import fixed, rule

both_kinds_of_table = pytest.mark.parametrize(
    "table", [MEMBERS, PARTITIONED_MEMBERS], ids=["plain", "partitioned"]
)


@both_kinds_of_table
def test_a_row_takes_and_gives_back(conn: Conn, table: str) -> None:
    track(conn, table=table)
    with raises("PT429", '"failed_rule": "n"'):
        join(conn, 1, 4)
    join(conn, 1, 3)
    with raises("PT429"):
        join(conn, 1)
    join(conn, 2)
    conn.execute("DELETE FROM members WHERE id = (SELECT min(id) FROM members)")
    assert assert_usage_equals_rows(conn) == {1: 2, 2: 1}
    join(conn, 1)
    conn.execute("DELETE FROM members")
    assert used(conn) == {}


def test_an_update_takes_or_gives_back_the_difference(conn: Conn) -> None:
    track(conn, 10)
    conn.execute("INSERT INTO members (id, account, bytes) VALUES (1, 1, 6), (2, 1, 4), (3, 2, 7)")
    for refused in ["bytes = 7", "account = 2"]:
        with raises("PT429"):
            conn.execute(f"UPDATE members SET {refused} WHERE id = 1")
    for change, expected in [
        ("team = 1", {1: 10, 2: 7}),
        ("bytes = 2", {1: 6, 2: 7}),
        ("bytes = 3, account = 2", {1: 4, 2: 10}),
        ("deleted_at = now()", {1: 4, 2: 7}),
        ("bytes = 99", {1: 4, 2: 7}),
        ("deleted_at = NULL, bytes = 0", {1: 4, 2: 7}),
        ("bytes = 3", {1: 4, 2: 10}),
    ]:
        conn.execute(f"UPDATE members SET {change} WHERE id = 1")
        assert assert_usage_equals_rows(conn) == expected, change


def test_a_seat_is_free_at_once_for_its_transaction_and_for_others_at_the_commit(
    db: Database, conn: Conn
) -> None:
    track(conn)
    join(conn, 1, 3)
    other = db.connect()
    with conn.transaction():
        conn.execute("DELETE FROM members WHERE id <= 2")
        with raises("PT429"):
            join(other, 1)
        join(conn, 1)
    join(other, 1)
    assert assert_usage_equals_rows(conn) == {1: 3}


def test_rollbacks_undo_both_directions(conn: Conn) -> None:
    track(conn)
    join(conn, 1, 2)
    with conn.transaction():
        join(conn, 2)
        with conn.transaction(force_rollback=True):
            conn.execute("DELETE FROM members")
            join(conn, 3)
        conn.execute("DELETE FROM members WHERE id = 1")
    with conn.transaction(force_rollback=True):
        conn.execute("UPDATE members SET account = 4")
    assert assert_usage_equals_rows(conn) == {1: 1, 2: 1}


@both_kinds_of_table
def test_a_key_over_its_limit_keeps_its_rows_and_can_only_go_down(conn: Conn, table: str) -> None:
    track(conn, 5, table)
    join(conn, 1, 5)
    conn.define("r", [seats(2)])
    conn.execute("UPDATE members SET team = 1")
    with raises("PT429"):
        conn.execute("UPDATE members SET team = 0, bytes = 2 WHERE id = 1")
    with raises("PT429"), conn.transaction():
        conn.execute("DELETE FROM members WHERE id = 1")
        join(conn, 1)
    conn.execute("UPDATE members SET deleted_at = now(), team = 0 WHERE id = 1")
    assert assert_usage_equals_rows(conn) == {1: 4}


def test_a_row_that_moves_to_another_partition_and_key_is_judged_there(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    join(conn, 1, 3)
    join(conn, 2, 2)
    with raises("PT429"):
        conn.execute("UPDATE members SET team = 1, account = 2 WHERE id <= 2")
    conn.execute("UPDATE members SET team = 1, account = 2 WHERE id = 1")
    conn.execute("INSERT INTO team_1 (id, team, account, bytes) VALUES (9, 1, 1, 1)")
    assert assert_usage_equals_rows(conn) == {1: 3, 2: 3}


def exceed_limit(conn: Conn) -> None:
    track(conn, 5, PARTITIONED_MEMBERS)
    join(conn, 1, 5)
    conn.define("r", [seats(2)])


@pytest.mark.parametrize(
    "statements",
    [
        "UPDATE members SET team = id % 2",
        """MERGE INTO members USING (VALUES (1), (2), (3)) AS given (id) ON members.id = given.id
           WHEN MATCHED AND given.id = 2 THEN DELETE WHEN MATCHED THEN UPDATE SET team = 1""",
        """CREATE TABLE teams (id int PRIMARY KEY); INSERT INTO teams VALUES (0);
           ALTER TABLE members ADD FOREIGN KEY (team) REFERENCES teams ON UPDATE CASCADE;
           UPDATE teams SET id = 1""",
        """CREATE TABLE team_2 PARTITION OF members FOR VALUES IN (2) PARTITION BY LIST (id);
           CREATE TABLE first PARTITION OF team_2 FOR VALUES IN (1);
           CREATE TABLE others PARTITION OF team_2 DEFAULT;
           UPDATE members SET team = 2; UPDATE team_2 SET id = 9 WHERE id = 1""",
        """CREATE FUNCTION move_last() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN UPDATE members SET team = 1 WHERE id = 5; RETURN NEW; END $$;
           CREATE TRIGGER move_last BEFORE UPDATE ON members
               FOR EACH ROW WHEN (OLD.id = 1) EXECUTE FUNCTION move_last();
           UPDATE members SET team = 1 WHERE id = 1""",
        """CREATE FUNCTION move_last() RETURNS trigger LANGUAGE plpgsql AS $$
           BEGIN UPDATE members SET team = 1 WHERE id = 5; RETURN NULL; END $$;
           CREATE TRIGGER move_last AFTER DELETE ON members
               FOR EACH ROW WHEN (OLD.id = 1) EXECUTE FUNCTION move_last();
           UPDATE members SET team = 1 WHERE id = 1""",
        "UPDATE members SET id = id + 10; UPDATE members SET team = 1",
    ],
    ids=["some rows", "merge", "cascade", "new partitions", "in a trigger", "midway", "own rows"],
)
def test_no_way_of_moving_a_row_is_refused(conn: Conn, statements: str) -> None:
    exceed_limit(conn)
    conn.execute(statements)
    assert conn.one("SELECT count(*) FROM team_0") < 5
    assert_usage_equals_rows(conn)


@pytest.mark.parametrize(
    "before",
    [
        "UPDATE members SET team = 1",
        "UPDATE members SET bytes = 1 WHERE id = 1",
        """CREATE TRIGGER skip BEFORE UPDATE ON members
               FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
           UPDATE members SET bytes = 1 WHERE id = 1""",
    ],
    ids=["moved", "updated", "skipped"],
)
def test_a_delete_and_an_insert_are_no_move(conn: Conn, before: str) -> None:
    exceed_limit(conn)
    with raises("PT429"):
        conn.execute(f"""{before};
            WITH gone AS (DELETE FROM members WHERE id = 1 RETURNING account)
            INSERT INTO members (account) TABLE gone""")


DROP_LAST_ROW = """
    CREATE FUNCTION drop_row() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
    CREATE TRIGGER drop_row BEFORE INSERT ON team_1
        FOR EACH ROW WHEN (NEW.id = 5) EXECUTE FUNCTION drop_row()"""


def test_a_move_outlasts_one_within_it_that_loses_its_row(conn: Conn) -> None:
    exceed_limit(conn)
    conn.execute(f"""
        UPDATE members SET account = 2 WHERE id = 5; {DROP_LAST_ROW};
        CREATE FUNCTION move_last() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN UPDATE members SET team = 1 WHERE id = 5; RETURN NULL; END $$;
        CREATE TRIGGER move_last AFTER DELETE ON members
            FOR EACH ROW WHEN (OLD.id = 1) EXECUTE FUNCTION move_last();
        UPDATE members SET team = 1 WHERE id = 1""")
    assert assert_usage_equals_rows(conn) == {1: 4}


def test_an_insert_does_not_end_a_move_that_has_lost_its_row(conn: Conn) -> None:
    exceed_limit(conn)
    conn.execute(DROP_LAST_ROW)
    move = "UPDATE members SET team = 1 WHERE id = 5"
    with raises("PT429"):
        conn.execute(f"{move}; INSERT INTO members (account) VALUES (1)")
    conn.execute(move)
    assert assert_usage_equals_rows(conn) == {1: 4}


def test_copy_merge_and_on_conflict(conn: Conn) -> None:
    track(conn)

    def copy(rows: str) -> None:
        with conn.cursor().copy("COPY members (id, account) FROM STDIN (FORMAT csv)") as stream:
            stream.write(rows)

    with raises("PT429"):
        copy("1,1\n2,1\n3,1\n4,1\n")
    copy("1,1\n2,1\n3,1\n")
    conn.execute("INSERT INTO members (id, account) VALUES (1, 1) ON CONFLICT DO NOTHING")
    conn.execute("""INSERT INTO members (id, account) VALUES (1, 1), (4, 2)
                    ON CONFLICT (id) DO UPDATE SET account = 2""")
    assert assert_usage_equals_rows(conn) == {1: 2, 2: 2}
    merge = """MERGE INTO members USING (VALUES (2), (3), (5), (%s::int)) AS given (id)
               ON members.id = given.id
               WHEN MATCHED AND given.id = 2 THEN DELETE
               WHEN MATCHED THEN UPDATE SET account = 3
               WHEN NOT MATCHED THEN INSERT (id, account) VALUES (given.id, 2)"""
    with raises("PT429"):
        conn.one(merge, 6)
    conn.one(merge, 4)
    assert assert_usage_equals_rows(conn) == {2: 2, 3: 2}


def test_cascades(conn: Conn) -> None:
    track(conn)
    conn.execute("""CREATE TABLE accounts (id int PRIMARY KEY);
        INSERT INTO accounts VALUES (1), (2);
        ALTER TABLE members ADD FOREIGN KEY (account) REFERENCES accounts
            ON DELETE CASCADE ON UPDATE CASCADE""")
    join(conn, 1, 3)
    join(conn, 2, 2)
    conn.execute("UPDATE accounts SET id = 3 WHERE id = 1; DELETE FROM accounts WHERE id = 2")
    assert assert_usage_equals_rows(conn) == {3: 3}
    conn.execute("TRUNCATE accounts CASCADE")
    assert used(conn) == {}


@both_kinds_of_table
def test_truncate_follows_its_transaction(conn: Conn, table: str) -> None:
    track(conn, table=table)
    join(conn, 1, 3)
    with conn.transaction(force_rollback=True):
        conn.execute("TRUNCATE members")
        join(conn, 1, 2)
    assert assert_usage_equals_rows(conn) == {1: 3}
    with conn.transaction():
        join(conn, 2)
        conn.execute("TRUNCATE members")
        join(conn, 1, 2)
    assert assert_usage_equals_rows(conn) == {1: 2}


def test_truncating_one_partition_gives_back_only_its_rows(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.execute("INSERT INTO members (account, team) VALUES (1, 0), (1, 1), (2, 1)")
    conn.execute("TRUNCATE team_1")
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_a_trigger_may_remove_a_row_that_has_yet_to_take(conn: Conn) -> None:
    track(conn)
    conn.execute("""
        CREATE FUNCTION keep_first() RETURNS trigger LANGUAGE plpgsql AS $$
        BEGIN
            UPDATE members SET deleted_at = now() WHERE id > NEW.id AND deleted_at IS NULL;
            RETURN NULL;
        END $$;
        CREATE TRIGGER keep_first AFTER INSERT ON members
            FOR EACH ROW EXECUTE FUNCTION keep_first()""")
    join(conn, 1, 5)
    assert assert_usage_equals_rows(conn) == {1: 1}
    join(conn, 1)
    assert assert_usage_equals_rows(conn) == {1: 2}


def test_a_row_with_no_key_is_refused_but_never_stuck(conn: Conn) -> None:
    track(conn)
    with raises("22023", "account"):
        conn.execute("INSERT INTO members (account) VALUES (NULL)")
    conn.one("SELECT rl_pause('r', '1 hour')")
    conn.execute("INSERT INTO members (account) VALUES (NULL), (NULL)")
    conn.one("SELECT rl_resume('r')")
    conn.execute("UPDATE members SET team = 1")
    conn.execute("UPDATE members SET account = 1 WHERE id = 2")
    conn.execute("DELETE FROM members WHERE account IS NULL")
    assert assert_usage_equals_rows(conn) == {1: 1}


def test_other_rules_of_the_set_limit_the_rate_of_inserts(conn: Conn) -> None:
    track(conn, table=PARTITIONED_MEMBERS)
    conn.define("r", [seats(), rule(fixed(2), name="rate", key="{account}")])
    join(conn, 1, 2)
    conn.execute("UPDATE members SET team = 1; UPDATE members SET bytes = 2 WHERE id = 1")
    conn.execute("DELETE FROM members WHERE id = 1")
    with raises("PT429", '"failed_rule": "rate"'):
        join(conn, 1)
    assert assert_usage_equals_rows(conn) == {1: 1}
