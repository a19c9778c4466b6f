"""In this folder clocks start frozen at T0, unless a test asks for `live`."""

from collections.abc import Iterator

import pytest

from harness import Conn, Database, Server


@pytest.fixture
def db(db: Database) -> Database:
    return db.freeze()


@pytest.fixture
def live(empty_db: Database) -> Conn:
    """A connection to a fresh database that runs on the real clock."""
    conn = empty_db.connect()
    conn.execute("CREATE EXTENSION rate_limit")
    return conn


@pytest.fixture(scope="session")
def reused_db(shared_server: Server) -> Database:
    return shared_server.create_database().freeze()


@pytest.fixture
def solo(reused_db: Database) -> Iterator[Conn]:
    """A cheaper `conn` for tests that create only rule sets, which are dropped afterwards."""
    with reused_db.connect() as conn:
        yield conn
    with reused_db.connect() as conn:
        conn.execute("DELETE FROM rate_limit.rules WHERE include IS NOT NULL")
        conn.execute("SELECT rl_drop(rule_set) FROM rate_limit.rules GROUP BY rule_set")
