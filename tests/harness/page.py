"""Headless Chromium, and the steps that a user takes on the console's page."""

import shutil
from collections.abc import Iterator

import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

expect.set_options(timeout=30_000)

#: Shortens the page's second between two polls, but no longer wait.
HURRY = "{ const set = setTimeout; setTimeout = (run, ms) => set(run, ms <= 1000 ? ms / 5 : ms) }"


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    errors: list[Exception] = []
    with browser.new_context(timezone_id="UTC") as context:
        context.add_init_script(HURRY)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def press(page: Page, button: str) -> None:
    page.get_by_role("button", name=button, exact=True).click()


def choose_set(page: Page, name: str) -> None:
    page.locator("#set-button").click()
    page.locator("nav").get_by_title(name, exact=True).click()


def find(page: Page, by: str, value: str) -> None:
    page.get_by_label("Find by").select_option(label=by)
    page.get_by_label("Customer", exact=True).fill(value)
    press(page, "Find")


def ask(place: Page | Locator, action: str, **fields: str) -> Locator:
    """Opens an action's dialog, and fills it in."""
    place.get_by_role("button", name=action, exact=True).click()
    dialog = (place.page if isinstance(place, Locator) else place).get_by_role("dialog")
    for name, value in fields.items():
        field = dialog.locator(f"[name={name}]")
        is_choice = name in ("path", "rule", "change", "way", "unit")
        (field.select_option if is_choice else field.fill)(value)
    return dialog


def confirm(dialog: Locator, result: str) -> None:
    dialog.locator("#action-confirm").click()
    expect(dialog.get_by_role("status")).to_contain_text(result)


def act(place: Page | Locator, action: str, says: str, result: str, **fields: str) -> None:
    """Fills in an action's dialog, reads what it will do, confirms, and reads the result."""
    dialog = ask(place, action, **fields)
    expect(dialog).to_contain_text(says)
    confirm(dialog, result)
    dialog.page.keyboard.press("Escape")
