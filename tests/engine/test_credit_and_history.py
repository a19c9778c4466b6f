"""Top-ups of a quota, and the totals of its periods."""

import random
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psycopg
import pytest

from harness import FROZEN, T0, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.calls import left
from harness.rules import fixed, quota, rule
from harness.storage import STORAGES, wait_until_saved

DAY = 86_400
USER = {"id": 7}


def define_daily(conn: Conn, limit: Any = 10, keep: str = "30 days", **fields: Any) -> None:
    conn.define("r", [rule(quota(limit) | {"period": "day", "keep": keep}, key="{id}", **fields)])


def credit(conn: Conn, amount: Any, payment: str | None = None, days: float | None = None) -> Any:
    expiry = None if days is None else T0 + timedelta(days=days)
    return conn.one("SELECT rl_credit('r', %s, %s, 'n', %s, %s)", USER, amount, payment, expiry)


def history(conn: Conn) -> list[tuple[Any, ...]]:
    """The day, limit, used and credit used of each period."""
    rows = conn.rows("SELECT * FROM rl_history('r', %s)", USER)
    view = "SELECT * FROM rate_limit.history WHERE key = '7' ORDER BY period_start"
    assert conn.rows(view) == [("r", *row) for row in rows]
    return [((row[2] - T0).days, *row[4:7]) for row in rows]


def reserve(conn: Conn, cost: int) -> Any:
    return conn.one("SELECT rl_reserve('r', %s, %s, ttl => '2 days') ->> 'reservation'", USER, cost)


@pytest.mark.parametrize("storage", STORAGES)
def test_credit_is_spent_after_the_allowance_and_outlives_it(conn: Conn, storage: str) -> None:
    define_daily(conn, storage=storage)
    assert credit(conn, 50) is True
    assert (left(conn, USER), left(conn, {"id": 8})) == (60, 10)
    assert conn.consume("r", USER, 55)["remaining"] == 5
    assert conn.rows("SELECT used, remaining FROM rate_limit.usage") == [(10, 5)]
    assert conn.consume("r", USER, 6)["retry_after"] == DAY
    conn.one("SELECT rl_reset('r', %s)", USER)
    assert left(conn, USER) == 15
    conn.at(DAY)
    assert conn.consume("r", USER, 4)["remaining"] == 11
    assert history(conn) == [(0, 10, 55, 45), (1, 10, 4, 0)]


def test_the_shortcut_finds_new_credit(db: Database, conn: Conn) -> None:
    conn.define("r", [rule(quota(1), key="{id}")])
    other = db.connect()
    assert [other.allow("r", USER) for _ in range(3)] == [True, False, False]
    credit(conn, 1)
    assert [other.allow("r", USER) for _ in range(2)] == [True, False]


def test_the_soonest_to_expire_goes_first(conn: Conn) -> None:
    define_daily(conn, 0)
    for amount, days in [(100, None), (10, 2), (20, 1)]:
        credit(conn, amount, days=days)
    conn.consume("r", USER, 25)
    for day, remaining in [(0, 105), (1, 105), (2, 100)]:
        conn.at(day * DAY)
        assert left(conn, USER) == remaining


def test_credit_follows_the_transaction(db: Database, conn: Conn) -> None:
    define_daily(conn)
    other = db.connect()
    with conn.transaction(force_rollback=True):
        credit(conn, 50, "payment")
        assert (left(conn, USER), left(other, USER)) == (60, 10)
    assert credit(conn, 50, "payment")
    assert not credit(conn, 50, "payment", days=-1)
    with conn.transaction(force_rollback=True):
        conn.consume("r", USER, 55)
        assert (left(other, USER), history(other), history(conn)) == (5, [], [(0, 10, 55, 45)])
    assert (left(other, USER), history(conn)) == (60, [])


def test_what_comes_back_returns_to_credit_first(conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 50)
    first, second = reserve(conn, 10), reserve(conn, 5)
    conn.one("SELECT rl_settle(%s, cost => 2)", first)
    assert (left(conn, USER), history(conn)) == (53, [(0, 10, 7, 0)])
    conn.one("SELECT rl_cancel(%s)", second)
    assert (left(conn, USER), history(conn)) == (58, [(0, 10, 2, 0)])
    conn.one("SELECT rl_settle(%s, cost => 20)", reserve(conn, 1))
    conn.one("SELECT rl_refund('r', %s, 5)", USER)
    assert (left(conn, USER), history(conn)) == (43, [(0, 10, 17, 7)])


def test_overlapping_settlements_return_credit_once(db: Database, conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 5)
    first, second, other = reserve(conn, 8), reserve(conn, 7), db.connect()
    with conn.transaction():
        conn.one("SELECT rl_cancel(%s)", first)
        other.one("SELECT rl_cancel(%s)", second)
    assert left(conn, USER) == 15
    conn.at(DAY)
    assert left(conn, USER) == 15


def test_expired_credit_does_not_come_back_as_a_lifetime_allowance(conn: Conn) -> None:
    conn.define("r", [rule(quota(10), key="{id}")])
    conn.consume("r", USER, 10)
    credit(conn, 5, days=1)
    reservation = reserve(conn, 5)
    conn.at(DAY + 1)
    conn.one("SELECT rl_cancel(%s)", reservation)
    assert left(conn, USER) == 0


def test_a_late_settlement_corrects_its_own_period(conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 50)
    low, high = reserve(conn, 30), reserve(conn, 1)
    conn.at(DAY)
    conn.consume("r", USER, 3)
    conn.one("SELECT rl_settle(%s, cost => 12)", low)
    conn.one("SELECT rl_settle(%s, cost => 2)", high)
    assert (left(conn, USER), history(conn)) == (53, [(0, 10, 14, 4), (1, 10, 3, 0)])


def test_history_has_a_refund_of_what_a_savepoint_charged(conn: Conn) -> None:
    define_daily(conn, "$.limit")
    credit(conn, 5)
    with conn.transaction():
        conn.consume("r", USER | {"limit": 0}, 1)
        with conn.transaction():
            conn.consume("r", USER | {"limit": 10}, 8)
        conn.one("SELECT rl_refund('r', %s, 6)", USER | {"limit": 10})
    assert history(conn) == [(0, 10, 3, 1)]


def test_old_periods_go_and_their_spending_stays(conn: Conn) -> None:
    define_daily(conn, 1, keep="2 days")
    credit(conn, 100)
    for day in range(40):
        conn.at(day * DAY)
        assert conn.consume("r", USER, 3)["remaining"] == 98 - 2 * day
    assert history(conn) == [(day, 1, 3, 2) for day in (37, 38, 39)]
    wait_until_saved(conn)
    assert conn.one("SELECT max(length(state)) FROM rate_limit.logged_counters") < 500


def test_expired_history_leaves_the_table_by_itself(live: Conn) -> None:
    define_daily(live, keep="1 month")
    # The worker follows the real clock, so it may drop this history as soon as it has committed.
    with live.transaction():
        live.at("2001-01-31 12:00Z")
        live.consume("r", USER)
        live.at("2001-02-28 23:59Z")
        assert len(history(live)) == 1
    live.execute("RESET rate_limit.now")
    wait_until_saved(live)
    assert history(live) == []
    # Calls keep the worker going. They also store a mark that the rule has accounts, with no key.
    rows = "SELECT count(*) FROM rate_limit.logged_counters WHERE key <> ''"
    eventually(lambda: live.consume("r", USER, 0) and live.one(rows) == 0)


def test_clearing_keeps_the_accounts_and_forgetting_erases_them(conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 50, "payment")
    token = reserve(conn, 15)
    usage = "SELECT used, remaining, credit FROM rl_usage('r', %s)"
    assert conn.rows(usage, USER) == [(10, 45, 45)]
    conn.one("SELECT rl_clear('r')")
    conn.one("SELECT rl_reset_key('r', '7')")
    conn.consume("r", USER, 4)
    conn.one("SELECT rl_settle(%s, cost => 3)", token)
    assert (conn.rows(usage, USER), history(conn)) == ([(4, 56, 50)], [(0, 10, 7, 0)])
    conn.one("SELECT rl_forget('r', %s)", USER)
    assert (conn.rows(usage, USER), history(conn)) == ([(0, 10, 0)], [])
    assert conn.one("SELECT count(*) FROM rate_limit.reservations") == 0


def test_a_rolled_back_call_in_the_future_expires_nothing(conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 50, days=5)
    conn.consume("r", USER, 15)
    with conn.transaction(force_rollback=True):
        conn.at(100 * DAY)
        assert conn.consume("r", USER)["remaining"] == 9
    assert (left(conn, USER), history(conn)) == (45, [(0, 10, 15, 5)])


def test_bad_top_ups_are_refused(db: Database, conn: Conn) -> None:
    define_daily(conn)
    for amount in (0, -1):
        with raises("22023", "amount"):
            credit(conn, amount)
    with raises("22023", "expires_at"):
        credit(conn, 1, days=0)
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('r', 'app')")
    app = db.connect("app")
    assert app.rows("SELECT * FROM rl_history('r', %s)", USER) == []
    with raises("42501"):
        credit(app, 1)
    with raises("42501"):
        app.rows("SELECT * FROM rate_limit.history")
    conn.define("r", [rule(fixed(1))])
    with raises("22023", "quota"):
        credit(conn, 1)


def test_a_crowd_is_credited_once_and_spends_no_more(db: Database, conn: Conn) -> None:
    define_daily(conn, 100)
    clients = [db.connect() for _ in range(50)]
    assert sum(in_parallel(50, lambda i: credit(clients[i], 200, "payment"))) == 1

    def spend(i: int) -> int:
        chance, spent, allowed = random.Random(i), 0, True
        while allowed:
            with clients[i].transaction(force_rollback=(undone := chance.random() < 0.3)):
                allowed = clients[i].allow("r", USER)
            spent += allowed and not undone
        return spent

    assert sum(in_parallel(50, spend)) == 300
    assert history(conn) == [(0, 100, 300, 200)]


def test_accounts_follow_a_rename_and_a_dump(db: Database, conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 50, "payment")
    conn.consume("r", USER, 15)
    conn.execute("SELECT rl_rename('r', 'old'); UPDATE rate_limit.rules SET name = 'm'")
    assert left(conn, USER, "old") == 45
    conn.execute("SELECT rl_rename('old', 'r'); UPDATE rate_limit.rules SET name = 'n'")
    target = db.server.create_database(extension=False).freeze()
    target.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=db.run("pg_dump"))
    copy = target.connect()
    assert not credit(copy, 50, "payment")
    assert (left(copy, USER), history(copy)) == (45, [(0, 10, 15, 5)])
    target.drop()


def test_history_equals_committed_rows_under_kills(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    conn = db.connect()
    define_daily(conn, 20)
    credit(conn, 10**6)
    conn.execute("CREATE TABLE orders (day int)")
    # A counter's clock never steps back, so the decision says which period has paid.
    order = """INSERT INTO orders SELECT extract(day FROM
                 (rl_consume('r', %s) ->> 'reset_at')::timestamptz - %s::timestamptz) - 1"""

    def work(number: int, first_day: int) -> None:
        chance = random.Random(number + first_day)
        with suppress(psycopg.OperationalError):
            client = db.connect()
            for step in range(10**6):
                client.at((first_day + min(step // 30, 1)) * DAY)
                with client.transaction(force_rollback=chance.random() < 0.2):
                    client.rows(order + " RETURNING day", USER, T0)
                if number == 0 and step == 60 + first_day * 7:
                    server.kill()

    for first_day in range(3):
        in_parallel(5, lambda number: work(number, first_day))  # noqa: B023
        server.start()
    conn = db.connect()
    periods = history(conn)
    assert len(periods) == 4
    counted = conn.rows("SELECT day, count(*) FROM orders GROUP BY day ORDER BY day")
    assert [(day, used) for day, _, used, _ in periods] == counted
    conn.at(10 * DAY)
    assert left(conn, USER) == 20 + 10**6 - sum(period[3] for period in periods)


def test_an_override_raises_the_allowance_before_credit_is_spent(conn: Conn) -> None:
    define_daily(conn)
    credit(conn, 50)
    conn.one("SELECT rl_override('r', %s, factor => 3)", USER)
    conn.one("SELECT rl_settle(%s, cost => 32)", reserve(conn, 20))
    assert (left(conn, USER), history(conn)) == (48, [(0, 30, 32, 2)])
