"""What the middleware of every framework does alike."""

from collections.abc import Mapping

#: The `ip` of a peer that has none, as on a Unix socket or in a test client. They share one key.
_NO_ADDRESS = "0.0.0.0"

_LISTS = ("RateLimit", "RateLimit-Policy")
_REMAINING = "X-RateLimit-Remaining"
#: These describe one limit together.
_GROUP = ("X-RateLimit-Limit", _REMAINING, "X-RateLimit-Reset")
#: The headers that `merge_headers` reads and writes.
MERGED = (*_LISTS, *_GROUP, "Retry-After")


def context_of(host: str | None, method: str, path: str) -> dict[str, object]:
    is_address = host is not None and ("." in host or ":" in host)
    # A client can put a NUL in its path, and Postgres cannot hold one.
    path = path.replace("\0", "\N{REPLACEMENT CHARACTER}")
    return {"ip": host if is_address else _NO_ADDRESS, "method": method, "path": path}


def merge_headers(outer: Mapping[str, str], inner: Mapping[str, str]) -> dict[str, str]:
    """The headers of two limits on one request. `inner` decided later."""
    merged = {name: value for name, value in inner.items() if name not in _GROUP}
    for name in _LISTS:
        if name in outer:
            merged[name] = f"{outer[name]}, {inner[name]}" if name in inner else outer[name]
    tighter = min(inner, outer, key=_remaining)
    return merged | {name: tighter[name] for name in _GROUP if name in tighter}


def _remaining(headers: Mapping[str, str]) -> float:
    """The application may have set the header itself, to anything."""
    try:
        return float(headers[_REMAINING])
    except (KeyError, ValueError):
        return float("inf")
