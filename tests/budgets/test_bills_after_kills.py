"""Under random kills, and across periods' ends, the history is that of the committed rows."""

import random
import time

import pytest

from harness import FROZEN, Conn, NewServer, eventually
from harness.durability import running
from harness.quotas import Customer, day
from harness.storage import wait_until_saved

LIMIT, ESTIMATE, TOP_UP = 60, 5, 7
#: Each transaction is on the day that `clock` has as it starts. A job is in the period that its
#: decision names, since a key's time never goes back.
WORK = f"""\\set key random(1, 3)
    \\set cost random(1, 9)
    \\set kind random(1, 8)
    BEGIN;
    SELECT set_config('rate_limit.now', now::text, true) FROM clock;
    \\if :kind <= 2
    INSERT INTO jobs SELECT :key, :cost, (decision ->> 'reset_at')::timestamptz
      FROM rl_charge('r', context(:key), :cost, gen_random_uuid()::text) AS decision;
    \\elif :kind <= 5
    INSERT INTO jobs SELECT :key, {ESTIMATE}, (decision ->> 'reset_at')::timestamptz,
      decision ->> 'reservation'
      FROM rl_reserve('r', context(:key), {ESTIMATE}, ttl => '30 days') AS decision;
    \\elif :kind <= 7
    UPDATE jobs SET cost = :cost, settled = true
      WHERE token = (SELECT token FROM jobs WHERE NOT settled AND token IS NOT NULL
                     ORDER BY random() LIMIT 1 FOR UPDATE SKIP LOCKED)
      RETURNING rl_settle(token, cost => :cost);
    \\else
    INSERT INTO payments SELECT :key, {TOP_UP} WHERE rl_credit('r', context(:key), {TOP_UP}, 'n');
    \\endif
    \\if random(1, 4) = 1
    ROLLBACK;
    \\else
    COMMIT;
    \\endif"""
TABLES = f"""
    CREATE TABLE clock AS SELECT current_setting('rate_limit.now')::timestamptz AS now;
    CREATE TABLE jobs (key int, cost int, period_end timestamptz, token text,
                       settled boolean DEFAULT false);
    CREATE TABLE payments (key int, amount int);
    CREATE FUNCTION context(key int) RETURNS jsonb
      RETURN jsonb_build_object('id', key, 'limit', {LIMIT})"""


def check(conn: Conn) -> None:
    jobs = "SELECT key, period_end, sum(cost) FROM jobs GROUP BY 1, 2 ORDER BY 1, 2"
    history = "SELECT key::int, period_end, used FROM rate_limit.history ORDER BY 1, 2"
    assert conn.rows(history) == conn.rows(jobs)
    for key, paid in conn.rows("SELECT key, sum(amount) FROM payments GROUP BY 1"):
        customer = Customer(conn, LIMIT, key)
        bills = customer.bills()
        assert all(credit + overage == max(used - LIMIT, 0) for used, credit, overage in bills)
        assert sum(credit for _, credit, _ in bills) + customer.credit() == paid


def test_history_equals_the_committed_rows(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "shared_buffers": "16MB"}).create_database()
    conn, chance = db.connect(), random.Random(3)
    Customer(conn).define(period="day", overage="unlimited")
    conn.execute(TABLES)

    def wait_for_jobs() -> None:
        enough = conn.one("SELECT count(*) + 30 FROM jobs")
        eventually(lambda: conn.one("SELECT count(*) FROM jobs") >= enough)

    for today in range(1, 7):
        with running(db, WORK):
            wait_for_jobs()
            conn.one("UPDATE clock SET now = %s RETURNING now", day(today))
            wait_for_jobs()
            time.sleep(chance.uniform(0, 0.4))
            db.server.kill()
        db.close()
        conn = db.server.start().database(db.name).connect()
        conn.at(day(today))
        check(conn)
    assert conn.one("SELECT sum(credit_used) > 0 FROM rate_limit.history")


@pytest.mark.parametrize("call", ["reserve", "charge with an id"])
def test_an_attempt_is_saved_with_what_it_builds_on(new_server: NewServer, call: str) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    conn = db.connect()
    idle = Customer(conn)
    idle.define("attempts", period="day", rollover=2).consume(10)
    conn.at(day(3))
    wait_until_saved(conn)
    db.connect().execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    if call == "reserve":
        idle.reserve(1)
    else:
        # This adds the idle days. It cannot be saved, so the crash loses its own cost.
        idle.consume(1)
        idle.charge(1, "e")
    server.kill()
    server.start()
    conn = db.connect()
    conn.at(day(3))
    assert idle.on(conn).left() == 3 * 10 - 1


def test_so_is_the_usage_from_before_the_account(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    ann = Customer(db.connect(), 100).define("attempts", keep=None)
    ann.consume(90)
    wait_until_saved(ann.conn)
    ann.define("attempts").reserve(1)
    server.kill()
    server.start()
    assert ann.on(db.connect()).bills() == [(91, 0, 0)]
