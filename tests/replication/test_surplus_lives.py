"""Random lives of keys that both sides charge give the answers of a replay of all their facts."""

from collections.abc import Callable
from contextlib import suppress

import pytest
from psycopg.errors import ReadOnlySqlTransaction

from budgets.test_quota_lives import Life
from harness import Conn, eventually
from harness.quota_model import Fact
from harness.quotas import Customer
from harness.replication import Link

#: In days. No two steps of a key are at the same instant.
TICK = 1 / 1024


class SharedLife(Life):
    """Until the cutover `facts` are the publisher's, which decides on those alone."""

    def __init__(self, link: Link, seed: int, counts: str, rollover: int) -> None:
        super().__init__(link.publisher, link.publisher, seed)
        self.link, self.seed, self.counts = link, seed, counts
        self.rollover, self.overage, self.customer.limit = rollover, 0, 20
        self.surplus: list[Fact] = []

    def tick(self, conn: Conn) -> None:
        self.now += TICK
        self.move_to_server(conn, conn)

    def take(self, conn: Conn, steps: list[Callable[[], None]]) -> None:
        self.tick(conn)
        self.chance.choice(steps)()

    def charge_sum(self, conn: Conn) -> None:
        """What a side admits depends on what has arrived, so its answer is taken as it is."""
        self.tick(conn)
        charge, is_undone = self.fact(self.chance.randint(1, 15)), self.chance.random() < 0.15
        with suppress(ReadOnlySqlTransaction), conn.transaction(force_rollback=is_undone):
            if self.chance.random() < 0.5:
                self.customer.charge(charge.amount)
            elif not self.customer.consume(charge.amount)["allowed"]:
                return
            if self.counts == "attempts" or not is_undone:
                (self.facts if conn is self.link.publisher else self.surplus).append(charge)

    def share_a_sum(self) -> None:
        for _ in range(self.chance.randint(0, 3)):
            self.charge_sum(self.chance.choice([self.link.publisher, self.link.subscriber]))

    def start_account(self) -> None:
        self.take(self.link.publisher, [self.charge])
        steps = [self.consume, self.reserve, self.correct, self.top_up, self.top_up]
        for _ in range(self.chance.randint(0, 6)):
            self.take(self.link.publisher, [*steps, self.revoke, self.refund, self.reset])
        if self.chance.random() < 0.3:
            self.now += 1
            self.take(self.link.publisher, [self.charge])

    def take_over(self) -> None:
        steps = [self.consume, self.reserve, self.report_event, self.correct, self.top_up]
        steps += [self.revoke, self.refund, self.reset, self.change_plan, self.wait, self.wait]
        for step in [self.charge, *self.chance.choices(steps, k=6)]:
            self.take(self.link.subscriber, [step])
            self.check()


@pytest.mark.parametrize(
    ("counts", "rollover", "lags"),
    [("commits", 0, False), ("commits", 2, True), ("attempts", 1, False)],
)
def test_the_bill_is_that_of_a_replay(link: Link, counts: str, rollover: int, lags: bool) -> None:
    """Until the cutover the limit is steady, and each key's account comes after its sum."""
    Customer(link.publisher).define(counts, period="day", keep=None)
    link.subscribe()
    lives = [SharedLife(link, 100 * rollover + n, counts, rollover) for n in range(40)]
    for life in lives:
        life.share_a_sum()
    link.send()
    if lags:
        link.pause()
    for life in lives:
        life.share_a_sum()

    Customer(link.publisher).define(counts, period="day", rollover=rollover)
    # The accounts of the others start after the cutover.
    for life in lives[:30]:
        life.start_account()
    if lags:
        link.alter("ENABLE")
    link.send()
    eventually(lambda: link.subscriber.one("SELECT unsaved = 0 FROM rate_limit.health"))
    for life in lives:
        life.facts += life.surplus
    for life in lives[:30]:
        print("seed", life.seed)
        life.take(link.subscriber, [life.check])

    link.cut_over()
    for life in lives:
        print("seed", life.seed)
        life.take_over()
