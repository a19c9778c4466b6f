"""Under random kills, a rule that counts attempts never gives back what it has not counted."""

import random
import time

from harness import FROZEN, Conn, NewServer, eventually
from harness.durability import CLIENTS, LIMIT, running
from harness.rules import bucket, log, quota, rule

ESTIMATE = 10
POLICIES = {"quota": quota(LIMIT), "log": log(LIMIT, "1 day"), "bucket": bucket(LIMIT, per="1 day")}
#: Each job is reserved in one transaction. Most are settled, low or high, or cancelled in the next.
JOBS = f"""\\set tenant random(1, 3)
    \\set cost random(0, {2 * ESTIMATE})
    INSERT INTO jobs (tenant, token) SELECT :tenant,
      rl_reserve('r', jsonb_build_object('tenant', :tenant), {ESTIMATE}) ->> 'reservation'
      RETURNING id \\gset
    \\if :cost = 0
    UPDATE jobs SET cost = 0 WHERE id = :id RETURNING rl_cancel(token);
    \\elif :cost % 4 > 0
    UPDATE jobs SET cost = :cost WHERE id = :id RETURNING rl_settle(token, cost => :cost);
    \\endif"""


def excess(conn: Conn) -> list[int]:
    """For each rule, how much more its keys have used than the committed jobs account for."""
    jobs = conn.rows(f"SELECT tenant, sum(coalesce(cost, {ESTIMATE})) FROM jobs GROUP BY 1")
    totals = [0] * len(POLICIES)
    for tenant, cost in jobs:
        for index, usage in enumerate(conn.peek("r", {"tenant": tenant})["rules"]):
            assert usage["used"] >= cost, usage
            totals[index] += usage["used"] - cost
    return totals


def test_usage_covers_the_committed_jobs_after_every_kill(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "shared_buffers": "16MB"}).create_database()
    conn, chance = db.connect(), random.Random(2)
    fields = {"key": "{tenant}", "counts": "attempts"}
    conn.define("r", [rule(policy, name=name, **fields) for name, policy in POLICIES.items()])
    conn.execute("CREATE TABLE jobs (id serial PRIMARY KEY, tenant int, token text, cost int)")
    count = "SELECT count(*) FROM jobs"
    for kills in range(1, 11):
        before = conn.one(count)
        with running(db, JOBS):
            eventually(lambda: conn.one(count) > before + 20)  # noqa: B023
            time.sleep(chance.uniform(0, 0.4))
            db.server.kill()
        db.close()
        conn = db.server.start().database(db.name).connect()
        # An attempt counts even if the kill came before its job could commit.
        assert max(excess(conn)) <= kills * CLIENTS * ESTIMATE
        conn.execute("UPDATE jobs SET cost = 0 WHERE cost IS NULL RETURNING rl_cancel(token)")
        assert max(excess(conn)) <= kills * CLIENTS * ESTIMATE
