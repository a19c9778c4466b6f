"""The installed Node package, at both ends of its peer ranges. Most tests are in node/."""

import json
import re
import shlex
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from harness import FROZEN, ROOT, Database, NewServer, eventually, free_port, run
from harness.examples import serving
from harness.http import Reply, fetch
from harness.installation import clean_environment
from harness.manual import run_examples
from harness.node import ENDS, TESTS, node_project, tool
from harness.packages import load_client_rules
from harness.pgbouncer import pgbouncer
from harness.python_apps import code_block
from pg_rate_limit import STORES_SQL

SUITES = sorted(file.name.removesuffix(".test.ts") for file in (ROOT / TESTS).glob("*.test.ts"))
PACKAGE = ROOT / "clients/node"


def environment(db: Database, url: str | None = None) -> dict[str, str]:
    urls = {"DATABASE_URL": url or db.dsn, "DIRECT_URL": db.dsn}
    return clean_environment() | urls | {"DOCS": str(ROOT / "docs")}


def run_suite(end: str, suite: str, env: dict[str, str]) -> None:
    tests = node_project(end) / f"{suite}.test.js"
    report = run(["node", "--test-reporter=tap", str(tests)], env=env, timeout=150)
    assert "# fail 0\n" in report and "# pass 0\n" not in report


def application(kind: str, url: str) -> AbstractContextManager[str]:
    return serving(["node", str(node_project("newest") / "app.js"), kind, url], clean_environment())


def get(url: str) -> Reply:
    return fetch(url, "GET", "/", headers={"X-User": "ann"})


@contextmanager
def folder_in(project: Path) -> Iterator[Path]:
    """Programs in it find the project's packages."""
    with TemporaryDirectory(dir=project) as folder:
        yield Path(folder)


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("suite", SUITES)
def test_suite(client_db: Database, suite: str, end: str) -> None:
    run_suite(end, suite, environment(client_db))


def test_limiter_behind_pgbouncer(client_db: Database) -> None:
    with pgbouncer(client_db) as url:
        run_suite("newest", "limiter", environment(client_db, url))


def test_each_peer_range_ends_at_versions_that_are_tested() -> None:
    def locked(end: str, name: str) -> list[str]:
        lock = json.loads((ROOT / TESTS / end / "package-lock.json").read_text())
        return str(lock["packages"][f"node_modules/{name}"]["version"]).split(".")

    for name, peer in json.loads((PACKAGE / "package.json").read_text())[
        "peerDependencies"
    ].items():
        floors = [[*part.removeprefix("^").split("."), "0", "0"][:3] for part in peer.split(" || ")]
        assert locked("oldest", name) == floors[0], name
        assert locked("newest", name)[0] == floors[-1][0], name


@pytest.mark.parametrize("kind", ["middleware", "express-rate-limit", "throttler"])
def test_two_processes_behind_pgbouncer_share_one_limit(client_db: Database, kind: str) -> None:
    client_db.connect().execute(STORES_SQL)
    with (
        pgbouncer(client_db) as url,
        application(kind, url) as first,
        application(kind, url) as second,
        ThreadPoolExecutor(50) as clients,
    ):
        replies = clients.map(get, [first, second] * 75)
        assert Counter(reply.status for reply in replies) == {200: 100, 429: 50}


def test_both_packages_ship_the_same_rule_set_for_stores() -> None:
    command = ["node", "--print", 'require("pg-rate-limit").STORES_SQL']
    assert run(command, cwd=node_project("newest")) == f"{STORES_SQL}\n"


def test_limits_go_on_after_a_restart(new_server: NewServer) -> None:
    db = load_client_rules(new_server(FROZEN).create_database())
    with application("middleware", db.dsn) as url:
        assert get(url).headers["X-RateLimit-Remaining"] == "990"
        db.server.stop()
        assert get(url).status == 503
        db.server.start()
        assert get(url).headers["X-RateLimit-Remaining"] == "980"


def test_a_standby_in_the_list_of_hosts_is_passed_over(new_server: NewServer) -> None:
    primary = new_server(FROZEN)
    db = load_client_rules(primary.create_database())
    hosts = db.dsn.replace("@", f"@127.0.0.1:{primary.standby().port},")
    with application("middleware", hosts) as url:
        assert get(url).status == 200
    assert db.connect().peek("thousand", {"user": "ann"})["remaining"] == 990


def test_tsc_and_jest_with_commonjs(client_db: Database) -> None:
    # The newest NestJS and Hono cannot themselves be used from CommonJS in these ways.
    project = node_project("oldest")
    with folder_in(project) as folder:
        shutil.copytree(project / "commonjs", folder, dirs_exist_ok=True)
        options = ["--target", "es2022", "--strict", "--skipLibCheck", "--types", "node"]
        for module in ["node16", "commonjs"]:
            run([tool("tsc"), "--module", module, *options, "consumer.ts"], cwd=folder)
        jest = [tool("jest"), "--runInBand", "--no-cache", "--config", '{"transform": {}}']
        run(jest, cwd=folder, env=environment(client_db))


def test_the_readmes_first_lines_work(db: Database) -> None:
    run_examples(db.connect(), PACKAGE / "README.md")
    (code,) = re.findall(r"```js\n(.*?)```", (PACKAGE / "README.md").read_text(), re.DOTALL)
    port = free_port()
    code = code.replace("3000", f'{port}, "127.0.0.1"')

    def answer() -> Reply | None:
        with suppress(ConnectionRefusedError):
            return get(f"http://127.0.0.1:{port}")
        return None

    command = ["node", "--input-type=module", "--eval", code]
    with subprocess.Popen(command, cwd=node_project("newest"), env=environment(db)) as process:
        try:
            reply = eventually(answer)
        finally:
            process.terminate()
    assert reply and (reply.text, reply.headers["X-RateLimit-Remaining"]) == ("ok", "99")


def test_the_middleware_of_the_projects_readme(empty_db: Database) -> None:
    page = ROOT / "README.md"
    run_examples(empty_db.connect(), page)
    code = f"""
        import express from "express";
        const app = express().use((request, _, next) => {{
          request.user = request.query.id && {{ id: request.query.id }};
          next();
        }});
        {code_block(page, "// Express")}
        const server = app.listen(0, "127.0.0.1", async () => {{
          for (const path of ["/?id=8", "/"]) {{
            const {{ headers }} = await fetch(`http://127.0.0.1:${{server.address().port}}${{path}}`);
            console.log(headers.get("X-RateLimit-Limit"));
          }}
          process.exit();
        }});"""
    command = ["node", "--input-type=module", "--eval", code]
    limits = run(command, cwd=node_project("newest"), env=environment(empty_db))
    assert limits.split() == ["100", "500"]


def test_the_manuals_command_prints_the_stores_rule_set() -> None:
    command = code_block(ROOT / "docs/node.md", "node --print").split(" | ")[0]
    assert run(shlex.split(command), cwd=node_project("newest")).strip() == STORES_SQL.strip()
