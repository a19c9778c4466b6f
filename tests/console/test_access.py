"""Who may use the console: the token, other sites, and other host names."""

import pytest

from harness import Conn, Database
from harness.console import CHECK_TOKEN, TOKEN, Console, console_on, refusal_to_start
from harness.rules import per_minute, per_user, shared

PATHS = [
    "/check/api",
    "/metrics",
    "/api/overview",
    "/api/keys?rule_set=api",
    "/api/overrides?rule_set=api",
    "/api/rights?rule_set=api",
]
LOOKUPS = ["events", "customer", "explain", "peek", "whole_key", "replaced", "traffic"]
ACTIONS = [
    "reset",
    "block",
    "unblock",
    "override",
    "exempt",
    "ban",
    "lift",
    "credit",
    "revoke",
    "pause",
    "resume",
]
#: Has what each of them needs.
CALL = {
    **{"rule_set": "api", "context": '{"id": 1}', "cost": "1", "match": '{"id": 1}'},
    **{"step": 1, "series": {"rule_set": "api"}, "rules": []},
}


@pytest.fixture(autouse=True)
def rules(conn: Conn) -> None:
    conn.define("api", [shared(1000), per_user(9, when="exists($.id)")])


def statuses(console: Console, headers: dict[str, str]) -> set[int]:
    """Of everything that reads or charges, and an action."""
    replies = [console.press("api", headers), *(console.request(path, headers) for path in PATHS)]
    replies += [console.post(name, CALL, headers) for name in LOOKUPS]
    replies.append(console.post("actions/resume", CALL, headers))
    assert not any("Access-Control-Allow-Origin" in reply.headers for reply in replies)
    return {reply.status for reply in replies}


def calls_made(conn: Conn) -> int:
    return conn.one("SELECT coalesce(sum(allowed + denied), 0) FROM rate_limit.stats")


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_it_will_not_start_off_loopback_without_a_token(db: Database, address: str):
    assert "needs a token" in refusal_to_start(db.dsn, "--listen", address)


@pytest.mark.parametrize("token", ["", "short", "sixteen with a space"])
def test_it_will_not_start_with_a_weak_token(db: Database, token: str):
    errors = refusal_to_start(db.dsn, "--listen=127.0.0.1:0", RATE_LIMIT_CONSOLE_TOKEN=token)
    assert "at least 16" in errors


def test_a_token_guards_all_data(db: Database, conn: Conn):
    wrong = [
        {},
        {"Authorization": "Bearer"},
        {"Authorization": f"Bearer {TOKEN[:-1]}"},
        {"Authorization": f"Bearer {TOKEN}x"},
        {"X-Console-Token": ""},
        {"Cookie": f"token={TOKEN}"},
    ]
    with console_on(db.dsn, "--allow-actions", RATE_LIMIT_CONSOLE_TOKEN=TOKEN) as console:
        for headers in wrong:
            assert statuses(console, headers) == {401}, headers
        assert calls_made(conn) == 0
        assert statuses(console, {"Authorization": f"Bearer {TOKEN}"}) == {200}
        assert statuses(console, {"X-Console-Token": TOKEN}) == {200}


def test_a_proxy_with_the_token_may_pass_on_its_clients_headers(db: Database, conn: Conn):
    leak = '$.headers."x-console-token" != null'
    conn.define("api", [per_minute(5, "{headers.authorization}", "user"), shared(0, when=leak)])
    headers = {
        "X-Console-Token": TOKEN,
        "Authorization": "Bearer customer",
        "Host": "shop.example",
        "Origin": "https://partner.example",
        "Sec-Fetch-Site": "cross-site",
    }
    with console_on(db.dsn, "--token", TOKEN) as console:
        assert console.request("/check/api", headers).status == 200
        # Sent in this header, the token does not become a key either.
        assert console.request("/check/api", {"Authorization": f"Bearer {TOKEN}"}).status == 400
    assert conn.rows("SELECT key FROM rate_limit.usage") == [("Bearer customer",)]


def test_without_a_token_other_sites_and_host_names_are_refused(db: Database, conn: Conn):
    with console_on(db.dsn, "--allow-actions") as console:
        rebound = f"other.example:{console.port}"
        for headers in [
            {"Origin": "https://other.example"},
            {"Origin": "http://127.0.0.1:1"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "cross-site"},
            {"Sec-Fetch-Site": "same-site"},
            {"Host": rebound, "Origin": f"http://{rebound}", "Sec-Fetch-Site": "same-origin"},
            {"Host": "localhost.other.example"},
            {"Host": "127.0.0.1.other.example"},
        ]:
            assert statuses(console, headers) == {403}, headers
        assert calls_made(conn) == 0
        for host in (f"{name}:{console.port}" for name in ("localhost", "127.0.0.1", "[::1]")):
            own = {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}
            assert statuses(console, own) == {200}, host


def test_a_plain_form_cannot_press_the_buttons(db: Database, conn: Conn):
    with console_on(db.dsn, "--allow-actions") as console:
        for name in ["consume", *(f"actions/{action}" for action in ACTIONS)]:
            assert console.post(name, CALL, {"Content-Type": "text/plain"}).status == 415
            assert console.request(f"/api/{name}?rule_set=api").status == 405
    assert calls_made(conn) == 0


def test_actions_are_off_by_default(db: Database):
    with console_on(db.dsn) as console:
        for action in ACTIONS:
            reply = console.post(f"actions/{action}", {**CALL, "duration": "1 hour"})
            assert reply.status == 403
            assert "--allow-actions" in reply.json["error"]


def test_the_check_token_opens_nothing_else(db: Database, conn: Conn):
    conn.define(
        "api", [shared(9), per_minute(0, "x", "user", when='exists($.headers."x-console-token")')]
    )
    own = {"X-Console-Token": CHECK_TOKEN}
    tokens = {"RATE_LIMIT_CONSOLE_TOKEN": TOKEN, "RATE_LIMIT_CONSOLE_CHECK_TOKEN": CHECK_TOKEN}
    with console_on(db.dsn, "--allow-actions", **tokens) as console:
        assert [path for path in PATHS if console.request(path, own).status != 401] == [
            "/check/api"
        ]
        posts = ["consume", *LOOKUPS, *(f"actions/{action}" for action in ACTIONS)]
        assert {console.post(name, CALL, own).status for name in posts} == {401}
        offers = [own, {"X-Console-Token": TOKEN}, {}]
        assert [console.request("/check/api", it).status for it in offers] == [200, 200, 401]

    with console_on(db.dsn, "--check-token", CHECK_TOKEN) as console:
        proxied = {**own, "Host": "shop.example"}
        assert console.request("/check/api", proxied).status == 200
        assert console.request("/check/api").status == 401
        assert console.request("/metrics", proxied).status == 403
    assert "its own" in refusal_to_start(db.dsn, "--token", TOKEN, "--check-token", TOKEN)
