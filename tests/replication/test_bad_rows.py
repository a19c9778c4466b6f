"""The database's owner can write stored state. A bad row fails only the calls on its own key."""

import pytest

from harness import Conn, Database, eventually, raises
from harness.calls import define, left
from harness.rules import quota
from harness.storage import durable, wait_until_saved

USAGE = "SELECT key, used FROM rate_limit.usage ORDER BY key"
#: A list that says it has 2^60 cells; another format; nothing.
BAD_STATES = ["020300010100000180808080808080801000", "ff", ""]


@pytest.fixture
def db_owner(db: Database, conn: Conn) -> Conn:
    conn.execute(f"CREATE ROLE owner LOGIN; ALTER DATABASE {db.name} OWNER TO owner")
    owner = db.connect("owner")
    define(owner, quota(10), key="{id}")
    for key in ("bad", "good"):
        owner.consume("r", {"id": key}, 3)
    wait_until_saved(owner)
    return owner


def replace_bad_row(owner: Conn, state: str) -> None:
    owner.execute(f"""
        WITH old AS (DELETE FROM rate_limit.logged_counters WHERE key = 'bad' RETURNING *)
        INSERT INTO rate_limit.logged_counters
        SELECT id, expires_at, generation, rule_set, rule, key, {state} FROM old""")


def test_a_bad_row_stops_neither_the_view_nor_other_keys(db_owner: Conn) -> None:
    warnings: list[str | None] = []
    db_owner.add_notice_handler(lambda notice: warnings.append(notice.message_primary))
    for state in BAD_STATES:
        replace_bad_row(db_owner, f"'\\x{state}'")
        with raises("XX001", "stored state"):
            db_owner.consume("r", {"id": "bad"})
        assert db_owner.rows(USAGE) == [("good", 3)]
        assert warnings.pop() == "stored state is corrupt: 1 of its rows are left out"
    with raises("XX001", "corrupt"):
        db_owner.one("SELECT rl_forget('r', %s)", {"id": "bad"})
    db_owner.execute("DELETE FROM rate_limit.logged_counters WHERE key = 'bad'")
    assert left(db_owner, {"id": "bad"}) == 10


def test_a_bad_record_does_not_stop_the_worker(db_owner: Conn) -> None:
    db_owner.execute("""
        INSERT INTO rate_limit.journal
        SELECT id, 1, generation, rule_set, rule, key, '\\x02ff'
        FROM rate_limit.logged_counters WHERE key = 'bad'""")
    db_owner.consume("r", {"id": "good"})
    db_owner.consume("r", {"id": "new"})
    eventually(lambda: db_owner.rows("SELECT key FROM rate_limit.journal") == [("bad",)])
    assert [key for _, _, key in durable(db_owner)] == ["bad", "good", "new"]
    assert db_owner.rows(USAGE)[-2:] == [("good", 4), ("new", 1)]
    with raises("XX001", "corrupt"):
        db_owner.consume("r", {"id": "bad"})


def test_a_row_cannot_use_up_the_sequence_numbers_of_other_keys(db_owner: Conn) -> None:
    # The row ends with its horizon and its first record, in eight bytes each, and two zeros.
    # They become 2^62 - 1 and 0.
    ending = "\\xfeffffffffffffff7f000000"
    replace_bad_row(db_owner, f"substr(state, 1, length(state) - 18) || '{ending}'")
    assert db_owner.rows(USAGE) == [("bad", 3), ("good", 3)]
    with raises("XX001", "corrupt"):
        db_owner.consume("r", {"id": "bad"})
    db_owner.consume("r", {"id": "good"})
    wait_until_saved(db_owner)
    db_owner.execute("DELETE FROM rate_limit.logged_counters WHERE key = 'bad'")
    assert left(db_owner, {"id": "good"}) == 6


def test_a_bad_reservation_is_a_clear_error(db_owner: Conn) -> None:
    token = db_owner.one("SELECT rl_reserve('r', '{\"id\": \"good\"}') ->> 'reservation'")
    db_owner.execute("""
        WITH old AS (DELETE FROM rate_limit.reservations RETURNING *)
        INSERT INTO rate_limit.reservations
        SELECT id, expires_at, generation, rule_set, substr(state, 1, 40) FROM old""")
    with raises("XX001", "corrupt"):
        db_owner.one("SELECT rl_cancel(%s)", token)
    assert left(db_owner, {"id": "good"}) == 6
