"""An application's INSERT under logged rules, and the same INSERT with no limiter."""

from dataclasses import replace

from harness import Conn

from .cases import KEYS, NONE_DENIED, USERS, WHOLE_CYCLE, Rule, pick
from .postgres import Pgbench

PLENTY = 10**9


def _rule(name: str, key: str, algorithm: str, **parameters: object) -> Rule:
    return {"name": name, "key": key, "policy": {"algorithm": algorithm, **parameters}}


MONTHLY = _rule("monthly", "{tenant}", "quota", limit=PLENTY, period="1 month")
FOUR_RULES = [
    MONTHLY,
    _rule("daily", "{tenant}", "fixed_window", limit=PLENTY, window="1 day"),
    _rule("hourly", "{tenant}", "sliding_window", limit=1000, window="1 hour"),
    _rule("bucket", "{tenant}", "token_bucket", capacity=1000, per="1 hour"),
]


def _insert(label: str, tenants: int, rules: list[Rule], *clients: int) -> Pgbench:
    """By default it runs for ten seconds, which takes in one of the worker's regular passes."""

    def set_up(conn: Conn) -> None:
        conn.execute("CREATE TABLE orders (id bigserial PRIMARY KEY, tenant int, body text)")
        if rules:
            conn.define("bench", rules)
            conn.execute("""CREATE TRIGGER bench AFTER INSERT ON orders
                            FOR EACH ROW EXECUTE FUNCTION rl_guard('bench')""")

    script = f"{pick(tenants)}INSERT INTO orders (tenant, body) VALUES (:id, 'text');"
    check = NONE_DENIED if rules else "SELECT true"
    return Pgbench(label, script, set_up, check, clients=clients, lead_in=1, stretch=WHOLE_CYCLE)


def _with_standby(case: Pgbench) -> Pgbench:
    return replace(case, label=f"{case.label}, standby", standby=True, sampling=1)


unlimited = _insert("plain INSERT", USERS, [], 4, 32)
unlimited_busy = replace(unlimited, label="plain INSERT, 32 clients", clients=(32,))
one_tenant = _insert("quota, one tenant", 1, [MONTHLY], 4, 32)
many_tenants = _insert("quota, 10,000 tenants", USERS, [MONTHLY], 32)


def _for_long(case: Pgbench) -> Pgbench:
    """Through several folds, so that few records are left unfolded at the end."""
    return replace(case, label=f"{case.label}, for long", stretch=3 * WHOLE_CYCLE)


unlimited_long = _for_long(unlimited_busy)
many_tenants_long = _for_long(many_tenants)

unlimited_standby = _with_standby(replace(unlimited, clients=(32,), stretch=2))
one_tenant_standby = _with_standby(replace(one_tenant, clients=(32,)))
four_rules_standby = _with_standby(_insert("four logged rules", KEYS, FOUR_RULES, 32))
