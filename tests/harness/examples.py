"""Runs the programs in examples/ as their READMEs do."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from .client import Database
from .installation import ROOT, clean_environment

EXAMPLES = ROOT / "examples"


def load(db: Database, script: str) -> None:
    db.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", f"--file={EXAMPLES / script}")


def environment(db: Database, user: str = "postgres") -> dict[str, str]:
    target = {"PGHOST": "127.0.0.1", "PGPORT": str(db.server.port), "PGDATABASE": db.name}
    return {**clean_environment(), **target, "PGUSER": user}


@contextmanager
def serving(command: list[str], env: dict[str, str]) -> Iterator[str]:
    """Starts a server in examples/, and yields the URL that it prints."""
    with subprocess.Popen(
        command, cwd=EXAMPLES, env=env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout is not None
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), f"{command} did not start"
            yield url
        finally:
            process.terminate()
