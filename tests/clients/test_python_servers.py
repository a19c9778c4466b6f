"""Python applications keep their limits through a restart of the database, and behind PgBouncer."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Database, NewServer
from harness.http import Reply, fetch
from harness.packages import load_client_rules
from harness.pgbouncer import pgbouncer
from harness.python_apps import python_app


@pytest.mark.parametrize("framework", ["fastapi", "django-wsgi", "django-asgi"])
def test_limits_before_and_after_an_outage(new_server: NewServer, framework: str) -> None:
    db = load_client_rules(new_server().create_database().freeze())
    with python_app("newest", "app.py", framework, db.dsn, "web") as url:

        def get(user: str, path: str = "/") -> Reply:
            return fetch(url, "GET", path, headers={"X-User": user})

        first = get("ann")
        assert (first.status, first.text, first.headers["X-RateLimit-Remaining"]) == (
            200,
            "ok",
            "2",
        )
        assert get("ann", "/fail").status == 500
        assert fetch(url, "GET", "/").status == 500

        db.server.stop()
        down = get("ann")
        assert (down.status, down.json) == (503, {"message": "rate limiter unavailable"})
        db.server.start()

        last, denied = get("ann"), get("ann")
        assert (last.status, last.headers["X-RateLimit-Remaining"]) == (200, "0")
        assert (denied.status, denied.headers["Retry-After"]) == (429, "60")
        assert denied.headers["RateLimit-Policy"] == '"web";q=3;w=60'
        assert denied.json == {
            "message": "rate limit exceeded",
            "failed_rule": "web",
            "retry_after": 60,
        }

        route = [get("bob", "/once") for _ in range(2)]
        assert [reply.status for reply in route] == [200, 429]
        assert route[1].headers.get_all("X-RateLimit-Limit") == ["1"]
        thrown = get("bob", "/reserve")
        assert thrown.status == 429 and thrown.headers["RateLimit-Policy"].endswith('"three";q=3')


@pytest.mark.parametrize("framework", ["fastapi", "django-gevent"])
def test_two_processes_behind_pgbouncer_share_one_limit(
    client_db: Database, framework: str
) -> None:
    with (
        pgbouncer(client_db) as dsn,
        python_app("newest", "app.py", framework, dsn, "thousand") as first,
        python_app("newest", "app.py", framework, dsn, "thousand") as second,
        ThreadPoolExecutor(100) as clients,
    ):
        urls = [(first, second)[n % 2] for n in range(1001)]
        replies = clients.map(lambda url: fetch(url, "GET", "/", headers={"X-User": "ann"}), urls)
        assert Counter(reply.status for reply in replies) == {200: 1000, 429: 1}
