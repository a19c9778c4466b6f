"""Credit, history and concurrency slots go along to a subscriber."""

from harness.calls import left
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
