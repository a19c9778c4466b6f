"""Until the cutover, only the publisher changes a bill."""

from collections.abc import Callable

import pytest

from harness import raises
from harness.calls import left
from harness.quotas import Customer, day
from harness.replication import Link
from harness.rules import Json, fixed, rule
from harness.storage import durable

Call = Callable[[Customer], object]

LOWERINGS: list[Call] = [
    Customer.reset,
    Customer.refund,
    lambda it: it.conn.one("SELECT rl_clear('r')"),
]
RESERVATIONS: list[Call] = [lambda it: it.reserve(1)]
FIRST_ACCOUNTS: list[Call] = [
    lambda it: it.top_up(5, "paid"),
    lambda it: it.charge(1, "event"),
]


def assert_refused(customer: Customer, calls: list[Call]) -> None:
    for call in calls:
        with raises("25006", 'rule "n"', "on a logical subscriber", "drop the subscription"):
            call(customer)


@pytest.mark.parametrize("storage", ["logged", "unlogged", "memory"])
def test_a_subscriber_reads_an_account_and_changes_none(link: Link, storage: str) -> None:
    old, new = Customer(link.publisher).define(storage=storage), Customer(link.subscriber)
    old.top_up(30, "disputed")
    old.charge(12, "copied")
    link.subscribe()
    charges: list[Call] = [
        lambda it: it.consume(1),
        lambda it: it.charge(1),
        lambda it: it.charge(1, at=day(-1)),
        lambda it: it.revoke("disputed"),
    ]
    assert_refused(new, charges + RESERVATIONS + LOWERINGS + FIRST_ACCOUNTS)
    with raises("25006", "on a logical subscriber"):
        new.refund(event="copied")
    assert (new.left(), new.credit(), new.bills()) == (28, 28, [(12, 2, 0)])
    assert not new.top_up(30, "disputed")

    # What both sides receive counts once.
    for call in FIRST_ACCOUNTS:
        call(old)
    link.cut_over()
    for call in FIRST_ACCOUNTS:
        call(new)
    assert (new.consume(1)["remaining"], new.bills()) == (31, [(14, 4, 0)])


@pytest.mark.parametrize("parameter", [{"keep": "1 year"}, {"overage": 5}, {"rollover": 1}])
def test_it_starts_none_for_a_rule_that_needs_them(link: Link, parameter: Json) -> None:
    old = Customer(link.publisher).define(**({"keep": None} | parameter))
    link.subscribe()
    assert_refused(old.on(link.subscriber), [lambda it: it.consume(1)])
    assert durable(link.subscriber) == []


def test_a_plain_quota_only_adds_up(link: Link) -> None:
    old = Customer(link.publisher).define(keep=None)
    link.subscribe()
    new = old.on(link.subscriber)
    old.consume(3)
    new.consume(2)
    assert_refused(new, RESERVATIONS + LOWERINGS + FIRST_ACCOUNTS)
    link.send()
    assert new.consume(1)["remaining"] == 4
    link.cut_over()
    new.reset()
    assert new.left() == 10


def test_a_refused_call_charges_no_other_rule(link: Link) -> None:
    monthly = {"algorithm": "quota", "limit": 10, "period": "month", "keep": "1 year"}
    window = rule(fixed(5, 86_400), name="window", counts="attempts")
    link.publisher.define("r", [window, rule(monthly)])
    link.subscribe()
    with raises("25006", 'rule "n"'):
        link.subscriber.consume("r")
    assert link.subscriber.rows("SELECT used FROM rate_limit.usage") == []


def test_other_counters_can_be_reset(link: Link) -> None:
    Customer(link.publisher).define(storage="unlogged", keep=None)
    link.publisher.define("login", [rule(fixed(5, 86_400))])
    link.subscribe()
    new = Customer(link.subscriber)
    new.consume(2)
    new.reset()
    link.subscriber.consume("login")
    link.subscriber.one("SELECT rl_reset('login', '{}', 'n')")
    assert (new.left(), left(link.subscriber, rule_set="login")) == (10, 5)


def test_a_session_learns_of_a_subscription_and_of_its_end(link: Link) -> None:
    customer = Customer(link.target.connect()).define()
    customer.consume(1)
    link.subscribe()
    assert_refused(customer, [lambda it: it.consume(1)])
    link.alter("DISABLE")
    assert_refused(customer, [lambda it: it.consume(1)])
    link.alter("ENABLE")
    link.cut_over()
    assert customer.consume(1)["remaining"] == 8


def test_a_subscription_to_other_tables_changes_nothing(link: Link) -> None:
    link.publisher.execute("DROP PUBLICATION everything")
    link.publisher.execute("CREATE PUBLICATION everything FOR TABLE orders")
    link.subscribe()
    customer = Customer(link.subscriber).define()
    customer.top_up(5)
    assert (customer.consume(12)["remaining"], customer.bills()) == (3, [(12, 2, 0)])


def test_a_person_can_be_forgotten_on_both_sides(link: Link) -> None:
    old = Customer(link.publisher).define()
    old.top_up(5)
    old.consume(12)
    link.subscribe()
    for conn in (link.subscriber, link.publisher):
        assert conn.one("SELECT rl_forget('r', %s)", old.key) > 0
        assert old.on(conn).bills() == []
    link.cut_over()
    assert old.on(link.subscriber).consume(1)["remaining"] == 9
