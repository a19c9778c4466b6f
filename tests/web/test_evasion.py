"""A client cannot get past a rule by the way in which it spells or spoils its request."""

from pathlib import Path

import pytest

from harness import Conn, Database, Server
from harness.calls import used
from harness.manual import statements
from harness.postgrest import SUPABASE, PostgREST, limited_api, user
from harness.rules import per_minute

MANUAL = Path(__file__).parents[2] / "docs/postgrest.md"


def request_path(conn: Conn, raw: str) -> object:
    conn.one("SELECT set_config('request.path', %s, false)", raw)
    return conn.one("SELECT rl_request() ->> 'path'")


def test_every_spelling_of_a_path_is_limited(empty_db: Database) -> None:
    api, admin = limited_api(empty_db), empty_db.connect()
    admin.define("api", [per_minute(1, "all", when='$.path == "/rpc/export"')])
    api.at(0)
    assert api.run("POST", "/rpc/export", "SELECT 1").status == 200
    for path in ["/rpc/%65xport", "/%72pc/export/", "//rpc//export", "/x/../rpc/./export"]:
        assert api.run("POST", path, "SELECT 1").status == 429, path
    assert api.run("POST", "/rpc/%2565xport", "SELECT 1").status == 200


def test_no_escape_makes_a_request_fail(conn: Conn, shared_server: Server) -> None:
    assert request_path(conn, "/%C3%A9/%00%ff%zz%") == "/é/\ufffd\ufffd%zz%"
    latin = shared_server.create_database(options="ENCODING LATIN1 LOCALE 'C' TEMPLATE template0")
    assert request_path(latin.connect(), "/%C3%A9") == "/é"
    assert request_path(latin.connect(), "/a%E5%88%B6") == "/a?"
    latin.drop()


@pytest.mark.parametrize(
    ("entry", "address"),
    [
        ("203.0.113.9:4711", "203.0.113.9"),
        ("[2001:db8::1]:4711", "2001:db8::1"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("2001:db8::1:80", "2001:db8::1:80"),
    ],
)
def test_the_address_has_no_port(conn: Conn, entry: str, address: str) -> None:
    conn.one("SELECT set_config('request.headers', %s, false)", f'{{"x-forwarded-for": "{entry}"}}')
    assert conn.one("SELECT rl_request() ->> 'ip'") == address


def test_the_manuals_export_is_charged_when_a_cast_returns_it_in_an_error(
    db: Database, conn: Conn
) -> None:
    conn.execute(SUPABASE)
    for statement in statements(MANUAL):
        conn.execute(statement)
    response = PostgREST(db).run("POST", "/rpc/export", "SELECT export(3)::int", jwt=user("u1"))
    assert "page page page" in response.body["message"]
    assert used(conn) == {"u1": 3}


def test_response_headers_list_a_rule_once_however_often_it_decides(conn: Conn) -> None:
    conn.define("one", [per_minute(100, "all", 'a, "b'), per_minute(200, "all", "shared")])
    conn.define("two", [{"include": "one"}, per_minute(300, "all", "own")])
    sizes = []
    with conn.transaction():
        for _ in range(3):
            conn.execute("SELECT rl_enforce_request('two'), rl_enforce_request('one')")
            sent = conn.one("SELECT current_setting('response.headers')::jsonb")
            sizes.append(len(sent))
    assert sizes[0] == sizes[-1]
    assert [header["RateLimit"] for header in sent if "RateLimit" in header] == [
        '"own";r=297;t=60',
        '"a, \\"b";r=94;t=60, "shared";r=194;t=60',
    ]
