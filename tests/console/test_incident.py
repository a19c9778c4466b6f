"""The chart and the log remember what happened while nobody was looking."""

import re
import time
from typing import Any

from playwright.sync_api import Page, expect

from harness import Conn, Database, NewServer, eventually
from harness.console import Console, console_on, operator_url, wait_for_samples
from harness.page import press
from harness.rules import quota_rule

CALLS = "SELECT count(rl_allow('api', %s)) FROM generate_series(1, %s)"
STRANGERS = (
    "SELECT count(rl_allow('api', jsonb_build_object('id', n), 99)) FROM generate_series(1, %s) n"
)


def bars(console: Console) -> list[dict[str, Any]]:
    question = {"step": 1, "series": {"rule_set": "api"}, "rules": []}
    return console.post("traffic", question).json["bars"]


def test_a_flood_is_followed_from_the_chart_to_the_rule_and_the_customer(
    live_db: Database, live: Conn, page: Page
):
    live.define("api", [quota_rule(1000, "global", "global"), quota_rule(8)])
    live.execute("SET rate_limit.now = '2020-01-01'")
    assert not live.allow("api", {"id": "long ago"}, 9)
    live.execute("RESET rate_limit.now")
    totals = page.locator("#total-allowed, #total-denied")
    with console_on(operator_url(live_db, "api")) as console:
        wait_for_samples(console)
        live.one(CALLS, {"id": 7}, 40)
        eventually(lambda: round(sum(bar["denied"] for bar in bars(console))) == 32)

        page.goto(console.url)
        page.reload()
        expect(totals).to_have_text(["8", "32"])
        expect(page.locator("#share-denied")).to_have_text("80%")
        page.get_by_label("Time range").select_option("24 hours")
        expect(page.locator("#chart-period")).to_have_text(
            "In the last 24 hours, as far as it was seen"
        )
        expect(totals).to_have_text(["8", "32"])
        assert page.locator("#chart .gap").count() >= 143
        expect(page.locator("#log .key")).to_have_text(["user:7", "user:long ago"])

        page.locator("#chart .denied").last.click(force=True)
        expect(page.locator("#chart-period")).to_contain_text("In the 10 min from")
        page.locator("#denying a", has_text="user").click()
        page.reload()
        expect(page.locator("#rule-filter")).to_have_value("user")
        expect(page.locator("#keys .key")).to_have_text(["user:7"])
        expect(page.locator("#log .key")).to_have_text(["user:7"])
        page.locator("#log a").click()
        expect(page.locator("#verdict")).to_contain_text("At the limit of user. 8 of 8 used.")


def test_a_hidden_tab_draws_calls_only_when_they_were_made(
    live_db: Database, live: Conn, page: Page
):
    live.define("api", [quota_rule(1000)])
    set_hidden = """(value) => {
      Object.defineProperty(document, "hidden", { value, configurable: true });
      document.dispatchEvent(new Event("visibilitychange"));
    }"""
    with console_on(live_db.dsn) as console:
        wait_for_samples(console)
        page.goto(f"{console.url}/#set=api&step=1")
        expect(page.locator("#total-allowed")).to_have_text("0")
        page.evaluate(set_hidden, True)
        live.one(CALLS, {"id": 7}, 100)
        eventually(lambda: round(sum(bar["allowed"] for bar in bars(console))) == 100)
        drawn = [bar["start"] for bar in bars(console) if bar["allowed"]]
        eventually(lambda: bars(console)[-1]["start"] > drawn[-1] + 2)
        page.evaluate(set_hidden, False)
        expect(page.locator("#total-allowed")).to_have_text("100")
        expect(page.locator("#chart .allowed")).to_have_count(len(drawn))


def test_a_restart_of_the_database_is_a_gap_and_erases_nothing(new_server: NewServer):
    server = new_server()
    db = server.create_database()
    db.connect().define("api", [quota_rule(1000)])
    with console_on(db.dsn) as console:
        wait_for_samples(console)
        db.connect().one(CALLS, {"id": 7}, 5)
        eventually(lambda: round(sum(bar["allowed"] for bar in bars(console))) == 5)
        server.stop()
        stopped = int(time.time())
        server.start()
        db.connect().one(CALLS, {"id": 7}, 50)
        wait_for_samples(console, after=stopped)
        assert [bar["gap"] for bar in bars(console) if bar["start"] == stopped] == [True]
        assert round(sum(bar["allowed"] for bar in bars(console) if bar["start"] <= stopped)) == 5


def test_the_log_pages_and_filters(live_db: Database, live: Conn, page: Page):
    live.define("api", [quota_rule(5)])
    live.one("SELECT rl_ban('api', %s)", {"id": 3})
    live.one(STRANGERS, 120)
    keys, position = page.locator("#log .key"), page.locator("#log-position")
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        for button, first, last in [("", 1, 50), ("Older", 51, 100), ("Older", 101, 120)]:
            if button:
                press(page, button)
            expect(position).to_have_text(re.compile(f"^{first}.{last} of 120"))
            expect(keys).to_have_text([f"user:{121 - n}" for n in range(first, last + 1)])
        expect(page.locator("#older")).to_be_disabled()
        press(page, "Newer")
        expect(keys.first).to_have_text("user:70")

        page.get_by_label("Search the log").fill("USER:12")
        expect(keys).to_have_text(["user:120", "user:12"])
        page.get_by_label("Search the log").fill("")
        page.get_by_label("Result shown").select_option("Banned")
        expect(keys).to_have_text(["user:3"])


def test_a_row_has_its_first_and_last_time_with_date_and_zone(db: Database, conn: Conn, page: Page):
    conn.define("api", [quota_rule(0)])
    conn.one(CALLS, {"id": 7}, 2920)
    conn.at(600)
    conn.one(CALLS, {"id": 7}, 1)
    first, last = conn.rows("SELECT at - interval '10 min', at FROM rate_limit.events")[0]
    with console_on(db.dsn) as console:
        page.goto(console.url)
        times = [f"{at.day} {at:%b %Y, %H:%M:%S} UTC" for at in (first, last)]
        expect(page.locator("#log .time")).to_have_text(times)
        expect(page.locator("#log .result")).to_contain_text("2,921")


def test_rows_hold_still_under_the_pointer(live_db: Database, live: Conn, page: Page):
    live.define("api", [quota_rule(5)])
    assert not live.allow("api", {"id": "aimed at"}, 99)
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        page.locator("#log a").hover()
        live.one(STRANGERS, 20)
        for id_ in range(10):
            live.consume("api", {"id": id_})
        for _ in range(3):
            page.wait_for_event("response", lambda response: response.url.endswith("/events"))
        expect(page.locator(".log").get_by_text("Held still")).to_be_visible()
        page.mouse.down()
        page.mouse.up()
        expect(page.locator("#customer-name")).to_have_text("user:aimed at")


def test_of_many_keys_at_their_limit_the_most_denied_is_first(db: Database, conn: Conn):
    conn.define("api", [quota_rule(1)])
    conn.execute("SET rate_limit.log_events = none")
    for id_, calls in [*((n, 2) for n in range(25)), ("y", 5), ("z", 50)]:
        conn.one(CALLS, {"id": id_}, calls)
    with console_on(db.dsn) as console:
        keys = console.request("/api/keys?rule_set=api").json["keys"]
    assert [(it["key"], it["denied"]) for it in keys[:3]] == [
        ("user:z", 49),
        ("user:y", 4),
        ("user:0", 1),
    ]
