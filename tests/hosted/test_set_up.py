"""The manual's steps, the step from 0.2.0, and running the files again or in the wrong place."""

import gzip
import re
from pathlib import Path

import psycopg
import pytest

from harness import ROOT, UNPRIVILEGED, Conn, Server, raises, run
from harness.calls import define, left
from harness.hosted import HOSTED_FILE, LIMITER_FILE, PASSWORD, Hosted, provide, start_service
from harness.manual import run_examples
from harness.network import network_to
from harness.rules import quota

MANUAL = (ROOT / "docs/hosted.md").read_text()


def blocks(language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```$", MANUAL, re.MULTILINE | re.DOTALL)


def test_the_manual_leads_to_a_429_over_tls(scratch: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    # The hosted server's libpq looks there for a certificate of its own.
    monkeypatch.setenv("HOME", str(scratch))
    make_certificate, start_image, *_ = blocks("sh")
    prepare, connect, limit, let_in = blocks("pgsql")
    run(["sh", "-ec", make_certificate], cwd=scratch, **UNPRIVILEGED)
    # What `docker exec` does over the image's socket, the test does over loopback.
    with (scratch / "tls/pg_hba.conf").open("a") as file:
        file.write("host all postgres 127.0.0.1/32 trust\n")
    settings = re.findall(r"-c (\w+)=(\S+)", start_image.replace("=/tls", f"={scratch}/tls"))

    with Server(dict(settings)) as server, start_service() as service:
        limiter, db = server.database("postgres"), provide(service)
        limiter.connect().execute(prepare)
        limiter.run("psql", "--set", "ON_ERROR_STOP=1", stdin=LIMITER_FILE.read_text())
        with pytest.raises(psycopg.OperationalError, match="no encryption"):
            limiter.connect("relay", sslmode="disable")

        owner = db.connect("owner")
        address = connect.replace("limiter.example.com", "127.0.0.1")
        owner.execute(address.replace("5432", str(server.port)))
        db.run("psql", "-U", "owner", "--set", "ON_ERROR_STOP=1", stdin=HOSTED_FILE.read_text())
        (scratch / "step.md").write_text(f"```sql\n{limit}```\n")
        run_examples(owner, scratch / "step.md")
        assert owner.one("SELECT count(*) FROM projects") == 1
        encrypted = (
            "SELECT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename = %s"
        )
        assert limiter.connect().rows(encrypted, "relay") == [(True,)]

        owner.execute(let_in)
        app, account = db.connect("app"), {"account": 7}
        assert app.peek("projects", account)["remaining"] == 2
        with network_to(limiter) as network:
            network.state = "silent"
            owner.execute(f"ALTER SERVER rate_limit OPTIONS (SET port '{network.port}')")
            with pytest.raises(psycopg.OperationalError) as caught:
                app.peek("projects", account)
            assert caught.value.sqlstate == ("08006" if service.major < 16 else "57014")


def test_the_step_from_0_2_0_keeps_guards_and_usage(
    service: Server, limiter_server: Server
) -> None:
    db, limiter = provide(service), limiter_server.create_database()
    remote, owner = limiter.connect(), db.connect("owner")
    define(remote, quota(3))
    remote.execute("SELECT rl_grant('r', 'relay')")
    db.connect().execute("""
        CREATE SCHEMA dblink AUTHORIZATION owner; CREATE EXTENSION dblink SCHEMA dblink;
        GRANT USAGE ON FOREIGN DATA WRAPPER dblink_fdw TO owner""")
    create_server = f"""
        CREATE SERVER rate_limit FOREIGN DATA WRAPPER {{}}
            OPTIONS (host '127.0.0.1', port '{limiter_server.port}', dbname '{limiter.name}');
        CREATE USER MAPPING FOR CURRENT_USER SERVER rate_limit
            OPTIONS (user 'relay', password '{PASSWORD}')"""
    owner.execute(create_server.format("dblink_fdw"))
    old_file = Path(__file__).with_name("rate_limit-0.2.0.sql.gz")
    owner.execute(gzip.decompress(old_file.read_bytes()).decode())
    owner.execute("""
        CREATE TRIGGER guard AFTER INSERT ON notes FOR EACH ROW EXECUTE FUNCTION rl_guard('r');
        INSERT INTO notes (body) VALUES ('')""")
    with raises("42704", "postgres_fdw"), db.connect("owner") as early:
        early.execute(HOSTED_FILE.read_text())

    remote.execute(LIMITER_FILE.read_text())
    owner.execute(f"DROP SERVER rate_limit CASCADE; {create_server.format('postgres_fdw')}")
    assert left(db.connect("owner")) == 2, "the old file goes on working"
    owner.execute(HOSTED_FILE.read_text())
    owner.execute("DROP SCHEMA rate_limit_remote CASCADE")

    with raises("PT429"):
        owner.execute("INSERT INTO notes (body) VALUES (''), (''), ('')")
    assert left(owner) == 2
    db.drop()
    limiter.drop()


def test_both_files_can_be_run_again_under_a_session(hosted: Hosted, owner: Conn) -> None:
    define(owner, quota(3))
    assert owner.allow("r")
    hosted.limiter.connect().execute(LIMITER_FILE.read_text())
    hosted.connect().execute(HOSTED_FILE.read_text())
    assert left(owner) == 2


def test_a_restored_limiter_is_an_outage_until_its_file_is_run(hosted: Hosted, owner: Conn) -> None:
    define(owner, quota(3))
    assert owner.allow("r")
    copy = hosted.limiter.server.create_database(extension=False)
    copy.run("psql", "--set", "ON_ERROR_STOP=1", stdin=hosted.limiter.run("pg_dump"))
    owner.execute(f"ALTER SERVER rate_limit OPTIONS (SET dbname '{copy.name}')")
    with raises("08006", "operator does not exist"):
        owner.allow("r")
    copy.connect().execute(LIMITER_FILE.read_text())
    assert left(owner) == 2
    copy.drop()


def test_the_extension_may_be_in_any_schema(hosted: Hosted, owner: Conn) -> None:
    remote = hosted.limiter.connect()
    remote.execute("""
        DROP EXTENSION rate_limit; CREATE SCHEMA "Odd name";
        GRANT USAGE ON SCHEMA "Odd name" TO relay;
        CREATE EXTENSION rate_limit SCHEMA "Odd name"; GRANT ALL ON rate_limit.rules TO relay""")
    remote.execute(LIMITER_FILE.read_text())
    define(owner, quota(3))
    assert left(owner) == 3


def test_each_file_refuses_the_other_side(hosted: Hosted) -> None:
    with raises("42723", "has the extension"):
        hosted.limiter.connect().execute(HOSTED_FILE.read_text())
    with raises("42704", "on the limiter"):
        hosted.connect().execute(LIMITER_FILE.read_text())
