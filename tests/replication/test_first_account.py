"""A quota gets its first accounts after both sides have charged its sum."""

import pytest

from harness import raises
from harness.quotas import Customer, day
from harness.replication import Link
from harness.storage import durable, wait_until_saved


def subscribed(link: Link, limit: int) -> tuple[Customer, Customer]:
    old = Customer(link.publisher, limit).define(keep=None)
    link.subscribe()
    return old, old.on(link.subscriber)


def send(link: Link) -> None:
    wait_until_saved(link.publisher)
    link.catch_up()


def take_over_after_a_crash(link: Link, customer: Customer) -> Customer:
    link.crash_subscriber()
    link.cut_over()
    return customer.on(link.subscriber)


def test_sums_of_both_sides_start_no_account(link: Link) -> None:
    old, new = subscribed(link, 100)
    for _ in range(2):
        new.consume(4)
        old.consume(30)
        send(link)
    link.cut_over()
    assert new.consume(1)["remaining"] == 31
    assert durable(link.subscriber) == [("r", "n", "7")]


def test_a_subscriber_forgives_no_debt(link: Link) -> None:
    old, new = subscribed(link, 10)
    old.charge(15)
    send(link)
    with raises("25006", "logical subscriber"):
        new.consume(1, limit=30)
    link.cut_over()
    with link.subscriber.transaction(force_rollback=True):
        assert new.consume(1, limit=30)["allowed"]
    new.top_up(8)
    assert new.credit() == 3


@pytest.mark.parametrize("has_debt", [False, True])
def test_a_key_that_has_moved_keeps_what_its_plans_covered(link: Link, has_debt: bool) -> None:
    old, new = subscribed(link, 10)
    with link.source.connect() as stall, stall.transaction():
        # The publisher's row then arrives after the subscriber's charges.
        stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
        old.consume(1)
        link.catch_up()
        with link.target.connect() as other, other.transaction():
            new.on(other).consume(4, limit=30)
            new.limit = 10 if has_debt else 30
            new.charge(10)
    send(link)
    link.cut_over()
    link.target.server.stop()
    link.target.server.start()
    new = new.on(link.target.connect())
    new.top_up(8)
    assert new.credit() == (3 if has_debt else 8)


def test_an_earlier_period_covers_no_debt(link: Link) -> None:
    old, new = subscribed(link, 10)
    old.consume(25, limit=30)
    send(link)
    link.subscriber.at(day(40))
    # So the charge is read from its record, beside the publisher's row.
    link.target.connect().execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    new.charge(15)
    new = take_over_after_a_crash(link, new)
    new.conn.at(day(40))
    new.top_up(8)
    assert new.credit() == 3


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("before", [0, 20])
def test_the_subscribers_sum_limits_calls_and_leaves_the_publishers_bill(
    link: Link, before: int, is_cleared: bool
) -> None:
    old, new = subscribed(link, 100)
    if is_cleared:
        link.publisher.one("SELECT rl_clear('r')")
        link.catch_up()
    if before:
        old.consume(before)
    new.consume(34)
    old.define()
    old.top_up(50)
    old.consume(90 - before)
    send(link)
    assert (new.left(), new.credit(), new.bills()) == (26, 50, old.bills())
    new = take_over_after_a_crash(link, new)
    assert not new.consume(27)["allowed"]
    assert new.consume(16)["rules"][0]["used"] == 134
    assert (new.left(), new.credit(), new.bills()) == (10, 44, [(106, 6, 0)])
    new.conn.at(day(40))
    assert new.left() == 144


def test_also_under_a_new_anchor(link: Link) -> None:
    old = Customer(link.publisher, 100).define(keep=None, anchor="2039-12-20")
    link.subscribe()
    new = old.on(link.subscriber)
    new.consume(34)
    old.define(anchor="2039-12-10").consume(5)
    send(link)
    assert new.left() == 61


def test_a_reset_ends_it(link: Link) -> None:
    old, new = subscribed(link, 100)
    new.consume(34)
    old.define()
    old.consume(5)
    send(link)
    link.cut_over()
    assert new.consume(1)["remaining"] == 60
    new.reset()
    assert (new.left(), new.bills()) == (100, [(6, 0, 0)])


def test_an_account_that_starts_after_the_cutover_has_both_sums(link: Link) -> None:
    old, new = subscribed(link, 100)
    new.consume(4)
    old.consume(20)
    old.define()
    send(link)
    link.cut_over()
    assert (new.consume(1)["remaining"], new.bills()) == (75, [(25, 0, 0)])


def test_a_charge_that_is_open_as_the_account_arrives_counts_until_its_rollback(link: Link) -> None:
    old, new = subscribed(link, 100)
    old.consume(20)
    with link.target.connect() as other:
        other.execute("BEGIN")
        new.on(other).consume(4)
        old.define()
        old.consume(30)
        send(link)
        link.cut_over()
        assert new.consume(1)["remaining"] == 45
        other.execute("ROLLBACK")
    assert (new.consume(1)["remaining"], new.bills()) == (48, [(52, 0, 0)])


def test_what_has_been_given_back_covers_no_debt(link: Link) -> None:
    old, new = subscribed(link, 10)
    token = old.reserve(25, limit=30)
    send(link)
    old.cancel(token)
    send(link)
    stall = link.target.connect()
    stall.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    new.charge(15)
    new = take_over_after_a_crash(link, new)
    new.top_up(8)
    assert new.credit() == 3
