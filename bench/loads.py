"""The loads, each with the references it is compared to and its targets."""

from dataclasses import dataclass

from . import cases, clients, console, inserts, overrides, rule_sets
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


#: The cases of each group are measured together: see turns.py.
IN_TURNS = [
    [cases.select, cases.context_only, cases.memory, cases.denied],
    [cases.logged, cases.upsert_logged],
    [rule_sets.rows_plain, rule_sets.rows_in_full],
    [overrides.many, overrides.none],
    [overrides.elsewhere, overrides.none_anywhere],
    [inserts.unlimited, inserts.one_tenant],
    [inserts.unlimited_busy, inserts.many_tenants],
    [inserts.unlimited_long, inserts.many_tenants_long],
]

_CEILINGS = [Comparison(cases.select, 0.8), Comparison(cases.context_only)]


def _against(title: str, ours: Case, reference: Case, target: float, ceiling: Case) -> Load:
    return Load(title, ours, [Comparison(reference, target), Comparison(ceiling)])


#: The loads that docs/performance.md records.
RECORDED = {
    "api": _against(
        "Four rules with conditions",
        rule_sets.api,
        rule_sets.four_rules_lua,
        1.6,
        rule_sets.api_ceiling,
    ),
    "api-batch": _against(
        "The same, 32 calls to a batch",
        rule_sets.api_batch,
        rule_sets.four_rules_lua_piped,
        3,
        rule_sets.api_batch_ceiling,
    ),
    "consume": _against(
        "`rl_consume`, one bucket, 100,000 keys",
        rule_sets.consume,
        rule_sets.increx,
        0.9,
        rule_sets.consume_ceiling,
    ),
    "allow": _against(
        "`rl_allow`, the same", rule_sets.allow, rule_sets.increx, 0.95, rule_sets.allow_ceiling
    ),
    "batch": _against(
        "The same, 32 calls to a batch",
        rule_sets.batch,
        rule_sets.bucket_lua_piped,
        3,
        rule_sets.batch_ceiling,
    ),
    "rows": _against(
        "`rl_allow` on 32 rows a statement",
        rule_sets.rows,
        rule_sets.increx_piped,
        1.2,
        rule_sets.rows_ceiling,
    ),
    "routes": _against(
        "100 rules by path, of which one applies",
        rule_sets.routes,
        rule_sets.one_route,
        0.85,
        rule_sets.routes_ceiling,
    ),
    "check": _against(
        "The console's `/check`, 64 connections",
        console.check,
        console.icon,
        0.55,
        console.check_ceiling,
    ),
    "node": Load(
        "The Node package, 64 calls in flight",
        clients.node_ours,
        [Comparison(clients.node_redis, 1.8)],
    ),
    "python": Load(
        "The Python package, the same", clients.python_ours, [Comparison(clients.python_redis, 3)]
    ),
    "overrides": Load(
        "100,000 overrides and 100,000 networks, and ten more a second",
        overrides.many,
        [Comparison(overrides.none, 0.85)],
    ),
    "other-overrides": Load(
        "The same overrides, in a set that is not called",
        overrides.elsewhere,
        [Comparison(overrides.none_anywhere)],
    ),
    "quota": Load(
        "An INSERT under a monthly quota, one tenant",
        inserts.one_tenant,
        [Comparison(inserts.unlimited, 0.75)],
    ),
    "quota-many": Load(
        "The same, 10,000 tenants", inserts.many_tenants, [Comparison(inserts.unlimited_busy, 0.75)]
    ),
    "quota-long": Load(
        "The same, for three times as long",
        inserts.many_tenants_long,
        [Comparison(inserts.unlimited_long, 0.75)],
    ),
    "standby": Load(
        "One tenant, a synchronous standby 20 ms away",
        inserts.one_tenant_standby,
        [Comparison(inserts.unlimited_standby, 0.9)],
    ),
    "standby-four": Load(
        "Four logged rules on 100,000 keys, the same standby",
        inserts.four_rules_standby,
        [Comparison(inserts.unlimited_standby, 0.9)],
    ),
    "guard-many": Load(
        "A guarded INSERT of 1,000,000 rows on 100,000 keys",
        cases.guard_many_keys,
        [Comparison(cases.empty_trigger, 2.0, by_time=True)],
    ),
    "page": Load(
        "The console's page, with 1,000,000 keys in another set",
        console.page_beside_a_million,
        [Comparison(console.page, 0.9)],
    ),
}

LOADS = RECORDED | {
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
    "shortcut": Load(
        "`rl_allow` on 32 rows a statement, of one plain rule",
        rule_sets.rows_plain,
        [Comparison(rule_sets.rows_in_full, 1.1)],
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
}
