"""Rules for the tests of the views and the console."""

from typing import Any


def per_minute(limit: int, name: str = "user", key: str = "user:{id}", **fields: Any) -> Any:
    policy = {"algorithm": "fixed_window", "limit": limit, "window": 60}
    return {"name": name, "key": key, "policy": policy, **fields}


def shared(limit: int, **fields: Any) -> Any:
    """A rule with one key for everybody."""
    return per_minute(limit, "global", "global", **fields)
