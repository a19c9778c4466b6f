"""rl_request: the current HTTP request as a context."""

import json
from typing import Any

import pytest

from harness import Conn, Database, raises
from harness.postgrest import ADDRESS, SUPABASE, PostgREST, user


def request_with(conn: Conn, headers: dict[str, str]) -> Any:
    conn.one("SELECT set_config('request.headers', %s, false)", json.dumps(headers))
    return conn.one("SELECT rl_request()")


def test_has_the_request_and_forgets_it_on_a_reused_connection(db: Database, conn: Conn) -> None:
    conn.execute(SUPABASE)
    api = PostgREST(db)
    assert api.rpc("rl_request", {}, "GET", jwt=user("u1")).body == {
        "ip": ADDRESS,
        "method": "GET",
        "path": "/rpc/rl_request",
        "role": "authenticated",
        "jwt": user("u1"),
        "headers": {"x-forwarded-for": ADDRESS},
    }
    assert api.conn.one("SELECT current_setting('request.headers')") == ""
    assert api.conn.one("SELECT rl_request()") == {"role": "authenticator"}


def test_outside_a_request_has_the_role_alone(conn: Conn) -> None:
    assert conn.one("SELECT rl_request()") == {"role": "postgres"}


def test_role_is_not_the_owner_of_a_security_definer_function(conn: Conn) -> None:
    conn.execute("""
        CREATE FUNCTION definer() RETURNS jsonb SECURITY DEFINER RETURN rl_request();
        CREATE ROLE "Odd Role";
        SET ROLE "Odd Role" """)
    assert conn.one("SELECT definer()") == {"role": "Odd Role"}


@pytest.mark.parametrize(
    ("proxies", "forwarded_for", "ip"),
    [
        (1, "203.0.113.9", "203.0.113.9"),
        (1, "198.51.100.1, 203.0.113.9", "203.0.113.9"),
        (1, "junk, 203.0.113.9", "203.0.113.9"),
        (1, ',,"\\,203.0.113.9 ', "203.0.113.9"),
        (1, "junk,\t2001:db8::1", "2001:db8::1"),
        (2, "junk, 198.51.100.1, 203.0.113.9", "198.51.100.1"),
        (2, "203.0.113.9", None),
        (1, "", None),
        (1, "198.51.100.1,", None),
    ],
)
def test_ip_is_counted_from_the_right(
    conn: Conn, proxies: int, forwarded_for: str, ip: str | None
) -> None:
    conn.execute(f"SET rate_limit.trusted_proxies = {proxies}")
    request = request_with(conn, {"x-forwarded-for": forwarded_for})
    assert request.get("ip") == ip
    assert ("ip" in request) == (ip is not None)


@pytest.mark.parametrize("name", ["cf-connecting-ip", "CF-Connecting-IP"])
def test_ip_header_names_the_only_header_that_is_read(conn: Conn, name: str) -> None:
    conn.execute(f"SET rate_limit.ip_header = '{name}'")
    forged = {"x-forwarded-for": "198.51.100.1"}
    assert "ip" not in request_with(conn, forged)
    assert request_with(conn, forged | {"cf-connecting-ip": ADDRESS})["ip"] == ADDRESS


def test_setting_made_before_the_library_loads_is_ignored_for_a_plain_role(conn: Conn) -> None:
    conn.execute("CREATE ROLE plain; SET ROLE plain; SET rate_limit.trusted_proxies = 2")
    assert request_with(conn, {"x-forwarded-for": f"198.51.100.1, {ADDRESS}"})["ip"] == ADDRESS
    with raises("42501"):
        conn.execute("SET rate_limit.trusted_proxies = 2")
    with raises("42501"):
        conn.execute("SET rate_limit.ip_header = 'x-mine'")
