"""The client packages, against each language's usual limiter on Redis, from one process.

All four count in a fixed window, which is what rate-limiter-flexible does and the fastest that
`limits` does.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from harness import ROOT, run
from harness.installation import clean_environment
from support.packages import node_project, python_site

from .awake import best_of_two
from .cases import KEYS, NONE_DENIED
from .postgres import new_database
from .redis import redis_server
from .sample import Sample, WrongWorkloadError

IN_FLIGHT = 64
LIMIT = 1000
WINDOW_SECONDS = 300


@dataclass(frozen=True)
class Client:
    label: str
    language: Literal["node", "python"]
    kind: Literal["ours", "redis"]

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        if self.kind == "redis":
            return best_of_two(lambda: self._try(seconds))
        return self._try(seconds)

    def _try(self, seconds: int) -> Iterator[Sample]:
        env = clean_environment()
        if self.language == "node":
            driver = ["node", str(node_project() / "bench/drivers/node.js")]
        else:
            driver = [sys.executable, str(ROOT / "bench/drivers/python.py")]
            env["PYTHONPATH"] = str(python_site())
        numbers = map(str, (IN_FLIGHT, seconds, KEYS, LIMIT, WINDOW_SECONDS))
        with self._server() as url:
            figures = json.loads(run([*driver, self.kind, url, *numbers], env=env))
        if refused := figures.pop("refused"):
            raise WrongWorkloadError(f"{self.label} refused {refused} calls")
        yield Sample(IN_FLIGHT, **figures)

    @contextmanager
    def _server(self) -> Iterator[str]:
        if self.kind == "redis":
            with redis_server() as port:
                yield f"redis://127.0.0.1:{port}"
        else:
            policy = {"algorithm": "fixed_window", "limit": LIMIT, "window": WINDOW_SECONDS}
            rules = [{"name": "window", "key": "{id}", "policy": policy}]
            with new_database(lambda conn: conn.define("bench", rules), NONE_DENIED) as (db, _):
                yield db.dsn


node_ours = Client("The Node package", "node", "ours")
node_redis = Client("rate-limiter-flexible on Redis", "node", "redis")
python_ours = Client("The async Python package", "python", "ours")
python_redis = Client("`limits` on Redis", "python", "redis")
