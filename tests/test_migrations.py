"""The migrations of docs/install.md, run as they are written, by the owner of a database."""

import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from harness import ROOT, Database, raises, run
from harness.examples import environment
from harness.python_apps import code_block

RAILS = """require "active_record"
ActiveRecord::Base.establish_connection(adapter: "postgresql")
%s
DefineRateLimits.migrate(:up)"""

ALEMBIC = """%s
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import create_engine

with create_engine("postgresql+psycopg://").begin() as conn:
    with Operations.context(MigrationContext.configure(conn)):
        upgrade()"""

DJANGO = """%s
import os
import django
from django.conf import settings
from django.db import connection
from django.db.migrations.state import ProjectState

database = {"ENGINE": "django.db.backends.postgresql", "NAME": os.environ["PGDATABASE"]}
settings.configure(DATABASES={"default": database})
django.setup()
with connection.schema_editor() as editor:
    Migration("0001", "app").apply(ProjectState(), editor)"""

FRAMEWORKS = {
    "Rails": (["ruby", "-e"], RAILS),
    "Alembic": ([sys.executable, "-c"], ALEMBIC),
    "Django": ([sys.executable, "-c"], DJANGO),
}


def example(first_line: str) -> str:
    return code_block(ROOT / "docs/install.md", first_line)


@pytest.fixture
def migrate(db: Database, tmp_path: Path) -> Callable[[str, str], None]:
    """Runs a framework's migration, with that text in the file of rules."""
    db.connect().execute(
        f"CREATE ROLE app; CREATE ROLE owner LOGIN; ALTER DATABASE {db.name} OWNER TO owner"
    )
    (tmp_path / "db").mkdir()

    def migrate(framework: str, rules: str) -> None:
        (tmp_path / "db/rate_limits.sql").write_text(rules)
        interpreter, program = FRAMEWORKS[framework]
        command = [*interpreter, program % example(f"# {framework}")]
        run(command, cwd=tmp_path, env=environment(db, "owner"))

    return migrate


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_second_migration_changes_the_rule_and_keeps_its_usage(
    db: Database, migrate: Callable[[str, str], None], framework: str
) -> None:
    # Drivers are apt to take these for parameters.
    rules = example("-- db/rate_limits.sql").replace("user:{user}", "5% ? :id {user}")
    migrate(framework, rules)
    app = db.connect()
    app.execute("SET ROLE app")
    assert app.consume("api", {"user": 7}, 40)["remaining"] == 60

    migrate(framework, rules.replace("100", "200"))
    [rule] = app.peek("api", {"user": 7})["rules"]
    assert (rule["key"], rule["remaining"]) == ("5% ? :id 7", 160)


def test_a_dump_of_the_schema_has_no_rules_until_the_file_is_run(db: Database) -> None:
    rules = example("-- db/rate_limits.sql")
    db.connect().execute(f"CREATE ROLE app; {rules}")
    loaded = db.server.create_database(extension=False)
    try:
        schema = db.run("pg_dump", "--schema-only")
        loaded.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=schema)
        conn = loaded.connect()
        with raises("42704", "api"):
            conn.consume("api", {"user": 7})
        conn.execute(rules)
        assert conn.consume("api", {"user": 7})["allowed"]
    finally:
        loaded.drop()
