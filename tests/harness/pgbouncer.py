"""A PgBouncer in front of a database."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg

from .checks import eventually
from .client import Conn, Database
from .installation import UNPRIVILEGED, free_port, scratch_directory


@contextmanager
def pgbouncer(db: Database) -> Iterator[str]:
    """Yields the address of a PgBouncer in transaction mode, with three connections to `db`."""
    home, port = scratch_directory(), free_port()
    (home / "pgbouncer.ini").write_text(f"""[databases]
pooled = host=127.0.0.1 port={db.server.port} dbname={db.name} user=postgres
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 3
""")
    dsn = f"postgresql://postgres@127.0.0.1:{port}/pooled"

    def answers() -> bool:
        with suppress(psycopg.OperationalError), Conn.connect(dsn):
            return True
        return False

    command = ["/usr/sbin/pgbouncer", "--quiet", "pgbouncer.ini"]
    with subprocess.Popen(command, cwd=home, **UNPRIVILEGED) as process:
        try:
            eventually(answers)
            yield dsn
        finally:
            process.kill()
            shutil.rmtree(home)
