"""Small rules for the tests of guards and requests."""

from typing import Any

from harness import Conn


def per_minute(limit: Any, key: str, name: str = "minute", **fields: Any) -> dict[str, Any]:
    policy = {"algorithm": "fixed_window", "limit": limit, "window": 60}
    return {"name": name, "key": key, "policy": policy, **fields}


def used(conn: Conn) -> dict[str, Any]:
    """What each key has used, leaving out the keys that have used nothing."""
    return dict(conn.rows("SELECT key, used FROM rate_limit.usage WHERE used > 0"))
