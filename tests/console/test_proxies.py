"""Real nginx, Caddy and Traefik, and Envoy's requests, as examples/proxies configures each."""

import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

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


def test_envoys_configuration_passes_on_all_that_check_needs(db: Database, conn: Conn):
    """Envoy is not packaged for the tests' systems, so this sends what its manual says it would."""
    manual = (ROOT / "examples/proxies/README.md").read_text()
    text = re.findall(r"```json\n(.*?)```", manual, re.S)[0].replace("CHECK_TOKEN", CHECK_TOKEN)
    listener = json.loads(text)["static_resources"]["listeners"][0]
    manager = listener["filter_chains"][0]["filters"][0]["typed_config"]
    authz = manager["http_filters"][0]["typed_config"]
    service = authz["http_service"]

    def chosen(matcher: dict[str, Any], headers: Iterable[tuple[str, str]]) -> dict[str, str]:
        names = [pattern["exact"] for pattern in matcher["patterns"]]
        return {name.lower(): value for name, value in headers if name.lower() in names}

    # Only with this setting does Envoy add its client's address to what the client wrote.
    assert manager["use_remote_address"]
    sent = {
        "host": "shop.example",
        **chosen(authz["allowed_headers"], [("x-forwarded-for", "198.51.100.1,203.0.113.9")]),
        **{it["key"]: it["value"] for it in service["authorization_request"]["headers_to_add"]},
    }
    conn.define("web", [per_minute(1, "{ip|ip} {method} {path}", "user")])
    options = ["--trusted-proxies=1", "--check-token", CHECK_TOKEN]
    with console_on(operator_url(db, "web"), *options) as console:
        path = f"{service['path_prefix']}/orders?n=1"
        replies = [console.request(path, sent, method="POST") for _ in range(2)]

    assert [reply.status for reply in replies] == [200, 429]
    assert conn.rows("SELECT key FROM rate_limit.usage") == [("203.0.113.9 POST /orders",)]
    on_success = service["authorization_response"]["allowed_client_headers_on_success"]
    assert set(chosen(on_success, replies[0].headers.items())) == {it.lower() for it in HEADERS}
    assert authz["status_on_error"] == {"code": "ServiceUnavailable"}
