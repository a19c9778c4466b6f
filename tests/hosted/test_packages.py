"""Both packages, pointed at the hosted database."""

import re
import sys

import limits
import pytest

from harness import ROOT, Conn
from harness.hosted import Hosted, borrow_tests
from harness.packages import load_client_rules, python_site
from harness.rules import quota, rule

sys.path.insert(0, str(python_site()))

from clients import test_node, test_python, test_python_reservations
from pg_rate_limit import STORES_SQL, RateLimiter
from pg_rate_limit.limits import PostgresStorage

PYTHON_TESTS = borrow_tests(test_python, test_python_reservations)
globals().update(
    {
        name: PYTHON_TESTS[name]
        for name in [
            "test_takes_floats_uuids_and_plain_objects",
            "test_threads_share_a_limiter_through_pgbouncer",
            "test_a_bad_call_fails_alone_and_is_never_allowed",
            "test_a_future_slot_is_booked_only_when_asked_for",
            "test_only_the_callers_transaction_gives_a_charge_back",
            "test_peek_charge_usage_and_reset",
            "test_only_settling_or_cancelling_changes_the_estimate",
            "test_settling_by_context",
            "test_a_late_settlement_corrects_the_amount",
        ]
    },
    client_conn=test_python.client_conn,
    limiter=test_python.limiter,
    reserver=test_python_reservations.reserver,
)


def test_the_manual_grants_all_that_an_application_needs(hosted: Hosted, owner: Conn) -> None:
    [grant] = re.findall(r"GRANT EXECUTE[^;]*", (ROOT / "docs/hosted.md").read_text())
    owner.execute(grant.replace("TO app", "TO authenticator"))
    owner.define("r", [rule(quota(9), key="{user}")])
    app, ann = hosted.connect("authenticator"), {"user": "ann"}
    with RateLimiter(hosted.url("authenticator"), timeout=20) as limiter:
        limiter.enforce("r", ann)
        limiter.charge("r", ann, cost=2)
        with app.transaction(force_rollback=True):
            limiter.enforce("r", ann, transaction=app)
        with limiter.reserve("r", ann, cost=4) as reservation:
            reservation.extend()
            reservation.settle(cost=1)
        limiter.reserve("r", ann).cancel()
        assert limiter.peek("r", ann).remaining == 5
        assert len(limiter.usage("r", ann)) == 1


@pytest.mark.parametrize("strategy", limits.strategies.STRATEGIES)
def test_the_storage_for_limits(hosted: Hosted, owner: Conn, strategy: str) -> None:
    with hosted.limiter.connect() as admin:
        admin.execute(f"ALTER DATABASE {hosted.limiter.name} RESET rate_limit.now")
    owner.execute(STORES_SQL)
    limiter = limits.strategies.STRATEGIES[strategy](PostgresStorage(hosted.dsn, timeout=20))
    item = limits.parse("2/day")
    assert [limiter.hit(item, "ann") for _ in range(3)] == [True, True, False]
    limiter.clear(item, "ann")
    assert limiter.hit(item, "ann")


def test_the_node_limiter(hosted: Hosted) -> None:
    # One test lowers this setting, so that a call can nest too deeply. The limiter's counts.
    hosted.connect("postgres").execute("GRANT SET ON PARAMETER max_stack_depth TO owner")
    hosted.limiter.connect().execute(
        f"ALTER DATABASE {hosted.limiter.name} SET max_stack_depth = '150kB'"
    )
    test_node.run_suite("newest", "limiter", test_node.environment(load_client_rules(hosted)))


def test_node_reservations(hosted: Hosted) -> None:
    with hosted.limiter.connect() as admin:
        admin.execute(f"ALTER DATABASE {hosted.limiter.name} RESET rate_limit.now")
    test_node.run_suite("newest", "reservation", test_node.environment(load_client_rules(hosted)))
