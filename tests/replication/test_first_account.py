"""A quota gets its first accounts on one side, while the other has only a sum."""

import pytest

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
    with link.subscriber.transaction(force_rollback=True):
        assert new.consume(1, limit=30)["allowed"]
    link.cut_over()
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
    link.target.server.kill()
    link.target.server.start()
    new = new.on(link.target.connect())
    new.conn.at(day(40))
    new.top_up(8)
    assert new.credit() == 3


@pytest.mark.parametrize("before", [0, 20])
def test_a_subscribers_account_follows_the_publishers_sum(link: Link, before: int) -> None:
    old, new = subscribed(link, 100)
    old.consume(before)
    link.catch_up()
    new.top_up(50)
    new.consume(10)
    token = old.reserve(60)
    send(link)
    assert new.consume(1)["remaining"] == 79 - before
    old.settle(token, 40)
    old.consume(30)
    send(link)
    link.cut_over()
    assert new.left() == 69 - before
    new.consume(30)
    assert new.credit() == 39 - before


def test_a_publishers_account_takes_in_the_subscribers_sum(link: Link) -> None:
    old, new = subscribed(link, 100)
    old.consume(20)
    new.consume(4)
    old.top_up(50)
    old.consume(70)
    send(link)
    assert (new.left(), new.credit()) == (56, 50)
    link.cut_over()
    new.consume(10)
    assert new.credit() == 46


def test_a_sum_that_both_sides_carry_over_counts_once(link: Link) -> None:
    old, new = subscribed(link, 100)
    old.consume(20)
    old.define()
    send(link)
    link.subscriber.at(1)
    new.consume(4)
    link.publisher.at(2)
    old.consume(30)
    send(link)
    link.cut_over()
    assert (new.left(), new.bills()) == (46, [(54, 0, 0)])


def after_a_crash(link: Link, customer: Customer) -> Customer:
    link.target.server.kill()
    link.target.server.start()
    return customer.on(link.target.connect())


def test_what_has_been_given_back_covers_no_debt(link: Link) -> None:
    old, new = subscribed(link, 10)
    token = old.reserve(25, limit=30)
    send(link)
    stall = link.target.connect()
    stall.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    new.cancel(token)
    new.charge(15)
    new = after_a_crash(link, new)
    new.top_up(8)
    assert new.credit() == 3


def test_an_attempt_within_the_plan_is_no_debt(link: Link) -> None:
    old = Customer(link.publisher).define("attempts", "logged", keep=None)
    link.subscribe()
    old.consume(5)
    send(link)
    stall = link.target.connect()
    stall.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    old.on(link.subscriber).reserve(4)
    new = after_a_crash(link, old)
    new.top_up(8)
    assert (new.left(), new.credit()) == (9, 8)
