"""The SQL examples of the previous release's manual still run, and answer as it printed."""

import subprocess
from pathlib import Path

import pytest

from harness import ROOT, Database
from harness.manual import run_examples, statements

#: Version 0.2.0.
COMMIT = "c4e5867"
#: Its pages that have SQL.
PAGES = ["README.md"] + [
    f"docs/{name}.md"
    for name in [
        "budgets",
        "clients",
        "console",
        "customers",
        "hosted",
        "migrating",
        "operating",
        "postgrest",
        "recipes",
        "reference",
        "triggers",
        "tutorial",
    ]
]
#: The same answers and remarks, in the notation that the harness reads.
NOTATION = {
    "-- 2 of 3:": "-- 2:",
    "-- 2 of 2:": "-- 2:",
    "-- 7, 4, 100": '-- "7", 4, 100',
    "-- bob@example.org, 1": '-- "bob@example.org", 1',
    "-- 0.003 + 0.006 + 0.015 + 0.00375 = 0.02775\n": "",
    '"output_tokens": 250}}\'));': '"output_tokens": 250}}\'));  -- 0.02775',
}


def previous_text(page: str) -> str:
    try:
        command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip("needs the manual of 0.2.0, which is only in the git history")
    return subprocess.check_output(["git", "show", f"{COMMIT}:{page}"], cwd=ROOT, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES)
def test_examples_still_run(empty_db: Database, tmp_path: Path, page: str) -> None:
    text = previous_text(page)
    for printed, readable in NOTATION.items():
        text = text.replace(printed, readable)
    copy = tmp_path / Path(page).name
    copy.write_text(text)
    assert statements(copy)
    # The README creates the extension itself.
    database = empty_db if page == "README.md" else empty_db.create_extension()
    run_examples(database.connect(), copy)
