"""The applications of tests/clients/python, and the manual's examples for Python."""

import re
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from .client import Database
from .examples import serving
from .installation import ROOT
from .packages import load_client_rules, python_environment

APPS = ROOT / "tests/clients/python"


def python_app(end: str, script: str, *arguments: str) -> AbstractContextManager[str]:
    """Yields its URL. `end` is one of `PYTHON_ENDS`."""
    return serving([sys.executable, str(APPS / script), *arguments], python_environment(end))


def load_python_rules(db: Database) -> Database:
    with load_client_rules(db).connect() as conn:
        conn.execute((APPS / "rules.sql").read_text())
    return db


def code_block(page: Path, first_line: str) -> str:
    """The block of code whose first line starts so."""
    pattern = rf"^```\w+\n({re.escape(first_line)}.*?)^```"
    [block] = re.findall(pattern, page.read_text(), re.MULTILINE | re.DOTALL)
    return str(block)
