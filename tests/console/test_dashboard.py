"""What the dashboard shows is true, whatever the rules, the keys and the network do."""

import json
import re
from datetime import timedelta

from playwright.sync_api import Page, Route, expect

from harness import Conn, Database
from harness.console import console_on, operator_url
from harness.page import choose_set, press
from harness.rules import quota_rule


def deny(conn: Conn, rule_set: str, *ids: object) -> None:
    for id_ in ids:
        assert not conn.allow(rule_set, {"id": id_}, cost=1000)


def test_a_block_shows_its_end_and_whether_it_is_enforced(
    live_db: Database, live: Conn, page: Page
):
    names = ["enforced", "shadow", "off", "included"]
    live.define("base", [quota_rule(5, "included")])
    live.define("api", [*(quota_rule(5, name) for name in names[:3]), {"include": "base"}])
    for name in names:
        live.one("""SELECT rl_block('api', '{"id": 1}', '49 hours', %s)""", name)
    live.execute("UPDATE rate_limit.rules SET mode = name WHERE name IN ('shadow', 'off')")
    live.execute("UPDATE rate_limit.rules SET mode = 'shadow' WHERE include = 'base'")
    end = live.one("SELECT blocked_until FROM rate_limit.usage WHERE rule = 'enforced'")
    assert end - live.one("SELECT now()") > timedelta(hours=48)
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.locator("#keys .rule")).to_have_text(["enforced", "included", "shadow"])
        blocked = f"Blocked until {end.day} {end:%b %Y, %H:%M:%S} UTC"
        would = re.compile("Would block until")
        expect(page.locator("#keys .quota")).to_have_text([blocked, would, would])


def test_the_log_has_denials_through_other_sets(live_db: Database, live: Conn, page: Page):
    live.define("public", [quota_rule(5)])
    live.define("web", [{"include": "public"}])
    live.define("noisy", [quota_rule(5)])
    deny(live, "web", 7)
    live.rows(
        "SELECT rl_allow('noisy', jsonb_build_object('id', n), 9) FROM generate_series(1, 1100) n"
    )
    with console_on(live_db.dsn) as console:
        page.goto(f"{console.url}/#set=public")
        expect(page.locator("#log :is(.key, .rule)")).to_have_text(["user:7", "user via web"])


def test_no_set_shows_the_rows_of_another(live_db: Database, live: Conn, page: Page):
    for name in "ab":
        live.define(name, [quota_rule(5, name)])
        deny(live, name, name)
    rows = page.locator("#log .key:visible")
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(rows).to_have_text(["user:a"])
        press(page, "Freeze")
        choose_set(page, "b")
        expect(rows).to_have_text(["user:b"])

        page.context.set_offline(True)
        choose_set(page, "a")
        expect(page.locator("#status")).to_have_text("Offline")
        expect(rows).to_have_count(0)
        page.context.set_offline(False)
        expect(rows).to_have_text(["user:a"])


def test_a_missing_set_is_not_replaced_by_another(live_db: Database, live: Conn, page: Page):
    for name in ("api", "web"):
        live.define(name, [quota_rule(5)])
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.locator("#tester")).to_be_visible()
        live.one("SELECT rl_drop('api')")
        expect(page.get_by_text("There is no rule set “api”")).to_be_visible()
        page.goto(f"{console.url}/#set=apii")
        expect(page.get_by_text("There is no rule set “apii”")).to_be_visible()
        expect(page.locator("#tester")).to_be_hidden()


def test_the_keys_recover_from_a_stall_with_the_rest(live_db: Database, live: Conn, page: Page):
    live.define("api", [quota_rule(5)])
    held: list[Route] = []
    page.clock.install()
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.locator("#keys")).to_contain_text("No key")
        with page.expect_request("**/api/keys?*"):
            page.route("**/api/keys?*", lambda route: held.append(route), times=1)
        page.clock.fast_forward(16_000)
        held[0].fulfill(status=503, json={"error": "the database is unreachable"})
        live.consume("api", {"id": 1})
        expect(page.locator("#keys .key")).to_have_text(["user:1"])


def test_enter_opens_the_rule_set_whose_name_was_typed(live_db: Database, live: Conn, page: Page):
    for name in ("admin-api", "api", "api-2"):
        live.define(name, [quota_rule(5, name)])
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        page.locator("#set-button").click()
        page.keyboard.type("api\n")
        expect(page.locator("#rules .name")).to_have_text(["api"])


def test_many_sets_and_rules_are_searchable_on_a_phone(live_db: Database, live: Conn, page: Page):
    for n in range(60):
        live.define(f"set{n}", [quota_rule(5, f"rule{r}") for r in range(100 if n == 42 else 1)])
    page.set_viewport_size({"width": 360, "height": 640})
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.locator("#chart")).to_be_in_viewport(ratio=1)
        page.locator("#set-button").click()
        page.keyboard.type("t42\n")
        expect(page.locator("#rules .name")).to_have_count(100)
        page.get_by_label("Search rules", exact=True).fill("rule77")
        expect(page.locator("#rules .name")).to_have_text(["rule77"])
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_example_makes_rules_apply_and_follows_edits(live_db: Database, live: Conn, page: Page):
    conditions = [
        '$.method == "POST" && $.user.id != null',
        r'$.path like_regex "^/v[0-9]+/(export|report)\\.csv$"',
        'exists($.headers."x-api-key") && !($.role == "admin")',
        '$.size > 1000 || $.agent starts with "curl"',
    ]
    rules = [quota_rule(5, f"r{n}", "{user.id}", when=when) for n, when in enumerate(conditions)]
    policy = {"algorithm": "sliding_window", "limit": "$.jwt.limit", "window": "$.jwt.window"}
    key = '{jwt."https://example.org/org"}:{hops[0].ip|ip}'
    live.define(
        "api", [*rules, {"name": "jwt", "key": key, "policy": policy, "cost": "$.tokens * 2"}]
    )
    context, verdicts = page.locator("#context"), page.locator(".explanation .badge")
    with console_on(operator_url(live_db, "api")) as console:
        page.goto(console.url)
        press(page, "Explain")
        expect(verdicts).to_have_text(["Allows"] * 5)

        live.define("api", [quota_rule(0, when='$.plan == "pro"')])
        expect(context).to_have_value(re.compile('"plan": "pro"'))
        press(page, "Explain")
        expect(verdicts).to_have_text(["Denies"])
        context.fill(json.dumps({"plan": "free"}))
        press(page, "Explain")
        expect(verdicts).to_have_text(["Skips"])
        press(page, "Example")
        expect(context).to_have_value(re.compile('"plan": "pro"'))
    assert live.rows("SELECT * FROM rate_limit.usage") == []


def test_burst_survives_a_double_click_and_keeps_the_focus(
    live_db: Database, live: Conn, page: Page
):
    live.define("api", [quota_rule(30)])
    burst, outcome = page.get_by_role("button", name="Burst"), page.locator("#outcome")
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        burst.dblclick()
        expect(outcome).to_contain_text("20 of 20 sent: 20 allowed")
        burst.press("Enter")
        expect(outcome).to_contain_text("20 of 20 sent: 10 allowed")
        expect(burst).to_be_focused()


def test_a_role_that_may_not_observe_is_told_what_to_grant(
    live_db: Database, live: Conn, page: Page
):
    live.define("api", [quota_rule(5)])
    live.execute('CREATE ROLE "Help desk" LOGIN')
    with console_on(live_db.url("Help%20desk")) as console:
        page.goto(console.url)
        expect(page.locator("#status")).to_have_text("No access")
        live.execute(page.locator("#observe-grant").inner_text())
        expect(page.locator("#rules .name")).to_have_text(["user"])


def test_rules_show_descriptions_skips_errors_and_unseen_paths(
    live_db: Database, live: Conn, page: Page
):
    typo = quota_rule(5, "pro", when='$.plna == "pro"', description="For paying users")
    live.define("api", [typo, quota_rule(5, key="{absent}", mode="shadow")])
    live.consume("api", {"id": 1, "plan": "pro"})
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        remarks = page.locator("#rules p")
        expect(remarks).to_have_text(["For paying users", re.compile("No call has had .*plna")])
        expect(page.locator("#rules [data-label=Skipped]")).to_have_text(["1", "0"])
        expect(page.locator("#rules [data-label=Errors]")).to_have_text(["0", "1"])
        expect(page.locator("#health")).to_be_hidden()


def test_the_page_and_the_metrics_say_when_saving_is_behind(
    live_db: Database, live: Conn, page: Page
):
    live.execute("CREATE UNIQUE INDEX ON rate_limit.logged_counters (rule)")
    live.define("api", [quota_rule(5, counts="attempts")])
    for id_ in (1, 2):
        live.consume("api", {"id": id_})
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.locator("#health")).to_contain_text(re.compile("is behind.*Last error: "))
        assert "rate_limit_worker_error 1" in console.request("/metrics").text
