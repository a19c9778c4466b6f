"""How the console finds its database, and what it does without one."""

from pathlib import Path

from harness import UNPRIVILEGED, Conn, Database, NewServer, eventually, run
from support.console import console_on, refusal_to_start
from support.observing import shared


def test_it_reads_the_pg_variables(db: Database, conn: Conn):
    conn.execute("CREATE ROLE watcher LOGIN IN ROLE pg_monitor")
    port = str(db.server.port)
    with console_on(PGHOST="127.0.0.1", PGPORT=port, PGUSER="watcher", PGDATABASE=db.name) as it:
        assert it.request("/api/overview").json["database"] == db.name
        sessions = "SELECT usename FROM pg_stat_activity WHERE application_name = %s"
        assert ("watcher",) in conn.rows(sessions, "rate-limit-console")


def test_a_bad_url_stops_it_without_showing_the_password():
    errors = refusal_to_start("postgres://me:hunter2@127.0.0.1:port/app")
    assert "connection URL" in errors
    assert "hunter2" not in errors


def test_it_waits_for_the_extension_and_finds_it_in_any_schema(empty_db: Database):
    with console_on(empty_db.dsn) as console:
        reply = console.request("/check/api")
        assert reply.status == 503
        assert "not installed" in reply.json["error"]

        conn = empty_db.connect()
        conn.execute('CREATE SCHEMA "Far, away"; CREATE EXTENSION rate_limit SCHEMA "Far, away"')
        conn.one("""SELECT "Far, away".rl_define('api', %s)""", [shared(5)])
        assert console.request("/check/api").status == 200


def test_it_starts_without_its_database_and_outlives_a_restart(new_server: NewServer):
    server = new_server()
    db = server.create_database()
    db.connect().define("api", [shared(1000)])
    server.stop()
    with console_on(db.dsn) as console:
        for _ in range(2):
            assert console.request("/").status == 200
            for path in ("/check/api", "/metrics", "/api/overview"):
                reply = console.request(path)
                assert reply.status == 503
                assert reply.json["error"].startswith("the database is unreachable")
            server.start()
            eventually(lambda: console.request("/check/api").status == 200)
            assert console.request("/metrics").status == 200
            server.stop()


def test_sslmode_means_what_it_does_in_libpq(new_server: NewServer, scratch: Path):
    for name in ("server", "stranger"):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"]
        run(["openssl", "req", "-x509", *key, *names, *files], cwd=scratch, **UNPRIVILEGED)
    files = {"ssl_cert_file": scratch / "server.crt", "ssl_key_file": scratch / "server.key"}
    server = new_server({"ssl": "on", **files})
    db = server.create_database()
    (server.data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 trust\n")
    server.restart()

    right, wrong = (f"sslrootcert={scratch}/{name}.crt" for name in ("server", "stranger"))
    for host, query, status in [
        ("127.0.0.1", "sslmode=disable", 503),
        ("127.0.0.1", "", 200),
        ("127.0.0.1", "sslmode=require", 200),
        ("127.0.0.1", f"sslmode=require&{wrong}", 503),
        ("127.0.0.1", f"sslmode=verify-ca&{right}", 200),
        ("127.0.0.1", f"sslmode=verify-full&{right}", 503),
        ("localhost", f"sslmode=verify-full&{right}", 200),
        ("localhost", f"sslmode=verify-full&{wrong}", 503),
        ("localhost", "sslmode=verify-full", 503),
    ]:
        with console_on(f"postgres://postgres@{host}:{server.port}/{db.name}?{query}") as console:
            assert console.request("/metrics").status == status, (host, query)


def test_sslmode_require_refuses_a_server_without_tls(db: Database):
    with console_on(db.dsn, PGSSLMODE="require") as console:
        assert "does not support TLS" in console.request("/metrics").json["error"]
