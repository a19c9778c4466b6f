"""A quota gets its first accounts after both sides have charged its sum."""

import pytest

from harness import raises
from harness.quotas import Customer, day
from harness.replication import Link
from harness.storage import stall, wait_until_saved

from .two_sides import subscribed


def take_over_after_a_crash(link: Link, customer: Customer) -> Customer:
    link.crash_subscriber()
    link.cut_over()
    return customer.on(link.subscriber)


def test_sums_of_both_sides_start_no_account(link: Link) -> None:
    old, new = subscribed(link, limit=100)
    for _ in range(2):
        new.consume(4)
        old.consume(30)
        link.send()
    link.cut_over()
    wait_until_saved(link.subscriber)
    stall(link.target)
    assert new.consume(1)["remaining"] == 31
    assert link.subscriber.rows("SELECT rule, key FROM rate_limit.journal") == [("n", "7")]


def test_a_subscriber_forgives_no_debt(link: Link) -> None:
    old, new = subscribed(link, limit=10)
    old.charge(15)
    link.send()
    with raises("25006", "logical subscriber"):
        new.consume(1, limit=30)
    link.cut_over()
    with link.subscriber.transaction(force_rollback=True):
        assert new.consume(1, limit=30)["allowed"]
    new.top_up(8)
    assert new.credit() == 3


@pytest.mark.parametrize("has_debt", [False, True])
def test_a_key_that_has_moved_keeps_what_its_plans_covered(link: Link, has_debt: bool) -> None:
    old, new = subscribed(link, limit=10)
    # The publisher's row then arrives after the subscriber's charges.
    with stall(link.source):
        old.consume(1)
        link.catch_up()
        with link.target.connect() as other, other.transaction():
            new.on(other).consume(4, limit=30)
            new.limit = 10 if has_debt else 30
            new.charge(10)
    link.send()
    link.cut_over()
    link.target.server.stop()
    link.target.server.start()
    new = new.on(link.target.connect())
    new.top_up(8)
    assert new.credit() == (3 if has_debt else 8)


def test_an_earlier_period_covers_no_debt(link: Link) -> None:
    old, new = subscribed(link, limit=10)
    old.consume(25, limit=30)
    link.send()
    link.subscriber.at(day(40))
    # So the charge is read from its record, beside the publisher's row.
    stall(link.target)
    new.charge(15)
    new = take_over_after_a_crash(link, new)
    new.conn.at(day(40))
    new.top_up(8)
    assert new.credit() == 3


def test_what_has_been_given_back_covers_no_debt(link: Link) -> None:
    old, new = subscribed(link, limit=10)
    token = old.reserve(25, limit=30)
    link.send()
    old.cancel(token)
    link.send()
    stall(link.target)
    new.charge(15)
    new = take_over_after_a_crash(link, new)
    new.top_up(8)
    assert new.credit() == 3
