"""Replays the transaction that PostgREST runs for a request, and derives its HTTP response."""

import json
import re
from dataclasses import dataclass
from typing import Any

import psycopg
from psycopg import sql
from psycopg.types.json import Jsonb

from .client import Database

ADDRESS = "203.0.113.9"

SUPABASE_ROLES = """
    CREATE ROLE anon NOINHERIT;
    CREATE ROLE authenticated NOINHERIT;
    CREATE ROLE service_role NOINHERIT BYPASSRLS;
    CREATE ROLE authenticator LOGIN NOINHERIT IN ROLE anon, authenticated, service_role;
"""
SUPABASE_OBJECTS = """
    CREATE SCHEMA extensions;
    GRANT USAGE ON SCHEMA public, extensions TO anon, authenticated, service_role;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public
        GRANT ALL ON FUNCTIONS TO anon, authenticated, service_role;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public
        GRANT ALL ON TABLES TO anon, authenticated, service_role;
    ALTER DEFAULT PRIVILEGES IN SCHEMA public
        GRANT ALL ON SEQUENCES TO anon, authenticated, service_role;
    CREATE TABLE notes (id int GENERATED ALWAYS AS IDENTITY, body text NOT NULL);
"""
SUPABASE = SUPABASE_ROLES + SUPABASE_OBJECTS

_STATUS_OF_SQLSTATE = {"PT429": 429, "25006": 405, "42501": 403}
_HEADER_NAME = re.compile(r"[A-Za-z0-9-]+")
_HEADER_VALUE = re.compile(r"[ -~]+")
_POLICY_ITEM = r'"((?:[ !#-\[\]-~]|\\["\\])*)"((?:;[a-z]+=\d{1,15})+)'


def parse_policies(header: str) -> list[tuple[str, dict[str, int]]]:
    """Reads a structured-field list of strings with integer parameters, and nothing else."""
    assert re.fullmatch(f"{_POLICY_ITEM}(?:, ?{_POLICY_ITEM})*", header), header
    return [
        (
            re.sub(r"\\(.)", r"\1", name),
            {key: int(value) for key, value in re.findall(r";(\w+)=(\d+)", parameters)},
        )
        for name, parameters in re.findall(_POLICY_ITEM, header)
    ]


def user(sub: str, **claims: Any) -> dict[str, Any]:
    """The claims of a signed-in user."""
    return {"role": "authenticated", "sub": sub, **claims}


@dataclass
class Response:
    status: int
    header_list: list[tuple[str, str]]
    body: Any

    def __post_init__(self) -> None:
        for name, value in self.header_list:
            assert _HEADER_NAME.fullmatch(name), name
            assert _HEADER_VALUE.fullmatch(value), value

    @property
    def headers(self) -> dict[str, str]:
        return dict(self.header_list)


class PostgREST:
    """One pooled connection, reused for every request, with its clock frozen at T0."""

    def __init__(self, db: Database, pre_request: str | None = None) -> None:
        self.pre_request = pre_request
        self.search_path = "public, extensions"
        # Only a superuser sets the clock, so the connection becomes authenticator afterwards.
        self.conn = db.connect()
        self.at(0)

    def at(self, seconds: float) -> None:
        self.conn.execute("RESET SESSION AUTHORIZATION")
        self.conn.at(seconds)
        self.conn.execute("SET SESSION AUTHORIZATION authenticator")

    def get(self, table: str = "notes", **request: Any) -> Response:
        query = sql.SQL("SELECT coalesce(json_agg(t), '[]') FROM {} t")
        return self.run("GET", f"/{table}", query.format(sql.Identifier(table)), **request)

    def post(self, table: str, rows: list[dict[str, Any]], **request: Any) -> Response:
        query = sql.SQL(
            "WITH source AS (INSERT INTO {table} ({columns}) SELECT {columns} "
            "FROM jsonb_populate_recordset(NULL::{table}, {rows}) RETURNING 1) "
            "SELECT NULL FROM (SELECT count(*) FROM source) t"
        ).format(
            table=sql.Identifier(table),
            columns=sql.SQL(", ").join(map(sql.Identifier, rows[0])),
            rows=Jsonb(rows),
        )
        return self.run("POST", f"/{table}", query, success=201, **request)

    def rpc(
        self, function: str, arguments: dict[str, Any], method: str = "POST", **request: Any
    ) -> Response:
        """Arguments go by name, as text for Postgres to cast."""
        named = sql.SQL(", ").join(
            sql.SQL("{} := {}").format(
                sql.Identifier(name), value if isinstance(value, str) else json.dumps(value)
            )
            for name, value in arguments.items()
        )
        query = sql.SQL("SELECT to_json({}({}))").format(sql.Identifier(function), named)
        return self.run(method, f"/rpc/{function}", query, **request)

    def run(
        self,
        method: str,
        path: str,
        query: str | sql.Composed,
        *,
        jwt: dict[str, Any] | None = None,
        headers: dict[str, str] | None = None,
        stable: bool = False,
        success: int = 200,
    ) -> Response:
        claims = jwt or {"role": "anon"}
        settings = {
            "search_path": self.search_path,
            "role": claims["role"],
            "request.jwt.claims": json.dumps(claims),
            "request.method": method,
            "request.path": path,
            "request.headers": json.dumps(
                {"x-forwarded-for": ADDRESS} if headers is None else headers
            ),
        }
        access = "READ ONLY" if stable or method in ("GET", "HEAD") else "READ WRITE"
        self.conn.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED {access}")
        try:
            for name, value in settings.items():
                self.conn.one("SELECT pg_catalog.set_config(%s, %s, true)", name, value)
            if self.pre_request:
                self.conn.execute(f"SELECT {self.pre_request}()")
            [(body,)] = self.conn.execute(query)
            added = self.conn.one("SELECT pg_catalog.current_setting('response.headers', true)")
            self.conn.execute("COMMIT")
        except psycopg.Error as error:
            self.conn.execute("ROLLBACK")
            return _error_response(error.diag, anonymous=jwt is None)
        entries = json.loads(added or "[]")
        assert isinstance(entries, list) and all(len(entry) == 1 for entry in entries), added
        return Response(success, [pair for entry in entries for pair in entry.items()], body)


def _error_response(error: psycopg.errors.Diagnostic, *, anonymous: bool) -> Response:
    if error.sqlstate == "PGRST":
        message = json.loads(error.message_primary or "")
        detail = json.loads(error.message_detail or "")
        assert {"code", "message"} <= message.keys() <= {"code", "message", "details", "hint"}
        assert all(isinstance(value, str) for value in message.values()), message
        assert isinstance(detail["status"], int)
        body = {"details": None, "hint": None, **message}
        return Response(detail["status"], list(detail["headers"].items()), body)
    status = _STATUS_OF_SQLSTATE.get(error.sqlstate or "", 400)
    body = {
        "code": error.sqlstate,
        "message": error.message_primary,
        "details": error.message_detail,
        "hint": error.message_hint,
    }
    return Response(401 if status == 403 and anonymous else status, [], body)


def limited_api(db: Database, schema: str = "public") -> PostgREST:
    """Sets up an empty database as Supabase does, with rule set `api` enforced on each request."""
    with db.connect() as conn:
        conn.execute(SUPABASE)
        conn.execute(f"""
            CREATE EXTENSION rate_limit SCHEMA {schema};
            CREATE FUNCTION limit_request() RETURNS void
            LANGUAGE plpgsql SECURITY DEFINER SET search_path = ''
            AS $$ BEGIN PERFORM {schema}.rl_enforce_request('api'); END $$""")
    return PostgREST(db, "public.limit_request")
