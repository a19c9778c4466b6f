"""examples/job_queue: several worker processes against a partner that records each call."""

import json
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from harness import Conn, Database, eventually
from harness.examples import EXAMPLES, environment, load

PARTNER_CALLS_A_SECOND = 50
WORKERS = 4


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


@pytest.fixture
def queue(empty_db: Database) -> Conn:
    load(empty_db, "job_queue/schema.sql")
    conn = empty_db.connect()
    conn.execute("INSERT INTO tenants VALUES ('large'), ('small')")
    return conn


def enqueue(queue: Conn, tenant: str, jobs: range) -> None:
    sql = (
        "INSERT INTO jobs (tenant, payload) SELECT %s, to_jsonb(generate_series(%s::int, %s::int))"
    )
    queue.execute(sql, [tenant, jobs[0], jobs[-1]])


@contextmanager
def workers(db: Database, partner: Partner) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Waits at the end until they have run out of jobs."""
    url = f"http://127.0.0.1:{partner.server_port}"
    command = [sys.executable, str(EXAMPLES / "job_queue/worker.py"), url]
    processes = [subprocess.Popen(command, env=environment(db)) for _ in range(WORKERS)]
    try:
        yield processes
        assert [process.wait(timeout=60) for process in processes] == [0] * WORKERS
    finally:
        for process in processes:
            process.kill()


def test_the_partners_rate_holds_through_a_pause(
    empty_db: Database, queue: Conn, partner: Partner
) -> None:
    enqueue(queue, "large", range(-1, 99))
    with workers(empty_db, partner) as processes:
        eventually(lambda: len(partner.calls) >= 10)
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        time.sleep(1.5)
        for process in processes:
            process.send_signal(signal.SIGCONT)

    assert sorted(job for _, job in partner.calls) == list(range(-1, 99))
    times = [at for at, _ in partner.calls]
    busiest_second = max(sum(start <= at < start + 1 for at in times) for start in times)
    assert busiest_second <= PARTNER_CALLS_A_SECOND
    assert queue.rows("SELECT payload, run_at > now() FROM jobs") == [(-1, True)]


def test_a_tenant_with_5_jobs_does_not_wait_behind_one_with_80(
    empty_db: Database, queue: Conn, partner: Partner
) -> None:
    enqueue(queue, "large", range(80))
    enqueue(queue, "small", range(80, 85))
    with workers(empty_db, partner):
        pass

    order = [job for _, job in partner.calls]
    assert sorted(order) == list(range(85))
    assert max(order.index(job) for job in range(80, 85)) < 5 * (WORKERS + 1) + WORKERS
