"""The PostgREST tests, through the relay."""

import pytest

from harness import Conn, Database
from harness.calls import used
from harness.hosted import Hosted, borrow_tests
from harness.postgrest import PostgREST
from harness.rules import per_minute
from web import test_evasion, test_postgrest

LEFT_OUT = {"test_functions_run_no_sql_that_safeupdate_could_refuse": "it is about the library"}
globals().update(borrow_tests(test_postgrest, but=LEFT_OUT))
test_the_address_has_no_port = test_evasion.test_the_address_has_no_port
test_headers_list_a_rule_once = (
    test_evasion.test_response_headers_list_a_rule_once_however_often_it_decides
)


@pytest.fixture
def empty_db(hosted: Hosted) -> Database:
    """What `PostgREST` connects to, as a superuser who then becomes `authenticator`."""
    return Hosted(hosted, hosted.limiter, "postgres")


@pytest.fixture
def admin(conn: Conn) -> Conn:
    conn.define("api", [per_minute(2, "{ip|ip}")])
    return conn


@pytest.fixture
def api(empty_db: Database, admin: Conn) -> PostgREST:
    admin.execute("""
        CREATE FUNCTION limit_request() RETURNS void
        LANGUAGE plpgsql SECURITY DEFINER SET search_path = ''
        AS $$ BEGIN PERFORM public.rl_enforce_request('api'); END $$""")
    return PostgREST(empty_db, "public.limit_request")


def test_rules_see_the_requests_role(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(9, "{role}")])
    assert [api.get().status, api.get(jwt={"role": "service_role"}).status] == [200, 200]
    assert used(admin) == {"anon": 1, "service_role": 1}


def test_rules_see_the_decoded_path_and_no_port(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(9, "{ip} {path}")])
    api.run("POST", "/rpc/%65xport", "SELECT 1", headers={"x-forwarded-for": "192.0.2.1:4711"})
    assert used(admin) == {"192.0.2.1 /rpc/export": 1}


def test_a_denial_leaves_no_key_or_token_in_either_log(
    api: PostgREST, admin: Conn, hosted: Hosted
) -> None:
    admin.define("api", [per_minute(2, "{headers.authorization}")])
    admin.define("notes", [per_minute(1, "{rl.headers.authorization}", cost=2)])
    admin.execute("""CREATE TRIGGER guard AFTER INSERT ON notes
                     FOR EACH ROW EXECUTE FUNCTION rl_guard('notes')""")
    headers = {"authorization": "Bearer a-secret-token"}
    responses = [
        api.get(headers=headers),
        api.post("notes", [{"body": ""}], headers=headers),
        api.get(headers=headers),
    ]
    assert [response.status for response in responses] == [200, 429, 429]
    assert "rate limit exceeded" in hosted.server.log
    assert "a-secret-token" not in hosted.server.log + hosted.limiter.server.log
