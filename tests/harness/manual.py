"""Runs the SQL examples of a Markdown page."""

import re
import textwrap
from pathlib import Path

import sqlparse

from .checks import raises
from .client import Conn

_BLOCK = re.compile(r"^ *```sql\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_EXPECTED_ERROR = re.compile(r"; *-- ERROR: (\w{5})\b")


def statements(page: Path) -> list[str]:
    blocks = _BLOCK.findall(page.read_text())
    return [statement for block in blocks for statement in sqlparse.split(textwrap.dedent(block))]


def run_examples(conn: Conn, page: Path) -> None:
    """Each statement must succeed, unless `-- ERROR: <SQLSTATE>` follows its semicolon."""
    for statement in statements(page):
        try:
            if expected := _EXPECTED_ERROR.search(statement):
                with raises(expected[1]):
                    conn.execute(statement)
            else:
                conn.execute(statement)
        except BaseException as error:
            error.add_note(f"in {page.name}:\n{statement}")
            raise
