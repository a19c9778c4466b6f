"""A key's account has usage that no other counter has, so every call has to find it."""

from harness import FROZEN, Conn, Database, NewServer, raises
from harness.quotas import Customer, day
from harness.rules import quota, rule

LISTING = "SELECT key, used FROM rate_limit.usage"


def test_refunding_an_old_event_leaves_the_running_period_alone(conn: Conn) -> None:
    customer = Customer(conn).define(keep=None, period="day")
    customer.charge(1, "old")
    conn.at(day(3))
    customer.consume(2)
    customer.refund(event="old")
    customer.consume(5)
    customer.charge(1, "new")
    assert customer.left() == 2


def test_a_charge_that_is_overtaken_by_the_next_period_counts(db: Database, conn: Conn) -> None:
    customer = Customer(conn).define(keep=None, period="day")
    customer.charge(1, "event")
    late = customer.on(db.connect())
    late.conn.at(day(1.9))
    conn.at(day(2))
    customer.consume(1)
    late.consume(3)
    assert customer.left() == 6


def test_usage_outlasts_a_crash_and_the_removal_of_keep(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    customer, folder = Customer(db.connect()).define(), db.connect()
    folder.execute("BEGIN")
    folder.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
    customer.consume(7)
    server.restart("immediate")
    assert customer.on(db.connect()).define(keep=None).left() == 3


def test_a_reserved_attempt_outlasts_a_crash(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    customer, folder = Customer(db.connect()).define("attempts", keep=None), db.connect()
    customer.settle(customer.reserve(5), 15)
    folder.execute("BEGIN")
    folder.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
    customer.reserve(7, limit=30)
    server.restart("immediate")
    assert customer.on(db.connect()).left(30) == 8


def test_a_reset_that_is_open_when_the_account_opens(db: Database, conn: Conn) -> None:
    customer = Customer(conn).define(keep=None)
    customer.consume(7)
    customer.define()
    with conn.transaction(force_rollback=True):
        customer.consume(1)
    other = db.connect()
    with other.transaction():
        customer.on(other).reset()
        customer.consume(2)
    assert (customer.left(), conn.rows(LISTING)) == (8, [("7", 2)])


def test_a_reset_lasts_after_a_settlement_has_opened_the_account(conn: Conn) -> None:
    customer = Customer(conn).define(keep=None)
    conn.at(day(58))
    token = customer.reserve(1)
    conn.at(day(60))
    customer.consume(4)
    # A call in February has the rule look for accounts for 29 days of March.
    conn.at(day(59))
    Customer(conn, key=8).charge(1, "event")
    conn.at(day(61))
    customer.settle(token, 2)
    customer.reset()
    conn.at(day(90))
    assert customer.left() == 10


def test_a_sum_does_if_there_is_no_room_to_announce_accounts(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "rate_limit.max_memory": "1MB"}).create_database()
    conn, holder = db.connect(), db.connect()
    customer = Customer(conn).define(keep=None)
    for name in "abcdef":
        conn.define(
            name, [rule(quota("$.limit") | {"period": "day", "keep": "1 year"}, key="{id}")]
        )
    conn.execute("BEGIN")
    customer.charge(15)
    holder.execute("BEGIN")
    # Lines fill the memory, and leave room for one more counter with none.
    for name in "abcdef":
        with raises("53200"):
            for number in range(100_000):
                with holder.transaction():
                    holder.consume(name, {"id": number % 10, "limit": 10**6 + number})
    conn.execute("SET statement_timeout = '10s'")
    assert customer.consume(1, limit=30)["allowed"]


def test_a_charge_during_an_erasure_is_listed(db: Database, conn: Conn) -> None:
    customer = Customer(conn).define()
    customer.consume(7)
    other = db.connect()
    with other.transaction():
        other.one("SELECT rl_forget('r', %s)", customer.key)
        customer.consume(2)
    assert (customer.left(), conn.rows(LISTING)) == (8, [("7", 2)])


def test_an_overrun_after_a_clearing_is_listed_with_its_limit(conn: Conn) -> None:
    customer = Customer(conn).define()
    token = customer.reserve(3)
    conn.one("SELECT rl_clear('r')")
    customer.settle(token, 5)
    assert conn.rows('SELECT "limit", used FROM rate_limit.usage') == [(10, 2)]


def test_a_settlement_finds_the_account_of_a_rule_that_is_removed(conn: Conn) -> None:
    customer = Customer(conn).define(keep=None)
    token = customer.reserve(6)
    customer.define().consume(1)
    conn.define("r", [rule(quota(1), name="other")])
    customer.cancel(token)
    assert customer.define().left() == 9
