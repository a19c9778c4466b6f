"""Finding a customer, understanding why they are denied, and each action, as support would."""

import re
from collections.abc import Iterator

import pytest
from playwright.sync_api import Page, expect

from harness import Conn, Database
from harness.console import console_on, operator_url
from harness.page import act, find, press
from harness.rules import quota_rule

SEVEN = {"id": 7}


@pytest.fixture
def desk(live_db: Database, live: Conn, page: Page) -> Iterator[Page]:
    """The page, for a role with `manage`. User 7 has used all of a quota of 5."""
    policy = {"algorithm": "quota", "limit": 5, "period": "100 years", "keep": "1 year"}
    live.define("api", [{**quota_rule(5), "policy": policy}])
    live.consume("api", SEVEN, cost=5)
    with console_on(operator_url(live_db, "api", manage=True), "--allow-actions") as console:
        page.goto(console.url)
        yield page


def test_one_key_among_100000_is_found_understood_and_let_back_in(
    live_db: Database, live: Conn, page: Page
):
    live.define(
        "login",
        [quota_rule(2, "email", "{email|lower|hash}", block_for="49 hours", storage="memory")],
    )
    live.one(
        "SELECT count(rl_allow('login', jsonb_build_object('email', n || '@example.org')))"
        " FROM generate_series(1, 100000) n"
    )
    customer = {"email": "4242@example.org"}
    assert [live.allow("login", customer) for _ in range(2)] == [True, False]
    key, end = live.rows("SELECT key, blocked_until FROM rl_usage('login', %s)", customer)[0]
    blocked = re.compile(rf"Blocked by email until {end.day} \w+ {end:%Y}.* {end:%H:%M:%S} UTC")
    verdict = page.locator("#verdict")

    with console_on(operator_url(live_db, "login", manage=True), "--allow-actions") as console:
        page.goto(f"{console.url}/#set=login&key=nobody")
        expect(verdict).to_contain_text("Nothing found")
        find(page, "Key", f"{key} ")
        expect(verdict).to_contain_text(blocked)
        expect(page.get_by_role("button", name="Ban")).to_be_disabled()

        find(page, "email", "4242@Example.org")
        expect(page.locator("#customer-name")).to_have_text("email = 4242@Example.org")
        expect(verdict).to_contain_text(blocked)
        expect(page.locator("#usage .used")).to_have_text("2")
        expect(page.locator("#denials .reason")).to_have_text(["Over the limit"])
        assert "4242" not in page.url.partition("#")[2]

        act(page, "Reset", "Clears the usage and any block of email = 4242@", "cleared: 2")
        expect(verdict).to_contain_text("None of these rules is stopping")

        # The override's row has only the digest.
        act(page, "Ban", "email = 4242@Example.org", "Banned until")
        expect(verdict).to_contain_text("Banned until")
        act(page, "Lift", "email = ", "Lifted 1 override")
    assert live.peek("login", customer)["remaining"] == 2
    assert live.peek("login", {"email": "4243@example.org"})["remaining"] == 1


def test_a_key_leads_to_credit_an_override_and_a_block(live: Conn, desk: Page):
    verdict = desk.locator("#verdict")
    desk.locator("#keys a").click()
    expect(verdict).to_contain_text("At the limit of user. 5 of 5 used.")
    expect(desk.locator("#history .used")).to_have_text(["5 of 5"])

    press(desk, "Reset")
    press(desk, "Cancel")
    act(desk, "Credit", "Gives user:7 3 more in user", "Credited", amount="3")
    expect(desk.locator("#usage .credit")).to_have_text("3")
    assert live.peek("api", SEVEN)["remaining"] == 3

    act(
        desk,
        "Override",
        "Multiplies by 4 the limit",
        "Overridden until",
        amount="4",
        note="Launch week",
    )
    expect(desk.locator("#customer-overrides")).to_contain_text(
        re.compile("Limit . 4.*Launch week")
    )
    assert live.peek("api", SEVEN)["limit"] == 20
    fields = {"change": "to_limit", "amount": "9", "duration": "Until lifted"}
    act(desk, "Override", "to 9, for calls with id = 7", "until it is lifted", **fields)
    assert live.peek("api", SEVEN)["limit"] == 9

    act(desk, "Block", "Makes user deny user:7 for 6 hours", "Blocked until", duration="6 hours")
    expect(verdict).to_contain_text("Blocked by user until")
    assert live.peek("api", SEVEN)["reason"] == "blocked"


def test_an_exemption_and_a_ban_are_made_shown_and_lifted(live: Conn, desk: Page):
    verdict = desk.locator("#verdict")
    find(desk, "Context", '{"id": 7}')
    act(desk, "Exempt", "Skips every rule of api for calls with id = 7", "Exempt until")
    expect(verdict).to_contain_text("None of these rules is stopping")
    assert live.allow("api", SEVEN)
    act(desk, "Lift", "for calls with id = 7", "Lifted 1 override")
    expect(verdict).to_contain_text("At the limit")

    large = {"id": 12345678901234567891}
    find(desk, "Context", f'{{"id": {large["id"]}}}')
    act(desk, "Ban", f"Denies all calls with id = {large['id']}", "Banned until", note="Fraud")
    expect(verdict).to_contain_text(re.compile("Banned until .* UTC.*Fraud"))
    assert live.peek("api", large)["reason"] == "banned"

    live.one("""SELECT rl_exempt('api', '{"id": 8}')""")
    desk.locator("#back").click()
    expect(desk.locator("#overrides tr")).to_have_count(2)
    desk.get_by_label("Search overrides").fill("fraud")
    expect(desk.locator("#overrides .badge")).to_have_text(["Banned"])
    act(desk, "Lift", str(large["id"]), "Lifted 1 override")
    assert live.allow("api", large)


def test_a_pause_has_a_banner_until_it_is_resumed(live: Conn, desk: Page):
    act(desk, "Pause", "For 15 minutes, every rule of api", "Paused until")
    expect(desk.locator("#pauses")).to_contain_text("The rule set api is paused")
    expect(desk.locator("#rules .name .badge")).to_have_text("paused")
    assert live.allow("api", SEVEN)
    find(desk, "id", "7")
    expect(desk.locator("#verdict")).to_contain_text("None of these rules is stopping")

    act(desk, "Resume", "Ends every pause of api", "Resumed")
    expect(desk.locator("#pauses")).to_be_hidden()
    assert not live.allow("api", SEVEN)


def test_a_refusal_is_shown_and_the_page_says_what_to_grant(live: Conn, desk: Page):
    find(desk, "Context", "{")
    expect(desk.locator("#verdict")).to_contain_text("Cannot look this up")
    find(desk, "id", "7")
    reset = desk.get_by_role("button", name="Reset")
    expect(reset).to_be_enabled()
    live.one("SELECT rl_grant('api', 'operator')")
    act(desk, "Reset", "Clears", "Permission denied")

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
