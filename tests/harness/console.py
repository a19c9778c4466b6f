"""A running rate-limit-console, and requests to it."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .checks import eventually
from .client import Database
from .http import Reply, send

TOKEN = "a-token-for-the-tests"
CHECK_TOKEN = "a-token-for-the-proxies"


@dataclass(frozen=True)
class Console:
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def request(
        self,
        path: str,
        headers: Mapping[str, str] | None = None,
        *,
        method: str = "GET",
        body: str | None = None,
    ) -> Reply:
        return send(self.url, method, path, body, headers)

    def press(self, rule_set: str, headers: Mapping[str, str] | None = None) -> Reply:
        """The request that the tester's buttons send."""
        return self.post("consume", {"rule_set": rule_set, "context": "{}", "cost": "1"}, headers)

    def post(self, name: str, body: Any, headers: Mapping[str, str] | None = None) -> Reply:
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.request(f"/api/{name}", headers, method="POST", body=json.dumps(body))


def _spawn(args: tuple[str, ...], variables: Mapping[str, str]) -> subprocess.Popen[str]:
    """With no environment but `variables`, so that it cannot find somebody's real server."""
    command = [os.environ["RATE_LIMIT_CONSOLE"], *args]
    pipe = subprocess.PIPE
    env = {"HOME": os.devnull, **variables}
    return subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True)


@contextmanager
def console_on(*args: str, **variables: str) -> Iterator[Console]:
    with _spawn((*args, "--listen", "127.0.0.1:0"), variables) as process:
        try:
            assert process.stdout and process.stderr
            line = process.stdout.readline()
            assert line.startswith("listening on http://127.0.0.1:"), line or process.stderr.read()
            yield Console(int(line.rpartition(":")[2]))
        finally:
            process.kill()


def wait_for_samples(console: Console, after: int = 0) -> None:
    """Until the chart has a whole second later than `after`, and so will have the next call."""
    question = {"step": 1, "series": {"rule_set": ""}, "rules": []}

    def is_sampling() -> bool:
        # The latest seconds are never called a gap.
        bars = console.post("traffic", question).json["bars"][:-4]
        return any(bar["start"] > after and not bar["gap"] for bar in bars)

    eventually(is_sampling)


def refusal_to_start(*args: str, **variables: str) -> str:
    """What a console says when it exits without ever listening."""
    with _spawn(args, variables) as process:
        try:
            output, errors = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode != 0 and output == ""
    return errors


def operator_url(db: Database, *rule_sets: str, manage: bool = False) -> str:
    """Connects as a role with no more rights than docs/console.md asks for."""
    conn = db.connect()
    conn.execute("CREATE ROLE operator LOGIN IN ROLE pg_monitor")
    for rule_set in rule_sets:
        conn.one("SELECT rl_grant(%s, 'operator', %s)", rule_set, manage)
    return db.url("operator")
