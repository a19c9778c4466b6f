"""A hosted database and its limiter, on two servers, as docs/hosted.md sets them up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from types import ModuleType
from typing import Any

import psycopg
import pytest

from .client import T0, Conn, Database
from .installation import ROOT
from .postgrest import SUPABASE_OBJECTS, SUPABASE_ROLES
from .server import Server, Settings

HOSTED_FILE = ROOT / "hosted/rate_limit.sql"
LIMITER_FILE = ROOT / "hosted/limiter.sql"
PASSWORD = "the-password-of-the-relay"
_SETTING_CLOCK = threading.Lock()


class HostedConn(Conn):
    limiter: Database

    def at(self, when: float | datetime | str) -> None:
        """The clock is the limiter's, and only its superuser sets it: for a new connection."""
        instant = when if isinstance(when, datetime | str) else T0 + timedelta(seconds=when)
        with _SETTING_CLOCK, self.limiter.connect() as admin:
            admin.execute(f"ALTER DATABASE {self.limiter.name} SET rate_limit.now = '{instant}'")
            self.execute("SELECT extensions.postgres_fdw_disconnect_all(); SELECT rl_request()")
            admin.execute(f"ALTER DATABASE {self.limiter.name} SET rate_limit.now = '{T0}'")


class Hosted(Database):
    """A database without the extension. Unless told, its connections are those of `user`."""

    def __init__(self, db: Database, limiter: Database, user: str = "owner") -> None:
        super().__init__(db.server, db.name)
        self._connections = db._connections
        self.limiter = limiter
        self.user = user

    def url(self, user: str | None = None) -> str:
        return super().url(user or self.user)

    def connect(self, user: str | None = None, **options: Any) -> Conn:
        conn = HostedConn.connect(self.url(user), **{"autocommit": True, **options})
        conn.limiter = self.limiter
        self._connections.append(conn)
        return conn


@contextmanager
def start_limiter(settings: Settings | None = None, **options: Any) -> Iterator[Server]:
    """It asks `relay` for a password, without which postgres_fdw lets only a superuser connect."""
    server = Server(settings, **options)
    access = server.data / "pg_hba.conf"
    access.write_text(f"host all relay 127.0.0.1/32 scram-sha-256\n{access.read_text()}")
    with server:
        with server.database("postgres").connect() as conn:
            conn.execute(f"CREATE ROLE relay LOGIN PASSWORD '{PASSWORD}'")
        yield server


@contextmanager
def start_service(settings: Settings | None = None, **options: Any) -> Iterator[Server]:
    """It has Supabase's roles, and `owner`, who is no superuser."""
    with Server(settings, **options) as server:
        with server.database("postgres").connect() as conn:
            conn.execute(f"{SUPABASE_ROLES}; CREATE ROLE owner LOGIN CREATEROLE")
            conn.execute("GRANT SET ON PARAMETER session_replication_role TO owner")
        yield server


def provide(service: Server) -> Database:
    """A new database with only what Supabase gives its owner, default privileges included."""
    db = service.create_database(extension=False, options="OWNER owner")
    with db.connect() as provider:
        provider.execute(f"""
            SET ROLE owner; {SUPABASE_OBJECTS}; RESET ROLE;
            CREATE EXTENSION postgres_fdw SCHEMA extensions;
            GRANT USAGE ON FOREIGN DATA WRAPPER postgres_fdw TO owner""")
    return db


def link(db: Database, limiter: Database) -> Hosted:
    """Runs both files. `relay` is an administrator of the limiter."""
    with limiter.connect() as admin:
        admin.execute(LIMITER_FILE.read_text())
        admin.execute("GRANT SELECT, INSERT, UPDATE, DELETE ON rate_limit.rules TO relay")
    with db.connect("owner") as owner:
        owner.execute(f"""
            CREATE SERVER rate_limit FOREIGN DATA WRAPPER postgres_fdw
                OPTIONS (host '127.0.0.1', port '{limiter.server.port}', dbname '{limiter.name}');
            CREATE USER MAPPING FOR CURRENT_USER SERVER rate_limit
                OPTIONS (user 'relay', password '{PASSWORD}')""")
        owner.execute(HOSTED_FILE.read_text())
    return Hosted(db, limiter)


def check_at_commit(hosted: Hosted) -> Hosted:
    """Has the relay do what it does on a server whose postgres_fdw forgets a lost connection."""
    with hosted.connect() as owner:
        owner.execute("""CREATE OR REPLACE FUNCTION rate_limit_relay.forgets_lost_connections()
                         RETURNS boolean RETURN true""")
    return hosted


def show_tables(hosted: Hosted) -> Hosted:
    """For tests that read the schema `rate_limit`, as they would on the limiter."""
    with hosted.limiter.connect() as admin:
        admin.execute("GRANT SELECT ON ALL TABLES IN SCHEMA rate_limit TO relay")
    with hosted.connect() as owner:
        owner.execute("""
            CREATE SCHEMA rate_limit;
            IMPORT FOREIGN SCHEMA rate_limit LIMIT TO (usage, journal, logged_counters, rules)
                FROM SERVER rate_limit INTO rate_limit""")
    return hosted


def fail_commit(conn: Conn) -> None:
    """Postgres finds that it cannot empty the first table only after postgres_fdw has committed."""
    conn.execute("""
        CREATE TEMPORARY TABLE emptied (id int PRIMARY KEY) ON COMMIT DELETE ROWS;
        CREATE TEMPORARY TABLE kept (id int REFERENCES emptied)""")
    with suppress(psycopg.errors.FeatureNotSupported):
        conn.execute("COMMIT")
        pytest.fail("the transaction has committed")


def usage(conn: Conn, account: int) -> Any:
    """What `rl_usage` has for an account of the tracked table `members`."""
    sql = "SELECT used FROM rl_usage('r', jsonb_build_object('account', %s::int, 'bytes', 0))"
    return conn.one(sql, account)


def peeked(conn: Conn, account: int) -> Any:
    """The same by `rl_peek`, which charges nothing again."""
    return conn.peek("r", {"account": account, "bytes": 0})["rules"][0]["used"]


def borrow_tests(*modules: ModuleType, but: dict[str, str] | None = None) -> dict[str, Any]:
    """The tests of other modules, for `globals()`. `but` says why each of some is left out."""
    members = {name: value for module in modules for name, value in vars(module).items()}
    tests = {name: value for name, value in members.items() if name.startswith("test_")}
    for name in but or {}:
        del tests[name]
    return tests


@pytest.fixture(scope="session")
def limiter_server() -> Iterator[Server]:
    with start_limiter() as server:
        yield server


@pytest.fixture(scope="session")
def service() -> Iterator[Server]:
    with start_service() as server:
        yield server


@pytest.fixture
def hosted(service: Server, limiter_server: Server) -> Iterator[Hosted]:
    """A fresh pair. The limiter's clock stands at T0."""
    db = link(provide(service), limiter_server.create_database().freeze())
    yield db
    db.drop()
    db.limiter.drop()


@pytest.fixture(scope="session")
def reused_hosted(service: Server, limiter_server: Server) -> Hosted:
    """For tests that clean up after themselves."""
    return show_tables(link(provide(service), limiter_server.create_database().freeze()))


@pytest.fixture
def owner(hosted: Hosted) -> Conn:
    return hosted.connect()
