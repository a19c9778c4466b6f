"""The tests in this folder share a database, since making one takes longer than most of them."""

from collections.abc import Iterator

import pytest

from harness import Conn, Database, Server


@pytest.fixture(scope="session")
def budgets_db(shared_server: Server) -> Database:
    return shared_server.create_database()


@pytest.fixture
def db(budgets_db: Database) -> Iterator[Database]:
    """Rule sets are dropped afterwards, and their counters with them."""
    yield budgets_db
    budgets_db.close()
    budgets_db.connect().execute("SELECT rl_drop(rule_set) FROM rate_limit.rules GROUP BY rule_set")
    budgets_db.close()


@pytest.fixture
def fresh(empty_db: Database) -> Conn:
    """A connection to a database of its own, for a test that makes roles or counts rows."""
    empty_db.connect().execute("CREATE EXTENSION rate_limit")
    return empty_db.connect()
