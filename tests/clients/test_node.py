"""Runs node/limiter.test.ts against the installed package."""

from contextlib import nullcontext

import pytest

from harness import ROOT, Database, run
from harness.installation import clean_environment
from harness.packages import node_project
from harness.pgbouncer import pgbouncer


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pgbouncer"])
def test_limiter(client_db: Database, pooled: bool) -> None:
    tests = node_project() / "tests/clients/node/limiter.test.js"
    with pgbouncer(client_db) if pooled else nullcontext(client_db.dsn) as dsn:
        env = clean_environment() | {"DATABASE_URL": dsn, "DIRECT_URL": client_db.dsn}
        env["MANUAL"] = str(ROOT / "docs/clients.md")
        report = run(["node", "--test-reporter=tap", str(tests)], env=env, timeout=120)
    assert "# fail 0\n" in report and "# pass 0\n" not in report
