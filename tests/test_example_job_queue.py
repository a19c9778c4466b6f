"""examples/job_queue: several worker processes against a partner that records each call."""

import json
import sys
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import Database, in_parallel
from harness.examples import EXAMPLES, environment, load
from harness.installation import run

PARTNER_CALLS_A_SECOND = 50


class Partner(ThreadingHTTPServer):
    """Accepts every job but a negative one."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Recorder)
        self.calls: list[tuple[float, int]] = []


class Recorder(BaseHTTPRequestHandler):
    server: Partner

    def do_POST(self) -> None:
        job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((time.time(), job))
        self.send_response(204 if job >= 0 else 503)
        self.end_headers()


@pytest.fixture
def partner() -> Iterator[Partner]:
    with Partner() as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


def test_workers_together_keep_to_the_partners_rate(empty_db: Database, partner: Partner) -> None:
    load(empty_db, "job_queue/schema.sql")
    conn = empty_db.connect()
    conn.execute("INSERT INTO jobs (payload) SELECT to_jsonb(generate_series(-1, 98))")
    worker = [sys.executable, str(EXAMPLES / "job_queue/worker.py")]
    worker.append(f"http://127.0.0.1:{partner.server_port}")
    in_parallel(4, lambda _: run(worker, env=environment(empty_db)))

    assert sorted(job for _, job in partner.calls) == list(range(-1, 99))
    times = [at for at, _ in partner.calls]
    busiest_second = max(sum(start <= at < start + 1 for at in times) for start in times)
    assert busiest_second <= PARTNER_CALLS_A_SECOND
    assert conn.rows("SELECT payload, run_at > now() FROM jobs") == [(-1, True)]
