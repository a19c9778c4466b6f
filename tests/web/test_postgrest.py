"""The responses that PostgREST derives from rl_enforce_request and rl_guard."""

import json

import pytest

from harness import T0, Conn, Database
from harness.calls import used
from harness.postgrest import ADDRESS, PostgREST, limited_api, parse_policies, user
from harness.rules import per_minute

NOTE = [{"body": "hello"}]
ODD_TEXTS = ['a"b\\', "a\r\nSet-Cookie: x=1", 'x";r=9, "y', "naïve 制限 🙂", "%s %n 100%", "'; --"]


@pytest.fixture
def api(empty_db: Database) -> PostgREST:
    return limited_api(empty_db)


@pytest.fixture
def admin(empty_db: Database, api: PostgREST) -> Conn:
    """A superuser's connection. Each address may make two requests a minute."""
    conn = empty_db.connect()
    conn.at(0)
    conn.define("api", [per_minute(2, "{ip|ip}")])
    return conn


def test_get_is_counted_then_refused_with_headers(api: PostgREST, admin: Conn) -> None:
    api.at(52.5)
    first, second, third = api.get(), api.get(), api.get()
    headers = {
        "RateLimit-Policy": '"minute";q=2;w=60',
        "RateLimit": '"minute";r=0;t=8',
        "X-RateLimit-Limit": "2",
        "X-RateLimit-Remaining": "0",
        "X-RateLimit-Reset": str(int(T0.timestamp()) + 60),
    }
    assert (first.status, first.body, first.headers["X-RateLimit-Remaining"]) == (200, [], "1")
    assert (second.status, sorted(second.header_list)) == (200, sorted(headers.items()))
    assert (third.status, third.headers) == (429, headers | {"Retry-After": "8"})

    assert (third.body["code"], third.body["message"]) == ("PT429", "rate limit exceeded")
    assert json.loads(third.body["details"]) == {
        "allowed": False,
        "failed_rule": "minute",
        "reason": "limit",
        "limit": 2,
        "remaining": 0,
        "reset_at": "2040-01-01T00:01:00+00:00",
        "available_at": "2040-01-01T00:01:00+00:00",
        "retry_after": 7.5,
    }
    api.at(60)
    assert api.get().status == 200


def test_refused_post_stores_nothing(api: PostgREST, admin: Conn) -> None:
    assert [api.post("notes", NOTE).status for _ in range(3)] == [201, 201, 429]
    assert admin.one("SELECT count(*) FROM notes") == 2


@pytest.mark.parametrize("storage", ["logged", "unlogged", "memory"])
@pytest.mark.parametrize("counts", ["commits", "attempts"])
def test_pooled_connections_and_methods_share_a_counter(
    empty_db: Database, api: PostgREST, admin: Conn, storage: str, counts: str
) -> None:
    admin.define("api", [per_minute(4, "{ip|ip}", storage=storage, counts=counts)])
    other = PostgREST(empty_db, api.pre_request)
    responses = [
        api.get(),
        other.run("HEAD", "/notes", "SELECT 1"),
        api.rpc("now", {}, stable=True),
        other.post("notes", NOTE),
        api.get(),
    ]
    assert [response.status for response in responses] == [200, 200, 200, 201, 429]


def test_forged_forwarded_for_entries_make_no_new_key(api: PostgREST, admin: Conn) -> None:
    statuses = [
        api.get(headers={"x-forwarded-for": f"{forged}, {ADDRESS}"}).status
        for forged in ("198.51.100.1", "junk", "198.51.100.2")
    ]
    assert statuses == [200, 200, 429]
    assert used(admin) == {ADDRESS: 2}


@pytest.mark.parametrize("headers", [{}, {"x-forwarded-for": "junk"}])
def test_request_without_an_address_is_neither_served_nor_429(
    api: PostgREST, admin: Conn, headers: dict[str, str]
) -> None:
    api.get()
    response = api.get(headers=headers)
    assert (response.status, response.body["code"]) == (400, "22023")


def test_failed_request_counts_unless_a_rule_counts_commits(api: PostgREST, admin: Conn) -> None:
    quota = {"algorithm": "quota", "limit": 9, "period": "1 month"}
    rules = [
        per_minute(9, "rate"),
        per_minute(9, "commits", "chosen", counts="commits"),
        {"name": "month", "key": "quota", "policy": quota},
    ]
    admin.define("api", rules)
    assert api.post("notes", [{"body": None}]).body["code"] == "23502"
    assert api.post("notes", NOTE).status == 201
    assert used(admin) == {"rate": 2, "commits": 1, "quota": 2}


def test_headers_are_appended_to_those_already_set(api: PostgREST, admin: Conn) -> None:
    admin.execute("""
        CREATE FUNCTION cached() RETURNS void LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
            PERFORM set_config(
                'response.headers', '[{"Set-Cookie": "a=1"}, {"Set-Cookie": "b=2"}]', true);
            PERFORM rl_enforce_request('api');
        END $$""")
    api.pre_request = "cached"
    sent = api.get().header_list
    assert sent[:2] == [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")]
    assert len(sent) == 7

    api.pre_request = None
    assert api.get().header_list == []


def test_rpc_merges_its_context_over_the_request(api: PostgREST, admin: Conn) -> None:
    admin.define("export", [per_minute(10, "{jwt.sub}/{path}/{format}")])
    admin.execute("""
        CREATE FUNCTION export(pages int) RETURNS jsonb SECURITY DEFINER RETURN rl_enforce_request(
            rule_set => 'export', context => '{"path": "own", "format": "csv"}', cost => pages
        ) -> 'remaining'""")
    api.pre_request = None
    allowed, denied = (api.rpc("export", {"pages": 6}, jwt=user("u1")) for _ in range(2))
    assert (allowed.status, allowed.body, allowed.headers["X-RateLimit-Remaining"]) == (200, 4, "4")
    assert (denied.status, denied.headers["Retry-After"]) == (429, "60")
    assert used(admin) == {"u1/own/csv": 6}


def test_second_call_in_a_request_repeats_no_single_valued_header(
    api: PostgREST, admin: Conn
) -> None:
    admin.define("export", [per_minute(1, "all", "export")])
    admin.execute("""
        CREATE FUNCTION export() RETURNS boolean SECURITY DEFINER
        RETURN rl_enforce_request('export') IS NOT NULL""")
    sent = api.rpc("export", {}).header_list
    assert [value for name, value in sent if name == "X-RateLimit-Remaining"] == ["0"]
    policies = ", ".join(value for name, value in sent if name == "RateLimit-Policy")
    assert [name for name, _ in parse_policies(policies)] == ["minute", "export"]


def test_guard_gives_a_plain_429_with_the_numbers_in_the_body(api: PostgREST, admin: Conn) -> None:
    admin.define("notes", [per_minute(1, "{rl.jwt.sub}")])
    admin.execute("""
        CREATE TRIGGER guard AFTER INSERT ON notes
        FOR EACH ROW EXECUTE FUNCTION rl_guard('notes')""")
    assert api.post("notes", NOTE, jwt=user("u1")).status == 201
    refused = api.post("notes", NOTE, jwt=user("u1"))
    assert (refused.status, refused.headers) == (429, {})
    assert (refused.body["code"], refused.body["message"]) == ("PT429", "rate limit exceeded")
    assert json.loads(refused.body["details"])["retry_after"] == 60


def test_denial_that_never_ends_is_still_a_valid_429(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(1, "all", cost=2)])
    response = api.get()
    assert (response.status, json.loads(response.body["details"])["reason"]) == (429, "cost")
    assert "Retry-After" not in response.headers


def test_request_that_no_rule_covers_gets_no_headers(api: PostgREST, admin: Conn) -> None:
    admin.define("api", [per_minute(1, "all", when='$.method == "POST"')])
    response = api.get()
    assert (response.status, response.headers) == (200, {})


@pytest.mark.parametrize("text", ODD_TEXTS)
def test_no_text_breaks_a_header_or_the_error(api: PostgREST, admin: Conn, text: str) -> None:
    admin.define("api", [per_minute(1, "secret:{jwt.sub}:{headers.x-key}:{path}", name=text)])
    allowed, denied = (
        api.run("GET", f"/{text}", "SELECT 1", jwt=user(text), headers={"x-key": text})
        for _ in range(2)
    )
    assert (allowed.status, denied.status) == (200, 429)
    for response in (allowed, denied):
        [(name, parameters)] = parse_policies(response.headers["RateLimit"])
        assert parameters == {"r": 0, "t": 60}
        assert parse_policies(response.headers["RateLimit-Policy"]) == [(name, {"q": 1, "w": 60})]
        assert "secret" not in repr(response)
        if text.isascii() and text.isprintable() and "%" not in text:
            assert name == text
    assert json.loads(denied.body["details"])["failed_rule"] == text


def test_no_function_is_overloaded(admin: Conn) -> None:
    overloaded = """
        SELECT proname FROM pg_proc WHERE starts_with(proname, 'rl_')
        GROUP BY proname HAVING count(*) > 1"""
    assert admin.rows(overloaded) == []


def test_functions_run_no_sql_that_safeupdate_could_refuse(admin: Conn) -> None:
    plans: list[str] = []
    admin.add_notice_handler(lambda notice: plans.append(notice.message_primary or ""))
    admin.execute("""
        LOAD 'auto_explain';
        SET auto_explain.log_min_duration = 0;
        SET auto_explain.log_nested_statements = on;
        SET auto_explain.log_format = json;
        SET auto_explain.log_level = notice""")
    calls = [
        "SELECT rl_define('api', rl_export('api'))",
        "SELECT rl_grant('api', 'anon')",
        "SELECT rl_enforce_request('api', jsonb_build_object('ip', '::1'))",
        "SELECT rl_cancel(rl_reserve('api', jsonb_build_object('ip', '::1')) ->> 'reservation')",
        "SELECT rl_revoke('api', 'anon')",
        "SELECT rl_drop('api')",
    ]
    for call in calls:
        admin.execute(call)
    assert [json.loads(plan[plan.index("{") :])["Query Text"] for plan in plans] == calls
