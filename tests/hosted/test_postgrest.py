"""The PostgREST tests, with the hosted file in place of the extension."""

from typing import Any

import pytest

from harness import Conn, Database
from harness.calls import used
from harness.hosted import Limiter
from harness.postgrest import PostgREST
from harness.rules import per_minute
from web import test_postgrest

#: One is about what a rollback gives back, and the other about the extension's own statements.
NOT_HOSTED = ("test_failed_request_counts", "test_functions_run_no_sql")

globals().update(
    (name, test)
    for name, test in vars(test_postgrest).items()
    if name.startswith("test_") and not name.startswith(NOT_HOSTED)
)


class HostedPostgREST(PostgREST):
    def __init__(self, db: Database, limiter: Limiter) -> None:
        self.limiter = limiter
        super().__init__(db, "public.limit_request")

    def at(self, seconds: float) -> None:
        super().at(seconds)
        self.limiter.at(seconds)


class Administrator:
    """Rules and usage are on the limiter's server. The hosted database's owner does the rest."""

    def __init__(self, owner: Conn, remote: Conn) -> None:
        self.owner, self.remote = owner, remote
        self.define, self.execute, self.one = remote.define, owner.execute, owner.one

    def rows(self, sql: str, *params: Any) -> Any:
        return (self.remote if "rate_limit." in sql else self.owner).rows(sql, *params)


@pytest.fixture
def api(empty_db: Database, hosted_limiter: Limiter, owner: Conn) -> PostgREST:
    owner.execute("""
        CREATE FUNCTION limit_request() RETURNS void
        LANGUAGE plpgsql SECURITY DEFINER SET search_path = ''
        AS $$ BEGIN PERFORM public.rl_enforce_request('api'); END $$""")
    return HostedPostgREST(empty_db, hosted_limiter)


@pytest.fixture
def admin(hosted_limiter: Limiter, owner: Conn) -> Any:
    admin = Administrator(owner, hosted_limiter.db.connect())
    admin.define("api", [per_minute(2, "{ip|ip}")])
    return admin


def test_a_failed_request_counts_against_every_rule(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(9, "commits", counts="commits")])
    assert api.post("notes", [{"body": None}]).body["code"] == "23502"
    assert used(admin) == {"commits": 1}


def test_rules_see_the_requests_role(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(9, "{role}")])
    assert [api.get().status, api.get(jwt={"role": "service_role"}).status] == [200, 200]
    assert used(admin) == {"anon": 1, "service_role": 1}


def test_a_denial_leaves_no_token_in_the_limiters_log(
    api: PostgREST, admin: Conn, hosted_limiter: Limiter
) -> None:
    admin.define("api", [per_minute(1, "all")])
    headers = {"authorization": "Bearer a-secret-token"}
    assert [api.get(headers=headers).status for _ in range(2)] == [200, 429]
    assert "a-secret-token" not in hosted_limiter.db.server.log


def test_rules_see_the_decoded_path_and_no_port(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(9, "{ip} {path}")])
    api.run("POST", "/rpc/%65xport", "SELECT 1", headers={"x-forwarded-for": "192.0.2.1:4711"})
    assert used(admin) == {"192.0.2.1 /rpc/export": 1}
