"""Real nginx, Caddy and Traefik, each with the configuration that examples/proxies gives."""

import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import ROOT, UNPRIVILEGED, Conn, Database, eventually, free_port
from harness.console import CHECK_TOKEN, Console, console_on, operator_url
from harness.rules import per_minute

#: Gives the manual's code blocks in one language.
Blocks = Callable[[str], list[str]]

HEADERS = [
    "RateLimit",
    "RateLimit-Policy",
    *(f"X-RateLimit-{x}" for x in ("Limit", "Remaining", "Reset")),
]


def nginx(blocks: Blocks, home: Path) -> list[str]:
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {home}/{kind};" for kind in kinds)
    (home / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {home}/pid; events {{}}\n"
        f"http {{ access_log off; {paths}\n{blocks('nginx')[0]} }}"
    )
    return ["nginx", "-e", "stderr", "-c", str(home / "nginx.conf")]


def caddy(blocks: Blocks, home: Path) -> list[str]:
    options = "{\nadmin off\nauto_https off\ndefault_bind 127.0.0.1\n}\n"
    (home / "Caddyfile").write_text(options + blocks("caddyfile")[0])
    return ["caddy", "run"]


def traefik(blocks: Blocks, home: Path) -> list[str]:
    for block in blocks("yaml") + blocks("go"):
        path = home / block.split()[1]  # Each starts with its file's name, in a comment.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(block)
    with (home / "traefik.yml").open("a") as settings:
        settings.write("global: {checkNewVersion: false, sendAnonymousUsage: false}\n")
    return ["traefik", "--configFile=traefik.yml"]


class Application(BaseHTTPRequestHandler):
    """Answers with what it was sent."""

    def do_POST(self) -> None:
        sent = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body = json.dumps({"path": self.path, "headers": str(self.headers), "body": sent}).encode()
        self.send_response(201)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture(scope="module")
def application() -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), Application) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextmanager
def running(command: list[str], home: Path) -> Iterator[subprocess.Popen[bytes]]:
    prefix = Path(os.environ["RATE_LIMIT_CACHE"], "proxies")
    program = shutil.which(
        command[0], path=f"{prefix}/sbin:{prefix}/bin:{os.environ['PATH']}:/usr/sbin"
    )
    assert program, f"{command[0]} is missing: run scripts/setup test"
    env = {"HOME": str(home), "RATE_LIMIT_CONSOLE_CHECK_TOKEN": CHECK_TOKEN}
    with subprocess.Popen([program, *command[1:]], cwd=home, env=env, **UNPRIVILEGED) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("configure", [nginx, caddy, traefik])
def test_a_proxy_limits_as_the_manual_says(
    db: Database,
    conn: Conn,
    scratch: Path,
    application: int,
    configure: Callable[[Blocks, Path], list[str]],
):
    conn.define("web", [per_minute(2, "{ip} {method} {path} {headers.authorization}", "user")])
    proxy = Console(free_port())
    options = ["--trusted-proxies=1", "--check-token", CHECK_TOKEN]

    with ExitStack() as console_running:
        console = console_running.enter_context(console_on(operator_url(db, "web"), *options))
        local = {
            "listen 8080": f"listen 127.0.0.1:{proxy.port}",
            '":8080"': f'"127.0.0.1:{proxy.port}"',
            ":8080 {": f":{proxy.port} {{",
            ":8429": f":{console.port}",
            ":3000": f":{application}",
            " CHECK_TOKEN;": f" {CHECK_TOKEN};",
        }
        manual = (ROOT / "examples/proxies/README.md").read_text()
        manual = re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], manual)
        command = configure(lambda kind: re.findall(rf"```{kind}\n(.*?)```", manual, re.S), scratch)

        with running(command, scratch) as process:

            def is_ready() -> bool:
                """With no Authorization there is no key, so nothing is charged."""
                assert process.poll() is None
                try:
                    return proxy.request("/").status in (400, 500)
                except ConnectionError:
                    return False

            eventually(is_ready)
            sent = {
                "Authorization": "customer",
                "Host": "shop.example",
                "Origin": "https://partner.example",
                "X-Forwarded-For": "198.51.100.1",
                "X-Forwarded-Method": "GET",
                "X-Forwarded-Uri": "/elsewhere",
            }
            replies = [
                proxy.request("/orders?n=1", sent, method="POST", body="hi") for _ in range(3)
            ]
            console_running.close()
            assert proxy.request("/orders", sent, method="POST", body="hi").status >= 500

    assert [reply.status for reply in replies] == [201, 201, 429]
    assert [reply.headers["Retry-After"] for reply in replies] == [None, None, "60"]
    assert [reply.headers["X-RateLimit-Remaining"] for reply in replies] == ["1", "0", "0"]
    for reply in replies:
        assert [len(reply.headers.get_all(name, [])) for name in HEADERS] == [1] * len(HEADERS)
        assert CHECK_TOKEN not in reply.text + str(reply.headers)
    received = replies[0].json
    assert (received["path"], received["body"]) == ("/orders?n=1", "hi")
    assert "Authorization: customer" in received["headers"]
    assert conn.rows("SELECT key FROM rate_limit.usage") == [("127.0.0.1 POST /orders customer",)]
