"""Posts each due job to a partner. Tenants take turns, and all workers share one pace."""

import argparse
import logging
from urllib.request import Request, urlopen

import psycopg

PARTNER_TIMEOUT_SECONDS = 10

# The oldest due job of the tenant that has gone longest without a turn.
CLAIM = """
    SELECT job.id, job.tenant, job.payload::text
    FROM (SELECT id, served_at FROM tenants ORDER BY served_at) AS tenants,
         LATERAL (SELECT * FROM jobs WHERE jobs.tenant = tenants.id AND run_at <= now()
                  ORDER BY run_at LIMIT 1 FOR UPDATE SKIP LOCKED) AS job
    ORDER BY served_at LIMIT 1"""
END_TURN = "UPDATE tenants SET served_at = clock_timestamp() WHERE id = %s"
WAIT_FOR_SLOT = "SELECT (rl_wait('partner', timeout => '10s') -> 'allowed')::boolean"
FINISH = "DELETE FROM jobs WHERE id = %s"
POSTPONE = "UPDATE jobs SET run_at = now() + interval '1 minute' WHERE id = %s"

log = logging.getLogger(__name__)


def deliver(partner_url: str, payload: str) -> bool:
    """Post `payload`, and say whether the partner accepted it."""
    request = Request(partner_url, payload.encode(), {"Content-Type": "application/json"})
    try:
        urlopen(request, timeout=PARTNER_TIMEOUT_SECONDS).close()
    except OSError as error:
        log.warning("delivery failed: %s", error)
        return False
    return True


def run_next_job(conn: psycopg.Connection, partner_url: str) -> bool:
    """Run one job, or return False if none is due."""
    with conn.transaction():
        # Claim first, decide second: in the claim's WHERE, the limiter would charge per row read.
        job = conn.execute(CLAIM).fetchone()
        if job is None:
            return False
        job_id, tenant, payload = job
        [(has_slot,)] = conn.execute(WAIT_FOR_SLOT)
        delivered = has_slot and deliver(partner_url, payload)
        conn.execute(FINISH if delivered else POSTPONE, [job_id])
        conn.execute(END_TURN, [tenant])
    return True


def main() -> None:
    """Work until no job is due. The database is the one that PGHOST and its kin name."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("partner_url")
    partner_url = parser.parse_args().partner_url
    with psycopg.connect(autocommit=True) as conn:
        while run_next_job(conn, partner_url):
            pass


if __name__ == "__main__":
    main()
