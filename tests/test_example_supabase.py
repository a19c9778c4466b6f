"""examples/supabase, through a replay of PostgREST's SQL."""

from typing import Any

import pytest

from harness import Database
from harness.examples import load
from harness.postgrest import SUPABASE, PostgREST, user

PRO = {"plan": "pro"}


@pytest.fixture
def supabase(empty_db: Database) -> PostgREST:
    conn = empty_db.connect()
    conn.execute(SUPABASE)
    load(empty_db, "supabase/setup.sql")
    [setting] = conn.one("SELECT rolconfig FROM pg_roles WHERE rolname = 'authenticator'")
    return PostgREST(empty_db, setting.removeprefix("pgrst.db_pre_request="))


def allowance(api: PostgREST, jwt: dict[str, Any] | None) -> tuple[int, int]:
    body = api.rpc("my_allowance", {}, "GET", jwt=jwt).body
    assert body.keys() == {"limit", "remaining", "reset_at"}
    return body["limit"], body["remaining"]


def test_anonymous_callers_are_limited_by_address(supabase: PostgREST) -> None:
    assert [supabase.get().status for _ in range(21)] == [200] * 20 + [429]
    assert supabase.get(headers={"x-forwarded-for": "198.51.100.1"}).status == 200
    assert supabase.get(jwt=user("u1")).status == 200


def test_upgrade_raises_the_limit_and_keeps_what_was_used(supabase: PostgREST) -> None:
    assert [supabase.get(jwt=user("u1")).status for _ in range(61)] == [200] * 60 + [429]
    assert supabase.get(jwt=user("u1", user_metadata=PRO)).status == 429
    assert allowance(supabase, user("u1", app_metadata=PRO)) == (600, 539)


def test_callers_see_their_own_allowance(supabase: PostgREST) -> None:
    supabase.post("notes", [{"body": "hello"}], jwt=user("u1"))
    seen = [allowance(supabase, jwt) for jwt in (user("u1"), user("u2"), None)]
    assert seen == [(60, 58), (60, 59), (20, 19)]


def test_service_role_is_not_limited(supabase: PostgREST) -> None:
    response = supabase.get(jwt={"role": "service_role"})
    assert (response.status, response.headers) == (200, {})


def test_running_the_set_up_again_keeps_usage(empty_db: Database, supabase: PostgREST) -> None:
    supabase.get()
    load(empty_db, "supabase/setup.sql")
    assert allowance(supabase, None) == (20, 18)


def test_a_request_that_fails_is_charged(supabase: PostgREST) -> None:
    for jwt, expected in [(None, (20, 18)), (user("u1"), (60, 58))]:
        assert supabase.get("missing", jwt=jwt).status >= 400
        assert allowance(supabase, jwt) == expected


def test_a_plan_limits_the_projects_that_a_user_has(
    empty_db: Database, supabase: PostgREST
) -> None:
    def create(name: str, count: int = 1) -> int:
        return supabase.post("projects", [{"name": "x"}] * count, jwt=user(name)).status

    ann, bob = (f"00000000-0000-0000-0000-00000000000{n}" for n in (1, 2))
    conn = empty_db.connect()
    conn.execute("""CREATE SCHEMA auth; GRANT USAGE ON SCHEMA auth TO authenticated;
        CREATE FUNCTION auth.uid() RETURNS uuid
        RETURN (current_setting('request.jwt.claims')::jsonb ->> 'sub')::uuid""")
    load(empty_db, "supabase/projects.sql")
    assert [create(ann, 3), create(ann), create(bob)] == [201, 429, 201]
    conn.execute("DELETE FROM projects WHERE id = 1")
    load(empty_db, "supabase/projects.sql")
    assert [create(ann), create(ann)] == [201, 429]
    conn.one("INSERT INTO private.plans VALUES (%s, 'pro')", ann)
    assert [create(ann, 47), create(ann)] == [201, 429]
