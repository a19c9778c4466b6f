"""What `make run` does once everything is built."""

import os
import pty
import re
import subprocess
import urllib.request
from pathlib import Path

import pytest

from harness import ROOT, eventually

SCRIPT = str(ROOT / "scripts" / "run")
README_EXAMPLE = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "README.md").read_text())[0]


def check_cleaned_up(output: str) -> None:
    (home,) = re.findall(r"Database: .*host=([^&]+)", output)
    (console,) = re.findall(r"listening on (http://\S+)", output)
    assert not Path(home).exists()
    with pytest.raises(OSError):
        eventually(lambda: urllib.request.urlopen(console).close())


def test_without_a_terminal_it_shows_the_readmes_example_and_a_denial() -> None:
    output = subprocess.check_output([SCRIPT], stdin=subprocess.DEVNULL, text=True)
    statements = [line for line in README_EXAMPLE.splitlines() if not line.startswith("--")]
    assert [line for line in statements if line not in output] == []
    assert '"remaining": 99,' in output
    assert re.search(r"^ +3 \| true ", output, re.MULTILINE)
    assert re.search(r"^ +4 \| false .*\| user ", output, re.MULTILINE)
    check_cleaned_up(output)


def test_on_a_terminal_it_ends_beside_the_console_in_a_psql_that_takes_the_example() -> None:
    keyboard, terminal = pty.openpty()
    env = {**os.environ, "PSQL_PAGER": "", "PSQL_HISTORY": os.devnull, "PSQLRC": os.devnull}
    output = ""

    def read_until(text: str) -> None:
        nonlocal output
        while text not in output:
            output += os.read(keyboard, 4096).decode()

    with subprocess.Popen(
        [SCRIPT], stdin=terminal, stdout=terminal, stderr=terminal, env=env
    ) as script:
        os.close(terminal)
        try:
            read_until("postgres=#")
            (console,) = re.findall(r"listening on (http://\S+)", output)
            with urllib.request.urlopen(f"{console}/metrics") as response:
                assert 'rule="user"' in response.read().decode()
            body, headers = b'{"rule_set": "api"}', {"Content-Type": "application/json"}
            resume = urllib.request.Request(f"{console}/api/actions/resume", body, headers)
            with urllib.request.urlopen(resume) as response:
                assert response.status == 200
            os.write(keyboard, README_EXAMPLE.encode())
            os.write(keyboard, b"SELECT 'rules: ' || count(name) FROM rate_limit.rules;\n")
            read_until("rules: 2")
            assert "ERROR" not in output
            assert output.count('"key": "acc:7"') == 2
            os.write(keyboard, b"\\q\n")
            assert script.wait() == 0
        finally:
            os.close(keyboard)
    check_cleaned_up(output)
