"""A hosted database and its limiter's database, set up as docs/hosted.md says."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

import pytest

from .client import T0, Conn, Database
from .installation import ROOT
from .postgrest import SUPABASE_OBJECTS, SUPABASE_ROLES
from .server import Server

FILE = ROOT / "hosted/rate_limit.sql"
PASSWORD = "the-password-of-the-relay"


def ask_for_passwords(server: Server) -> None:
    """dblink lets only a superuser connect without one. Call this before the server starts."""
    lines = ["host all relay 127.0.0.1/32 scram-sha-256", "host all all 127.0.0.1/32 trust"]
    (server.data / "pg_hba.conf").write_text("\n".join(lines))


@dataclass
class Limiter:
    """A database with the extension. Its owner, `relay`, may use every rule set."""

    db: Database

    def __post_init__(self) -> None:
        self.db.connect().execute(f"ALTER DATABASE {self.db.name} OWNER TO relay")
        self.at(0)

    def at(self, seconds: float) -> None:
        """Only a superuser sets the clock, so it takes new connections."""
        with self.db.connect() as conn:
            now = T0 + timedelta(seconds=seconds)
            conn.execute(f"ALTER DATABASE {self.db.name} SET rate_limit.now = '{now}'")
            conn.execute("""
                SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity
                WHERE usename = 'relay' AND datname = current_database()""")


def install(hosted: Database, limiter: Limiter, dblink_schema: str) -> Conn:
    """Runs the file as `owner`, who is no superuser, under Supabase's default privileges."""
    with hosted.connect() as provider:
        provider.execute(f"""
            {SUPABASE_ROLES};
            CREATE ROLE owner LOGIN;
            ALTER DATABASE {hosted.name} OWNER TO owner;
            SET ROLE owner;
            {SUPABASE_OBJECTS};
            CREATE SCHEMA IF NOT EXISTS {dblink_schema};
            RESET ROLE;
            CREATE EXTENSION dblink SCHEMA {dblink_schema};
            GRANT USAGE ON FOREIGN DATA WRAPPER dblink_fdw TO owner""")
    owner = hosted.connect("owner")
    owner.execute(f"""
        CREATE SERVER rate_limit FOREIGN DATA WRAPPER dblink_fdw
            OPTIONS (host '127.0.0.1', port '{limiter.db.server.port}', dbname '{limiter.db.name}',
                     connect_timeout '20', tcp_user_timeout '20000',
                     options '-c statement_timeout=20s');
        CREATE USER MAPPING FOR CURRENT_USER SERVER rate_limit
            OPTIONS (user 'relay', password '{PASSWORD}')""")
    owner.execute(FILE.read_text())
    return owner


@pytest.fixture(scope="session")
def limiter_server() -> Iterator[Server]:
    """The limiter has a server of its own, which asks for a password."""
    server = Server()
    ask_for_passwords(server)
    with server:
        with server.database("postgres").connect() as conn:
            conn.execute(f"CREATE ROLE relay LOGIN PASSWORD '{PASSWORD}'")
        yield server


@pytest.fixture
def hosted_limiter(limiter_server: Server) -> Iterator[Limiter]:
    db = limiter_server.create_database()
    yield Limiter(db)
    db.drop()


@pytest.fixture
def dblink_schema() -> str:
    """Only the owner can use `dblink`. Every role of the API can use `extensions`."""
    return "dblink"


@pytest.fixture
def owner(empty_db: Database, hosted_limiter: Limiter, dblink_schema: str) -> Conn:
    """The hosted database's owner, who has run the file."""
    return install(empty_db, hosted_limiter, dblink_schema)
