"""Seeded rules, contexts, costs and clocks: mostly plausible, sometimes extreme or wrong."""

import json
import random
import re
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from .client import T0
from .rules import Json

# A string that starts with # is written as a bare JSON number, of any size and precision.
AMOUNTS = [1, 2, 3, 10, 1000, 0.5, "7"]
EXTREME_AMOUNTS = [0, "#0.000001", "#0.000003", 10**15, "#999999999999999.999999", 2**32, 10**9 + 7]
SPANS = [1, 2, 60, 0.25, "5s", "15 min", "PT1H", "30 days"]
EXTREME_SPANS = ["#0.000001", "#0.000007", "1 ms", "36500 days", 3_153_599_999, "#86399.999999"]
JUNK: list[Any] = [
    *[None, True, [], {}, [1, 2], {"a": {}}, "", " ", "x" * 70_000, "é\U0001f600İ", "{", "}", "$"],
    *[-1, "#-0.0", "#1e-400", "#1e400", "#1e16", 2**63, 2**127, "#0.0000001", "NaN", "Infinity"],
    *["1 month", "-1 day 25 hours", "178000000 years", "2147483647 days", "infinity", "1e9999"],
    *["$.a.b.c", "$.amount / 0", "$.*", "$[last]", "$.amount.double()", "$.id.datetime()", "$x"],
]
PARAMETERS = {
    "fixed_window": ["limit", "window", "start?"],
    "sliding_window": ["limit", "window"],
    "sliding_window_counter": ["limit", "window", "slices?"],
    "token_bucket": ["capacity", "refill_rate", "per?"],
    "leaky_bucket": ["capacity", "leak_rate", "per?"],
    "shaping_leaky_bucket": ["leak_rate", "per?", "capacity?", "burst?"],
    "gcra": ["burst", "interval"],
    "quota": ["limit", "period?", "overage?"],
    "concurrency": ["limit", "held_by?"],
    "unlimited": [],
}
CHOICES: dict[str, list[Any]] = {
    "slices": [1, 2, 7, 1000],
    "period": ["1 hour", "5 hours", "1 day", "1 week", "1 month", "3 months", "100 years"],
    "keep": ["1 hour", "13 months", "1 month 2 days", 1, "100 years"],
    "rollover": [0, 1, 2, 120],
    "start": ["clock", "first_call", "first_call"],
    "held_by": ["reservation", "transaction", "transaction"],
    "time_zone": ["UTC", "Asia/Kathmandu", "America/Sao_Paulo", "Pacific/Apia"],
    "anchor": ["2040-01-31T00:00:00Z", "0001-01-01T00:00:00Z", 0, -(10**9), 253_402_300_799],
    "key": ["k", "{id}", "{id}:{plan|lower}", "{ip|ip}", "{id|hash}"],
    "when": ['$.plan == "pro"', "$.amount > 2", "$.id != null", '$.plan like_regex "^f"'],
    "counts": ["commits", "attempts"],
    "storage": ["unlogged", "logged", "memory"],
    "mode": ["enforce", "enforce", "shadow", "off"],
}
COSTS = ["1", "1", "1", "2", "0", "0.5"]
EXTREME_COSTS = ["1e15", "999999999999999.999999", "1e-6", "1e-100", "123456789.123456789"]
BAD_COSTS = [None, "-1", "NaN", "Infinity", "-Infinity", "1e16", "1e131071"]
INTERVALS = ["1 s", "15 min", "1 us", "36500 days"]
BAD_INTERVALS = [None, "0", "-1 s", "1 month", "178000000 years", "2147483647 days", "1 day -24 h"]
JUMPS = [0, 1e-6, 0.3, 1, 59, 3600, 86_400 * 40, -1e-6, -1, -86_400]
EXTREME_CLOCKS = [
    *["1970-01-01Z", "1969-12-31 23:59:59.999999Z", "0001-01-01Z", "4713-01-01Z BC", "infinity"],
    *["9999-12-31 23:59:59.999999Z", "9900-01-01Z", "294276-12-31 23:59:59Z", "-infinity"],
]


def to_json(value: Any) -> str:
    return re.sub(r'"#([^"]*)"', r"\1", json.dumps(value))


class Generator(random.Random):
    now = T0

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def pick(self, usual: Sequence[Any], extreme: Sequence[Any] = (), bad: Any = JUNK) -> Any:
        if self.chance(0.015):
            return self.choice(bad)
        return self.choice(extreme if extreme and self.chance(0.3) else usual)

    def amount(self) -> Any:
        return self.pick(AMOUNTS, EXTREME_AMOUNTS)

    def span(self) -> Any:
        return self.pick(SPANS, EXTREME_SPANS)

    def value(self, name: str) -> Any:
        if name in CHOICES:
            return self.pick(CHOICES[name])
        if name in ("window", "per", "interval", "block_for"):
            return "$.span" if self.chance(0.2) else self.span()
        return self.choice(["$.amount", "$.amount * 3"]) if self.chance(0.3) else self.amount()

    def policy(self) -> Json:
        algorithm = self.choice([*PARAMETERS, "quota", "quota"])
        names = [n.rstrip("?") for n in PARAMETERS[algorithm] if n[-1] != "?" or self.chance(0.6)]
        if "period" in names:
            names += self.sample(["time_zone", "anchor", "keep", "rollover"], self.randint(0, 4))
        values = {name: self.value(name) for name in names}
        if algorithm == "quota" and self.chance(0.2):
            values["limit"] = "unlimited"
        return {"algorithm": self.pick([algorithm]), **values}

    def rule(self, name: str) -> Json:
        policy: Any = self.policy()
        if self.chance(0.25):
            policy = [{"when": self.value("when"), **self.policy()}, policy]
        fields = ["cost", "when", "counts", "storage", "block_for", "mode"]
        optional = {field: self.value(field) for field in fields if self.chance(0.25)}
        if self.chance(0.1):
            optional["cost"] = [{"when": self.value("when"), "cost": self.amount()}, {"cost": 1}]
        return {"name": name, "key": self.value("key"), "policy": self.pick([policy]), **optional}

    def document(self) -> str:
        rules = [self.rule(name) for name in "abc"[: self.randint(1, 3)]]
        includes = [{"include": self.pick(["base"])}] if self.chance(0.2) else []
        return to_json(self.pick([rules + includes]))

    def context(self) -> str:
        context = {
            "id": self.pick([1, 1, "2"]),
            "ip": self.pick(["192.0.2.1", "[2001:db8::1]:80"]),
            "plan": self.pick(["free", "pro"]),
            "amount": self.amount(),
            "span": self.span(),
        }
        return to_json(self.pick([context]))

    def cost(self) -> Any:
        return self.pick(COSTS, EXTREME_COSTS, BAD_COSTS)

    def interval(self) -> Any:
        return self.choice(BAD_INTERVALS if self.chance(0.2) else INTERVALS)

    def earlier(self) -> str:
        if self.chance(0.1):
            return self.choice(EXTREME_CLOCKS)
        return (self.now - timedelta(seconds=self.choice(JUMPS))).isoformat()

    def clock(self) -> str:
        if self.chance(0.1):
            return self.choice(EXTREME_CLOCKS)
        self.now += timedelta(seconds=self.choice(JUMPS))
        return self.now.isoformat()
