"""The Python middleware in real applications, over HTTP, at both ends of each range of versions."""

import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection
from typing import Any
from uuid import uuid4

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from harness import Conn, Server, eventually, in_parallel
from harness.http import Reply, fetch
from harness.packages import PYTHON_ENDS
from harness.python_apps import load_python_rules, python_app

DJANGO = ["django-wsgi", "django-gevent", "django-asgi"]


@dataclass
class Caller:
    """A user of an application, whom no other test knows."""

    framework: str
    url: str
    conn: Conn
    user: str = field(default_factory=lambda: uuid4().hex)
    #: Under the limit that covers the whole application.
    limit: int = 1000

    @property
    def headers(self) -> dict[str, str]:
        return {"X-User": self.user, "X-Limit": str(self.limit)}

    def get(self, path: str) -> Reply:
        return fetch(self.url, "GET", path, headers=self.headers)

    def statuses(self, path: str, count: int) -> list[int]:
        return [self.get(path).status for _ in range(count)]

    def used(self, rule_set: str) -> Any:
        return self.conn.one("SELECT used FROM rl_usage(%s, %s)", rule_set, {"user": self.user})


@pytest.fixture(scope="module")
def _apps_conn(shared_server: Server) -> Iterator[Conn]:
    """On the real clock. The applications log in as a role with plain grants."""
    db = load_python_rules(shared_server.create_database())
    conn = db.connect()
    conn.execute("CREATE ROLE python_app LOGIN")
    conn.execute("SELECT rl_grant(rule_set, 'python_app') FROM rate_limit.rules GROUP BY rule_set")
    # A window of the clock could end in the middle of a test.
    conn.execute("""UPDATE rate_limit.rules SET policy = policy || '{"start": "first_call"}'
                    WHERE rule_set = 'once'""")
    yield conn
    db.drop()
    with shared_server.database("postgres").connect() as admin:
        admin.execute("DROP ROLE python_app")


@pytest.fixture(
    scope="module",
    params=[(framework, end) for framework in ["fastapi", *DJANGO] for end in PYTHON_ENDS],
    ids="-".join,
)
def _running_app(request: pytest.FixtureRequest, _apps_conn: Conn) -> Iterator[tuple[str, str]]:
    (framework, end), info = request.param, _apps_conn.info
    dsn = f"postgresql://python_app@127.0.0.1:{info.port}/{info.dbname}"
    with python_app(end, "app.py", framework, dsn, "app") as url:
        yield framework, url


@pytest.fixture
def caller(_running_app: tuple[str, str], _apps_conn: Conn) -> Caller:
    return Caller(*_running_app, _apps_conn)


def test_a_skipped_request_costs_nothing_and_is_never_denied(caller: Caller) -> None:
    caller.limit = 1
    assert [caller.get(path).status for path in ("/health", "/", "/")] == [200, 200, 429]
    health = caller.get("/health")
    assert (health.status, health.headers["RateLimit"]) == (200, None)


def test_the_default_context_has_the_address_method_and_path(caller: Caller) -> None:
    caller.get(f"/default/%61%00{caller.user}?query")
    path = f"/default/a\N{REPLACEMENT CHARACTER}{caller.user}"
    context = {"ip": "127.0.0.1", "method": "GET", "path": path}
    assert caller.conn.peek("default", context)["remaining"] == 8


def test_two_limiters_list_both_and_lead_with_the_tighter(caller: Caller) -> None:
    caller.limit = 2
    first, second, denied = (caller.get("/route") for _ in range(3))
    assert [reply.headers["X-RateLimit-Remaining"] for reply in (first, second)] == ["1", "0"]
    assert first.headers.get_all("X-RateLimit-Limit") == ["2"]
    assert first.headers.get_all("RateLimit") == ['"app";r=1, "route";r=99']
    assert (first.text, denied.status) == ("99", 429)

    caller.limit = 1000
    _, denied = (caller.get("/once") for _ in range(2))
    assert (denied.status, denied.json["failed_rule"]) == (429, "once")
    assert denied.headers.get_all("RateLimit-Policy") == ['"app";q=1000, "once";q=1;w=60']
    assert denied.headers.get_all("X-RateLimit-Limit") == ["1"]


def test_on_denied_makes_the_response(caller: Caller) -> None:
    allowed, denied = (caller.get("/custom/") for _ in range(2))
    assert (allowed.status, denied.status, denied.text) == (200, 418, "not now: once")
    assert 0 < int(denied.headers["Retry-After"]) <= 60


def test_count_if_gives_three_guesses_and_charges_nothing_for_right_ones(caller: Caller) -> None:
    assert caller.statuses("/login/right", 5) == [200] * 5
    assert caller.used("three") == 0
    guesses = in_parallel(12, lambda _: caller.get("/login/wrong").status)
    assert Counter(guesses) == {401: 3, 429: 9}
    assert caller.get("/login/right").status == 429


def test_count_if_counts_a_handler_that_raises(caller: Caller) -> None:
    assert caller.statuses("/login/fail", 4) == [500, 500, 500, 429]


def test_a_check_that_throws_inside_reserve_is_limited(caller: Caller) -> None:
    assert caller.statuses("/throw", 4) == [401, 401, 401, 429]


def test_a_stream_settles_after_its_block_has_ended(caller: Caller) -> None:
    assert caller.get("/late").text == "status: settled"
    assert caller.used("tokens") == 1000


def test_a_job_keeps_its_slot_beyond_its_ttl(caller: Caller) -> None:
    with ThreadPoolExecutor() as pool:
        job = pool.submit(caller.get, "/job")
        try:
            eventually(lambda: caller.used("slot") == 1)
            time.sleep(1.2)
            assert caller.used("slot") == 1
            assert caller.get("/job").status == 429
        finally:
            caller.get("/finish")
        assert job.result().text == "ok"
    assert caller.used("slot") == 0


def test_what_is_particular_to_the_framework(caller: Caller) -> None:
    checks = [in_a_mounted_application, dependencies_alone, a_websocket]
    if caller.framework in DJANGO:
        checks = [a_view_that_queries]
    # Under gevent, Django refuses every query while an async view runs.
    if caller.framework in ("django-wsgi", "django-asgi"):
        checks.append(an_async_view_class)
    # Under ASGI, Django reads all of a plain generator before it sends any.
    if caller.framework != "django-asgi":
        checks.append(a_client_who_leaves_a_stream_pays_the_estimate)
    for check in checks:
        check(Caller(caller.framework, caller.url, caller.conn))


def a_client_who_leaves_a_stream_pays_the_estimate(caller: Caller) -> None:
    with closing(HTTPConnection(caller.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET", "/endless", headers=caller.headers)
        with connection.getresponse() as response:
            assert [response.readline() for _ in range(9)] == [b"chunk\n"] * 9
            assert caller.used("slot") == 1
    eventually(lambda: caller.used("slot") == 0)
    assert caller.used("tokens") == 4000
    assert caller.get("/endless").json["failed_rule"] == "tokens"


def a_view_that_queries(caller: Caller) -> None:
    assert in_parallel(4, lambda _: caller.get("/query").text) == ["ok"] * 4


def an_async_view_class(caller: Caller) -> None:
    assert caller.statuses("/class", 2) == [200, 429]


def in_a_mounted_application(caller: Caller) -> None:
    allowed, denied = (caller.get("/mounted/once") for _ in range(2))
    assert (allowed.status, denied.status, denied.json["failed_rule"]) == (200, 429, "once")
    failed = caller.get("/mounted/fail")
    assert (failed.status, failed.text) == (500, "Internal Server Error")


def dependencies_alone(caller: Caller) -> None:
    allowed, denied = caller.get("/bare/"), caller.get("/reverse/")
    assert allowed.headers.get_all("RateLimit-Policy") == ['"once";q=1;w=60, "route";q=100']
    assert allowed.headers.get_all("X-RateLimit-Remaining") == ["0"]
    assert (denied.status, denied.json["detail"]["failed_rule"]) == (429, "once")
    assert denied.headers.get_all("RateLimit-Policy") == ['"route";q=100, "once";q=1;w=60']
    assert 0 < int(denied.headers["Retry-After"]) <= 60


def a_websocket(caller: Caller) -> None:
    caller.limit = 1
    url = caller.url.replace("http", "ws") + "/socket"
    with connect(url, additional_headers=caller.headers, proxy=None) as socket:
        assert socket.recv() == "ok"
        assert socket.response and socket.response.headers["X-RateLimit-Remaining"] == "0"
    with pytest.raises(InvalidStatus) as denied:
        connect(url, additional_headers=caller.headers, proxy=None)
    response = denied.value.response
    assert (response.status_code, response.headers["RateLimit"]) == (429, '"app";r=0')
