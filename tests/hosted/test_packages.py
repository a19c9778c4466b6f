"""Both packages, pointed at the hosted database."""

import sys

from harness.hosted import Hosted, borrow_tests
from harness.packages import load_client_rules, python_site

sys.path.insert(0, str(python_site()))

from clients import test_node, test_python, test_python_reservations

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
