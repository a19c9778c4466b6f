"""A real PostgREST, with the `get`, `post` and `rpc` of the replay in postgrest.py."""

import base64
import hmac
import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from .checks import eventually
from .client import Database
from .http import fetch
from .installation import free_port
from .postgrest import ADDRESS, Response

_SECRET = "a secret for tests, of 32 characters or more"


def _token(claims: dict[str, Any]) -> str:
    def encode(data: bytes) -> bytes:
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    header = {"alg": "HS256", "typ": "JWT"}
    signed = b".".join(encode(json.dumps(part).encode()) for part in (header, claims))
    return (signed + b"." + encode(hmac.digest(_SECRET.encode(), signed, "sha256"))).decode()


@dataclass(frozen=True)
class PostgRESTServer:
    url: str

    def get(self, table: str = "notes", **request: Any) -> Response:
        return self._send("GET", f"/{table}", None, **request)

    def post(self, table: str, rows: list[dict[str, Any]], **request: Any) -> Response:
        return self._send("POST", f"/{table}", rows, **request)

    def rpc(self, function: str, arguments: dict[str, Any], **request: Any) -> Response:
        return self._send("POST", f"/rpc/{function}", arguments, **request)

    def _send(
        self,
        method: str,
        path: str,
        body: Any,
        *,
        jwt: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
    ) -> Response:
        sent = {"x-forwarded-for": ADDRESS} if headers is None else dict(headers)
        sent["content-type"] = "application/json"
        if jwt is not None:
            sent["authorization"] = f"Bearer {_token(jwt)}"
        reply = fetch(self.url, method, path, body, sent)
        return Response(reply.status, reply.headers.items(), reply.json if reply.text else None)


@contextmanager
def postgrest_server(program: str, db: Database, pre_request: str) -> Iterator[PostgRESTServer]:
    """It knows the tables and functions that exist when it starts."""
    port, admin_port = free_port(), free_port()
    settings = {
        "PGRST_DB_URI": f"postgresql://authenticator@127.0.0.1:{db.server.port}/{db.name}",
        "PGRST_DB_ANON_ROLE": "anon",
        "PGRST_DB_PRE_REQUEST": pre_request,
        "PGRST_JWT_SECRET": _SECRET,
        "PGRST_SERVER_HOST": "127.0.0.1",
        "PGRST_SERVER_PORT": str(port),
        "PGRST_ADMIN_SERVER_PORT": str(admin_port),
    }

    with subprocess.Popen([program], env=settings) as process:

        def is_ready() -> bool:
            assert process.poll() is None, "PostgREST has exited"
            with suppress(ConnectionError):
                return fetch(f"http://127.0.0.1:{admin_port}", "GET", "/ready").status == 200
            return False

        try:
            eventually(is_ready)
            yield PostgRESTServer(f"http://127.0.0.1:{port}")
        finally:
            process.kill()
