"""Applications whose way to the database fails, at both ends of each range of versions."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import Database, eventually
from harness.http import Reply, fetch
from harness.network import network_to
from harness.packages import PYTHON_ENDS
from harness.python_apps import python_app

pytestmark = [
    pytest.mark.parametrize("end", PYTHON_ENDS),
    pytest.mark.parametrize("framework", ["fastapi", "django-wsgi"]),
]


def get(url: str, path: str = "/") -> Reply:
    return fetch(url, "GET", path, headers={"X-User": "ann"})


def remaining(url: str) -> str | None:
    """None for a request that an outage let pass."""
    reply = get(url)
    assert reply.status == 200
    return reply.headers.get("X-RateLimit-Remaining")


def test_a_poolers_failure_and_a_silent_server_are_outages(
    client_db: Database, framework: str, end: str
) -> None:
    options = json.dumps({"timeout": 0.5, "allow_when_unavailable": True})
    with (
        network_to(client_db) as network,
        python_app(end, "app.py", framework, network.dsn, "thousand", options) as url,
        ThreadPoolExecutor() as pool,
    ):
        eventually(lambda: remaining(url))
        network.state = "fatal"
        assert [remaining(url), remaining(url)] == [None, None]
        network.state = "up"
        eventually(lambda: remaining(url))

        # The request to cancel gets no answer either. Waiting for one would freeze the process.
        network.state = "silent"
        assert pool.submit(remaining, url).result(timeout=20) is None
        time.sleep(0.1)
        assert pool.submit(get, url, "/health").result(timeout=20).status == 200
        network.state = "up"
        eventually(lambda: remaining(url))


def test_a_silent_first_host_and_a_dropped_connection_fail_no_call(
    client_db: Database, framework: str, end: str
) -> None:
    with network_to(client_db) as silent, network_to(client_db) as network:
        silent.state = "silent"
        dsn = network.dsn.replace("@", f"@127.0.0.1:{silent.port},")
        with python_app(end, "app.py", framework, dsn, "thousand", '{"timeout": 3}') as url:
            assert remaining(url) == "999"
            network.drop_connections()
            time.sleep(1)
            assert remaining(url) == "998"
