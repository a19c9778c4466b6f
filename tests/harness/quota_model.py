"""What a quota's answers must be: a replay of one key's facts, in the order of their times.

A rollback removes a fact. Cancelling, settling low and refunding lower a charge where it stands. An
overrun or a late event is a new charge, at the end of its period if that is over. Period n runs
from n to n + 1. This is an oracle: it is slow, and never forgets anything.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from math import floor, inf


@dataclass
class Charge:
    at: float
    amount: int
    limit: int
    #: The limit without an override, and when that ends.
    plan: int
    override_until: float = 0


@dataclass
class Credit:
    at: float
    amount: int
    expires: float = inf
    name: str | None = None


@dataclass
class Revocation:
    at: float
    name: str


@dataclass
class Reset:
    at: float


Fact = Charge | Credit | Revocation | Reset


@dataclass
class Period:
    """Its row of the history."""

    used: int = 0
    credit_used: int = 0
    overage: int = 0


class Replay:
    """The key at `now`. `rollover` is a number of periods."""

    def __init__(self, facts: list[Fact], now: float, rollover: int = 0) -> None:
        self.periods: defaultdict[int, Period] = defaultdict(Period)
        self.credits: list[Credit] = []
        self._allowance = self._debt = 0
        self._rollover = rollover
        self._latest: Charge | None = None
        self._period = 0
        for fact in sorted(facts, key=lambda fact: fact.at):
            self._advance(fact.at)
            if isinstance(fact, Charge):
                self._charge(fact)
            elif isinstance(fact, Credit):
                self.credits.append(replace(fact))
            elif isinstance(fact, Revocation):
                self.credits = [it for it in self.credits if it.name != fact.name]
            else:
                self._allowance = self._debt = 0
            self._spend_credit()
        self._advance(now)
        self.used = self._allowance + self._debt
        self.credit = sum(credit.amount for credit in self.credits)

    def balance(self, limit: int) -> int:
        """A cost fits if it is at most this plus the rule's `overage`."""
        return max(limit - self._allowance, 0) + self.credit - self._debt

    def _charge(self, charge: Charge) -> None:
        self._latest = charge
        covered = min(self._debt + charge.amount, max(charge.limit - self._allowance, 0))
        self._allowance += covered
        self._debt += charge.amount - covered
        self.periods[self._period].used += charge.amount
        self.periods[self._period].overage += charge.amount - covered

    def _advance(self, to: float) -> None:
        while self._period < floor(to):
            end, latest = self._period + 1, self._latest
            if self._rollover and latest:
                has_ended = latest.at < self._period and latest.override_until < end
                unused = max((latest.plan if has_ended else latest.limit) - self._allowance, 0)
                self.credits.append(Credit(end, unused, end + self._rollover))
            self._period, self._allowance, self._debt = end, 0, 0
        self.credits = [credit for credit in self.credits if credit.expires > to]

    def _spend_credit(self) -> None:
        period = self.periods[self._period]
        for credit in sorted(self.credits, key=lambda credit: credit.expires):
            spent = min(credit.amount, self._debt)
            credit.amount -= spent
            self._debt -= spent
            period.credit_used += spent
            period.overage -= spent
