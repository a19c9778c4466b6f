"""Middleware for FastAPI, Starlette and any other ASGI application."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from ._async import AsyncRateLimiter
from ._client import logger
from ._decision import Decision
from ._errors import RateLimitExceeded, Refusal
from ._http import MERGED, context_of, merge_headers
from ._protocol import Amount
from ._reservation import AsyncReservation

__all__ = ["RateLimitMiddleware", "ResponseStart", "Scope", "default_context"]

Scope = MutableMapping[str, Any]
_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]
_App = Callable[[Scope, _Receive, _Send], Awaitable[None]]

#: Under this key, a scope has the `_Exchange` of its innermost middleware.
_EXCHANGE = "pg_rate_limit.exchange"
#: The messages that start a response. Those that carry no status stand for the one given here.
_STARTS = {
    "http.response.start": None,
    "websocket.http.response.start": None,
    "websocket.accept": 101,
    "websocket.close": 403,
}
_MERGED_NAMES = {name.lower().encode(): name for name in MERGED}


@dataclass(frozen=True)
class ResponseStart:
    """What `count_if` is asked about. The names of the headers are in lower case."""

    status_code: int
    headers: Mapping[str, str]


def default_context(scope: Scope) -> dict[str, object]:
    """The request's `ip`, `method` and `path`."""
    host, _ = scope.get("client") or (None, None)
    return context_of(host, scope.get("method", "GET"), scope["path"])


class RateLimitMiddleware:
    """Charges each HTTP request and WebSocket handshake to a rule set.

    `context`, `cost` and `skip` are asked of the scope. With `count_if`, a request counts while it
    runs, and is given back if its response does not. `on_denied(scope, decision)` may return the
    response to a denial. Each of them may be async.

    The decision is left in `request.state.rate_limit`. A `RateLimitExceeded` or
    `RateLimitUnavailable` that the application raises is answered with 429 or 503 too.
    """

    def __init__(
        self,
        app: _App,
        *,
        limiter: AsyncRateLimiter,
        rule_set: str,
        context: Callable[[Scope], object] = default_context,
        cost: Amount | Callable[[Scope], Amount | Awaitable[Amount]] = 1,
        skip: Callable[[Scope], object] | None = None,
        count_if: Callable[[ResponseStart], object] | None = None,
        on_denied: Callable[[Scope, Decision], _App | Awaitable[_App | None] | None] | None = None,
    ) -> None:
        if not isinstance(limiter, AsyncRateLimiter):
            raise TypeError("limiter must be an AsyncRateLimiter")
        self._app = app
        self._limiter = limiter
        self._rule_set = rule_set
        self._context = context
        self._cost = cost
        self._skip = skip
        self._count_if = count_if
        self._on_denied = on_denied

    async def __call__(self, scope: Scope, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self._app(scope, receive, send)
        exchange = scope[_EXCHANGE] = _Exchange(send, self._count_if)
        try:
            if not (self._skip and await _ask(self._skip, scope)):
                await self._admit(scope, exchange)
            await self._app(scope, receive, exchange.send)
        except Refusal as refusal:
            if exchange.has_started:
                raise
            exchange.held.clear()
            await self._refuse(scope, receive, exchange, refusal)
        finally:
            await exchange.finish()

    async def _admit(self, scope: Scope, exchange: "_Exchange") -> None:
        context = await _ask(self._context, scope)
        cost = await _ask(self._cost, scope) if callable(self._cost) else self._cost
        if self._count_if is None:
            decision = await self._limiter.enforce(self._rule_set, context, cost=cost)
        else:
            exchange.reservation = await self._limiter.reserve(self._rule_set, context, cost=cost)
            decision = exchange.reservation.decision
        exchange.headers = decision.headers
        scope.setdefault("state", {})["rate_limit"] = decision

    async def _refuse(
        self, scope: Scope, receive: _Receive, exchange: "_Exchange", refusal: Refusal
    ) -> None:
        is_websocket = scope["type"] == "websocket"
        response: _App | None = None
        if isinstance(refusal, RateLimitExceeded):
            scope.setdefault("state", {})["rate_limit"] = refusal.decision
            if self._on_denied:
                response = await _ask(self._on_denied, scope, refusal.decision)
        if is_websocket and "websocket.http.response" not in (scope.get("extensions") or ()):
            # Before the handshake is accepted, the server turns this into a 403.
            return await exchange.send({"type": "websocket.close"})

        async def send(message: _Message) -> None:
            if message["type"] == "http.response.start":
                own = list(message.get("headers", ()))
                names = {name.lower() for name, _ in own}
                added = [header for header in _encode(refusal.headers) if header[0] not in names]
                message = {**message, "headers": own + added}
            if is_websocket:
                message = {**message, "type": f"websocket.{message['type']}"}
            await exchange.send(message)

        if response is not None:
            return await response({**scope, "type": "http"}, receive, send)
        body = json.dumps(refusal.body).encode()
        headers = _encode({"Content-Type": "application/json", "Content-Length": str(len(body))})
        await send({"type": "http.response.start", "status": refusal.status, "headers": headers})
        await send({"type": "http.response.body", "body": body})


class _Exchange:
    """The response to one request, on its way out through the middleware."""

    def __init__(self, send: _Send, count_if: Callable[[ResponseStart], object] | None) -> None:
        self.headers: Mapping[str, str] = {}
        self.reservation: AsyncReservation | None = None
        self.has_started = False
        #: A mounted application answers any exception with a 500, and only then raises it. So a
        #: 500 is held back until it is known not to stand for a refusal.
        self.held: list[_Message] = []
        self._send = send
        self._count_if = count_if

    async def send(self, message: _Message) -> None:
        if self.held or message.get("status") == 500:
            self.held.append(message)
        else:
            await self._pass_on(message)

    async def finish(self) -> None:
        try:
            for message in self.held:
                await self._pass_on(message)
        finally:
            if self.reservation is not None:
                await self.reservation._conclude(counts=True)

    async def _pass_on(self, message: _Message) -> None:
        if not self.has_started and message["type"] in _STARTS:
            self.has_started = True
            own = [(name.lower(), value) for name, value in message.get("headers", ())]
            if self.reservation is not None:
                status = _STARTS[message["type"]] or message["status"]
                headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in own}
                # Before the client has the response, so that its next request sees the outcome.
                if not await self._counts(ResponseStart(status, headers)):
                    await self.reservation._conclude(counts=False)
            if self.headers:
                message = {**message, "headers": self._with_limits(own)}
        await self._send(message)

    async def _counts(self, response: ResponseStart) -> bool:
        try:
            return self._count_if is None or bool(await _ask(self._count_if, response))
        except Exception:
            logger.exception("count_if failed, so the request counts")
            return True

    def _with_limits(self, own: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
        others, inner = [], {}
        for name, value in own:
            if name in _MERGED_NAMES:
                inner[_MERGED_NAMES[name]] = value.decode("latin-1")
            else:
                others.append((name, value))
        return others + _encode(merge_headers(self.headers, inner))


async def _ask(function: Callable[..., object], *arguments: object) -> Any:
    answer = function(*arguments)
    return await answer if inspect.isawaitable(answer) else answer


def _encode(headers: Mapping[str, str]) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode("latin-1")) for name, value in headers.items()]
