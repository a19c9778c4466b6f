"""What scripts/freeze_release.py keeps of each released version."""

import json
import os
from pathlib import Path

import pytest

from .client import Conn, Database
from .installation import MAJOR, ROOT, Installation, run

RELEASES = ROOT / "tests" / "data" / "releases"


class Release:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.version = path.name
        self.script_name = f"rate_limit--{self.version}.sql"
        #: What CREATE EXTENSION ran.
        self.script = path / f"{self.script_name}.gz"
        #: A database with one of everything that is stored.
        self.dump = path / "dump.sql"
        #: Queries on that database, in order, and what the release answered.
        self.answers = path / "answers.jsonl"
        #: Its build, from scripts/build-releases. The version in the tree has none.
        self.bundle = Path(os.environ["RATE_LIMIT_CACHE"], "releases", self.version, str(MAJOR))

    @classmethod
    def all(cls) -> list["Release"]:
        return [cls(path) for path in sorted(RELEASES.iterdir())]

    def install(self, folder: Path) -> Installation:
        """A new copy of PostgreSQL in that folder, with this release's build."""
        if not self.bundle.exists():
            pytest.skip(f"needs version {self.version}, which is built from the git history")
        installation = Installation.bare(folder / "postgresql")
        environment = {"PATH": os.defpath, "PG_CONFIG": installation.bin("pg_config")}
        run([str(self.bundle / "install.sh")], env=environment)
        return installation

    def restore(self, database: Database) -> None:
        database.connect().execute("CREATE ROLE app")
        database.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", f"--file={self.dump}")

    def check_answers(self, conn: Conn) -> None:
        lines = self.answers.read_text().splitlines()
        assert lines
        for step in map(json.loads, lines):
            conn.at(step["at"])
            answer = conn.one(step["query"])
            assert answer == step["answer"], f"got {answer} for {step}"


def update(db: Database) -> Conn:
    """Restarts a released version's server with the staged build, and updates the extension."""
    db.server.stop()
    db.server.installation.copy_extension_from(Installation.staged())
    db.server.start()
    conn = db.connect()
    conn.execute("ALTER EXTENSION rate_limit UPDATE")
    return conn
