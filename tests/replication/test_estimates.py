"""Reservations that are settled on a subscriber, while its publisher still charges the key."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from harness import Conn, eventually, raises
from harness.calls import left
from harness.replication import Link
from harness.rules import counter, fixed, log, quota, rule

SUMS = {
    "fixed": fixed(1000, 86_400),
    "log": log(1000, 86_400),
    "counter": counter(1000, 86_400),
}


class Sides:
    """Makes each call under all the policies."""

    def __init__(self, link: Link) -> None:
        self.link = link
        for name, policy in SUMS.items():
            link.publisher.define(name, [rule(policy)])
        link.subscribe()

    def each(self, call: Callable[[str], Any]) -> list[Any]:
        return [call(name) for name in SUMS]

    def reserve(self, conn: Conn, cost: int) -> list[str]:
        sql = "SELECT rl_reserve(%s, '{}', %s) ->> 'reservation'"
        return self.each(lambda name: conn.one(sql, name, cost))

    def settle(self, tokens: list[str], cost: int, conn: Conn | None = None) -> None:
        for token in tokens:
            (conn or self.link.subscriber).one("SELECT rl_settle(%s, cost => %s)", token, cost)

    def save_on_subscriber(self) -> None:
        """A read-only transaction's charge of 1 is saved at once, and the records with it."""
        with self.link.target.connect() as reader:
            reader.execute("SET default_transaction_read_only = on")
            self.each(reader.consume)
            eventually(lambda: reader.one("SELECT unsaved = 0 FROM rate_limit.health"))

    @contextmanager
    def only_records(self) -> Iterator[None]:
        """Keeps the publisher from folding."""
        with self.link.source.connect() as stall, stall.transaction():
            stall.execute("LOCK rate_limit.logged_counters IN SHARE MODE")
            yield

    def charge_on_publisher(self, cost: int) -> None:
        self.each(lambda name: self.link.publisher.consume(name, cost=cost))
        self.link.send()

    def assert_used(self, amount: int) -> None:
        used = {name: 1000 - left(self.link.subscriber, rule_set=name) for name in SUMS}
        assert used == dict.fromkeys(SUMS, amount)


@pytest.mark.parametrize("cost", [0, 30, 150])
def test_the_publishers_estimate_counts_once(link: Link, cost: int) -> None:
    sides = Sides(link)
    tokens = sides.reserve(link.publisher, 100)
    link.send()
    for token in tokens:
        for call in (f"rl_settle(%s, cost => {cost})", "rl_cancel(%s)", "rl_extend(%s, '1 hour')"):
            with raises("25006", "may be the publisher's", "drop the subscription"):
                link.subscriber.one(f"SELECT {call}", token)
    sides.assert_used(100)
    sides.settle(tokens, cost, link.publisher)
    link.send()
    sides.settle(tokens, cost)
    link.cut_over()
    sides.settle(tokens, cost)
    sides.assert_used(cost)


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_both_sides_estimates_can_be_settled(link: Link, is_first: bool, is_saved: bool) -> None:
    sides = Sides(link)
    own = sides.reserve(link.subscriber, 200) if is_first else []
    with sides.only_records():
        first, second = (sides.reserve(link.publisher, 100) for _ in range(2))
        link.catch_up()
        own = own or sides.reserve(link.subscriber, 200)
        sides.settle(first, 30, link.publisher)
        if is_saved:
            sides.save_on_subscriber()
    sides.charge_on_publisher(5)
    sides.assert_used(335 + is_saved)
    link.cut_over()
    sides.settle(own, 20)
    sides.settle(second, 10)
    sides.assert_used(65 + is_saved)


@pytest.mark.parametrize("resets", [False, True])
def test_both_sides_estimates_come_back_unless_wiped(link: Link, resets: bool) -> None:
    sides = Sides(link)
    tokens = sides.reserve(link.subscriber, 200) + sides.reserve(link.publisher, 100)
    link.send()
    link.cut_over()
    new = link.subscriber
    sides.each(lambda name: new.consume(name, cost=50))
    undo = "SELECT rl_reset(%s, '{}', 'n')" if resets else "SELECT rl_refund(%s, '{}', 50)"
    sides.each(lambda name: new.one(undo, name))
    sides.each(lambda name: new.consume(name, cost=7))
    sides.settle(tokens, 0)
    sides.assert_used(7)


def test_a_settlement_counts_if_only_its_estimate_has_been_saved(link: Link) -> None:
    sides = Sides(link)
    # While rows arrive, the subscriber leaves its records unfolded.
    sides.charge_on_publisher(5)
    tokens = sides.reserve(link.subscriber, 100)
    sides.save_on_subscriber()
    sides.settle(tokens, 10)
    sides.charge_on_publisher(5)
    sides.assert_used(21)


def test_an_estimate_from_before_the_subscription_may_be_the_publishers(link: Link) -> None:
    """As it is if the subscriber has started from a backup."""
    link.subscriber.define("r", [rule(quota(10))])
    token = link.subscriber.one("SELECT rl_reserve('r', '{}', 4) ->> 'reservation'")
    link.subscribe()
    with raises("25006", "may be the publisher's"):
        link.subscriber.one("SELECT rl_cancel(%s)", token)
    link.cut_over()
    link.subscriber.one("SELECT rl_cancel(%s)", token)
    assert left(link.subscriber) == 10


def test_an_overrun_of_what_is_not_replicated_is_charged_anywhere(link: Link) -> None:
    link.publisher.define("r", [rule(quota(10), storage="unlogged")])
    token = link.publisher.one("SELECT rl_reserve('r', '{}', 4) ->> 'reservation'")
    link.subscribe()
    link.subscriber.one("SELECT rl_settle(%s, cost => 7)", token)
    assert left(link.subscriber) == 7
