"""The Python package's options, and its oldest driver."""

import sys
from typing import Any

import pytest
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings

from harness import MAJOR, ROOT, run
from harness.packages import python_environment
from pg_rate_limit import AsyncRateLimiter, RateLimiter, asgi, django


async def always(*_: object) -> Any:
    return True


def test_an_unknown_or_unusable_option_is_an_error() -> None:
    misspelt: dict[str, Any] = {"countIf": always}
    with pytest.raises(TypeError, match="countIf"):
        asgi.RateLimitMiddleware(always, limiter=AsyncRateLimiter(), rule_set="api", **misspelt)
    with pytest.raises(TypeError, match="must be an AsyncRateLimiter"):
        asgi.RateLimitMiddleware(always, limiter=RateLimiter(), rule_set="api")  # type: ignore[arg-type]
    with pytest.raises(TypeError, match="skip must be a plain function"):
        django.rate_limit("api", skip=always)

    settings.configure()
    with (
        override_settings(RATE_LIMIT={"CONNINFO": "", "RULE_SET": "api", "COUNTIF": always}),
        pytest.raises(ImproperlyConfigured, match=r'"COUNTIF"\] is not one of'),
    ):
        django.RateLimitMiddleware(always)


def test_the_limiters_tests_pass_on_the_oldest_psycopg() -> None:
    env = python_environment("oldest") | {"PG_MAJOR": str(MAJOR)}
    versions = "import psycopg; print(psycopg.__version__, psycopg.pq.version() // 10000)"
    assert run([sys.executable, "-c", versions], env=env).split() == ["3.2.0", "16"]
    files = ["tests/clients/test_python.py", "tests/clients/test_python_reservations.py"]
    run([sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *files], cwd=ROOT, env=env)
