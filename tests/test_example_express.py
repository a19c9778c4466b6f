"""examples/express, over HTTP."""

from collections.abc import Iterator

import pytest

from harness import Database, in_parallel
from support.examples import environment, fetch, load, serving


@pytest.fixture
def url(empty_db: Database) -> Iterator[str]:
    load(empty_db, "express/rules.sql")
    empty_db.freeze()
    empty_db.connect().execute("CREATE ROLE web LOGIN; SELECT rl_grant('web', 'web')")
    env = environment(empty_db, "web") | {"PORT": "0", "NODE_ENV": "production"}
    with serving(["node", "express/server.js"], env) as address:
        yield address


def test_sends_headers_then_429(url: str) -> None:
    write = fetch(url, "POST", "/messages")
    assert (write.status, write.headers["RateLimit"]) == (201, '"ip";r=5;t=60')

    reads = in_parallel(12, lambda _: fetch(url, "GET", "/messages").status)
    assert sorted(reads) == [200] * 5 + [429] * 7

    refused = fetch(url, "GET", "/messages", headers={"X-Forwarded-For": "198.51.100.1"})
    assert (refused.status, refused.headers["Retry-After"]) == (429, "60")
    assert refused.headers["RateLimit-Policy"] == '"ip";q=10;w=60'
    assert refused.json == {
        "message": "rate limit exceeded",
        "failed_rule": "ip",
        "retry_after": 60,
    }


def test_failure_is_neither_served_nor_429(empty_db: Database, url: str) -> None:
    empty_db.connect().one("SELECT rl_revoke('web', 'web')")
    assert fetch(url, "GET", "/messages").status == 500
