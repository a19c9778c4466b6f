"""The application of app.py in Django."""

import threading
import time
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import HttpRequest, HttpResponse, StreamingHttpResponse
from django.urls import path
from django.utils.decorators import method_decorator
from django.views import View
from psycopg.conninfo import conninfo_to_dict

from pg_rate_limit import Decision
from pg_rate_limit.django import get_limiter, rate_limit

urlpatterns: list[Any] = []
finished = threading.Event()


def context(request: HttpRequest) -> object:
    return {"user": request.headers.get("x-user"), "limit": request.headers.get("x-limit", 1000)}


def index(_: HttpRequest, **__: str) -> HttpResponse:
    return HttpResponse("ok")


async def async_index(_: HttpRequest, **__: str) -> HttpResponse:
    return HttpResponse("ok")


def fail(_: HttpRequest) -> HttpResponse:
    raise RuntimeError("the handler failed")


def query(_: HttpRequest) -> HttpResponse:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 'ok'")
        return HttpResponse(cursor.fetchone()[0])


@rate_limit("route", context)
def route(request: Any) -> HttpResponse:
    return HttpResponse(request.rate_limit.remaining)


def context_from_a_query(request: HttpRequest) -> object:
    query(request)
    return context(request)


@method_decorator(rate_limit("once", context_from_a_query), name="dispatch")
class AsyncView(View):
    async def get(self, _: HttpRequest) -> HttpResponse:
        return HttpResponse("ok")


def reserve(_: HttpRequest) -> HttpResponse:
    with get_limiter().reserve("three", {"user": "all"}, cost=4):
        return HttpResponse("ok")


def endless(request: HttpRequest) -> StreamingHttpResponse:
    reservation = get_limiter().reserve("llm", context(request), cost=4000)

    def stream() -> Iterator[str]:
        with reservation:
            while True:
                yield "chunk\n"
                time.sleep(0.01)

    return StreamingHttpResponse(stream())


def late(request: HttpRequest) -> StreamingHttpResponse:
    with get_limiter().reserve("tokens", context(request), cost=4000) as reservation:

        def stream() -> Iterator[str]:
            yield "status: "
            yield str(reservation.settle(cost=1000))

        return StreamingHttpResponse(stream())


def throw(request: HttpRequest) -> HttpResponse:
    try:
        with get_limiter().reserve("three", context(request)):
            raise PermissionError
    except PermissionError:
        return HttpResponse(status=401)


def job(request: HttpRequest) -> HttpResponse:
    with get_limiter().reserve("slot", context(request), ttl=1) as reservation:
        finished.wait()
        return HttpResponse("lost" if reservation.lost else "ok")


def finish(_: HttpRequest) -> HttpResponse:
    finished.set()
    return HttpResponse("ok")


def log_in(request: HttpRequest, password: str) -> HttpResponse:
    if password == "fail":
        fail(request)
    time.sleep(0.02)
    return HttpResponse(status=200 if password == "right" else 401)


async def async_log_in(request: HttpRequest, password: str) -> HttpResponse:
    return log_in(request, password)


def on_denied(_: HttpRequest, decision: Decision) -> HttpResponse:
    return HttpResponse(f"not now: {decision.failed_rule}", status=418)


def create(url: str, rule_set: str, options: dict[str, Any], *, asynchronous: bool) -> Any:
    database = conninfo_to_dict(url)
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        DATABASES={
            "default": {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": database.pop("dbname"),
                "OPTIONS": database,
            }
        },
        MIDDLEWARE=["pg_rate_limit.django.RateLimitMiddleware"],
        RATE_LIMIT={
            "CONNINFO": url,
            "OPTIONS": options,
            "RULE_SET": rule_set,
            "CONTEXT": f"{__name__}.context",
            "SKIP": lambda request: request.path == "/health",
        },
    )
    view: Any = async_index if asynchronous else index
    failures = rate_limit("three", context, count_if=lambda response: response.status_code == 401)
    plain = (fail, query, route, reserve, endless, late, throw, job, finish)
    routes: dict[str, Any] = {handler.__name__: handler for handler in plain} | {
        "": view,
        "health": view,
        "once": rate_limit("once", context)(view),
        "class": AsyncView.as_view(),
        "custom/": rate_limit("once", context, on_denied=on_denied)(view),
        "default/<rest>": rate_limit("default")(view),
        "login/<password>": failures(async_log_in if asynchronous else log_in),
    }
    urlpatterns.extend(path(route, handler) for route, handler in routes.items())
    return get_asgi_application() if asynchronous else get_wsgi_application()
