"""Credit, history and concurrency slots go along to a subscriber."""

from harness.calls import left
from harness.quotas import Customer
from harness.replication import Link
from harness.rules import quota, rule


def test_credit_history_and_slots_survive_a_cutover(link: Link) -> None:
    old, new = link.publisher, link.subscriber
    old.define("r", [rule(quota(10) | {"period": "day", "keep": "1 year"})])
    old.define("slots", [rule({"algorithm": "concurrency", "limit": 2})])
    old.consume("r", cost=4)
    link.subscribe()
    assert left(new) == 6
    top_up = "SELECT rl_credit('r', '{}', 50, 'n', 'payment')"
    assert old.one(top_up)
    old.consume("r", cost=11)
    token = old.one("SELECT rl_reserve('slots', '{}') ->> 'reservation'")
    link.cut_over()
    assert not new.one(top_up)
    assert (left(new), left(new, rule_set="slots")) == (45, 1)
    assert new.rows("SELECT used, credit_used FROM rate_limit.history") == [(15, 5)]
    new.one("SELECT rl_settle(%s)", token)
    assert left(new, rule_set="slots") == 2


def test_rollover_events_and_revocations_survive_a_cutover(link: Link) -> None:
    old, new = Customer(link.publisher).define(rollover=1), Customer(link.subscriber)
    old.charge(4, "copied")
    old.top_up(30, "disputed")
    link.subscribe()
    for each in (old, new):
        each.conn.at("2040-02-02Z")
    old.revoke("disputed")
    old.top_up(50, "kept")
    old.charge(20, "streamed")
    old.charge(1, "late", "2040-01-31Z")
    token = old.reserve(3)
    link.cut_over()
    assert new.credits() == [("disputed", 30, 0), (None, 5, 0), ("kept", 50, 42)]
    assert new.bills() == [(5, 0, 0), (23, 13, 0)]
    assert [new.charge(1, event)["repeat"] for event in ("copied", "streamed")] == [True, True]
    new.cancel(token)
    new.refund(event="copied")
    assert (new.revoke("kept"), new.bills()) == (49, [(1, 0, 0), (20, 10, 0)])
