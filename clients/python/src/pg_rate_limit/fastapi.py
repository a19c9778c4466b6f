"""A limit on one route or router of FastAPI, as a dependency."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from fastapi import HTTPException, Response
from fastapi.requests import HTTPConnection

from ._async import AsyncRateLimiter
from ._decision import Decision
from ._errors import RateLimitExceeded, Refusal
from ._http import MERGED, merge_headers
from ._protocol import Amount
from .asgi import _EXCHANGE, _ask, default_context

__all__ = ["rate_limit"]


def rate_limit(
    limiter: AsyncRateLimiter,
    rule_set: str,
    context: Callable[[Any], object] = lambda request: default_context(request.scope),
    *,
    cost: Amount | Callable[[Any], Amount | Awaitable[Amount]] = 1,
    skip: Callable[[Any], object] | None = None,
) -> Callable[..., Awaitable[Decision | None]]:
    """A dependency that charges the request to a rule set, and gives the decision.

    `context`, `cost` and `skip` are asked of the request, and may be async. Inside
    `RateLimitMiddleware`, that answers a denial. Otherwise it is an `HTTPException`.
    """

    async def dependency(request: HTTPConnection, response: Response) -> Decision | None:
        if skip and await _ask(skip, request):
            return None
        amount = await _ask(cost, request) if callable(cost) else cost
        exchange = request.scope.get(_EXCHANGE)
        try:
            decision = await limiter.enforce(rule_set, await _ask(context, request), cost=amount)
        except Refusal as refusal:
            if isinstance(refusal, RateLimitExceeded):
                request.state.rate_limit = refusal.decision
            if exchange is not None:
                raise
            headers = _merged(response, refusal.headers)
            raise HTTPException(refusal.status, refusal.body, headers) from refusal

        request.state.rate_limit = decision
        # FastAPI ignores `response` if the handler returns one of its own; the middleware sees all.
        if exchange is not None:
            exchange.headers = merge_headers(exchange.headers, decision.headers)
        else:
            headers = _merged(response, decision.headers)
            for name in MERGED:
                del response.headers[name]
            response.headers.update(headers)
        return decision

    return dependency


def _merged(response: Response, headers: Mapping[str, str]) -> dict[str, str]:
    """With those that an earlier dependency has left."""
    earlier = {name: response.headers[name] for name in MERGED if name in response.headers}
    return merge_headers(earlier, headers)
