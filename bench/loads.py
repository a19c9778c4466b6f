"""The loads, each with the references it is compared to and its targets."""

from dataclasses import dataclass

from . import cases
from .sample import Case


@dataclass(frozen=True)
class Comparison:
    reference: Case
    #: The least ratio of our throughput to the reference's; None for a comparison without one.
    target: float | None = None
    #: Whether the ratio is of times taken instead, and so the target is the most.
    by_time: bool = False

    def ratio(self, ours: float, theirs: float) -> float:
        """Takes two throughputs."""
        return theirs / ours if self.by_time else ours / theirs

    def meets_target(self, ratio: float) -> bool:
        return self.target is None or (
            ratio <= self.target if self.by_time else ratio >= self.target
        )


@dataclass(frozen=True)
class Load:
    title: str
    ours: Case
    comparisons: list[Comparison]

    @property
    def cases(self) -> list[Case]:
        return [self.ours, *(comparison.reference for comparison in self.comparisons)]


_CEILINGS = [Comparison(cases.select, 0.8), Comparison(cases.context_only)]

LOADS = {
    "many": Load(
        "One token bucket, 100,000 keys",
        cases.many,
        [
            Comparison(cases.redis_many, 1.0),
            Comparison(cases.upsert_many, 1.6),
            Comparison(cases.select),
        ],
    ),
    "hot": Load(
        "One hot key", cases.hot, [Comparison(cases.upsert_hot, 1.6), Comparison(cases.redis_hot)]
    ),
    "four": Load(
        "Four rules, 10,000 users", cases.four_rules, [Comparison(cases.upsert_many, 1.0)]
    ),
    "memory": Load("A memory rule", cases.memory, _CEILINGS),
    "denied": Load("Denied calls", cases.denied, _CEILINGS),
    "logged": Load("A logged commits rule", cases.logged, [Comparison(cases.upsert_logged, 0.95)]),
    "open": Load(
        "One global key, 8 clients, transactions open for 20 ms",
        cases.open_limited,
        [Comparison(cases.open_unlimited, 0.9), Comparison(cases.open_upsert)],
    ),
    "snapshot": Load(
        "A hot key under a 20 s old snapshot", cases.snapshot, [Comparison(cases.hot, 0.7)]
    ),
    "log": Load("A full sliding log of 10,000", cases.long_log, [Comparison(cases.short_log, 0.5)]),
    "million": Load("1,000,000 live keys", cases.million, [Comparison(cases.many, 0.6)]),
    "guard": Load(
        "A guarded INSERT of 1,000,000 rows on one key",
        cases.guard_one_key,
        [Comparison(cases.empty_trigger, 2.0, by_time=True)],
    ),
    "guard-many": Load(
        "A guarded INSERT of 1,000,000 rows on 100,000 keys",
        cases.guard_many_keys,
        [Comparison(cases.empty_trigger, 2.0, by_time=True)],
    ),
}
