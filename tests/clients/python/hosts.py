"""An application on another limiter. Usage: hosts.py (slowapi | flask) DATABASE_URL

It is served once for each storage and strategy, under /STORAGE/STRATEGY, and differs in no more.
"""

import sys
from typing import Any

from limits.strategies import STRATEGIES
from serve import serve_asgi, serve_wsgi

import pg_rate_limit.limits  # noqa: F401

host, url = sys.argv[1:]
VARIANTS = {
    f"/{storage}/{strategy}": {"storage_uri": uri, "strategy": strategy, "storage_options": options}
    for storage, uri, options in [("memory", "memory://", {}), ("postgres", url, {"timeout": "20"})]
    for strategy in STRATEGIES
}


def on_slowapi(prefix: str, options: dict[str, Any]) -> Any:
    from fastapi import FastAPI, Request, Response
    from slowapi import Limiter, _rate_limit_exceeded_handler
    from slowapi.errors import RateLimitExceeded

    def user(request: Request) -> str:
        return request.headers["x-user"]

    app = FastAPI()
    limiter = app.state.limiter = Limiter(user, headers_enabled=True, key_prefix=prefix, **options)
    app.exception_handler(RateLimitExceeded)(_rate_limit_exceeded_handler)

    @app.get("/few")
    @limiter.limit("5/day;8/month", cost=2)
    async def few(request: Request) -> Response:
        return Response("ok")

    @app.get("/many")
    @limiter.limit("20/day")
    def many(request: Request) -> Response:
        return Response("ok")

    return app


def on_flask(prefix: str, options: dict[str, Any]) -> Any:
    from flask import Flask, request
    from flask_limiter import Limiter

    def user() -> str:
        return request.headers["x-user"]

    app = Flask(__name__)
    # The limiter's decorators refer to it only weakly.
    limiter = app.config["LIMITER"] = Limiter(
        user, app=app, headers_enabled=True, key_prefix=prefix, **options
    )

    @app.get("/few")
    @limiter.limit("5/day;8/month", cost=2)
    def few() -> str:
        return "ok"

    @app.get("/many")
    @limiter.limit("20/day")
    def many() -> str:
        return "ok"

    return app


if host == "slowapi":
    from starlette.routing import Mount, Router

    serve_asgi(Router([Mount(at, on_slowapi(at, options)) for at, options in VARIANTS.items()]))
else:
    from werkzeug.exceptions import NotFound
    from werkzeug.middleware.dispatcher import DispatcherMiddleware

    apps = {at: on_flask(at, options) for at, options in VARIANTS.items()}
    serve_wsgi(lambda: DispatcherMiddleware(NotFound(), apps))
