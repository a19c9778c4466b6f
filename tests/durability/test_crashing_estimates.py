"""After a crash, a rule that counts attempts never gives back what it has not counted."""

import random
import time

import pytest

from harness import FROZEN, Conn, Database, NewServer, eventually
from harness.durability import CLIENTS, LIMIT, STANDBY_DOWN, running, stick_a_commit
from harness.rules import bucket, log, quota, rule
from harness.storage import wait_until_saved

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

RESERVE = f"SELECT rl_reserve('r', '{{}}', {ESTIMATE}) ->> 'reservation'"
STOP_SAVING = "BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE"


def with_each_kind_of_counter(new_server: NewServer) -> Database:
    db = new_server(STANDBY_DOWN).create_database()
    policies = {**POLICIES, "account": {**quota(LIMIT), "period": "1 day", "keep": "1 month"}}
    rules = [rule(policy, name=name, counts="attempts") for name, policy in policies.items()]
    db.connect().define("r", rules)
    return db


def used_after_a_crash(db: Database) -> dict[str, int]:
    db.server.kill()
    db.server.start()
    return {usage["name"]: usage["used"] for usage in db.connect().peek("r")["rules"]}


@pytest.mark.parametrize("cost", [17, 3])
def test_an_estimate_adds_to_a_settlement_that_is_still_committing(
    new_server: NewServer, cost: int
) -> None:
    db = with_each_kind_of_counter(new_server)
    conn = db.connect()
    token = conn.one(RESERVE)
    wait_until_saved(conn)
    db.connect().execute(STOP_SAVING)
    stick_a_commit(db, f"rl_settle('{token}', cost => {cost})")
    conn.one(RESERVE)
    total = cost + ESTIMATE
    # A bucket's record has its whole level, from which the open settlement has taken nothing yet.
    expected = {"quota": total, "log": total, "account": total, "bucket": max(total, 2 * ESTIMATE)}
    assert used_after_a_crash(db) == expected


def test_estimates_count_once_whether_or_not_the_row_has_them(new_server: NewServer) -> None:
    db = with_each_kind_of_counter(new_server)
    first, second, observer = db.connect(), db.connect(), db.connect()
    with first.transaction():
        first.one(RESERVE)
        wait_until_saved(observer)
        observer.execute(STOP_SAVING)
        first.one(RESERVE)
        second.one(RESERVE)
    assert used_after_a_crash(db) == dict.fromkeys([*POLICIES, "account"], 3 * ESTIMATE)


def test_a_reset_of_an_open_estimate_outlasts_a_crash(new_server: NewServer) -> None:
    db = with_each_kind_of_counter(new_server)
    conn, observer = db.connect(), db.connect()
    with conn.transaction():
        conn.one(RESERVE)
        observer.rows("SELECT rl_reset('r', '{}', name) FROM rate_limit.rules")
        wait_until_saved(observer)
        observer.execute(STOP_SAVING)
    assert set(used_after_a_crash(db).values()) == {0}


def test_an_estimate_is_settled_in_a_cell_that_has_moved(new_server: NewServer) -> None:
    """Past 10,000 cells, a charge moves the last cell's expiry."""
    db, calls = new_server(FROZEN).create_database(), 10_000
    conn, other = db.connect(), db.connect()
    conn.define("r", [rule(POLICIES["log"], name="log", counts="attempts")])
    for second in range(calls):
        conn.at(second)
        conn.allow("r")
    wait_until_saved(conn)
    db.connect().execute(STOP_SAVING)
    with conn.transaction():
        conn.at(calls + 60)
        token = conn.one(RESERVE)
        other.at(calls + 61)
        other.allow("r")
        conn.one("SELECT rl_settle(%s, cost => 3)", token)
    assert used_after_a_crash(db) == {"log": calls + 3}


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
