"""The examples of docs/python.md and of the package's README, run as they are written."""

import json
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from harness import ROOT, Database, run
from harness.examples import environment
from harness.manual import run_examples
from harness.packages import PYTHON_ENDS, python_environment
from harness.python_apps import code_block
from pg_rate_limit import STORES_SQL, RateLimiter

MANUAL = ROOT / "docs/python.md"
README = ROOT / "clients/python/README.md"
both_ends = pytest.mark.parametrize("end", PYTHON_ENDS)


@pytest.fixture
def manual_db(db: Database) -> Database:
    conn = db.connect()
    run_examples(conn, ROOT / "docs/clients.md")
    for name in ("llm", "projects"):
        policy = {"algorithm": "quota", "limit": 4500}
        conn.define(name, [{"name": name, "key": "{account}", "policy": policy}])
    return db


def program(db: Database, *parts: str) -> str:
    """A part that starts with `#` stands for that example of the manual."""
    code = [code_block(MANUAL, part) if part.startswith("#") else part for part in parts]
    return "\n".join([f"DATABASE_URL = {db.dsn!r}", *code])


def printed(code: str, env: dict[str, str]) -> Any:
    return json.loads(run([sys.executable, "-W", "ignore", "-c", code], env=env))


@contextmanager
def on_a_unix_socket(folder: Path, code: str, end: str, *server: str) -> Iterator[Path]:
    """Serves the `app` of `code`. The server's last argument is followed by its socket's number."""
    (folder / "example.py").write_text(code)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(folder / "socket"))
        listener.listen()
        command = [sys.executable, "-m", *server[:-1], f"{server[-1]}{listener.fileno()}"]
        with subprocess.Popen(
            [*command, "example:app"],
            cwd=folder,
            env=python_environment(end),
            pass_fds=[listener.fileno()],
        ) as process:
            try:
                yield folder / "socket"
            finally:
                process.terminate()


def status_and_remaining(address: Path, path: str) -> tuple[int, str | None]:
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(60)
        connection.sock.connect(str(address))
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.getheader("X-RateLimit-Remaining")


FASTAPI = ["from fastapi import FastAPI; app = FastAPI()", "# FastAPI", "# One route"]

UNDER_TEST_CLIENT = """
import json, types
from fastapi.testclient import TestClient

async def ask_model():
    for total in (500, 1000):
        yield types.SimpleNamespace(text="word ", total_tokens=total)

client, origin = TestClient(app), {"Origin": "https://example.org"}
replies = [client.options("/export", headers=origin | {"Access-Control-Request-Method": "GET"})]
replies += [client.post("/chat?account=7", headers=origin) for _ in range(2)]
replies += [client.get("/export", headers=origin) for _ in range(9)]
names = ("X-RateLimit-Remaining", "Access-Control-Allow-Origin")
print(json.dumps([[reply.status_code, *map(reply.headers.get, names)] for reply in replies]))
"""


@both_ends
def test_fastapi_under_its_test_client_with_cors(manual_db: Database, end: str) -> None:
    code = program(manual_db, *FASTAPI, "# A stream", UNDER_TEST_CLIENT)
    preflight, stream, no_stream, first, *_, denied = printed(code, python_environment(end))
    origin = "https://example.org"
    assert preflight == [200, None, origin]
    assert [stream, no_stream] == [[200, "99", origin], [429, "98", origin]]
    assert [first, denied] == [[200, "87", origin], [429, "9", origin]]
    assert manual_db.connect().peek("llm", {"account": 7})["remaining"] == 3500


@both_ends
def test_fastapi_on_a_unix_socket(manual_db: Database, scratch: Path, end: str) -> None:
    code = program(manual_db, *FASTAPI)
    with on_a_unix_socket(scratch, code, end, "uvicorn", "--fd=") as address:
        assert status_and_remaining(address, "/export") == (200, "89")


DJANGO_SETTINGS = """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

settings.configure(
    ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__, MIDDLEWARE=MIDDLEWARE, RATE_LIMIT=RATE_LIMIT)
password_is_right = lambda request: "right" in request.GET
"""
DJANGO_APP = "urlpatterns = [path('', log_in)]; app = get_wsgi_application()"


@both_ends
def test_django_on_a_unix_socket(manual_db: Database, scratch: Path, end: str) -> None:
    parts = ["MIDDLEWARE = []", "# settings.py", DJANGO_SETTINGS, "# views.py", DJANGO_APP]
    server = ["gunicorn", "--no-control-socket", "--bind=fd://"]
    with on_a_unix_socket(scratch, program(manual_db, *parts), end, *server) as address:
        replies = [status_and_remaining(address, path) for path in ("/?right", "/", "/")]
    assert replies == [(200, "89"), (401, "88"), (401, "77")]


def test_the_limiter(manual_db: Database) -> None:
    reply = SimpleNamespace(usage=SimpleNamespace(total_tokens=1250))
    with RateLimiter(manual_db.dsn, timeout=20) as limiter:
        names = {"limiter": limiter, "conn": manual_db.connect(), "account": 7}
        for example in ("# A quota", "# A block"):
            exec(code_block(MANUAL, example), names | {"call_model": lambda: reply})
        left = [limiter.peek(name, {"account": 7}).remaining for name in ("projects", "llm")]
    assert left == [4499, 3250]


@pytest.mark.parametrize("host", ["slowapi", "flask_limiter"])
def test_the_storage(db: Database, host: str) -> None:
    db.connect().execute(STORES_SQL)
    imports = f"from {host} import Limiter; from {host}.util import get_remote_address"
    start = "import flask; limiter.init_app(flask.Flask('app'))" if host == "flask_limiter" else ""
    check = "print(limiter._storage.incr('key', 60))"
    assert printed(program(db, imports, "# slowapi", start, check), python_environment()) == 1
    assert db.connect().one("SELECT key FROM rate_limit.usage") == "key"


def test_the_middleware_of_the_projects_readme(empty_db: Database) -> None:
    page = ROOT / "README.md"
    run_examples(empty_db.connect(), page)
    start = "from fastapi import FastAPI, testclient; app = FastAPI()"
    request = "print(testclient.TestClient(app).get('/docs').headers['X-RateLimit-Remaining'])"
    code = program(empty_db, start, "\n" + code_block(page, "# FastAPI"), request)
    assert printed(code, python_environment()) == 499


def test_the_readme_opens_with_five_lines_that_work(empty_db: Database) -> None:
    run_examples(empty_db.connect(), README)
    lines = code_block(README, "from fastapi")
    assert lines.count("\n") == 5
    request = "from fastapi.testclient import TestClient\nreply = TestClient(app).get('/docs')"
    code = f"{lines}{request}\nprint(reply.headers['X-RateLimit-Remaining'])"
    assert printed(code, environment(empty_db) | python_environment()) == 99
