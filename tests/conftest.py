"""pytest's options, and the modules of the harness that define fixtures."""

import signal

import pytest

from harness import MAJOR

pytest_plugins = [
    "harness.fixtures",
    "harness.hosted",
    "harness.packages",
    "harness.page",
    "harness.replication",
]


def pytest_configure() -> None:
    # Treated like Ctrl-C, a termination still runs the teardown that stops the servers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--from-clone", action="store_true", help="also build from a git clone of HEAD"
    )


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.getoption("--from-clone"):
        items[:] = [item for item in items if not item.get_closest_marker("from_clone")]


def pytest_report_header() -> str:
    return f"PostgreSQL {MAJOR}"
