"""Policies and rules, as `rl_define` takes them."""

from typing import Any

Json = dict[str, Any]


def fixed(limit: Any, window: Any = 60) -> Json:
    return {"algorithm": "fixed_window", "limit": limit, "window": window}


def log(limit: Any, window: Any = 60) -> Json:
    return {"algorithm": "sliding_window", "limit": limit, "window": window}


def counter(limit: Any, window: Any = 60, **more: Any) -> Json:
    return {"algorithm": "sliding_window_counter", "limit": limit, "window": window, **more}


def bucket(capacity: Any, **rate: Any) -> Json:
    return {"algorithm": "token_bucket", "capacity": capacity, **rate}


def shaper(leak_rate: Any, **more: Any) -> Json:
    return {"algorithm": "shaping_leaky_bucket", "leak_rate": leak_rate, **more}


def quota(limit: Any) -> Json:
    return {"algorithm": "quota", "limit": limit}


def policies(limit: int, span: int = 60) -> dict[str, Json]:
    """Every limiting algorithm, set to admit `limit` at once and as much again in each `span`."""
    every = [
        fixed(limit, span),
        log(limit, span),
        counter(limit, span),
        bucket(limit, per=span),
        {"algorithm": "leaky_bucket", "capacity": limit, "leak_rate": limit, "per": span},
        shaper(limit, per=span, capacity=limit),
        {"algorithm": "gcra", "burst": limit, "interval": span / limit},
        quota(limit),
    ]
    return {policy["algorithm"]: policy for policy in every}


ALGORITHMS = list(policies(1))
#: The shaper books slots, which are never given back once another follows them.
COUNTING_ALGORITHMS = [name for name in ALGORITHMS if name != "shaping_leaky_bucket"]


def rule(policy: Any, **fields: Any) -> Json:
    return {"name": "n", "key": "k", "policy": policy, **fields}


def per_minute(limit: Any, key: str, name: str = "minute", **fields: Any) -> Json:
    return {**rule(fixed(limit), name=name, key=key), **fields}


def per_user(limit: Any, name: str = "user", **fields: Any) -> Json:
    """So many a minute for each `id`."""
    return per_minute(limit, "user:{id}", name, **fields)


def shared(limit: Any, **fields: Any) -> Json:
    """So many a minute for everybody together."""
    return per_minute(limit, "global", "global", **fields)


def quota_rule(limit: Any, name: str = "user", key: str = "user:{id}", **fields: Any) -> Json:
    """It never renews, so the answers do not depend on the clock."""
    return {**rule(quota(limit), name=name, key=key), **fields}
