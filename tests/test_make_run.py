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


def check_cleaned_up(output: str) -> None:
    (home,) = re.findall(r"Database: .*host=([^&]+)", output)
    (console,) = re.findall(r"listening on (http://\S+)", output)
    assert not Path(home).exists()
    with pytest.raises(OSError):
        eventually(lambda: urllib.request.urlopen(console).close())


def test_without_a_terminal_it_shows_a_denial_and_ends() -> None:
    output = subprocess.check_output([SCRIPT], stdin=subprocess.DEVNULL, text=True)
    assert re.search(r"^ +1 \| true ", output, re.MULTILINE)
    assert re.search(r"^ +11 \| false .*\| costly ", output, re.MULTILINE)
    check_cleaned_up(output)


def test_on_a_terminal_it_ends_in_psql_beside_the_console() -> None:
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
                assert 'rule="costly"' in response.read().decode()
            body, headers = b'{"rule_set": "api"}', {"Content-Type": "application/json"}
            resume = urllib.request.Request(f"{console}/api/actions/resume", body, headers)
            with urllib.request.urlopen(resume) as response:
                assert response.status == 200
            os.write(keyboard, b"SELECT 'rules: ' || count(name) FROM rate_limit.rules;\n")
            read_until("rules: 4")
            os.write(keyboard, b"\\q\n")
            assert script.wait() == 0
        finally:
            os.close(keyboard)
    check_cleaned_up(output)
