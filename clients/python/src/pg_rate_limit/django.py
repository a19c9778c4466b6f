"""Middleware and a view decorator for Django, under WSGI or ASGI."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from asgiref.sync import iscoroutinefunction, markcoroutinefunction, sync_to_async
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest, HttpResponseBase, JsonResponse
from django.utils.module_loading import import_string

from ._client import logger
from ._decision import Decision
from ._errors import RateLimitExceeded, Refusal
from ._http import MERGED, context_of, merge_headers
from ._protocol import Amount
from ._sync import RateLimiter, Reservation

__all__ = ["RateLimitMiddleware", "default_context", "get_limiter", "rate_limit"]

View = TypeVar("View", bound=Callable[..., Any])

#: The settings that are a function, or the dotted path of one.
_FUNCTIONS = ("CONTEXT", "SKIP", "COUNT_IF", "ON_DENIED")
_SETTINGS = ("CONNINFO", "OPTIONS", "RULE_SET", "COST", *_FUNCTIONS)


def _settings(required: str) -> Mapping[str, Any]:
    given: Mapping[str, Any] = getattr(settings, "RATE_LIMIT", {})
    for name in given:
        if name not in _SETTINGS:
            known = ", ".join(_SETTINGS)
            raise ImproperlyConfigured(f'settings.RATE_LIMIT["{name}"] is not one of {known}')
    if required not in given:
        raise ImproperlyConfigured(f'settings.RATE_LIMIT["{required}"] is missing')
    return given


@functools.cache
def get_limiter() -> RateLimiter:
    """The limiter that `settings.RATE_LIMIT` describes."""
    given = _settings("CONNINFO")
    return RateLimiter(given["CONNINFO"], **given.get("OPTIONS", {}))


def default_context(request: HttpRequest) -> dict[str, object]:
    """The request's `ip`, `method` and `path`."""
    return context_of(request.META.get("REMOTE_ADDR"), request.method or "GET", request.path)


def rate_limit(
    rule_set: str,
    context: Callable[[HttpRequest], object] = default_context,
    *,
    cost: Amount | Callable[[HttpRequest], Amount] = 1,
    skip: Callable[[HttpRequest], object] | None = None,
    count_if: Callable[[HttpResponseBase], object] | None = None,
    on_denied: Callable[[HttpRequest, Decision], HttpResponseBase | None] | None = None,
) -> Callable[[View], View]:
    """Charges each request for a view, sync or async, to a rule set.

    With `count_if`, a request counts while it runs, and is given back if its response does not.
    `on_denied` may return the response to a denial. All are plain functions, and may use
    `request.user` and the ORM. The decision is left in `request.rate_limit`.
    """
    return _Limit(rule_set, context, cost, skip, count_if, on_denied).decorate


class RateLimitMiddleware:
    """Charges every request to the `RULE_SET` of `settings.RATE_LIMIT`.

    That may also have the other arguments of `rate_limit`, in capitals. A `RateLimitExceeded` or
    `RateLimitUnavailable` that a view raises is answered with 429 or 503.
    """

    sync_capable = async_capable = True

    def __init__(self, get_response: Callable[[HttpRequest], Any]) -> None:
        given = _settings("RULE_SET")
        functions = {
            name.lower(): import_string(value) if isinstance(value, str) else value
            for name, value in given.items()
            if name in _FUNCTIONS
        }
        get_limiter()  # A mistake in its settings shows at start-up.
        self._limit = _Limit(given["RULE_SET"], cost=given.get("COST", 1), **functions)
        self._respond = self._limit.decorate(get_response)
        if iscoroutinefunction(get_response):
            markcoroutinefunction(self)

    def __call__(self, request: HttpRequest) -> Any:
        return self._respond(request)

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        return self._limit.refuse(request, error) if isinstance(error, Refusal) else None


@dataclass(frozen=True)
class _Admission:
    """What a limit has made of a request before its view."""

    headers: Mapping[str, str] = field(default_factory=dict)
    reservation: Reservation | None = None
    refusal: HttpResponseBase | None = None


@dataclass(frozen=True)
class _Limit:
    rule_set: str
    context: Callable[[HttpRequest], object] = default_context
    cost: Amount | Callable[[HttpRequest], Amount] = 1
    skip: Callable[[HttpRequest], object] | None = None
    count_if: Callable[[HttpResponseBase], object] | None = None
    on_denied: Callable[[HttpRequest, Decision], HttpResponseBase | None] | None = None

    def __post_init__(self) -> None:
        # A coroutine is true, so an async `skip` would let every request through.
        for name, value in vars(self).items():
            if inspect.iscoroutinefunction(value):
                raise TypeError(f"{name} must be a plain function, even for an async view")

    def decorate(self, view: View) -> View:
        def limited(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            admission, response = self._admit(request), None
            if admission.refusal is not None:
                return admission.refusal
            try:
                response = view(request, *args, **kwargs)
            finally:
                self._conclude(admission, response)
            return _add_headers(response, admission.headers)

        async def alimited(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            admission, response = await sync_to_async(self._admit)(request), None
            if admission.refusal is not None:
                return admission.refusal
            try:
                answer = view(request, *args, **kwargs)
                response = await answer if inspect.isawaitable(answer) else answer
            finally:
                if admission.reservation is not None:
                    await sync_to_async(self._conclude)(admission, response)
            return _add_headers(response, admission.headers)

        return cast(View, functools.wraps(view)(alimited if _is_async(view) else limited))

    def refuse(self, request: HttpRequest, refusal: Refusal) -> HttpResponseBase:
        response = None
        if isinstance(refusal, RateLimitExceeded):
            cast(Any, request).rate_limit = refusal.decision
            if self.on_denied:
                response = self.on_denied(request, refusal.decision)
        if response is None:
            response = JsonResponse(dict(refusal.body), status=refusal.status)
        for name, value in refusal.headers.items():
            response.setdefault(name, value)
        return response

    def _admit(self, request: HttpRequest) -> _Admission:
        if self.skip and self.skip(request):
            return _Admission()
        context, reservation = self.context(request), None
        cost = self.cost(request) if callable(self.cost) else self.cost
        try:
            if self.count_if is None:
                decision = get_limiter().enforce(self.rule_set, context, cost=cost)
            else:
                reservation = get_limiter().reserve(self.rule_set, context, cost=cost)
                decision = reservation.decision
        except Refusal as refusal:
            return _Admission(refusal=self.refuse(request, refusal))
        cast(Any, request).rate_limit = decision
        return _Admission(decision.headers, reservation)

    def _conclude(self, admission: _Admission, response: HttpResponseBase | None) -> None:
        """A request that has no response, because its view raised or its client left, counts."""
        if admission.reservation is None or self.count_if is None:
            return
        counts = True
        try:
            counts = response is None or bool(self.count_if(response))
        except Exception:
            logger.exception("count_if failed, so the request counts")
        admission.reservation._conclude(counts=counts)


def _is_async(view: Callable[..., Any]) -> bool:
    """An async view's `dispatch` is a plain method, which `method_decorator` gives as a partial."""
    method = inspect.unwrap(view, stop=lambda function: isinstance(function, functools.partial))
    if isinstance(method, functools.partial) and getattr(method, "__name__", None) == "dispatch":
        owner = getattr(method.func, "__self__", None)
        return iscoroutinefunction(view) or getattr(owner, "view_is_async", False)
    return iscoroutinefunction(view)


def _add_headers(response: HttpResponseBase, headers: Mapping[str, str]) -> HttpResponseBase:
    inner = {name: response[name] for name in MERGED if name in response}
    for name in inner:
        del response[name]
    for name, value in merge_headers(headers, inner).items():
        response[name] = value
    return response
