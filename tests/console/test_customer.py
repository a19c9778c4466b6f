"""Finding a customer, and understanding why they are denied, as support would."""

import re
from collections.abc import Iterator

import pytest
from playwright.sync_api import Page, expect

from harness import Conn, Database
from harness.allocations import MEMBERS, join, seats, track
from harness.console import console_on, operator_url
from harness.page import act, find, press
from harness.rules import quota_rule

ANN = {"email": "ann@example.org"}

#: Each bar's series, and where it starts and ends, in percent of the chart's height.
BARS = """(bars) => bars.map((bar) => {
  const { y, height } = bar.getBBox();
  const whole = bar.ownerSVGElement.viewBox.baseVal.height;
  return [bar.classList[0], ...[y + height, y].map((at) => Math.round(100 - (100 * at) / whole))];
})"""


@pytest.fixture
def url(live_db: Database) -> Iterator[str]:
    with console_on(live_db.dsn, "--allow-actions") as console:
        yield console.url


def test_one_key_among_many_is_found_understood_and_let_back_in(live: Conn, url: str, page: Page):
    rule = quota_rule(2, "email", "{email|lower|hash}", block_for="49 hours", storage="memory")
    live.define("login", [rule])
    live.one(
        "SELECT count(rl_allow('login', jsonb_build_object('email', n || '@example.org')))"
        " FROM generate_series(1, 10000) n"
    )
    customer = {"email": "4242@example.org"}
    assert [live.allow("login", customer) for _ in range(2)] == [True, False]
    key, end = live.rows("SELECT key, blocked_until FROM rl_usage('login', %s)", customer)[0]
    blocked = f"Blocked by email until {end.day} {end:%b %Y, %H:%M:%S} UTC"
    verdict = page.locator("#verdict")

    page.goto(f"{url}/#set=login&key=nobody")
    expect(verdict).to_contain_text("Nothing found")
    find(page, "Whole context", "{")
    expect(verdict).to_contain_text("Cannot look this up")
    find(page, "Key", f"{key} ")
    expect(verdict).to_contain_text(blocked)
    expect(page.get_by_role("button", name="Ban")).to_be_disabled()

    find(page, "email", "4242@Example.org")
    expect(page.locator("#customer-name")).to_have_text("email = 4242@Example.org")
    expect(verdict).to_contain_text(blocked)
    expect(page.locator("#usage .used")).to_have_text("2")
    expect(page.locator("#denials .reason")).to_have_text(["Over the limit"])
    assert "4242" not in page.url.partition("#")[2]

    act(page, "Reset", "For email = 4242@Example.org, clears 2 used and the block", "cleared: 2")
    expect(verdict).to_contain_text("Nothing that was checked stops")
    assert live.peek("login", customer)["remaining"] == 2
    assert live.peek("login", {"email": "4243@example.org"})["remaining"] == 1


def test_a_banned_caller_shows_in_the_log_and_by_a_hashed_key(live: Conn, url: str, page: Page):
    live.define("login", [quota_rule(9, "all", "all"), quota_rule(5, "email", "e:{email|hash}")])
    live.one("SELECT rl_ban('login', %s, note => 'Fraud')", ANN)
    assert [live.allow("login", ANN) for _ in range(2)] == [False, False]
    key = live.one("SELECT key FROM rl_usage('login', %s)", ANN)

    page.goto(url)
    for place in ("#log", "#overrides"):
        page.locator(f"{place} a").click()
        expect(page.locator("#customer-name")).to_have_text(key)
        expect(page.locator("#verdict .denied")).to_contain_text(re.compile("Banned until.*Fraud"))
        expect(page.locator("#denials .number")).to_have_text(re.compile("2. Banned"))
        page.go_back()
    find(page, "email", ANN["email"])
    expect(page.locator("#denials .reason")).to_have_text(["Banned"])
    act(page, "Lift", "email = ", "Lifted")
    assert live.allow("login", ANN)


def test_the_verdict_says_no_more_than_is_known(live: Conn, url: str, page: Page):
    free = quota_rule(1, "free", when='$.plan == "free"')
    live.define("api", [quota_rule(2, "global", "global"), free, quota_rule(9, "ip", "{ip|ip}")])
    call = {"id": 7, "ip": "192.0.2.1"}
    assert live.allow("api", {**call, "plan": "free"})
    verdict = page.locator("#verdict .banner")
    whole = '{"id": 7, "ip": "192.0.2.1", "plan": "pro"}'

    page.goto(f"{url}/#set=api&key=user:7")
    expect(verdict).to_have_text(re.compile('At the limit of free.*only to calls where .*"free"'))
    expect(verdict).to_have_class("banner shadow")
    expect(page.locator("#unchecked")).to_contain_text("Not checked: ip.")
    find(page, "Whole context", whole)
    expect(verdict).to_contain_text("would be allowed")
    expect(verdict).to_have_class("banner allowed")

    assert live.allow("api", {**call, "id": 8})
    expect(verdict).to_contain_text("would be denied by global")
    find(page, "ip", "192.0.2.1")
    expect(verdict).to_have_text(re.compile("At the limit of global.*All callers share it"))

    live.one("SELECT rl_clear('api', 'global')")
    expect(verdict).to_contain_text("Nothing that was checked stops")
    expect(verdict).to_have_class(re.compile(r"^banner\s*$"))
    find(page, "Whole context", '{"id": 7}')
    expect(verdict.last).to_contain_text("This context gets no decision")


def test_a_search_that_gives_no_key_names_what_is_missing(live: Conn, url: str, page: Page):
    live.define("login", [quota_rule(1, "pair", "{ip|ip:32,128}:{email|lower}")])
    assert live.allow("login", {**ANN, "ip": "2001:db8::1"})
    page.goto(url)
    find(page, "email", ANN["email"])
    expect(page.locator("#verdict")).to_contain_text("The key of pair needs ip.")
    page.get_by_placeholder("ip", exact=True).fill("2001:db8::1")
    press(page, "Add")
    expect(page.locator("#verdict")).to_contain_text("At the limit of pair")

    # The key escapes the address's colons.
    page.locator("#usage a").click()
    expect(page.locator("#customer-name")).to_contain_text("2001\\:db8")
    act(page, "Block", "Makes pair deny", "Blocked until")
    assert live.peek("login", {**ANN, "ip": "2001:db8::1"})["reason"] == "blocked"


def test_overage_rollover_and_history_are_shown(db: Database, conn: Conn, page: Page):
    policy = {"algorithm": "quota", "limit": 100e6, "period": "1 day", "keep": "1 year"}
    conn.define("api", [{**quota_rule(0), "policy": {**policy, "overage": 50e6, "rollover": 1}}])
    conn.at(-86_400)
    conn.consume("api", {"id": 7}, 70e6)
    conn.at(0)
    assert [conn.allow("api", {"id": 7}, 140e6) for _ in range(2)] == [True, False]
    with console_on(db.dsn, "--allow-actions") as console:
        page.goto(f"{console.url}/#set=api&key=user:7")
        soft = re.compile("Further calls are overage.*It last denied one")
        expect(page.locator("#verdict .shadow")).to_contain_text(soft)
        expect(page.locator("#usage .used")).to_contain_text("10,000,000 over the limit")
        rolled = page.locator("#credits :is(.key, .left, button)")
        expect(rolled).to_have_text(["Rolled over", "0 of 30,000,000"])
        today = ["140,000,000 of 100,000,000", "30,000,000", "10,000,000"]
        figures = [*today, "70,000,000 of 100,000,000", "0", "0"]
        expect(page.locator("#history .number")).to_have_text(figures)
        expect(page.locator("#history-charts .scale span")).to_have_text(["200M", "100M", "0"])
        assert page.locator("#history-charts rect").evaluate_all(BARS) == [
            ["allowed", 0, 35],
            ["allowed", 0, 50],
            ["credited", 50, 65],
            ["shadow", 65, 70],
        ]
        act(page, "Credit", "first pays off any overage", "Credited", amount="4000000")
        expect(page.locator("#history .overage").first).to_have_text("6,000,000")


def test_each_quota_has_a_chart_in_which_an_idle_period_is_a_space(
    db: Database, conn: Conn, page: Page
):
    periods = {"hour": "1 hour", "day": "1 day"}
    policy = {"algorithm": "quota", "limit": 100, "keep": "1 year"}
    rules = [
        {**quota_rule(0, name), "policy": {**policy, "period": it}} for name, it in periods.items()
    ]
    conn.define("api", rules)
    for hours_ago in [30 * 24, *range(124, 4, -1), 1]:
        conn.at(-3600 * hours_ago)
        conn.consume("api", {"id": 7})
    with console_on(db.dsn) as console:
        page.goto(f"{console.url}/#set=api&key=user:7")
        expect(page.locator("#history tr")).to_have_count(120 + 7)
        places = "(bars) => bars.map((bar) => Math.floor(bar.x.baseVal.value))"
        hours, days = (
            page.get_by_label(f"Use of {name} in").locator("rect").evaluate_all(places)
            for name in periods
        )
    assert (hours, days) == ([*range(116), 119], [0, *range(24, 30)])


def test_an_allocation_is_shown_and_cannot_be_reset(live: Conn, url: str, page: Page):
    track(live, 3)
    join(live, 7, 3)
    page.goto(f"{url}/#set=r&key=7")
    expect(page.locator("#verdict")).to_contain_text("3 of 3 used. No row can be added until")
    for action in ("Reset", "Credit", "Block"):
        expect(page.get_by_role("button", name=action)).to_be_disabled()
    act(page, "Override", "to 2", "Overridden", change="to_limit", amount="2")
    expect(page.locator("#usage .used")).to_contain_text("1 over the limit")


def test_a_limit_that_is_not_known_is_not_shown_as_none(live: Conn, url: str, page: Page):
    live.execute(MEMBERS)
    join(live, 7, 3)
    live.define("r", [seats("$.seats", name="plan"), seats("unlimited", name="all")])
    live.one("SELECT rl_track('r', 'members')")
    page.goto(url)
    expect(page.locator("#keys .quota")).to_have_text(["∞", "No limit known"])
    page.locator("#keys a").first.click()
    expect(page.locator("#usage .quota")).to_have_text(["No limit known", "∞"])
    expect(page.locator("#verdict")).to_contain_text("No limit is known for them in plan. A call")
    find(page, "Whole context", '{"account": 7, "bytes": 1, "seats": 3}')
    expect(page.locator("#verdict")).to_contain_text("would be denied by plan")


def test_without_a_grant_a_key_still_shows_its_usage(live_db: Database, live: Conn, page: Page):
    live.define("api", [quota_rule(5)])
    live.consume("api", {"id": 7}, 5)
    with console_on(operator_url(live_db)) as console:
        page.goto(f"{console.url}/#set=api&key=user:7")
        expect(page.locator("#verdict")).to_contain_text("At the limit of user")
        find(page, "id", "7")
        expect(page.locator("#verdict code")).to_have_text("SELECT rl_grant('api', 'operator');")


def test_a_long_key_in_the_log_opens_its_own_customer(live: Conn, url: str, page: Page):
    live.define("api", [quota_rule(5, key="{id}")])
    start = "k" * 189
    for key, used in [(start, 1), (f"{start}a", 2), (f"{start}b", 3), (f"{start}c", 0)]:
        live.consume("api", {"id": key}, used)
        assert not live.allow("api", {"id": key}, 5 if used else 6)
    page.goto(url)
    for row, ending, used in [(3, "k", "1"), (2, "a", "2"), (1, "b", "3")]:
        page.locator("#log a").nth(row).click()
        expect(page.locator("#customer-name")).to_have_text(re.compile(f"^k+{ending}$"))
        expect(page.locator("#usage .used")).to_have_text(used)
        expect(page.locator("#denials tr")).to_have_count(1)
        page.go_back()
    page.locator("#log a").first.click()
    expect(page.locator("#verdict")).to_contain_text("too long to look up")
    expect(page.locator("#denials .reason")).to_have_text(["Costs more than the whole limit"])


def test_overrides_are_found_by_what_they_show_and_lead_to_the_customer(
    live: Conn, url: str, page: Page
):
    live.define("api", [quota_rule(5, key="user:{user.id}")])
    large = 12345678901234567891
    live.one("SELECT rl_ban('api', %s, '2100-09-08 18:00Z', 'Fraud')", {"user": {"id": large}})
    live.one("SELECT rl_override('api', %s, to_limit => 5000)", {"user": {"id": 7}})
    live.one("SELECT rl_override('api', %s, 1.5, rule => 'user')", {"user": {"id": 'a "b"'}})
    page.goto(url)
    rows, search = page.locator("#overrides tr"), page.get_by_label("Search overrides")
    expect(rows).to_have_count(3)
    shown = [row.locator("td").all_inner_texts() for row in rows.all()]
    assert shown[0][:4] == [f"user.id = {large}", "Banned", "all", "8 Sep 2100, 18:00:00 UTC"]
    for row, column in [(0, 0), (1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (0, 3)]:
        search.fill(shown[row][column])
        expect(rows.locator("a")).to_have_text([shown[row][0]])
    rows.locator("a").click()
    expect(page.locator("#usage .key")).to_have_text(f"user:{large}")
    act(page, "Lift", str(large), "Lifted")
    assert live.allow("api", {"user": {"id": large}})
