"""Servers, databases and connections. The clock of `db`, `conn` and `solo` stands at T0."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import pytest

from .client import Conn, Database
from .installation import Installation, scratch_directory
from .server import NewServer, Server


@pytest.fixture(scope="session")
def shared_server() -> Iterator[Server]:
    """One server for the tests that neither stop nor configure it."""
    with Server() as server:
        yield server


@pytest.fixture
def empty_db(shared_server: Server) -> Iterator[Database]:
    """A fresh database on the real clock, without the extension. The test's roles go with it."""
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
    return empty_db.create_extension().freeze()


@pytest.fixture
def conn(db: Database) -> Conn:
    return db.connect()


@pytest.fixture
def live_db(empty_db: Database) -> Database:
    """In place of `db`, for a test that needs the real clock."""
    return empty_db.create_extension()


@pytest.fixture
def live(live_db: Database) -> Conn:
    return live_db.connect()


@pytest.fixture(scope="session")
def _reused_db(shared_server: Server) -> Database:
    return shared_server.create_database().freeze()


@pytest.fixture
def solo_db(_reused_db: Database) -> Iterator[Database]:
    """A cheaper `db`, for a test that makes only rule sets and counts no table's rows.

    Tests have it in turn, and the rule sets of each are dropped afterwards.
    """
    yield _reused_db
    _reused_db.close()
    with _reused_db.connect() as conn:
        conn.execute("DELETE FROM rate_limit.rules WHERE include IS NOT NULL")
        conn.execute("SELECT rl_drop(rule_set) FROM rate_limit.rules GROUP BY rule_set")


@pytest.fixture
def solo(solo_db: Database) -> Conn:
    return solo_db.connect()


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
