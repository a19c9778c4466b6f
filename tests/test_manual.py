"""The README and docs/ are true: their SQL runs and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from psycopg.pq import TransactionStatus

from harness import ROOT, Conn, Database
from harness.manual import run_examples, statements

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *DOCS, *sorted(ROOT.glob("examples/*/README.md"))]


def anchors(page: Path) -> set[str]:
    """The fragments that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_readme_examples_run_on_an_empty_database(empty_db: Database) -> None:
    conn = empty_db.connect()
    run_examples(conn, README)
    assert conn.one("SELECT count(*) FROM rate_limit.rules") > 0


@pytest.mark.parametrize("doc", [doc for doc in DOCS if statements(doc)], ids=lambda p: p.name)
def test_examples_run(live: Conn, doc: Path) -> None:
    run_examples(live, doc)
    assert live.info.transaction_status == TransactionStatus.IDLE


def test_the_tutorials_rollback_refunds_only_the_quota(conn: Conn) -> None:
    run_examples(conn, ROOT / "docs/tutorial.md")
    usage = conn.rows("SELECT rule, key, used FROM rate_limit.usage WHERE key <> 'all'")
    assert sorted(usage) == [
        ("hourly", "7", 4),
        ("hourly", "8", 1),
        ("hourly", "9", 1),
        ("monthly", "9", 2),
    ]


@pytest.mark.parametrize("doc", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_relative_links_lead_to_files_and_headings(doc: Path) -> None:
    for path, fragment in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", doc.read_text()):
        target = doc.parent / path if path else doc
        assert target.exists()
        assert not fragment or fragment in anchors(target), f"{path}#{fragment}"


def test_readme_links_to_every_page() -> None:
    assert [page.name for page in DOCS if f"docs/{page.name}" not in README.read_text()] == []
