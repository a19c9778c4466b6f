"""The application of app.py in FastAPI."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response, WebSocket
from fastapi.responses import PlainTextResponse, StreamingResponse
from starlette.datastructures import Headers
from starlette.routing import Mount, Router

from pg_rate_limit import AsyncRateLimiter, Decision
from pg_rate_limit.asgi import RateLimitMiddleware, Scope
from pg_rate_limit.fastapi import rate_limit


def context(scope: Scope) -> object:
    headers = Headers(scope=scope)
    return {"user": headers.get("x-user"), "limit": headers.get("x-limit", 1000)}


def of(request: Request) -> object:
    return context(request.scope)


async def index() -> str:
    return "ok"


async def fail() -> str:
    raise RuntimeError("the handler failed")


def new_app(*dependencies: Any) -> FastAPI:
    app = FastAPI(default_response_class=PlainTextResponse, dependencies=dependencies)
    app.get("/")(index)
    app.get("/fail")(fail)
    return app


def create(url: str, rule_set: str, options: dict[str, Any]) -> Router:
    limiter = AsyncRateLimiter(url, **options)
    app = new_app()

    async def skip(scope: Scope) -> bool:
        return bool(scope["path"] == "/health")

    app.add_middleware(
        RateLimitMiddleware, limiter=limiter, rule_set=rule_set, context=context, skip=skip
    )
    app.get("/health")(index)
    app.get("/once", dependencies=[Depends(rate_limit(limiter, "once", of))])(index)
    add_routes(app, limiter)
    add_reservations(app, limiter)
    add_mounts(app, limiter)

    # The dependencies of this one have no middleware around them.
    bare = new_app(*(Depends(rate_limit(limiter, name, of)) for name in ("once", "route")))
    reverse = new_app(*(Depends(rate_limit(limiter, name, of)) for name in ("route", "once")))
    return Router([Mount("/bare", bare), Mount("/reverse", reverse), Mount("", app)])


def add_routes(app: FastAPI, limiter: AsyncRateLimiter) -> None:
    @app.get("/route", dependencies=[Depends(rate_limit(limiter, "route", of))])
    async def route(request: Request) -> Response:
        return Response(str(request.state.rate_limit.remaining))

    @app.websocket("/socket")
    async def socket(websocket: WebSocket) -> None:
        await websocket.accept()
        await websocket.send_text("ok")
        await websocket.close()


def add_reservations(app: FastAPI, limiter: AsyncRateLimiter) -> None:
    finished = asyncio.Event()

    @app.get("/reserve")
    async def reserve() -> str:
        async with limiter.reserve("three", {"user": "all"}, cost=4):
            return "ok"

    @app.get("/endless")
    async def endless(request: Request) -> Response:
        reservation = await limiter.reserve("llm", of(request), cost=4000)

        async def stream() -> AsyncIterator[str]:
            async with reservation:
                while True:
                    yield "chunk\n"
                    await asyncio.sleep(0.01)

        return StreamingResponse(stream())

    @app.get("/late")
    async def late(request: Request) -> Response:
        async with limiter.reserve("tokens", of(request), cost=4000) as reservation:

            async def stream() -> AsyncIterator[str]:
                yield "status: "
                yield str(await reservation.settle(cost=1000))

            return StreamingResponse(stream())

    @app.get("/throw")
    async def throw(request: Request) -> str:
        async with limiter.reserve("three", of(request)):
            raise HTTPException(401)

    @app.get("/job")
    async def job(request: Request) -> str:
        async with limiter.reserve("slot", of(request), ttl=1) as reservation:
            await finished.wait()
            return "lost" if reservation.lost else "ok"

    @app.get("/finish")
    async def finish() -> str:
        finished.set()
        return "ok"


def add_mounts(app: FastAPI, limiter: AsyncRateLimiter) -> None:
    def mount(path: str, **options: Any) -> FastAPI:
        mounted = new_app()
        if options:
            mounted.add_middleware(RateLimitMiddleware, limiter=limiter, **options)
        app.mount(path, mounted)
        return mounted

    def on_denied(_: Scope, decision: Decision) -> Response:
        return Response(f"not now: {decision.failed_rule}", 418)

    def count_if(response: Any) -> bool:
        return bool(response.status_code == 401)

    mount("/custom", rule_set="once", context=context, on_denied=on_denied)
    mount("/default", rule_set="default")

    @mount("/login", rule_set="three", context=context, count_if=count_if).get("/{password}")
    async def log_in(password: str) -> Response:
        await asyncio.sleep(0.02)
        return Response(status_code=200 if password == "right" else 401)

    @mount("/mounted").get("/once")
    async def once(request: Request) -> str:
        await limiter.enforce("once", of(request))
        return "ok"
