"""Runs the SQL examples of a Markdown page, and compares the answers that it prints."""

import json
import re
import textwrap
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import sqlparse
from psycopg import Cursor

from .checks import raises
from .client import Conn

_BLOCK = re.compile(
    r"^ *```sql\n(?P<sql>.*?)^ *```$(?:\s*```text\n(?P<table>.*?)^ *```$)?",
    re.MULTILINE | re.DOTALL,
)
_EXPECTED_ERROR = re.compile(r"; *-- ERROR: (\w{5})\b")
#: A comment that starts as a JSON value does.
_ANSWER = r"""-- ((?:[\[{"]|-?\d|\.\.\.|(?:true|false|null)\b).*)"""
_LEFT_OUT = "..."


@dataclass
class Example:
    statement: str
    #: What psql prints for it, if the page shows that.
    table: str | None = None


def _examples(page: Path) -> list[Example]:
    examples = []
    for block in _BLOCK.finditer(page.read_text()):
        # sqlparse would give an answer on the next line to the next statement.
        sql = re.sub(rf";\n *(?={_ANSWER})", "; ", textwrap.dedent(block["sql"]))
        *earlier, last = sqlparse.split(sql)
        examples += [*map(Example, earlier), Example(last, block["table"])]
    return examples


def statements(page: Path) -> list[str]:
    return [example.statement for example in _examples(page)]


def run_examples(conn: Conn, page: Path) -> None:
    """docs/development.md says how a page marks its errors and answers."""
    for example in _examples(page):
        try:
            _run(conn, example)
        except BaseException as error:
            error.add_note(f"in {page.name}:\n{example.statement}")
            raise


def _run(conn: Conn, example: Example) -> None:
    if error := _EXPECTED_ERROR.search(example.statement):
        with raises(error[1]):
            conn.execute(example.statement)
        return
    cursor = conn.execute(example.statement)
    if answer := re.search(rf"; *{_ANSWER}\Z", example.statement):
        values = [value for row in cursor.fetchall() for value in row]
        assert _matches(_parse_answer(answer[1]), values), f"the answer is {values}"
    if example.table:
        table = _printed_table(cursor)
        assert _matches(_parse_table(example.table), table), f"the answer is {table}"


def _parse_answer(comment: str) -> list[Any]:
    """The values before the remark. Each `...` becomes a string, and in an object a key too."""

    def quote(found: re.Match[str]) -> str:
        if found["string"]:
            return found["string"]
        return '"...": "..."' if found["keys"] else '"..."'

    string = r'(?P<string>"(?:\\.|[^"\\])*")'
    rest = re.sub(rf"{string}|(?P<keys>(?<!: )\.\.\.(?= *}}))|\.\.\.", quote, comment)
    decoder, values = json.JSONDecoder(parse_float=Decimal), []
    while True:
        value, end = decoder.raw_decode(rest)
        values.append(value)
        rest = rest[end:]
        if not rest.startswith(", "):
            break
        rest = rest.removeprefix(", ")
    assert rest == "" or rest.startswith(":"), "a remark after an answer starts with a colon"
    return values


def _parse_table(table: str) -> list[Any]:
    header, _rule, *rows = (line.strip() for line in table.splitlines())
    return [
        line if line == _LEFT_OUT else [cell.strip() for cell in line.split("|")]
        for line in [header, *rows]
    ]


def _printed_table(cursor: Cursor[Any]) -> list[list[str]]:
    """The names of the columns, and then each row, in the text that psql shows."""
    result = cursor.pgresult
    assert result and cursor.description, "the statement returns no rows"
    rows = [
        [(result.get_value(row, column) or b"").decode() for column in range(result.nfields)]
        for row in range(result.ntuples)
    ]
    return [[column.name for column in cursor.description], *rows]


def _matches(printed: Any, real: Any) -> bool:
    if printed == _LEFT_OUT:
        return True
    if isinstance(printed, dict) and isinstance(real, dict):
        keys = printed.keys() - {_LEFT_OUT}
        has_keys = keys <= real.keys() if _LEFT_OUT in printed else keys == real.keys()
        return has_keys and all(_matches(printed[key], real[key]) for key in keys)
    if isinstance(printed, list) and isinstance(real, list):
        if printed[-1:] == [_LEFT_OUT]:
            printed, real = printed[:-1], real[: len(printed) - 1]
        return len(printed) == len(real) and all(map(_matches, printed, real))
    if isinstance(real, float):
        real = Decimal(str(real))
    # To Python, 1 is true.
    return printed == real and isinstance(printed, bool) == isinstance(real, bool)
