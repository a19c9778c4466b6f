"""The README and docs/ are true: their SQL runs and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from psycopg.pq import TransactionStatus

from harness import ROOT, Conn, Database
from harness.manual import run_examples, statements

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))


def test_readme_examples_run_on_an_empty_database(empty_db: Database) -> None:
    conn = empty_db.connect()
    run_examples(conn, README)
    assert conn.one("SELECT count(*) FROM rate_limit.rules") > 0


@pytest.mark.parametrize("page", [page for page in DOCS if statements(page)], ids=lambda p: p.name)
def test_examples_run(conn: Conn, page: Path) -> None:
    run_examples(conn, page)
    assert conn.info.transaction_status == TransactionStatus.IDLE


@pytest.mark.parametrize("page", [README, *DOCS], ids=lambda p: p.name)
def test_relative_links_lead_to_files(page: Path) -> None:
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_links_to_every_page() -> None:
    assert [page.name for page in DOCS if f"docs/{page.name}" not in README.read_text()] == []
