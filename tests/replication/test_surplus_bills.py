"""A subscriber charges a plain quota, and the publisher then starts to keep its bills."""

import pytest

from harness import eventually
from harness.quotas import Customer, day
from harness.replication import Link
from harness.storage import wait_until_saved

from .two_sides import cut_over, lagging, on_day, subscribed


@pytest.mark.parametrize("is_cleared", [False, True])
@pytest.mark.parametrize("before", [0, 20])
@pytest.mark.parametrize("later", [0, 1])
def test_the_bill_has_both_sides(link: Link, later: int, before: int, is_cleared: bool) -> None:
    old, new = subscribed(link)
    if is_cleared:
        link.publisher.one("SELECT rl_clear('r')")
        link.catch_up()
    if before:
        old.consume(before)
    new.consume(34)
    on_day(link, later)
    old.define()
    old.top_up(50)
    old.consume(90 - before)
    link.send()
    assert (new.left(), new.credit(), new.bills()) == (26, 26, [(124, 24, 0)])
    link.crash_subscriber()
    link.cut_over()
    new = new.on(link.subscriber)
    on_day(link, 2)
    assert not new.consume(27)["allowed"]
    assert new.consume(16)["allowed"]
    assert (new.left(), new.credit(), new.bills()) == (10, 10, [(140, 40, 0)])
    on_day(link, 40)
    assert new.left() == 110


@pytest.mark.parametrize("is_folded", [False, True])
@pytest.mark.parametrize("how", ["commits", "attempts", "read only"])
def test_however_the_charges_were_saved(link: Link, how: str, is_folded: bool) -> None:
    old, new = subscribed(link, "attempts" if how == "attempts" else "commits")
    for number in range(3):
        on_day(link, number)
        with link.subscriber.transaction():
            if how == "read only":
                link.subscriber.execute("SET TRANSACTION READ ONLY")
            new.consume(10)
            with link.subscriber.transaction(force_rollback=True):
                new.consume(1)
        if is_folded:
            wait_until_saved(link.subscriber)
    old.define().consume(5)
    link.send()
    eventually(lambda: link.subscriber.one("SELECT unsaved = 0 FROM rate_limit.health"))
    link.cut_over()
    assert new.bills() == [(38 if how == "attempts" else 35, 0, 0)]


def test_a_period_ends_before_the_cutover(link: Link) -> None:
    old, new = subscribed(link)
    new.consume(34)
    on_day(link, 1)
    old.define().top_up(50)
    old.consume(90)
    for number, limit in [(40, 100), (41, 200), (42, 100)]:
        on_day(link, number)
        old.consume(10, limit)
    cut_over(link)
    assert (new.credit(), new.bills()) == (26, [(124, 24, 0), (30, 0, 0)])
    for number in [70, 100, 130]:
        on_day(link, number)
        new.consume(1)
    assert (new.credit(), new.bills()[0]) == (26, (124, 24, 0))


def test_a_period_that_the_publisher_has_closed_gets_the_usage(link: Link) -> None:
    old, new = subscribed(link)
    new.consume(34)
    old.define()
    for number in [1, 40, 70, 100]:
        on_day(link, number)
        old.consume(90)
    cut_over(link)
    assert new.bills() == [(124, 0, 24)] + [(90, 0, 0)] * 3
    on_day(link, 130)
    new.consume(1)
    assert new.bills() == [(124, 0, 24)] + [(90, 0, 0)] * 3 + [(1, 0, 0)]


def test_the_subscriber_lags_into_the_next_period(link: Link) -> None:
    old, new = subscribed(link)
    with lagging(link):
        old.define(rollover=1).consume(20)
        on_day(link, 1)
        new.consume(34)
        on_day(link, 40)
        new.consume(70)
        on_day(link, 41)
        old.consume(60)
    link.cut_over()
    assert (new.credit(), new.bills()) == (16, [(54, 0, 0), (130, 30, 0)])


def test_a_transaction_that_is_open_at_the_periods_end(link: Link) -> None:
    old, new = subscribed(link)
    with lagging(link), link.target.connect() as other, other.transaction():
        old.define().consume(20)
        new.on(other).consume(4)
        on_day(link, 40)
        new.consume(1)
        other.at(day(40))
        new.on(other).consume(2)
        old.consume(10)
    assert new.bills() == [(24, 0, 0), (13, 0, 0)]


def test_each_side_has_its_own_limit(link: Link) -> None:
    old, new = subscribed(link)
    old.consume(100)
    link.send()
    on_day(link, 1)
    new.consume(150, limit=300)
    on_day(link, 2)
    old.define().top_up(5)
    cut_over(link)
    assert (new.credit(), new.bills()) == (5, [(250, 0, 0)])


def test_a_top_up_pays_the_subscribers_debt(link: Link) -> None:
    old, new = subscribed(link)
    new.charge(110)
    on_day(link, 1)
    old.top_up(25)
    link.send()
    assert new.credit() == 15
    on_day(link, 40)
    link.cut_over()
    assert new.credit() == 15


def test_also_under_a_new_anchor(link: Link) -> None:
    old = Customer(link.publisher, 100).define(keep=None, anchor="2039-12-20")
    link.subscribe()
    new = old.on(link.subscriber)
    new.consume(34)
    old.define(anchor="2039-12-10").consume(5)
    link.send()
    assert new.left() == 61


@pytest.mark.parametrize("sql", ["rl_reset('r', '{\"id\": 7}')", "rl_clear('r')"])
@pytest.mark.parametrize("is_publishers", [False, True])
def test_a_reset_frees_it_and_leaves_the_bill(link: Link, sql: str, is_publishers: bool) -> None:
    old, new = subscribed(link)
    new.consume(34)
    on_day(link, 1)
    old.define().consume(5)
    on_day(link, 2)
    if is_publishers:
        link.publisher.one(f"SELECT {sql}")
    cut_over(link)
    if not is_publishers:
        link.subscriber.one(f"SELECT {sql}")
    assert (new.consume(1)["remaining"], new.bills()) == (99, [(40, 0, 0)])


@pytest.mark.parametrize("is_publishers", [False, True])
def test_a_refund_reaches_it(link: Link, is_publishers: bool) -> None:
    old, new = subscribed(link)
    old.consume(5)
    new.consume(34)
    on_day(link, 1)
    old.define()
    if is_publishers:
        old.consume(1)
    cut_over(link)
    if not is_publishers:
        new.consume(1)
    new.refund(30)
    assert (new.left(), new.bills()) == (90, [(10, 0, 0)])
    new.refund(30)
    assert (new.consume(2)["remaining"], new.bills()) == (98, [(2, 0, 0)])


@pytest.mark.parametrize("refunded", [0, 10, 30, 54])
def test_an_account_that_starts_after_the_cutover_has_the_sum(link: Link, refunded: int) -> None:
    old, new = subscribed(link)
    new.consume(34)
    old.consume(20)
    cut_over(link)
    if refunded:
        new.refund(refunded)
    new.define()
    assert new.left() == 46 + refunded
    assert (new.consume(1)["remaining"], new.bills()) == (45 + refunded, [(55 - refunded, 0, 0)])


def test_the_publishers_sum_is_held_as_its_account_starts(link: Link) -> None:
    old, new = subscribed(link)
    new.consume(34)
    on_day(link, 1)
    with link.source.connect() as other, other.transaction():
        old.on(other).consume(20)
        old.define().top_up(5)
    link.send()
    assert (new.left(), new.bills()) == (51, [(54, 0, 0)])
    link.cut_over()
    assert (new.consume(1)["remaining"], new.bills()) == (50, [(55, 0, 0)])


def test_a_period_that_only_the_subscriber_has_charged_is_in_the_history(link: Link) -> None:
    old, new = subscribed(link)
    with lagging(link):
        old.define().consume(20)
        on_day(link, 40)
        new.charge(130)
    link.cut_over()
    for number in [70, 100, 130]:
        on_day(link, number)
        new.consume(1)
    assert new.bills() == [(20, 0, 0), (130, 0, 30)] + [(1, 0, 0)] * 3
    starts = link.subscriber.rows("SELECT period_start FROM rl_history('r', %s)", new.key)
    assert starts[1] == (day(31),)


@pytest.mark.parametrize("top_up_day", [0, 2])
def test_also_if_a_top_up_has_started_the_account(link: Link, top_up_day: int) -> None:
    old, new = subscribed(link)
    with lagging(link):
        link.subscriber.at(day(1))
        new.charge(130)
        on_day(link, top_up_day)
        old.define().top_up(50)
    on_day(link, 3)
    assert (new.credit(), new.bills()) == (20, [(130, 30, 0)])


def test_charges_that_a_fold_has_merged_count_as_of_the_latest(link: Link) -> None:
    old, new = subscribed(link)
    with lagging(link):
        new.consume(10)
        on_day(link, 1)
        old.define().top_up(50, expires_at=day(2))
        old.consume(90)
        on_day(link, 3)
        new.consume(40)
        wait_until_saved(link.subscriber)
    assert new.bills() == [(140, 0, 40)]


@pytest.mark.parametrize("limits", [(100, 200), (200, 100)])
def test_the_sum_with_the_higher_limit_counts_as_the_later(
    link: Link, limits: tuple[int, int]
) -> None:
    old, new = subscribed(link)
    with lagging(link):
        new.consume(90, limits[0])
        on_day(link, 1)
        old.consume(40, limits[1])
        on_day(link, 2)
        old.define(rollover=1).top_up(50)
    assert (new.credit(), new.bills()) == (50, [(130, 0, 0)])
    on_day(link, 40)
    assert new.credit() == 50 + 70


def test_the_limit_rises_between_two_folds(link: Link) -> None:
    old, new = subscribed(link)
    for cost, limit in [(50, 100), (100, 300)]:
        new.consume(cost, limit)
        wait_until_saved(link.subscriber)
    on_day(link, 2)
    old.define().top_up(5)
    old.consume(1, limit=300)
    cut_over(link)
    assert (new.credit(), new.bills()) == (5, [(151, 0, 0)])


def test_what_rolls_over_follows_the_subscribers_later_limit(link: Link) -> None:
    old, new = subscribed(link)
    with lagging(link):
        old.define(rollover=1).consume(20)
        on_day(link, 1)
        new.consume(30, limit=300)
    on_day(link, 40)
    assert new.credit() == 250


def test_an_estimate_that_has_taken_the_place_of_the_surplus_can_be_cancelled(link: Link) -> None:
    _, new = subscribed(link)
    new.consume(34)
    cut_over(link)
    new.reset()
    token = new.reserve(20)
    on_day(link, 2)
    new.define().consume(1)
    new.cancel(token)
    assert (new.left(), new.bills()) == (99, [(1, 0, 0)])


def test_a_late_event_brings_back_no_sum_from_before_the_account(link: Link) -> None:
    _, new = subscribed(link)
    new.consume(34)
    cut_over(link)
    new.refund(34)
    on_day(link, 40)
    new.define().charge(5, "e", day(20))
    assert new.bills() == [(5, 0, 0)]


@pytest.mark.parametrize("how", ["clearing", "new period"])
def test_nor_does_a_new_sum_bring_back_what_was_refunded(link: Link, how: str) -> None:
    _, new = subscribed(link)
    new.charge(130)
    cut_over(link)
    new.refund(130)
    on_day(link, 1)
    if how == "clearing":
        link.subscriber.one("SELECT rl_clear('r')")
    new.define(period="month" if how == "clearing" else "day").top_up(50)
    new.consume(1)
    assert (new.credit(), new.bills()) == (50, [(1, 0, 0)])


@pytest.mark.parametrize("first_commits", [False, True])
def test_two_transactions_start_the_account_after_the_cutover(
    link: Link, first_commits: bool
) -> None:
    _, new = subscribed(link)
    new.consume(34)
    cut_over(link)
    new.refund(4)
    new.define()
    with link.target.connect() as other, other.transaction(force_rollback=not first_commits):
        new.on(other).consume(1)
        assert new.consume(2)["remaining"] == 67
    link.crash_subscriber()
    assert new.on(link.subscriber).bills() == [(33 if first_commits else 32, 0, 0)]


def test_the_top_up_that_started_the_account_is_long_spent(link: Link) -> None:
    old, new = subscribed(link)
    new.consume(34)
    on_day(link, 1)
    old.define().top_up(50)
    for number in [40, 70, 100, 130]:
        on_day(link, number)
        old.charge(150)
    cut_over(link)
    assert [used for used, *_ in new.bills()] == [34, 150, 150, 150, 150]


@pytest.mark.parametrize("was_kept", [False, True])
def test_an_account_that_has_lapsed_starts_afresh(link: Link, was_kept: bool) -> None:
    old, new = subscribed(link)
    if was_kept:
        old.define(keep="1 day").consume(1)
        old.define(keep=None)
    else:
        old.charge(1, "e")
    link.send()
    on_day(link, 100)
    new.consume(34)
    cut_over(link)
    new.refund(30)
    assert (new.define().consume(1)["remaining"], new.bills()) == (95, [(5, 0, 0)])
