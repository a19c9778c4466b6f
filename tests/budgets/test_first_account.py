"""A quota that has stored only sums gets accounts in the middle of a period."""

from datetime import timedelta

import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually, raises
from harness.durability import STANDBY_DOWN, crash_once, stick_a_commit
from harness.quotas import Customer, day
from harness.rules import Json
from harness.storage import durable, journaled, stored, wait_until_saved

STORAGES = ["logged", "unlogged", "memory"]
LISTING = 'SELECT key, "limit", used, remaining FROM rate_limit.usage'


@pytest.fixture
def plain(conn: Conn) -> Customer:
    return Customer(conn).define(keep=None)


@pytest.mark.parametrize("storage", STORAGES)
def test_an_upgrade_that_is_rolled_back_forgives_no_debt(conn: Conn, storage: str) -> None:
    # The second key finds the rule with accounts already.
    for key in (7, 8):
        plain = Customer(conn, key=key).define(keep=None, storage=storage)
        plain.charge(15)
        with conn.transaction(force_rollback=True):
            assert plain.consume(1, limit=30)["allowed"]
        plain.top_up(8)
        assert plain.credit() == 3


@pytest.mark.parametrize("storage", STORAGES)
def test_a_cancellation_after_a_downgrade_forgives_no_debt(conn: Conn, storage: str) -> None:
    plain = Customer(conn).define(keep=None, storage=storage)
    token = plain.reserve(10, limit=30)
    plain.limit = 5
    plain.charge(8)
    plain.cancel(token)
    plain.top_up(10)
    assert plain.credit() == 7


def test_only_the_key_that_needs_an_account_is_logged(conn: Conn) -> None:
    plain = Customer(conn).define(keep=None, storage="memory")
    plain.charge(15)
    plain.consume(1, limit=30)
    Customer(conn, key=8).charge(15)
    assert {key for _, _, key in durable(conn)} == {"", "7"}


def test_a_charge_that_is_rolled_back_sets_no_limit(conn: Conn, plain: Customer) -> None:
    token = plain.reserve(5)
    with conn.transaction(force_rollback=True):
        assert plain.consume(1, limit=30)["allowed"]
    plain.settle(token, 14)
    plain.top_up(10)
    assert plain.credit() == 6


def test_the_overrun_of_an_estimate_of_nothing_takes_the_allowance(plain: Customer) -> None:
    plain.settle(plain.reserve(0), 12)
    plain.top_up(10)
    assert plain.credit() == 8


def test_a_sum_does_for_debts_or_for_changes_of_plan(conn: Conn, plain: Customer) -> None:
    for limit in [10, 30, 5]:
        plain.consume(8, limit)
    debtor = Customer(conn, key=8)
    debtor.settle(debtor.reserve(5), 15)
    debtor.charge(1)
    assert not debtor.consume(1, limit=12)["allowed"]
    assert durable(conn) == [("r", "n", "7"), ("r", "n", "8")]


def test_an_overrun_starts_the_history(plain: Customer) -> None:
    token = plain.reserve(5)
    plain.define()
    plain.settle(token, 14)
    assert plain.bills() == [(14, 0, 4)]


@pytest.mark.parametrize("is_held", [False, True])
def test_each_running_period_is_carried_by_itself(db: Database, conn: Conn, is_held: bool) -> None:
    customer, other = Customer(conn, 100), db.connect()
    customer.define(keep=None, anchor="2039-12-10").consume(8)
    token = customer.reserve(5)
    customer.define(keep=None, anchor="2039-12-20").consume(1)
    with other.transaction(force_rollback=True):
        customer.on(other).consume(3 * is_held)
        customer.define(anchor="2039-12-20").consume(1)
    customer.cancel(token)
    assert customer.left() == 90
    conn.at(day(12))
    assert (customer.left(), sorted(customer.bills())) == (98, [(2, 0, 0), (8, 0, 0)])


def test_a_period_that_is_empty_sets_no_reset_time(conn: Conn) -> None:
    customer = Customer(conn).define(anchor="2039-12-20")
    customer.cancel(customer.reserve(5))
    customer.define(anchor="2039-12-10")
    times = [customer.consume(1)["reset_at"] for _ in range(2)]
    customer.top_up(1)
    assert [*times, customer.consume(1)["reset_at"]] == [
        Customer(conn, key=8).consume(1)["reset_at"]
    ] * 3


def test_a_reservation_is_cancelled_where_it_stands(conn: Conn, plain: Customer) -> None:
    plain.define(keep=None, period="day")
    token = plain.reserve(8)
    plain.define(period="day")
    plain.limit = 2
    plain.charge(5)
    for number in range(1, 4):
        conn.at(day(number))
        plain.consume(1)
    plain.cancel(token)
    assert plain.bills()[0] == (5, 0, 3)


def test_much_later_that_is_refused(conn: Conn, plain: Customer) -> None:
    plain.define(keep=None, period="day")
    token = plain.reserve(8, ttl="300 days")
    plain.define(period="day").consume(1)
    for number in range(40, 44):
        conn.at(day(number))
        plain.consume(1)
    with raises("54000", "too many changes"):
        plain.cancel(token)
    assert plain.bills()[0] == (9, 0, 0)


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("ends_next_month", [False, True])
@pytest.mark.parametrize("resets", [False, True])
def test_a_charge_that_is_open_counts_if_it_commits(
    db: Database, conn: Conn, plain: Customer, commits: bool, ends_next_month: bool, resets: bool
) -> None:
    plain.consume(7)
    other = db.connect()
    with other.transaction(force_rollback=not commits):
        plain.on(other).charge(6)
        plain.define()
        plain.top_up(20)
        assert plain.left() == 17
        assert plain.bills() == [(7, 0, 0)]
        if resets:
            plain.reset()
        if ends_next_month:
            conn.at(day(40))
            plain.consume(1)
    expected = ((13, 3, 0), 17) if commits else ((7, 0, 0), 20)
    conn.at(day(45))
    assert (plain.bills()[0], plain.credit()) == expected
    plain.consume(1)
    assert (plain.bills()[0], plain.credit()) == expected


def test_a_refund_leaves_what_is_still_open(db: Database, plain: Customer) -> None:
    plain.consume(3)
    other = db.connect()
    with other.transaction():
        plain.on(other).consume(6)
        plain.top_up(20)
        plain.refund(5)
    assert plain.left() == 24


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize("is_saved", [False, True])
def test_what_became_of_it_outlasts_a_crash(
    new_server: NewServer, commits: bool, is_saved: bool
) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    conn, other = db.connect(), db.connect()
    customer = Customer(conn).define(keep=None)
    customer.consume(7)
    other.execute("BEGIN")
    customer.on(other).charge(6)
    customer.define().top_up(20)
    conn.at(day(40))
    customer.consume(1)
    if commits:
        other.execute("COMMIT")
    if is_saved:
        wait_until_saved(conn)
    server.restart("immediate")
    customer.conn = db.connect()
    customer.conn.at(day(40))
    assert customer.bills() == [(13, 3, 0) if commits else (7, 0, 0), (1, 0, 0)]
    assert customer.conn.rows(LISTING) == [("7", 10, 1, 26 if commits else 29)]


@pytest.mark.parametrize("found_in", ["memory", "journal", "row"])
def test_a_clearing_keeps_what_became_of_it(new_server: NewServer, found_in: str) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    customer, other = Customer(db.connect()).define(keep=None), db.connect()
    customer.consume(7)
    with other.transaction():
        customer.on(other).charge(6)
        customer.define().top_up(20)
    if found_in == "row":
        wait_until_saved(other)
    if found_in != "memory":
        server.restart("immediate")
        customer.conn = db.connect()
    customer.conn.one("SELECT rl_clear('r')")
    assert (customer.bills(), customer.left()) == ([(13, 3, 0)], 27)


@pytest.mark.parametrize(
    "edit",
    [
        {"period": "week"},
        {"algorithm": "fixed_window", "window": "1 day", "period": None, "keep": None},
    ],
)
def test_a_clearing_keeps_it_after_an_edit(db: Database, plain: Customer, edit: Json) -> None:
    other = db.connect()
    with other.transaction():
        plain.on(other).consume(6)
        plain.define().consume(1)
    plain.define(**edit).conn.one("SELECT rl_clear('r')")
    assert plain.define().bills() == [(7, 0, 0)]


@pytest.mark.parametrize("clears", [False, True])
def test_a_clearing_keeps_what_has_committed_so_far(
    db: Database, conn: Conn, plain: Customer, clears: bool
) -> None:
    quick, slow = db.connect(), db.connect()
    with slow.transaction(force_rollback=clears):
        plain.on(slow).consume(2)
        with quick.transaction():
            plain.on(quick).consume(6)
            plain.define().consume(1)
        with conn.transaction(force_rollback=not clears):
            conn.one("SELECT rl_clear('r')")
    plain.consume(1)
    assert plain.bills() == [(8 if clears else 10, 0, 0)]


def test_a_clearing_keeps_it_if_an_open_call_is_rolled_back(db: Database, plain: Customer) -> None:
    other = db.connect()
    with other.transaction():
        plain.on(other).consume(6)
        plain.define().consume(1)
    with other.transaction(force_rollback=True):
        plain.on(other).consume(1)
        plain.conn.one("SELECT rl_clear('r')")
    assert plain.bills() == [(7, 0, 0)]
    plain.consume(1)
    assert (plain.bills(), plain.left()) == ([(8, 0, 0)], 9)


@pytest.mark.parametrize("keep", [None, "1 year"])
@pytest.mark.parametrize("segments", [1, 150])
def test_a_refund_reaches_the_period_of_an_earlier_anchor(
    plain: Customer, keep: str | None, segments: int
) -> None:
    plain.define(keep=keep)
    for number in range(segments):
        plain.consume(8, limit=2000 + number)
    plain.define(anchor="2039-12-10").consume(2, limit=2000)
    plain.refund(8 * segments + 1)
    assert plain.left(limit=2000) == 1999


@pytest.mark.parametrize("refunds", [[158], [120, 35, 3]])
def test_a_refund_reaches_each_period_in_the_opening(conn: Conn, refunds: list[int]) -> None:
    customer = Customer(conn, 5000)
    for anchor, segments in [(None, 10), ("2039-12-10", 150)]:
        customer.define(anchor=anchor)
        for number in range(segments):
            customer.consume(1, limit=5000 + number)
    for refund in refunds:
        customer.refund(refund)
    assert (customer.left(), customer.bills()) == (4998, [(2, 0, 0)])


def test_the_removal_of_keep_keeps_it_too(db: Database, conn: Conn, plain: Customer) -> None:
    other = db.connect()
    with other.transaction():
        plain.on(other).consume(6)
        plain.define().consume(1)
    plain.define(keep=None)
    conn.at(day(100))
    plain.consume(1)
    assert plain.bills() == [(7, 0, 0)]


def test_its_counter_of_usage_then_expires_again(db: Database, conn: Conn, plain: Customer) -> None:
    other = db.connect()
    with other.transaction():
        plain.on(other).consume(6)
        plain.top_up(20)
    plain.consume(1)
    plain.consume(1)
    wait_until_saved(conn)
    sql = "SELECT expires_at FROM rate_limit.logged_counters WHERE rule = 'n'"
    assert conn.rows(sql) == [(day(31),)]


def test_a_charge_writes_one_record(db: Database, conn: Conn) -> None:
    customer = Customer(conn).define()
    customer.consume(1)
    customer.consume(1)
    wait_until_saved(conn)
    folder = db.connect()
    with folder.transaction():
        folder.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
        customer.consume(1)
        assert journaled(conn) == 1


def test_the_view_lists_a_key_while_it_has_usage(conn: Conn) -> None:
    customer = Customer(conn).define()
    with conn.transaction(force_rollback=True):
        customer.consume(4)
    assert conn.rows(LISTING) == []
    customer.consume(4, limit=20)
    assert conn.rows(LISTING) == [("7", 20, 4, 16)]
    with conn.transaction(force_rollback=True):
        conn.one("SELECT rl_forget('r', %s)", customer.key)
        assert conn.rows(LISTING) == []
    assert conn.rows(LISTING) == [("7", 20, 4, 16)]
    customer.reset()
    assert conn.rows(LISTING) == []


@pytest.mark.parametrize("period", [None, "month"])
def test_a_reset_outlasts_the_removal_of_overage(plain: Customer, period: str | None) -> None:
    plain.define(keep=None, period=period).consume(8)
    plain.define(keep=None, period=period, overage=5).reset()
    assert plain.define(keep=None, period=period).left() == 10


def test_a_reset_works_after_the_clock_has_stepped_back(conn: Conn, plain: Customer) -> None:
    conn.at(day(31))
    plain.consume(8)
    conn.at(day(31) - timedelta(seconds=1))
    plain.define().reset()
    assert plain.left() == 10


def test_the_reset_of_an_unknown_key_stores_nothing(conn: Conn) -> None:
    Customer(conn).define().reset()
    wait_until_saved(conn)
    assert durable(conn) == []


def test_a_debt_outlasts_a_crash_if_its_commit_came_after_a_fold(new_server: NewServer) -> None:
    db = new_server(STANDBY_DOWN).create_database()
    customer, stall = Customer(db.connect()).define(keep=None), db.connect()
    with stall.transaction():
        stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
        customer.consume(5, limit=100)
        stick_a_commit(db, """rl_charge('r', '{"id": 7, "limit": 10}', 8)""")
    eventually(lambda: stored(stall, "logged"))
    customer = customer.on(crash_once(db, "true"))
    customer.top_up(8)
    assert customer.credit() == 5


def test_a_sum_counts_once_after_an_erasure_is_rolled_back(db: Database, conn: Conn) -> None:
    """The erasing transaction carries the sum over again, and the other one commits that."""
    customer = Customer(conn, 100).define(keep=None)
    customer.consume(20)
    customer.define()
    customer.consume(1)
    other = db.connect()
    with other.transaction(force_rollback=True):
        other.one("SELECT rl_forget('r', %s)", customer.key)
        customer.on(other).consume(3)
        customer.consume(2)
    assert (customer.left(), customer.bills()) == (77, [(23, 0, 0)])


@pytest.mark.parametrize("erasure_commits", [False, True])
@pytest.mark.parametrize("charge_commits", [False, True])
def test_an_erasure_takes_a_sum_that_is_being_carried_over(
    db: Database, conn: Conn, erasure_commits: bool, charge_commits: bool
) -> None:
    customer = Customer(conn, 100).define(keep=None)
    customer.consume(20)
    customer.define()
    with db.connect() as other, other.transaction(force_rollback=not charge_commits):
        customer.on(other).consume(2)
        with conn.transaction(force_rollback=not erasure_commits):
            conn.one("SELECT rl_forget('r', %s)", customer.key)
    used = 20 * (not erasure_commits) + 2 * charge_commits
    assert customer.left() == 100 - used
    wait_until_saved(conn)
    assert ("7" in {key for _, _, key in durable(conn)}) == (used > 0)


def test_also_one_that_the_erasing_transaction_has_carried_over(db: Database, conn: Conn) -> None:
    customer = Customer(conn, 100).define(keep=None)
    customer.consume(20)
    customer.define()
    with db.connect() as other, other.transaction():
        customer.on(other).top_up(3)
        other.one("SELECT rl_forget('r', %s)", customer.key)
        customer.on(other).consume(3)
        customer.consume(2)
    assert (customer.left(), customer.bills()) == (95, [(5, 0, 0)])


@pytest.mark.parametrize(("function", "left"), [("rl_forget", 98), ("rl_reset", 100)])
def test_what_is_done_to_an_account_before_its_first_commit_survives_a_crash(
    new_server: NewServer, function: str, left: int
) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    customer = Customer(db.connect(), 100).define(keep=None)
    customer.consume(20)
    customer.define()
    with db.connect() as other, other.transaction():
        customer.on(other).consume(2)
        customer.conn.one(f"SELECT {function}('r', %s)", customer.key)
        wait_until_saved(customer.conn)
        db.connect().execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    assert customer.left() == left
    server.kill()
    server.start()
    assert customer.on(db.connect()).left() == left
