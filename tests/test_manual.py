"""The README and docs/ are true: their SQL answers as shown, and their links lead somewhere."""

import re
from pathlib import Path

import pytest
from psycopg.pq import TransactionStatus

from harness import ROOT, Conn, Database
from harness.manual import run_examples, statements

README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *DOCS, *sorted(ROOT.glob("examples/*/README.md"))]
NESTED = """'{"a": 0.1, "b": [1, 2]}'::jsonb"""
#: Each function as `rl_peek(rule_set, [context], [cost])`, and each view and table by its name.
INDEX_ENTRIES = """
    WITH members AS (
      SELECT classid, objid FROM pg_depend JOIN pg_extension ON pg_extension.oid = refobjid
      WHERE deptype = 'e' AND extname = 'rate_limit')
    SELECT format('%s%s(%s)', nullif(pronamespace::regnamespace || '.', 'public.'), proname, (
      SELECT string_agg(format(CASE WHEN n > pronargs - pronargdefaults THEN '[%s]' ELSE '%s' END,
                               coalesce(proargnames[n], proargtypes[n - 1]::regtype::text)),
                        ', ' ORDER BY n)
      FROM generate_series(1, pronargs) AS n))
    FROM pg_proc JOIN members ON (classid, objid) = (pg_proc.tableoid, pg_proc.oid)
    UNION ALL
    SELECT oid::regclass::text
    FROM pg_class JOIN members ON (classid, objid) = (pg_class.tableoid, pg_class.oid)
    WHERE relkind IN ('r', 'v')"""


def section(text: str, heading: str) -> str:
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0]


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


@pytest.mark.parametrize(
    ("example", "right", "wrong"),
    [
        ("SELECT 2;  -- ANSWER: a remark", "2", "3"),
        ("SELECT true;  -- ANSWER", "true", "1"),
        ("SELECT 'a', 0.5 FROM generate_series(1, 2);  -- ANSWER", '"a", 0.5, ...', '"a", 0.5'),
        (f"SELECT {NESTED};\n-- ANSWER\nSELECT 1;", '{"a": 0.1, ...}', '{"a": 0.1}'),
        (f"SELECT {NESTED};  -- ANSWER", '{"a": ..., "b": [1, ...]}', '{"b": [2, ...], ...}'),
        (f"SELECT {NESTED};  -- ANSWER", '{"b": ..., ...}', '{"c": ..., ...}'),
        ("SELECT 1 AS a, 2 AS b;\n```\n\n```text\n a | b\n---+---\n ANSWER", "1 | 2", "1 | 3"),
    ],
)
def test_a_wrong_answer_is_noticed(
    solo: Conn, tmp_path: Path, example: str, right: str, wrong: str
) -> None:
    def run_with(answer: str) -> None:
        doc = tmp_path / "page.md"
        doc.write_text(f"```sql\n{example.replace('ANSWER', answer)}\n```\n")
        run_examples(solo, doc)

    run_with(right)
    with pytest.raises(AssertionError, match="the answer is"):
        run_with(wrong)


@pytest.mark.parametrize("doc", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_relative_links_lead_to_files_and_headings(doc: Path) -> None:
    for path, fragment in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", doc.read_text()):
        target = doc.parent / path if path else doc
        assert target.exists()
        assert not fragment or fragment in anchors(target), f"{path}#{fragment}"


def test_the_index_has_one_line_for_each_function_view_and_table(conn: Conn) -> None:
    reference = (ROOT / "docs/reference.md").read_text()
    index = section(reference, "Index") + section(reference, "Tables and internal functions")
    listed = re.findall(r"^\| \[?`(.*?)`", index, re.MULTILINE)
    assert sorted(listed) == sorted(name for (name,) in conn.rows(INDEX_ENTRIES))


@pytest.mark.parametrize(
    ("word", "page"),
    [
        ("seats", "allocations.md"),
        ("rollover", "customers.md"),
        ("overage", "customers.md"),
        ("Next.js", "node.md"),
        ("Rails", "clients.md"),
        ("Alembic", "install.md"),
        ("macOS", "install.md"),
    ],
)
def test_a_search_of_the_readme_leads_to_the_answer(word: str, page: str) -> None:
    (row,) = re.findall(rf"^\| \[.*\]\(docs/{page}\) \|.*", README.read_text(), re.MULTILINE)
    assert word.lower() in row.lower()
    assert word.lower() in (ROOT / "docs" / page).read_text().lower()


def test_readme_links_to_every_page() -> None:
    assert [page.name for page in DOCS if f"docs/{page.name}" not in README.read_text()] == []
