"""Each action changes just what it names, says so beforehand, and reports what happened."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import Page, Route, expect

from harness import Conn, Database, NewServer
from harness.console import console_on, operator_url
from harness.page import act, ask, confirm, find, press
from harness.rules import quota_rule

SEVEN = {"id": 7}
MONTH = {
    **quota_rule(5),
    "policy": {"algorithm": "quota", "limit": 5, "period": "100 years", "keep": "1 year"},
}


@pytest.fixture
def desk(live_db: Database, live: Conn, page: Page) -> Iterator[Page]:
    """The page of user 7, who has used all of a quota of 5, for a role with `manage`."""
    live.define("api", [MONTH])
    live.consume("api", SEVEN, cost=5)
    with console_on(operator_url(live_db, "api", manage=True), "--allow-actions") as console:
        page.goto(f"{console.url}/#set=api&key=user:7")
        yield page


def test_lifting_a_ban_leaves_the_paid_overrides_which_are_all_listed(live: Conn, desk: Page):
    live.one("SELECT rl_override('api', %s, factor => 2, note => 'Paid')", SEVEN)
    live.one("SELECT rl_override('api', %s, to_limit => 50, rule => 'user')", SEVEN)
    live.one("SELECT rl_ban('api', %s, note => 'Fraud')", SEVEN)
    rows = desk.locator("#customer-overrides tr")
    expect(rows.locator(".badge")).to_have_text(["Banned", "Limit 50", re.compile("Limit . 2")])
    expect(desk.locator("#verdict")).to_contain_text(re.compile("Banned until .*Fraud"))
    act(rows.first, "Lift", "Removes “Banned” for calls with id = 7, with no end (Fraud)", "Lifted")
    expect(rows).to_have_count(2)
    assert live.rows("SELECT kind FROM rate_limit.overrides") == [("scale",)] * 2

    dialog = ask(desk, "Override", amount="4")
    expect(dialog.get_by_role("alert")).to_contain_text(
        re.compile(r"replaces “Limit . 2”.*\(Paid\)")
    )
    dialog.locator("[name=value]").fill("8")
    expect(dialog.get_by_role("alert")).to_be_hidden()
    dialog.locator("[name=value]").fill("7")
    confirm(dialog, "It replaced “Limit")
    factors = live.rows("SELECT factor, to_limit FROM rate_limit.overrides ORDER BY 1")
    assert factors == [(4, None), (None, 50)]


def test_a_reset_starts_at_the_rule_that_blocks(live: Conn, desk: Page):
    rules = [quota_rule(9, "month", "{id}"), quota_rule(9, "team", "{team}")]
    live.define("api", [*rules, quota_rule(2, "burst", "{id}", block_for="1 hour")])
    assert [live.allow("api", {"id": 7, "team": 7}) for _ in range(3)] == [True, True, False]
    used = "SELECT rule, used, blocked_until IS NOT NULL FROM rl_key_usage('api', '7')"

    find(desk, "Key", "7")
    act(desk, "Reset", "clears 2 used and the block in burst.", "cleared: 2")
    assert live.rows(used)[:2] == [("month", 2, False), ("team", 2, False)]

    desk.locator("#usage a").first.click()
    expect(desk.locator("#usage strong")).to_have_text(["month", "burst"])
    act(desk, "Block", "Makes month deny 7 for 1 hour.", "Blocked until", rule="month")
    act(desk, "Unblock", "Ends the block of 7 in month. Usage stays", "Unblocked")
    assert live.rows(used)[0] == ("month", 2, False)


def test_an_effect_ends_at_any_time_or_after_any_length(live: Conn, desk: Page):
    friday = {"way": "until", "until": "2100-01-08T18:00"}
    said = "until 8 Jan 2100, 18:00:00 UTC"
    act(desk, "Exempt", said, said, **friday)
    act(desk, "Block", said, "Blocked until 8 Jan 2100, 18:00:0", **friday)
    act(desk, "Ban", "for 10 minutes", "Banned until", length="10", unit="minutes")
    ends = dict(live.rows("SELECT kind, until FROM rate_limit.overrides"))
    assert ends["exempt"] == datetime(2100, 1, 8, 18, tzinfo=UTC)
    assert timedelta(minutes=8) < ends["ban"] - live.one("SELECT now()") <= timedelta(minutes=10)
    act(desk, "Ban", "until 1 Jan 2001", "already passed", way="until", until="2001-01-01T00:00")


def test_any_range_is_banned_and_an_ipv6_client_with_its_network(live: Conn, desk: Page):
    live.define("api", [quota_rule(5, "ip", "{ip|ip}")])
    desk.locator("#back").click()
    # Each part of the page polls by itself, so some might still have the old rules.
    desk.reload()
    expect(desk.locator("#rules .name")).to_have_text(["ip"])
    act(desk, "Ban", "calls with ip = 198.51.100.0/24", "Banned", value="198.51.100.0/24")
    assert live.peek("api", {"ip": "198.51.100.77"})["reason"] == "banned"
    desk.locator("#overrides a").click()
    expect(desk.locator("#verdict")).to_contain_text(re.compile("Banned until.*range of addresses"))

    find(desk, "ip", "198.51.100.9")
    dialog = ask(desk, "Ban")
    expect(dialog.locator("#action-confirm")).to_be_enabled()
    expect(dialog.get_by_role("alert")).to_be_hidden()
    press(desk, "Cancel")

    find(desk, "ip", "2001:DB8:0:1:2:3:4:5")
    act(desk, "Ban", "calls with ip = 2001:db8:0:1::/64", "Banned")
    assert live.peek("api", {"ip": "2001:db8:0:1::9"})["reason"] == "banned"
    find(desk, "Key", "2001:db8:0:2::/64")
    act(desk, "Exempt", "calls with ip = 2001:db8:0:2::/64", "Exempt")


def test_a_credit_whose_answer_is_lost_or_late_says_what_happened(live: Conn, desk: Page):
    credit = "SELECT credit FROM rl_key_usage('api', 'user:7')"

    def lose_answer(route: Route) -> None:
        route.fetch()
        route.abort()

    desk.route("**/actions/credit", lose_answer, times=1)
    dialog = ask(desk, "Credit", amount="100")
    confirm(dialog, "may or may not have been done")
    dialog.locator("[name=amount]").fill("10")
    confirm(dialog, "Nothing was added now: the earlier attempt had credited 100 in user")
    assert live.one(credit) == 100
    press(desk, "Close")

    held: list[Route] = []
    desk.route("**/actions/credit", lambda route: held.append(route), times=1)
    confirm(ask(desk, "Credit", amount="3"), "can no longer be cancelled")
    expect(dialog.get_by_role("button", name="Cancel")).to_be_disabled()
    desk.keyboard.press("Escape")
    desk.keyboard.press("Escape")
    held[0].continue_()
    expect(dialog.get_by_role("status")).to_contain_text("Credited")
    assert live.one(credit) == 103


def test_credits_are_listed_with_their_notes_and_revoked_one_by_one(live: Conn, desk: Page):
    live.one("SELECT rl_credit('api', %s, 20, 'user', 'payment-1', note => 'Bought')", SEVEN)
    terms = {"amount": "500", "note": "Goodwill", "way": "for", "length": "2"}
    act(desk, "Credit", "500 more in user", "Credited, and good until", **terms)
    live.consume("api", SEVEN, 30)
    rows = desk.locator("#credits tr")
    expect(rows.locator(".left")).to_have_text(["470 of 500", "20 of 20"])
    expect(rows.locator("td.note")).to_have_text(["Goodwill", "Bought"])
    act(rows.first, "Revoke", "“Goodwill” in user: 470 of 500", "470 taken back")
    expect(rows.locator(".left")).to_have_text(["20 of 20", "500, ended"])
    assert live.peek("api", SEVEN)["remaining"] == 20


def test_a_misspelt_customer_has_no_calls_seen_and_no_easy_credit(live: Conn, desk: Page):
    find(desk, "id", "77")
    expect(desk.locator("#verdict")).to_contain_text("No calls seen.")
    dialog = ask(desk, "Credit")
    dialog.locator("#action-confirm").click()
    expect(dialog.get_by_role("status")).to_be_hidden()
    dialog.get_by_label("I have checked the spelling").check()
    confirm(dialog, "Credited")
    assert live.one("SELECT credit FROM rl_key_usage('api', 'user:77')") == 100


def test_a_pause_has_a_banner_until_it_is_resumed(live: Conn, desk: Page):
    desk.locator("#back").click()
    act(desk, "Pause", "Every rule of api goes on counting but denies nobody, for 15 min", "Paused")
    expect(desk.locator("#pauses")).to_contain_text("The rule set api is paused")
    expect(desk.locator("#rules .name .badge")).to_have_text("paused")
    assert live.allow("api", SEVEN)
    act(desk, "Pause", "It replaces the pause of all of api", "Paused until", length="5")
    find(desk, "id", "7")
    expect(desk.locator("#verdict")).to_contain_text("Nothing that was checked stops")

    act(desk, "Resume", "Ends the pause of all of api", "Resumed")
    expect(desk.locator("#pauses")).to_be_hidden()
    assert not live.allow("api", SEVEN)


def test_each_action_outlasts_a_restart_of_the_database(new_server: NewServer, page: Page):
    server = new_server()
    db = server.create_database()
    conn = db.connect()
    conn.define("api", [MONTH])
    conn.consume("api", SEVEN, cost=5)
    listed = page.locator("#customer-overrides .badge")

    with console_on(db.dsn, "--allow-actions") as console:
        page.goto(f"{console.url}/#set=api&key=user:7")
        dialog = ask(page, "Reset")
        server.stop()
        confirm(dialog, "The database is unreachable")
        server.start()
        confirm(dialog, "cleared: 1")
        press(page, "Close")
        act(page, "Credit", "Gives 3 more in user to user:7", "Credited", amount="3")
        act(page, "Revoke", "3 of 3", "3 taken back")
        act(page, "Credit", "Gives 3 more in user to user:7", "Credited", amount="3")
        act(page, "Override", "Multiplies by 4 the limit", "Overridden until", amount="4")
        act(page, "Exempt", "Skips every rule of api", "until it is lifted", way="ever")
        act(page, "Block", "Makes user deny user:7", "Blocked until")
        act(page, "Ban", "Denies all calls with id = 7", "Banned until")
        page.locator("#back").click()
        act(page, "Pause", "Every rule of api", "Paused until")

        server.restart()
        page.goto(f"{console.url}/#set=api&key=user:7")
        page.reload()
        expect(listed).to_have_text(["Banned", "Exempt", re.compile("Limit . 4")])
        expect(page.locator("#usage :is(.used, .credit)")).to_have_text(["0", "3"])
        for left in (2, 1):
            act(page.locator("#customer-overrides tr").first, "Lift", "id = 7", "Lifted")
            expect(listed).to_have_count(left)
        act(page, "Unblock", "Ends the block", "Unblocked")
        act(page, "Resume", "Ends the pause", "Resumed")

        server.restart()
        page.reload()
        expect(page.locator("#usage .quota")).to_have_text("23 of 20")
        expect(page.locator("#pauses")).to_be_hidden()


def test_a_refusal_is_shown_and_the_page_says_what_to_grant(live: Conn, desk: Page):
    reset = desk.get_by_role("button", name="Reset")
    expect(reset).to_be_enabled()
    live.one("SELECT rl_grant('api', 'operator')")
    act(desk, "Reset", "clears 5 used in user", "Permission denied")

    desk.reload()
    expect(reset).to_be_disabled()
    live.execute(desk.locator("#customer-unavailable code").inner_text())
    desk.reload()
    expect(reset).to_be_enabled()


def test_without_the_option_actions_are_shown_as_off(live_db: Database, live: Conn, page: Page):
    live.define("api", [quota_rule(5)])
    with console_on(live_db.dsn) as console:
        page.goto(console.url)
        expect(page.locator("#unavailable")).to_contain_text("--allow-actions")
        expect(page.get_by_role("button", name="Pause")).to_be_disabled()
