"""The dashboard, in headless Chromium."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import Page, expect

from harness import Conn, Database, NewServer
from harness.console import TOKEN, console_on, operator_url
from harness.page import choose_set, press
from harness.rules import per_user, quota_rule, shared

QUOTA = quota_rule(5)


@pytest.mark.parametrize("log_events", ["denied", "all", "none"])
def test_a_burst_shows_allowed_rows_then_denied_ones(
    live_db: Database, live: Conn, page: Page, log_events: str
):
    live.define("api", [QUOTA])
    live.execute(f"ALTER DATABASE {live_db.name} SET rate_limit.log_events = '{log_events}'")
    requested: list[str] = []
    page.on("request", lambda request: requested.append(request.url))
    with console_on(operator_url(live_db, "api")) as console:
        page.goto(console.url)
        press(page, "Single")
        expect(page.locator("#keys .quota")).to_have_text(["4 of 5"])

        page.get_by_label("Calls", exact=True).fill("7")
        press(page, "Burst")
        expect(page.locator("#outcome")).to_contain_text("7 of 7 sent: 4 allowed, 3 denied")
        denials = ["Denied"] * 3 if log_events == "none" else ["3\N{MULTIPLICATION SIGN} Denied"]
        expect(page.locator("#log .result")).to_have_text(denials + ["Allowed"] * 5)
        expect(page.locator("#log .remaining")).to_have_text(["0"] * len(denials) + list("01234"))
        expect(page.locator("#keys .quota")).to_have_text(["0 of 5"])
        expect(page.locator("#rules .number")).to_have_text(["5", "3", "0", "0"])
    assert all(url.startswith(f"{console.url}/") for url in requested)


def test_the_tester_paces_stops_and_reports_errors(live_db: Database, live: Conn, page: Page):
    live.define("api", [QUOTA])
    outcome = page.locator("#outcome")
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        page.locator("#context").fill('{"id": 12345678901234567890}')
        page.get_by_label("Calls", exact=True).fill("2")
        page.get_by_label("Gap").fill("10")
        press(page, "Gradual")
        expect(outcome).to_contain_text("2 of 2 sent")

        page.get_by_label("Gap").fill("60000")
        press(page, "Gradual")
        expect(outcome).to_contain_text("1 of 2 sent")
        press(page, "Stop")

        for context, error in [("{", "json"), ("{}", "user")]:
            page.locator("#context").fill(context)
            press(page, "Single")
            expect(outcome).to_contain_text(error)
            expect(outcome.locator(".badge")).to_have_text("Error")
    usage = live.rows("SELECT key, used FROM rate_limit.usage")
    assert usage == [("user:12345678901234567890", 3)]


def test_the_tester_stops_when_a_key_is_opened(live_db: Database, live: Conn, page: Page):
    live.define("api", [quota_rule(1000)])
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        page.get_by_label("Calls", exact=True).fill("1000")
        press(page, "Gradual")
        page.locator("#keys a").click()
        sent: list[str] = []
        expect(page.locator("#customer-name")).to_have_text("user:test")
        page.on("request", lambda request: sent.append(request.url.rpartition("/")[2]))
        while sent.count("customer") < 6:
            page.wait_for_event("request")
    assert "consume" not in sent


def test_a_burst_takes_the_slots_of_a_concurrency_rule(live_db: Database, live: Conn, page: Page):
    policy = {"algorithm": "concurrency", "limit": 3}
    live.define("api", [{"name": "running", "key": "{id}", "policy": policy}])
    with console_on(operator_url(live_db, "api")) as console:
        page.goto(console.url)
        page.get_by_label("Calls", exact=True).fill("5")
        press(page, "Burst")
        expect(page.locator("#outcome")).to_contain_text("5 of 5 sent: 3 allowed, 2 denied")


def test_rule_sets_appear_with_what_they_include(live_db: Database, live: Conn, page: Page):
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.get_by_text("No rule sets yet")).to_be_visible()

        live.define("public", [{**QUOTA, "name": "global", "key": "global"}])
        loose = {"Algorithm": "tokenBucket", "CAPACITY": 5, "refill-rate": 0.001}
        live.define("web", [{"include": "public"}, {**QUOTA, "policy": loose, "Mode": "SHADOW"}])
        live.consume("web", {"id": 1})
        choose_set(page, "web")
        expect(page.locator("#rules .name")).to_have_text(["globalfrom public", "usershadow"])
        expect(page.locator("#rules .algorithm")).to_have_text(["quota", "token bucket"])
        expect(page.locator("#rules .field")).to_have_text(
            ["limit 5", "capacity 5", "refill rate 0.001"]
        )
        expect(page.locator("#keys .key")).to_have_text(["global", "user:1"])

        page.locator("#rule-filter").select_option("user")
        expect(page.locator("#keys .key")).to_have_text(["user:1"])


def test_names_and_keys_are_shown_as_text(live_db: Database, live: Conn, page: Page):
    markup = "<img src=x><b>&amp;"
    live.define(markup, [{**QUOTA, "name": markup, "key": "{id}"}])
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        page.locator("#context").fill(json.dumps({"id": markup}))
        press(page, "Burst")
        expect(page.locator("#outcome")).to_contain_text(f"by {markup}")
        for place in ("#set-name", "#rules .name", "#keys .key", "#log .key", "#log .rule"):
            expect(page.locator(place).first).to_have_text(markup)
        expect(page.locator("#set-button img, nav img, main img, b")).to_have_count(0)


def test_the_page_asks_for_the_token(live_db: Database, live: Conn, page: Page):
    live.define("api", [per_user(5)])
    with console_on(live_db.dsn, "--token", TOKEN) as console:
        page.goto(console.url)
        page.get_by_label("Token").fill("wrong")
        press(page, "Open")
        expect(page.get_by_role("alert")).to_contain_text("token is missing or wrong")
        expect(page.locator("#dashboard")).to_be_hidden()

        page.get_by_label("Token").fill(f"{TOKEN} ")
        press(page, "Open")
        expect(page.locator("#rules .name")).to_have_text(["user"])


def test_the_page_says_when_the_database_is_unreachable(new_server: NewServer, page: Page):
    server = new_server()
    with console_on(server.create_database().dsn) as console:
        page.goto(console.url)
        expect(page.locator("#status")).to_have_text("Live")
        server.stop()
        expect(page.get_by_role("alert")).to_contain_text("The database is unreachable")
        server.start()
        expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.get_by_role("alert")).to_contain_text("The console does not answer")


def test_another_site_can_neither_read_nor_press(
    live_db: Database, live: Conn, page: Page, tmp_path: Path
):
    live.define("api", [shared(5)])
    files = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with (
        console_on(live_db.dsn, "--allow-actions") as console,
        ThreadingHTTPServer(("127.0.0.1", 0), files) as site,
    ):
        (tmp_path / "index.html").write_text(
            f'<img src="{console.url}/check/api"><iframe src="{console.url}"></iframe>'
        )
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        site.shutdown()
        outcomes = page.evaluate(
            """async (url) => {
              const call = { rule_set: "api", context: "{}", cost: "1", duration: "1h" };
              const body = JSON.stringify(call);
              const headers = { "content-type": "application/json" };
              const attempts = await Promise.allSettled([
                fetch(`${url}/api/overview`),
                fetch(`${url}/api/consume`, { method: "POST", headers, body }),
                fetch(`${url}/api/consume`, { method: "POST", mode: "no-cors", body }),
                fetch(`${url}/api/actions/pause`, { method: "POST", headers, body }),
                fetch(`${url}/api/actions/pause`, { method: "POST", mode: "no-cors", body }),
                fetch(`${url}/check/api`, { mode: "no-cors" }),
              ]);
              return attempts.map(({ status }) => status);
            }""",
            console.url,
        )
        assert outcomes == ["rejected"] * 6
        assert page.frames[1].locator("#tester").count() == 0
        assert console.request("/api/overview?rule_set=api").json["pauses"] == []
    assert live.one("SELECT coalesce(sum(allowed), 0) FROM rate_limit.stats") == 0
