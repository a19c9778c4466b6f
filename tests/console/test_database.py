"""How the console finds its database, and what it does without one."""

import select
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer

from harness import UNPRIVILEGED, Conn, Database, NewServer, eventually, free_port, run
from harness.console import console_on, refusal_to_start
from harness.rules import shared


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
                summary, _, cause = reply.json["error"].partition(": ")
                assert summary == "the database is unreachable"
                assert bool(cause) == (path != "/check/api")
            server.start()
            eventually(lambda: console.request("/check/api").status == 200)
            assert console.request("/metrics").status == 200
            server.stop()


def test_of_two_hosts_a_silent_first_one_is_passed_over(db: Database, conn: Conn):
    conn.define("api", [shared(5)])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hosts = f"127.0.0.1:{silent.getsockname()[1]},127.0.0.1:{db.server.port}"
        with console_on(f"postgres://postgres@{hosts}/{db.name}") as console:
            assert console.request("/check/api").status == 200


def test_a_poolers_fatal_error_is_an_outage(db: Database, conn: Conn):
    conn.define("api", [shared(5)])
    fields = b"SFATAL\0CXX000\0MDbHandler exited\0\0"
    fatal = b"E" + (len(fields) + 4).to_bytes(4, "big") + fields

    def pool(client: socket.socket) -> None:
        """Passes everything on, until it is asked for a decision."""
        with client, socket.create_connection(("127.0.0.1", db.server.port)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(65536)) or b"rl_batch_text" in data:
                    client.sendall(fatal)
                    return
                (server if source is client else client).sendall(data)

    class Pooler(BaseRequestHandler):
        def handle(self) -> None:
            pool(self.request)

    with ThreadingTCPServer(("127.0.0.1", 0), Pooler) as pooler:
        threading.Thread(target=pooler.serve_forever, daemon=True).start()
        url = f"postgres://postgres@127.0.0.1:{pooler.server_address[1]}/{db.name}"
        with console_on(url) as console:
            assert console.request("/metrics").status == 200
            reply = console.request("/check/api")
        pooler.shutdown()
    assert (reply.status, reply.json) == (503, {"error": "the database is unreachable"})


def test_it_connects_exactly_where_psql_does(new_server: NewServer, scratch: Path):
    for name in ("server", "stranger"):
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes"]
        names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"]
        run(["openssl", "req", "-x509", *key, *names, *files], cwd=scratch, **UNPRIVILEGED)
        (scratch / name / ".postgresql").mkdir(parents=True)
        shutil.copy(scratch / f"{name}.crt", scratch / name / ".postgresql/root.crt")
    tls = {
        "ssl": "on",
        "ssl_cert_file": scratch / "server.crt",
        "ssl_key_file": scratch / "server.key",
    }
    server = new_server({**tls, "unix_socket_directories": scratch})
    db = server.create_database()
    db.connect().execute(
        "CREATE ROLE plain LOGIN SUPERUSER; CREATE ROLE scram LOGIN SUPERUSER PASSWORD 'a b'"
    )
    (server.data / "pg_hba.conf").write_text(
        "local all all trust\n"
        "hostssl all postgres 127.0.0.1/32 trust\n"
        "hostssl all scram 127.0.0.1/32 scram-sha-256\n"
        "hostnossl all plain 127.0.0.1/32 trust\n"
    )
    server.restart()

    right, wrong = (f"sslrootcert={scratch}/{name}.crt" for name in ("server", "stranger"))
    trusting, distrusting = ({"HOME": str(scratch / name)} for name in ("server", "stranger"))
    binding = {"PGCHANNELBINDING": "require"}
    by_address, by_name = "postgres://127.0.0.1", "postgres://localhost"
    cases: list[tuple[str, dict[str, str], bool]] = [
        (by_address, {}, True),
        (f"{by_address}?sslmode=disable", {}, False),
        (f"{by_address}?sslmode=allow", {}, True),
        (f"{by_address}?user=plain", {}, True),
        (f"{by_address}?user=plain", {"PGSSLMODE": "require"}, False),
        (f"{by_address}?sslmode=require", {"PGSSLMODE": "disable"}, True),
        (f"{by_address}?sslmode=require", distrusting, False),
        (f"{by_address}?sslmode=require&{wrong}", {}, False),
        (f"{by_address}?sslmode=verify-ca", trusting, True),
        (f"{by_address}?sslmode=verify-full&{right}", {}, False),
        (f"{by_name}?sslmode=verify-full&{right}", distrusting, True),
        (f"{by_name}?sslmode=verify-full&{wrong}", {}, False),
        (f"{by_name}?sslmode=verify-full", {}, False),
        (f"{by_address}?port={server.port}", {"PGPORT": str(free_port())}, True),
        (f"postgres://127.0.0.1:{free_port()},127.0.0.1:{server.port}", {}, True),
        (f"host=localhost sslmode=verify-full {right}", {}, True),
        ("hostaddr=127.0.0.1", {}, True),
        (f"host={scratch}", {"PGSSLMODE": "require"}, True),
        (by_address, binding, False),
        ("host=127.0.0.1 user=scram password='a b'", binding, True),
    ]
    common = {
        "HOME": str(scratch),
        "PGPORT": str(server.port),
        "PGUSER": "postgres",
        "PGDATABASE": db.name,
    }
    for text, own, connects in cases:
        env = {**common, **own}
        psql = subprocess.run([server.bin("psql"), "-Xwc", "", text], env=env, capture_output=True)
        assert (psql.returncode == 0) == connects, (text, own, psql.stderr)
        with console_on(text, **env) as console:
            assert console.request("/metrics").status == (200 if connects else 503), (text, own)


def test_what_it_cannot_honour_stops_it(tmp_path: Path):
    (tmp_path / ".postgresql").mkdir()
    (tmp_path / ".postgresql/root.crl").touch()
    for text, variables, named in [
        ("sslcert=me.crt", {}, "sslcert"),
        ("gssencmode=require", {}, "gssencmode"),
        ("", {"PGREQUIREAUTH": "scram-sha-256"}, "require_auth"),
        ("", {"PGSERVICE": "app"}, "service"),
        ("", {"PGSSLMINPROTOCOLVERSION": "TLSv1.3"}, "ssl_min_protocol_version"),
        ("sslmode=verify", {}, "sslmode"),
        ("sslmode=verify-ca", {}, "sslrootcert"),
        ("sslmode=require sslrootcert=system", {}, "verify-full"),
        ("sslmode=verify-full", {"HOME": str(tmp_path)}, "root.crl"),
        ("sslmode=verify-full hostaddr=127.0.0.1", {}, "needs host"),
        ("port=1,2", {}, "numbers of servers"),
    ]:
        assert named in refusal_to_start(text, "--listen=127.0.0.1:0", **variables)


def test_sslmode_require_refuses_a_server_without_tls(db: Database):
    with console_on(db.dsn, PGSSLMODE="require") as console:
        assert "does not support TLS" in console.request("/metrics").json["error"]
