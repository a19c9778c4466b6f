"""Fixtures that every test may use."""

import shutil
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import pytest

from harness import MAJOR, Conn, Database, Installation, NewServer, Server, scratch_directory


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


@pytest.fixture(scope="session")
def shared_server() -> Iterator[Server]:
    """One server for the tests that neither stop nor configure it."""
    with Server() as server:
        yield server


@pytest.fixture
def empty_db(shared_server: Server) -> Iterator[Database]:
    """A fresh database without the extension. Roles that the test creates go with it."""
    list_roles = "SELECT oid::regrole::text FROM pg_roles"
    log_start = len(shared_server.log)
    with shared_server.database("postgres").connect() as admin:
        roles_before = set(admin.rows(list_roles))
        database = shared_server.create_database(extension=False)
        yield database
        log = shared_server.log[log_start:]
        if "terminated by signal" in log:
            shared_server.restart("immediate")
            pytest.fail(f"the server crashed:\n{log}")
        database.drop()
        for (role,) in set(admin.rows(list_roles)) - roles_before:
            admin.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")


@pytest.fixture
def db(empty_db: Database) -> Database:
    """A fresh database with the extension."""
    with empty_db.connect() as conn:
        conn.execute("CREATE EXTENSION rate_limit")
    return empty_db


@pytest.fixture
def conn(db: Database) -> Conn:
    return db.connect()


@pytest.fixture
def scratch() -> Iterator[Path]:
    """Like `tmp_path`, but servers may use it even when the tests run as root."""
    path = scratch_directory()
    yield path
    shutil.rmtree(path)


@pytest.fixture
def new_server() -> Iterator[NewServer]:
    """Starts private servers: `new_server({"fsync": "on"}).create_database()`."""
    with ExitStack() as servers:

        def start(
            settings: Mapping[str, object] | None = None,
            *,
            installation: Installation | None = None,
        ) -> Server:
            return servers.enter_context(Server(settings, installation=installation))

        yield start
