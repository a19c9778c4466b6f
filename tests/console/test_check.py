"""The console's /check and /metrics."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection, HTTPResponse

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import Conn, Database, NewServer, raises
from harness.console import console_on, operator_url
from harness.rules import per_minute, per_user, shared

FORWARDED = {
    "X-Forwarded-For": "junk, 198.51.100.1, 203.0.113.9",
    "X-Forwarded-Method": "DELETE",
    "X-Forwarded-Uri": "/orders/7?force=1",
    "X-Real-IP": "192.0.2.5",
}


def test_check_answers_200_then_429_with_the_headers_of_rl_headers(db: Database, conn: Conn):
    conn.define("api", [shared(2)])
    conn.define("twin", [shared(2)])
    with console_on(operator_url(db, "api")) as console:
        for status in (200, 200, 429):
            reply, decision = console.request("/check/api"), conn.consume("twin")
            expected = conn.one("SELECT rl_headers(%s)", decision)
            assert reply.status == status
            assert {name: reply.headers[name] for name in expected} == expected
            assert reply.json == {key: decision[key] for key in decision if key != "rules"}
    assert reply.headers["Retry-After"] == "60"


def test_two_consoles_deny_exactly_one_of_1001(db: Database, conn: Conn):
    policy = {"algorithm": "sliding_window", "limit": 1000, "window": 20}
    conn.define("api", [{"name": "ip", "key": "{ip|ip}", "policy": policy}])
    with console_on(db.dsn) as a, console_on(db.dsn) as b, ThreadPoolExecutor(100) as pool:
        replies = pool.map(lambda n: (a, b)[n % 2].request("/check/api"), range(1001))
        assert Counter(reply.status for reply in replies) == {200: 1000, 429: 1}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ["127.0.0.1", "POST", "/check/api"]),
        (["--trusted-proxies=1"], ["203.0.113.9", "DELETE", "/orders/7"]),
        (["--trusted-proxies=2"], ["198.51.100.1", "DELETE", "/orders/7"]),
        (["--trusted-proxies=1", "--ip-header=X-Real-IP"], ["192.0.2.5", "DELETE", "/orders/7"]),
    ],
)
def test_forwarded_headers_are_believed_only_when_configured(
    db: Database, conn: Conn, options: list[str], expected: list[str]
):
    parts = ["ip", "method", "path", "headers.x-api-key"]
    conn.define("api", [per_minute(5, f"{{{part}}}", str(n)) for n, part in enumerate(parts)])
    with console_on(db.dsn, *options) as console:
        headers = {**FORWARDED, "X-Api-Key": "k1"}
        assert console.request("/check/api?cost=0", headers, method="POST").status == 200
    keys = conn.rows("SELECT key, used FROM rate_limit.usage ORDER BY rule")
    assert keys == [(key, 1) for key in [*expected, "k1"]]


def test_with_too_few_forwarded_entries_there_is_no_address(db: Database, conn: Conn):
    conn.define("api", [per_minute(5, "{ip}", "user")])
    with console_on(db.dsn, "--trusted-proxies=2") as console:
        for headers in ({}, {"X-Forwarded-For": "203.0.113.9"}):
            reply = console.request("/check/api", headers)
            assert (reply.status, reply.json["code"]) == (400, "22023")
    assert conn.rows("SELECT key FROM rate_limit.usage") == []


def test_the_path_that_envoy_appends_is_the_path(db: Database, conn: Conn):
    conn.define("a/b", [per_minute(9, "{method} {path}", "user")])
    paths = ["/orders/1?x=1", "/x/..//%6frders/1", "/", "/%00%ff"]
    with console_on(db.dsn, "--trusted-proxies=1") as console:
        for path in paths:
            assert console.request(f"/check/a%2Fb{path}", FORWARDED, method="PUT").status == 200
    usage = dict(conn.rows("SELECT key, used FROM rate_limit.usage"))
    assert usage == {"PUT /orders/1": 2, "PUT /": 1, "PUT /\ufffd\ufffd": 1}


def test_waiting_requests_share_a_batch_and_each_gets_its_own_answer(new_server: NewServer):
    server = new_server({"log_statement": "all", "log_parameter_max_length": 0})
    db = server.create_database().freeze()
    conn = db.connect()
    for limit in range(20):
        conn.define(f"s{limit}", [shared(limit)])
    paths = [f"/check/{name}" for name in [*(f"s{n}" for n in range(20)), "missing"]]

    with console_on(db.dsn, "--pool-size=1") as console, ExitStack() as stack:

        def ask_together(paths: list[str]) -> list[HTTPResponse]:
            """While the console's one connection is stopped."""
            assert console.request("/check/s0").status == 429
            pid = conn.one("SELECT pid FROM pg_stat_activity WHERE query ~ '^SELECT rl_batch'")
            clients = [HTTPConnection("127.0.0.1", console.port) for _ in paths]
            os.kill(pid, signal.SIGSTOP)
            try:
                for client, path in zip(clients, paths, strict=True):
                    stack.enter_context(closing(client)).request("GET", path)
                assert console.request("/icon.svg").status == 200
            finally:
                os.kill(pid, signal.SIGCONT)
            return [client.getresponse() for client in clients]

        replies = ask_together(paths)
        assert [reply.status for reply in replies] == [429, *[200] * 19, 404]
        assert [reply.headers["X-RateLimit-Limit"] for reply in replies[:20]] == [
            str(limit) for limit in range(20)
        ]
        assert server.log.count("rl_batch_text(") < len(paths) / 2

        # No text in the database can hold a NUL.
        replies = ask_together(["/check/s19"] * 4 + ["/check/a%00"] + ["/check/s19"] * 4)
        assert [reply.status for reply in replies] == [200] * 4 + [400] + [200] * 4
    assert conn.one("SELECT used FROM rate_limit.usage WHERE rule_set = 's19'") == 9


def test_text_beyond_ascii_arrives_whole(db: Database, conn: Conn):
    conn.define("api", [per_minute(9, "{path}", "user")])
    with console_on(db.dsn) as console:
        assert console.request("/check/api/%C3%A9%F0%9F%98%80%22").status == 200
    assert conn.one("SELECT key FROM rate_limit.usage") == '/é😀"'


def test_a_shaper_lets_nothing_through_ahead_of_its_slot(db: Database, conn: Conn):
    policy = {"algorithm": "shaping_leaky_bucket", "leak_rate": 1, "per": 30}
    conn.define("api", [{"name": "pace", "key": "all", "policy": policy}])
    with console_on(db.dsn) as console:
        replies = [console.request("/check/api") for _ in range(3)]
    answers = [(reply.status, reply.headers["Retry-After"]) for reply in replies]
    assert answers == [(200, None), (429, "30"), (429, "30")]


def test_failures_are_neither_200_nor_429(db: Database, conn: Conn):
    conn.define("by user", [per_user(5)])
    conn.define("private", [shared(5)])
    with console_on(db.dsn) as admin, console_on(operator_url(db)) as operator:
        replies = [
            admin.request("/check/missing"),
            admin.request("/check/x';SELECT%201--"),
            admin.request("/check/by%20user"),
            admin.request("/check/a%00b"),
            operator.request("/check/private"),
        ]
    assert [(reply.status, reply.json["code"]) for reply in replies] == [
        (404, "42704"),
        (404, "42704"),
        (400, "22023"),
        (400, "22023"),
        (403, "42501"),
    ]


def test_metrics_parse_and_match_the_views(db: Database, conn: Conn):
    awkward = 'a "set"\\'
    needs = per_minute(1, "{absent}", "needs", when="$.id == 2")
    conn.define(awkward, [needs, shared(3), per_user(1, mode="shadow")])
    with raises("22023"):
        conn.consume(awkward, {"id": 2})
    for _ in range(4):
        conn.consume(awkward, {"id": 1})
    with console_on(operator_url(db)) as console:
        reply = console.request("/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    samples = [s for family in text_string_to_metric_families(reply.text) for s in family.samples]
    values = {(s.name, s.labels.get("rule_set"), s.labels.get("rule")): s.value for s in samples}
    assert values["rate_limit_allowed_total", awkward, "global"] == 3
    assert values["rate_limit_denied_total", awkward, "global"] == 1
    shadow_denied = conn.one("SELECT shadow_denied FROM rate_limit.stats WHERE rule = 'user'")
    assert values["rate_limit_shadow_denied_total", awkward, "user"] == shadow_denied > 0
    calls = [f"rate_limit_calls_{name}_total" for name in ("allowed", "denied", "errors")]
    assert [values[name, awkward, None] for name in calls] == [3, 1, 1]
    assert values["rate_limit_errors_total", awkward, "needs"] == 1
    assert values["rate_limit_skipped_total", awkward, "needs"] == 4
    assert values["rate_limit_journal_rows", None, None] == 0
    assert values["rate_limit_worker_error", None, None] == 0
    assert values["rate_limit_memory_used_bytes", None, None] > 0


def test_watching_charges_nothing_and_is_never_limited(db: Database, conn: Conn):
    conn.define("api", [shared(1)])
    paths = ["/", "/metrics", "/api/overview", "/api/keys?rule_set=api"]
    with console_on(db.dsn) as console:
        assert [console.request("/check/api").status for _ in range(2)] == [200, 429]
        assert {console.request(path).status for path in paths * 10} == {200}
    assert conn.rows("SELECT allowed, denied FROM rate_limit.stats") == [(1, 1)]


def test_a_body_that_is_left_unread_closes_the_connection_openly(db: Database, conn: Conn):
    conn.define("api", [shared(2)])
    with console_on(operator_url(db, "api")) as console:
        reply = console.request(
            "/check/api", {"Content-Length": "1000000"}, method="POST", body="x"
        )
    assert (reply.status, reply.headers["Connection"]) == (200, "close")
