"""Random lives of one key give the answers of a replay, through SQL."""

import random
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from math import floor, inf
from pathlib import Path

import pytest

from harness import FROZEN, T0, Conn, Database, Server
from harness.quota_model import Charge, Credit, Fact, Replay, Reset, Revocation
from harness.quotas import Customer, day
from harness.releases import RELEASES, Release, update
from harness.replication import Link

#: Before a period's end, and after all else in it.
LAST = 1e-6


@dataclass
class Estimate:
    """A charge that can be corrected, by its reservation's token or by its event's id."""

    charge: Charge
    name: str
    is_reserved: bool


class Life:
    def __init__(self, conn: Conn, other: Conn, seed: int, storage: str | None = None) -> None:
        self.storage = storage
        self.chance = chance = random.Random(seed)
        self.rollover, self.overage = chance.choice([0, 0, 1, 2]), chance.choice([0, 0, 6])
        self.customer = Customer(conn, key=seed)
        self.conn, self.other = conn, other
        self.facts: list[Fact] = []
        self.estimates: list[Estimate] = []
        self.uncommitted: Charge | None = None
        self.factor, self.override_until, self.names = 1, 0.0, 0
        self.move_to(1.25)

    def move_to(self, now: float) -> None:
        self.now = now
        self.conn.at(day(now))
        self.other.at(day(now))
        self.estimates = [it for it in self.estimates if now < it.charge.at + 20]

    def move_to_server(self, conn: Conn, other: Conn) -> None:
        self.conn, self.other, self.customer.conn = conn, other, conn
        self.move_to(self.now)

    def name(self) -> str:
        self.names += 1
        return f"id-{self.names}"

    def fact(self, cost: int, at: float | None = None) -> Charge:
        plan, is_scaled = self.customer.limit, self.now < self.override_until
        limit, until = (plan * self.factor, self.override_until) if is_scaled else (plan, 0)
        return Charge(self.now if at is None else at, cost, limit, plan, until)

    def replay(self) -> Replay:
        return Replay(self.facts, self.now, self.rollover)

    def fits(self, charge: Charge) -> bool:
        return charge.amount <= self.replay().balance(charge.limit) + self.overage

    def consume(self) -> None:
        charge = self.fact(self.chance.randint(1, 9))
        assert self.customer.consume(charge.amount)["allowed"] == self.fits(charge)
        self.facts += [charge] * self.fits(charge)

    def reserve(self) -> None:
        charge = self.fact(self.chance.randint(1, 9))
        token = self.customer.reserve(charge.amount)
        assert (token is not None) == self.fits(charge)
        if token:
            self.facts.append(charge)
            self.estimates.append(Estimate(charge, token, is_reserved=True))

    def report_event(self) -> None:
        is_late, name = self.chance.random() < 0.4, self.name()
        charge = self.fact(self.chance.randint(1, 15), floor(self.now) - LAST if is_late else None)
        earlier = [it for it in self.charges_in(floor(charge.at)) if it is not self.uncommitted]
        if is_late and earlier:
            charge = replace(earlier[-1], at=charge.at, amount=charge.amount)
        at = day(floor(self.now) - 0.5) if is_late else None
        assert not self.customer.charge(charge.amount, name, at)["repeat"]
        assert self.customer.charge(charge.amount, name, at)["repeat"]
        self.facts.append(charge)
        self.estimates.append(Estimate(charge, name, is_reserved=False))

    def charges_in(self, period: int) -> list[Charge]:
        charges = [it for it in self.facts if isinstance(it, Charge) and floor(it.at) == period]
        return sorted(charges, key=lambda charge: charge.at)

    def correct(self) -> None:
        if not self.estimates:
            return
        estimate = self.estimates.pop(self.chance.randrange(len(self.estimates)))
        charge, price = estimate.charge, self.chance.choice([0, self.chance.randint(1, 18)])
        if not estimate.is_reserved:
            price = 0
            self.customer.refund(event=estimate.name)
        elif price == 0:
            self.customer.cancel(estimate.name)
        else:
            self.customer.settle(estimate.name, price)
        if price > charge.amount:
            latest = self.charges_in(floor(charge.at))[-1]
            at, overrun = min(self.now, floor(charge.at) + 1 - LAST), price - charge.amount
            self.facts.append(Charge(at, overrun, latest.limit, latest.plan, latest.override_until))
        charge.amount = min(price, charge.amount)

    def refund(self) -> None:
        rest = self.chance.randint(1, 12)
        self.customer.refund(rest)
        for charge in reversed(self.charges_in(floor(self.now))):
            taken = min(rest, charge.amount)
            charge.amount, rest = charge.amount - taken, rest - taken
        # Sums cannot always tell which of several estimates a refund has taken.
        self.estimates = [it for it in self.estimates if it.charge.at < floor(self.now)]

    def top_up(self) -> None:
        expires = self.chance.choice([inf, self.now + self.chance.randint(1, 12) / 4])
        credit = Credit(self.now, self.chance.randint(1, 20), expires, self.name())
        self.customer.top_up(credit.amount, credit.name, None if expires == inf else day(expires))
        self.facts.append(credit)

    def top_up_for_ever(self) -> None:
        """0.2.0 did not store when a top-up was made, so it counts as having always been there."""
        self.facts.append(credit := Credit(0, self.chance.randint(1, 20), inf, self.name()))
        self.customer.top_up(credit.amount, credit.name)

    def revoke(self) -> None:
        if names := [it.name for it in self.facts if isinstance(it, Credit) and it.name]:
            name = self.chance.choice(names)
            left = sum(credit.amount for credit in self.replay().credits if credit.name == name)
            assert self.customer.revoke(name) == left
            self.facts.append(Revocation(self.now, name))

    def reset(self) -> None:
        self.customer.reset()
        self.facts.append(Reset(self.now))

    def change_plan(self) -> None:
        self.customer.limit = self.chance.choice([0, 5, 10, 30])

    def override(self) -> None:
        if self.now >= self.override_until:
            self.factor = self.chance.choice([0, 2, 3])
            self.override_until = self.now + self.chance.randint(1, 16) / 4
            sql = "SELECT rl_override('r', %s, factor => %s, until => %s)"
            self.conn.one(sql, self.customer.key, self.factor, day(self.override_until))

    def wait(self) -> None:
        self.move_to(self.now + self.chance.choice([1 / 64, 0.25, 0.5, 1, 3]))

    def overlap(self, steps: list[Callable[[], None]] | None = None) -> None:
        """Another transaction charges, and ends only after more has happened."""
        charge, commits = self.fact(self.chance.randint(1, 15)), self.chance.random() < 0.5
        with self.other.transaction(force_rollback=not commits):
            self.customer.on(self.other).charge(charge.amount)
            self.facts += [charge] * commits
            self.uncommitted = charge
            usual = [self.report_event, self.top_up, self.wait]
            for step in steps or self.chance.choices(usual, k=3):
                step()
        self.uncommitted = None
        # A rollback has put the other's clock back.
        self.move_to(self.now)

    def undo(self) -> None:
        """A savepoint takes back several steps."""
        steps = [self.consume, self.reserve, self.report_event, self.correct, self.refund]
        with self.conn.transaction():
            self.consume()
            before = deepcopy((self.facts, self.estimates))
            with self.conn.transaction(force_rollback=True):
                for step in self.chance.choices(
                    [*steps, self.top_up, self.revoke, self.reset], k=4
                ):
                    step()
                    self.check()
            self.facts, self.estimates = before

    def check(self) -> None:
        replay, limit = self.replay(), self.fact(0).limit
        sql = "SELECT \"limit\", used, remaining, credit FROM rl_usage('r', %s)"
        expected = (limit, replay.used, max(replay.balance(limit), 0), replay.credit)
        assert self.conn.rows(sql, self.customer.context()) == [expected]
        assert sum(left for (left,) in self.customer.credits("remaining")) == replay.credit
        sql = "SELECT period_start, used, credit_used, overage FROM rl_history('r', %s)"
        bills = {(start - T0).days: bill for start, *bill in self.conn.rows(sql, self.customer.key)}
        periods = replay.periods.items()
        assert bills == {n: [it.used, it.credit_used, it.overage] for n, it in periods if it.used}

    def charge(self) -> None:
        self.facts.append(charge := self.fact(self.chance.randint(1, 9)))
        self.customer.charge(charge.amount)

    def start_with_a_sum(self) -> None:
        """The rule needs no accounts at first, and gets them while another transaction is open."""
        overage, self.overage = self.overage, 0
        self.customer.define(storage=self.storage, period="day", keep=None)
        steps = [self.consume, self.charge, self.reserve, self.correct, self.change_plan]
        for step in self.chance.choices(steps, k=self.chance.randint(1, 12)):
            is_undone = step != self.change_plan and self.chance.random() < 0.3
            before = deepcopy((self.facts, self.estimates))
            with self.conn.transaction(force_rollback=is_undone):
                step()
            if is_undone:
                self.facts, self.estimates = before
        self.overage = overage
        self.overlap([self.define, self.charge, self.wait])

    def define(self) -> None:
        self.customer.define(
            storage=self.storage, period="day", rollover=self.rollover, overage=self.overage
        )

    def live(self, length: int) -> None:
        steps = {self.consume: 5, self.reserve: 5, self.report_event: 3, self.correct: 6}
        steps |= {self.top_up: 3, self.change_plan: 3, self.wait: 5, self.overlap: 2}
        steps |= {self.refund: 1, self.revoke: 1, self.reset: 1, self.override: 1, self.undo: 1}
        for step in self.chance.choices(list(steps), list(steps.values()), k=length):
            step()
            self.check()


@pytest.mark.parametrize("first_seed", [0, 15])
def test_every_answer_is_that_of_a_replay(db: Database, conn: Conn, first_seed: int) -> None:
    other = db.connect()
    for seed in range(first_seed, first_seed + 15):
        print("seed", seed)
        life = Life(conn, other, seed)
        life.define()
        life.live(60)


@pytest.mark.parametrize("storage", ["logged", "unlogged", "memory"])
def test_also_if_the_quota_starts_with_a_sum(db: Database, conn: Conn, storage: str) -> None:
    other = db.connect()
    for seed in range(60):
        print("seed", seed)
        life = Life(conn, other, seed, storage)
        life.start_with_a_sum()
        life.check()
        life.live(8)
        conn.one("SELECT rl_drop('r')")


@pytest.mark.parametrize("rollover", [0, 2])
def test_also_across_a_cutover(link: Link, rollover: int) -> None:
    """Half of the keys are charged on both sides, and half get an account on the publisher."""
    old, new = link.publisher, link.subscriber
    old_other, new_other = link.source.connect(), link.target.connect()
    Customer(old).define(period="day", keep=None)
    link.subscribe()
    lives = [Life(old, old_other, seed) for seed in range(40)]
    for life in lives:
        life.rollover, life.overage = rollover, 0
        life.move_to_server(old, old_other)
        life.charge()
    link.catch_up()
    for life in lives[::2]:
        life.move_to_server(new, new_other)
        life.chance.choice([life.consume, life.charge])()

    lives[0].move_to_server(old, old_other)
    lives[0].define()
    for life in lives[1::2]:
        life.move_to_server(old, old_other)
        life.charge()
        life.live(15)
    link.catch_up()
    for life in lives[1::2]:
        life.move_to_server(new, new_other)
        life.check()

    link.cut_over()
    for seed, life in enumerate(lives):
        print("seed", seed)
        life.move_to_server(new, new_other)
        life.charge()
        life.check()
        life.live(15)


def test_also_if_0_2_0_has_written_the_start(scratch: Path) -> None:
    """That version agrees with the replay as long as nothing comes back and no credit expires."""
    installation = Release(RELEASES / "0.2.0").install(scratch)
    with Server(FROZEN, installation=installation) as server:
        db = server.create_database()
        conn, other = db.connect(), db.connect()
        Customer(conn).define(period="day")
        lives = [Life(conn, other, seed) for seed in range(200)]
        for life in lives:
            life.rollover = life.overage = 0
            life.move_to(life.now)
            life.change_plan()
            steps = [life.consume, life.reserve, life.reserve, life.top_up_for_ever, life.wait]
            for step in life.chance.choices(steps, k=8):
                step()

        conn, other = update(db), db.connect()
        for seed, life in enumerate(lives):
            print("seed", seed)
            life.move_to_server(conn, other)
            steps = [life.correct] * 4 + [life.consume, life.reserve, life.top_up, life.wait]
            steps += [life.refund, life.reset, life.change_plan]
            # Credit that 0.2.0 has spent stays spent, whatever an earlier period is charged later.
            life.estimates = [it for it in life.estimates if it.charge.at >= floor(life.now)]
            life.check()
            for step in life.chance.choices(steps, k=10):
                step()
                life.check()
