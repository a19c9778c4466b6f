"""The same requests go to the replay that the other tests use, and to a real PostgREST.

The real one runs where the variable POSTGREST names its program.
"""

import json
import os
from collections.abc import Iterator

import pytest

from harness import Conn, Database
from harness.calls import used
from harness.postgrest import ADDRESS, PostgREST, limited_api, user
from harness.postgrest_server import PostgRESTServer, postgrest_server
from harness.rules import per_minute

Api = PostgREST | PostgRESTServer

NOTE = [{"body": "hello"}]
PROGRAM = os.environ.get("POSTGREST", "")
REAL = pytest.param("real", marks=pytest.mark.skipif(not PROGRAM, reason="POSTGREST is not set"))


@pytest.fixture(params=["replay", REAL])
def api(request: pytest.FixtureRequest, empty_db: Database) -> Iterator[Api]:
    """Each address may make three requests a minute, and each user one note and ten pages."""
    replay = limited_api(empty_db.freeze())
    with empty_db.connect() as conn:
        conn.define("api", [per_minute(3, "{ip|ip}")])
        conn.define("notes", [per_minute(1, "note:{rl.jwt.sub}", when="$.rl.jwt.sub != null")])
        conn.define("export", [per_minute(10, "pages:{jwt.sub}")])
        conn.execute("""
            CREATE TRIGGER guard AFTER INSERT ON notes
            FOR EACH ROW EXECUTE FUNCTION rl_guard('notes');
            CREATE FUNCTION export(pages int) RETURNS jsonb SECURITY DEFINER
            RETURN rl_enforce_request('export', cost => pages) -> 'allowed'""")
    if request.param == "replay":
        yield replay
    else:
        with postgrest_server(PROGRAM, empty_db, "public.limit_request") as server:
            yield server


@pytest.fixture
def admin(empty_db: Database, api: Api) -> Conn:
    return empty_db.connect()


def test_gets_are_counted_then_refused_with_headers(api: Api) -> None:
    responses = [api.get() for _ in range(4)]
    assert [response.status for response in responses] == [200, 200, 200, 429]
    assert [response.headers["X-RateLimit-Remaining"] for response in responses] == list("2100")
    refused = responses[-1]
    assert refused.headers["Retry-After"] == "60"
    assert refused.headers["RateLimit"] == '"minute";r=0;t=60'
    assert (refused.body["code"], refused.body["message"]) == ("PT429", "rate limit exceeded")
    assert json.loads(refused.body["details"])["retry_after"] == 60


def test_a_failed_post_counts_and_a_refused_one_stores_nothing(api: Api, admin: Conn) -> None:
    bodies = [[{"body": None}], NOTE, NOTE, NOTE]
    assert [api.post("notes", body).status for body in bodies] == [400, 201, 201, 429]
    assert admin.one("SELECT count(*) FROM notes") == 2


def test_forged_forwarded_for_entries_make_no_new_key(api: Api, admin: Conn) -> None:
    for forged in ("198.51.100.1", "junk"):
        assert api.get(headers={"x-forwarded-for": f"{forged}, {ADDRESS}"}).status == 200
    assert used(admin) == {ADDRESS: 2}


def test_a_guard_reads_the_token_and_gives_a_plain_429(api: Api) -> None:
    first, second, other = (api.post("notes", NOTE, jwt=user(sub)) for sub in ("u1", "u1", "u2"))
    assert (first.status, second.status, other.status) == (201, 429, 201)
    assert "Retry-After" not in second.headers
    assert json.loads(second.body["details"])["retry_after"] == 60


def test_an_rpc_charges_its_own_cost(api: Api, admin: Conn) -> None:
    allowed, denied = (api.rpc("export", {"pages": 6}, jwt=user("u1")) for _ in range(2))
    assert (allowed.status, allowed.body) == (200, True)
    assert (denied.status, denied.headers["Retry-After"]) == (429, "60")
    assert used(admin) == {ADDRESS: 2, "pages:u1": 6}


def test_a_client_cannot_spend_the_allowance_of_another(api: Api, admin: Conn) -> None:
    call = {"rule_set": "api", "context": {"ip": "198.51.100.1"}}
    assert api.rpc("rl_consume", call).status == 401
    assert api.rpc("rl_consume", call, jwt=user("u1")).status == 403
    assert used(admin) == {ADDRESS: 2}
