"""The usual fixtures, so that the tests of the extension run through the relay as they stand."""

from collections.abc import Iterator

import pytest

from harness import Database
from harness.hosted import Hosted, show_tables


@pytest.fixture
def db(hosted: Hosted) -> Database:
    return show_tables(hosted)


@pytest.fixture
def solo_db(reused_hosted: Hosted) -> Iterator[Database]:
    yield reused_hosted
    reused_hosted.close()
    with reused_hosted.limiter.connect() as conn:
        conn.execute("SELECT rl_drop(rule_set) FROM rate_limit.rules GROUP BY rule_set")
