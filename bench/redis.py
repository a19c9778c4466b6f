"""The Redis baselines, through redis-benchmark."""

import csv
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT, eventually, free_port

from .awake import best_of_two
from .sample import Sample, WrongWorkloadError

#: scripts/setup installs Redis 8.8 here. It is the first to have INCREX.
PROGRAMS = Path(os.environ["RATE_LIMIT_CACHE"], "redis", "bin")
#: redis-benchmark runs for a number of requests, not for a time. A trial of so many converts.
TRIAL_REQUESTS = 10_000


def _client(program: str, port: int, *args: str, stdin: str = "", check: bool = True) -> str:
    command = [str(PROGRAMS / program), "-h", "127.0.0.1", "-p", str(port), *args]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=check).stdout


@contextmanager
def redis_server() -> Iterator[int]:
    """Yields the port of a new server that saves nothing."""
    port = free_port()
    command = [str(PROGRAMS / "redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    command += ["--save", ""]
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL) as process,
    ):
        try:
            eventually(lambda: "PONG" in _client("redis-cli", port, "PING", check=False))
            yield port
        finally:
            process.terminate()


@dataclass(frozen=True)
class Redis:
    label: str
    keys: int
    #: What follows the key in the command.
    arguments: str
    #: A file in baselines/, or None for INCREX.
    script: str | None = None
    #: A command that the script runs exactly once for each call that it allows.
    allowed_by: str = ""
    pipeline: int = 1
    #: Runs this many times as long as other cases.
    stretch: int = 1

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        return best_of_two(lambda: self._try(client_counts, seconds))

    def _try(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        with redis_server() as port:
            command = "INCREX"
            if self.script:
                source = (ROOT / "bench/baselines" / self.script).read_text()
                command = (
                    f"EVALSHA {_client('redis-cli', port, 'SCRIPT', 'LOAD', source).strip()} 1"
                )
            call = f"{command} user:__rand_int__ {self.arguments}"
            fill = (call.replace("__rand_int__", f"{key:012}") + "\r\n" for key in range(self.keys))
            _client("redis-cli", port, "--pipe", stdin="".join(fill))
            for clients in client_counts:
                trial = self._run(port, call, clients, TRIAL_REQUESTS * self.pipeline)
                requests = round(trial.per_second * seconds * self.stretch)
                yield self._run(port, call, clients, requests)
            self._check_all_allowed(port)

    def _run(self, port: int, call: str, clients: int, requests: int) -> Sample:
        options = ["--csv", "-c", str(clients), "-n", str(requests), "-r", str(self.keys)]
        output = _client("redis-benchmark", port, *options, "-P", str(self.pipeline), *call.split())
        (row,) = csv.DictReader(output.splitlines())
        figures = (float(row[name]) for name in ("rps", "p50_latency_ms", "p99_latency_ms"))
        return Sample(clients, next(figures), next(figures), next(figures))

    def _check_all_allowed(self, port: int) -> None:
        lines = _client("redis-cli", port, "INFO", "commandstats").splitlines()
        calls = dict(line.split(",")[0].split(":calls=") for line in lines if ":calls=" in line)
        if self.script and calls[f"cmdstat_{self.allowed_by}"] != calls["cmdstat_evalsha"]:
            raise WrongWorkloadError("Redis denied some calls (try fewer --seconds)")
