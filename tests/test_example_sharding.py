"""examples/sharding: two routers with PL/Proxy in front of two shards."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import psycopg
import pytest

from harness import OLDEST_MAJOR, ROOT, Conn, Database, Installation, NewServer, in_parallel, raises

EXAMPLE = ROOT / "examples" / "sharding"
LIMIT = 100
TENANTS = [f"tenant-{number}" for number in range(6)]


@dataclass
class Cluster:
    routers: list[Database]
    shards: list[Database]

    def tenant_on(self, shard: int) -> str:
        conn = self.routers[0].connect()
        return next(t for t in TENANTS if conn.one("SELECT tenant_hash(%s)", t) % 2 == shard)


def consume(conn: Conn, tenant: str | None, context: Any = None) -> Any:
    return conn.one("SELECT tenant_consume(%s, 'api', %s)", tenant, context or {})


@pytest.fixture
def cluster(new_server: NewServer) -> Cluster:
    shards = [new_server().create_database("limits", extension=False) for _ in range(2)]
    variables = ["--set=password=unused"]
    for number, shard in enumerate(shards):
        shard.connect().execute("CREATE ROLE router LOGIN")
        shard.run("psql", "-X", "--set=ON_ERROR_STOP=1", f"--file={EXAMPLE / 'shard.sql'}")
        address = f"host=127.0.0.1 port={shard.server.port} dbname=limits connect_timeout=2"
        variables.append(f"--set=shard{number}={address}")

    # Debian packages PL/Proxy only for its own PostgreSQL.
    oldest = Installation.staged(OLDEST_MAJOR)
    routers = [new_server(installation=oldest).create_database(extension=False) for _ in range(2)]
    for router in routers:
        script = f"--file={EXAMPLE / 'router.sql'}"
        router.run("psql", "-X", "--set=ON_ERROR_STOP=1", *variables, script)
        router.connect().execute("""
            CREATE ROLE app LOGIN;
            GRANT EXECUTE ON FUNCTION tenant_consume TO app""")
    return Cluster(routers, shards)


def test_each_tenant_gets_exactly_its_limit_through_any_router(cluster: Cluster) -> None:
    def client(number: int) -> Counter[str]:
        conn = cluster.routers[number % 2].connect(user="app")
        return Counter(t for t in TENANTS * (LIMIT // 2) if consume(conn, t)["allowed"])

    assert sum(in_parallel(4, client), Counter()) == dict.fromkeys(TENANTS, LIMIT)

    keys = "SELECT key FROM rate_limit.usage WHERE rule = 'tenant'"
    first, second = ({key for (key,) in shard.connect().rows(keys)} for shard in cluster.shards)
    assert first and second and not first & second


def test_a_shard_that_is_down_is_an_error_for_its_tenants_alone(cluster: Cluster) -> None:
    lost, safe = cluster.tenant_on(0), cluster.tenant_on(1)
    connected, fresh = (router.connect(user="app") for router in cluster.routers)
    assert consume(connected, lost)["remaining"] == LIMIT - 1

    cluster.shards[0].server.stop()
    for conn in (connected, fresh):
        with pytest.raises(psycopg.Error, match=r"tenant_consume.*\[limits\].*connection"):
            consume(conn, lost)
        assert consume(conn, safe)["allowed"]

    cluster.shards[0].server.start()
    assert consume(connected, lost)["remaining"] == LIMIT - 2


def test_a_remote_charge_outlives_the_callers_rollback(cluster: Cluster) -> None:
    conn = cluster.routers[0].connect(user="app")
    with conn.transaction(force_rollback=True):
        consume(conn, "acme")
    assert consume(conn, "acme")["remaining"] == LIMIT - 2


def test_only_granted_roles_spend_and_only_for_the_tenant_they_name(cluster: Cluster) -> None:
    router = cluster.routers[0]
    conn = router.connect(user="app")
    assert consume(conn, "acme", {"tenant": "other"})["rules"][0]["key"] == "acme"
    with pytest.raises(psycopg.Error, match="NULL"):
        consume(conn, None)
    with raises("22023", "tenant"):
        consume(conn, "")

    router.connect().execute("CREATE ROLE stranger LOGIN")
    with raises("42501"):
        consume(router.connect(user="stranger"), "acme")
