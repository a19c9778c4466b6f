"""The page can be read: in both themes, wide and narrow, with long numbers and long keys."""

import itertools
from typing import Literal

from playwright.sync_api import Page, expect

from harness import Conn, Database
from harness.console import console_on
from harness.page import ask
from harness.rules import quota_rule

KEYS = [
    "org:6f1c2a9e-3b7d-4c58-9a10-52e8d4b7c3f1:user:4241",
    "שלום עולם ומלואו, משתמש 7",
    "family-👨‍👩‍👧‍👦-👨‍👩‍👧‍👦-🇳🇿",
    "w" * 3000,
]

#: Each text whose contrast with what lies behind it is below 4.5, as WCAG reckons it.
FAINT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const luminance = (layers) => {
    for (const colour of layers) {
      canvas.fillStyle = colour;
      canvas.fillRect(0, 0, 1, 1);
    }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
      .map((byte) => byte / 255)
      .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const isText = (node) => node instanceof Text && node.data.trim();
  const faint = [];
  for (const element of document.querySelectorAll("body *")) {
    const hasText = element.matches("input, select") || [...element.childNodes].some(isText);
    if (!hasText || !element.checkVisibility()) continue;
    const styles = [];
    for (let it = element; it; it = it.parentElement) styles.unshift(getComputedStyle(it));
    const behind = styles.map((style) => style.backgroundColor);
    const text = getComputedStyle(element, element.placeholder ? "::placeholder" : null).color;
    const ratio = luminance([...behind, text]) / luminance(behind);
    if (Math.max(ratio, 1 / ratio) < 4.5 || styles.some((style) => style.opacity !== "1")) {
      faint.push(element.outerHTML);
    }
  }
  return faint;
}"""

#: Whatever is wider than the room that it has.
OVERFLOWING = """() => [...document.querySelectorAll("html, td, .card, .scroll, .banner")]
  .filter((it) => it.scrollWidth > it.clientWidth + 1)
  .map((it) => it.outerHTML.slice(0, 200))"""


def assert_readable(page: Page) -> None:
    schemes: tuple[Literal["light", "dark"], ...] = ("light", "dark")
    for scheme, width in itertools.product(schemes, (1280, 1100, 360)):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(FAINT) == [], scheme
        assert page.evaluate(OVERFLOWING) == [], width


def test_text_has_contrast_fits_and_stays_in_one_piece(live_db: Database, live: Conn, page: Page):
    policy = {"algorithm": "quota", "limit": 10_000_000, "period": "1 month", "keep": "1 year"}
    month = {"name": "month", "key": "{id}", "policy": policy, "description": "The plan"}
    others = [quota_rule(5, mode, "{id}", mode=mode) for mode in ("shadow", "off")]
    live.define("api", [month, *others])
    for key in KEYS:
        assert [live.allow("api", {"id": key}, it) for it in (1_234_567, 9e6)] == [True, False]
    customer = {"id": KEYS[0]}
    live.one("SELECT rl_block('api', %s, '1 day', 'month')", customer)
    live.one("SELECT rl_credit('api', %s, 1e9, 'month', note => repeat('Why? ', 9))", customer)
    live.one("SELECT rl_credit('api', %s, 5, 'month', %s, now() + '1 day')", customer, KEYS[3])
    live.one("SELECT rl_override('api', %s, 1000, note => repeat('Why? ', 40))", customer)
    live.one("SELECT rl_ban('api', %s, now() + '1 day')", customer)
    live.one("SELECT rl_exempt('api', %s, 'off')", {"id": KEYS[3]})
    live.one("SELECT rl_pause('api', '1 hour', 'shadow')")

    with console_on(live_db.dsn, "--allow-actions") as console:
        page.goto(console.url)
        expect(page.locator("#keys")).to_contain_text("8,765,433 of 10,000,000")
        expect(page.locator("#log a")).to_have_count(8)
        expect(page.locator("#overrides a")).to_have_count(3)
        assert_readable(page)
        copied = """(links) => links.map((link) => {
          getSelection().selectAllChildren(link);
          return link.querySelector("bdi").childNodes.length === 1 && getSelection().toString();
        })"""
        assert set(page.locator("#keys a").evaluate_all(copied)) == set(KEYS)

        page.locator("#overrides a").first.click()
        expect(page.locator("#history .used")).to_contain_text("1,234,567")
        expect(page.locator("#credits tr")).to_have_count(2)
        assert_readable(page)
        expect(ask(page, "Ban").get_by_role("alert")).to_be_visible()
        assert_readable(page)
