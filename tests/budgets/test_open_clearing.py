"""A key's account starts, or goes on, while another transaction's `rl_clear` is open."""

import pytest

from harness import FROZEN, Conn, Database, NewServer
from harness.quotas import Customer, day
from harness.rules import quota, rule
from harness.storage import durable, wait_until_saved


@pytest.mark.parametrize("counts", ["commits", "attempts"])
@pytest.mark.parametrize("was_cleared", [False, True])
@pytest.mark.parametrize("tops_up", [False, True])
@pytest.mark.parametrize("commits", [False, True])
def test_a_sum_goes_only_with_the_commit_of_a_clearing_that_started_the_account(
    db: Database, conn: Conn, counts: str, was_cleared: bool, tops_up: bool, commits: bool
) -> None:
    customer = Customer(conn, 100).define(counts, keep=None)
    if was_cleared:
        conn.one("SELECT rl_clear('r')")
    customer.consume(80)
    customer.define(counts)
    with db.connect() as other, other.transaction(force_rollback=not commits):
        other.one("SELECT rl_clear('r')")
        if tops_up:
            customer.on(other).top_up(3)
        else:
            customer.on(other).consume(5)
        for _ in range(2):
            assert customer.consume(1)["allowed"]
    own = 5 if commits and not tops_up else 0
    assert customer.left() == ((101 if tops_up else 93) if commits else 18)
    assert customer.bills() == [(82 + own, 0, 0)]


@pytest.mark.parametrize("how", ["anchor", "opening"])
def test_a_clearing_that_is_rolled_back_forgives_no_debt(
    db: Database, conn: Conn, how: str
) -> None:
    customer = Customer(conn, 100).define(keep=None, anchor="2039-12-20")
    customer.consume(80)
    customer.define(anchor="2039-12-10" if how == "anchor" else "2039-12-20")
    customer.refund(70)
    conn.at(day(2))
    for number in range(300 * (how == "opening")):
        customer.limit = 5 + number % 2
        customer.charge(1)
    customer.limit = 10
    customer.charge(20)
    before = sum(overage for _, _, overage in customer.bills())
    with db.connect() as other, other.transaction(force_rollback=True):
        other.at(day(2))
        other.one("SELECT rl_clear('r')")
        customer.on(other).charge(1)
        customer.charge(1)
    assert sum(overage for _, _, overage in customer.bills()) == before + 1


def test_a_clearing_that_is_rolled_back_changes_no_limit_after_a_new_anchor(
    db: Database, conn: Conn
) -> None:
    customer = Customer(conn, 1000).define(keep=None, anchor="2039-12-20")
    customer.consume(10)
    customer.limit = 100
    customer.define(anchor="2039-12-10", rollover=1).consume(1)
    with db.connect() as other, other.transaction(force_rollback=True):
        other.one("SELECT rl_clear('r')")
        customer.on(other).consume(1)
        customer.top_up(1)
    conn.at(day(25))
    assert customer.credit() == 100


@pytest.mark.parametrize("commits", [False, True])
@pytest.mark.parametrize(("before", "after"), [(80, 5), (5, 80)])
def test_the_sums_before_and_after_a_clearing_stay_apart(
    db: Database, conn: Conn, commits: bool, before: int, after: int
) -> None:
    customer = Customer(conn, 100).define(keep=None)
    customer.consume(before)
    with db.connect() as other, other.transaction(force_rollback=not commits):
        other.one("SELECT rl_clear('r')")
        customer.on(other).consume(after)
        customer.on(other).top_up(3)
        customer.consume(1)
    assert customer.left() == (102 - after if commits else 99 - before)


def test_the_sum_after_a_clearing_counts_if_another_starts_the_account(
    db: Database, conn: Conn
) -> None:
    customer = Customer(conn, 100).define(keep=None)
    customer.consume(80)
    with db.connect() as other, other.transaction():
        other.one("SELECT rl_clear('r')")
        customer.on(other).consume(5)
        customer.top_up(3)
    assert customer.left() == 98


@pytest.mark.parametrize("storage", ["logged", "memory"])
@pytest.mark.parametrize("clearings", [1, 2])
def test_charges_after_a_crash_reach_the_account_that_a_clearing_started(
    new_server: NewServer, storage: str, clearings: int
) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    customer = Customer(db.connect(), 100).define("attempts", storage, keep=None)
    customer.consume(70)
    wait_until_saved(customer.conn)
    db.connect().execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    with customer.conn.transaction():
        for _ in range(clearings):
            customer.conn.one("SELECT rl_clear('r')")
            customer.consume(10)
    server.kill()
    server.start()
    customer.conn = db.connect()
    before = customer.left()
    customer.consume(20)
    customer.define("attempts", storage).consume(1)
    assert (before, customer.left()) == (90, 69)
    assert customer.bills() == [(10 * clearings + 21, 0, 0)]


@pytest.mark.parametrize("who", ["eraser", "other"])
@pytest.mark.parametrize("counts", ["commits", "attempts"])
def test_an_erasure_does_not_repeat_an_earlier_clearing(
    db: Database, conn: Conn, counts: str, who: str
) -> None:
    customer = Customer(conn, 100).define(counts)
    conn.one("SELECT rl_clear('r')")
    customer.consume(20)
    with db.connect() as eraser, eraser.transaction():
        eraser.one("SELECT rl_forget('r', %s)", customer.key)
        customer.on(eraser if who == "eraser" else conn).consume(9)
    assert (customer.left(), customer.bills()) == (91, [(9, 0, 0)])


def test_the_clearing_of_another_rule_set_starts_no_account(conn: Conn) -> None:
    conn.define("other", [rule(quota(1))])
    with conn.transaction():
        conn.one("SELECT rl_clear('other')")
        Customer(conn).define(keep=None, storage="memory").consume(1)
    wait_until_saved(conn)
    assert durable(conn) == []
