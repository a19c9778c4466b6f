"""What a commit keeps and what a rollback gives back."""

import pytest

from harness import Conn, Database, eventually, raises
from harness.calls import define, left, verdicts
from harness.rules import ALGORITHMS, bucket, fixed, policies, quota, rule
from harness.storage import STORAGES, durable, journaled


def rolled_back(conn: Conn, calls: int) -> list[bool]:
    """The verdicts of calls whose transactions then raise."""
    results = []
    for _ in range(calls):
        with raises("22012"), conn.transaction():
            results += verdicts(conn, 1)
            conn.execute("SELECT 1 / 0")
    return results


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_rollback_gives_commits_back(solo: Conn, algorithm: str, storage: str) -> None:
    define(solo, policies(2, 3600)[algorithm], storage=storage)
    assert rolled_back(solo, 5) == [True] * 5
    assert verdicts(solo, 3) == [True, True, False]


@pytest.mark.parametrize("fields", [{"counts": "attempts"}, {"block_for": 60}], ids=str)
def test_a_rollback_keeps_attempts(solo: Conn, fields: dict[str, object]) -> None:
    define(solo, fixed(3), **fields)
    assert rolled_back(solo, 5) == [True, True, True, False, False]


@pytest.mark.parametrize(("counts", "allowed"), [("attempts", 3), ("commits", 5)])
def test_an_exception_block_is_a_rollback(conn: Conn, counts: str, allowed: int) -> None:
    define(conn, fixed(3), counts=counts)
    conn.execute("""CREATE FUNCTION guess() RETURNS boolean LANGUAGE plpgsql AS $$
                    DECLARE allowed boolean;
                    BEGIN allowed := rl_allow('r'); RAISE 'wrong password';
                    EXCEPTION WHEN raise_exception THEN RETURN allowed; END $$""")
    assert conn.one("SELECT count(*) FROM generate_series(1, 5) WHERE guess()") == allowed


def test_each_rule_of_one_call_counts_in_its_own_way(solo: Conn) -> None:
    solo.define("r", [rule(fixed(5), name=way, counts=way) for way in ("commits", "attempts")])
    rolled_back(solo, 2)
    assert [entry["remaining"] for entry in solo.peek("r")["rules"]] == [5, 3]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_savepoints(solo: Conn, algorithm: str) -> None:
    define(solo, policies(100, 100)[algorithm], storage="logged")
    steps = [
        ("BEGIN", 1, 99),
        ("SAVEPOINT a", 2, 97),
        ("SAVEPOINT b", 4, 93),
        ("RELEASE b", 8, 85),
        ("SAVEPOINT c; SAVEPOINT d", 16, 69),
        ("ROLLBACK TO c", 32, 53),
        ("ROLLBACK TO a", 10, 89),
        ("SAVEPOINT e", 20, 69),
        ("COMMIT", 1, 68),
        ("BEGIN; SAVEPOINT f", 5, 63),
        ("RELEASE f; ROLLBACK", 1, 67),
    ]
    for statement, cost, remaining in steps:
        solo.execute(statement)
        assert solo.consume("r", cost=cost)["remaining"] == remaining, statement


def test_a_procedure_that_commits_and_rolls_back(solo: Conn) -> None:
    define(solo, quota(100))
    solo.execute("""DO $$ BEGIN FOR i IN 1..10 LOOP PERFORM rl_consume('r', cost => i);
                    IF i % 2 = 0 THEN COMMIT; ELSE ROLLBACK; END IF; END LOOP; END $$""")
    assert left(solo) == 70


def test_a_failed_commit_gives_the_charge_back(conn: Conn) -> None:
    define(conn, quota(5))
    conn.execute("CREATE TABLE t (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    conn.execute("BEGIN; SELECT rl_consume('r'); INSERT INTO t VALUES (1), (1)")
    with raises("23505"):
        conn.execute("COMMIT")
    assert (left(conn), len(durable(conn))) == (5, 0)


def test_a_commit_that_fails_after_its_record_gives_it_back(db: Database, conn: Conn) -> None:
    define(conn, quota(5))
    conn.execute("CREATE TABLE t (id int)")
    other = db.connect()
    for session in (conn, other):
        session.execute("""BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT rl_consume('r');
                           INSERT INTO t SELECT count(*) FROM t""")
    conn.execute("COMMIT")
    with raises("40001"):
        other.execute("COMMIT")
    assert left(conn) == 4


def test_a_charge_made_by_a_deferred_trigger_is_written(conn: Conn) -> None:
    define(conn, quota(5))
    conn.execute("""CREATE TABLE t ();
        CREATE FUNCTION charge() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM rl_enforce('r'); RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER charge AFTER INSERT ON t INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION charge()""")
    conn.execute("INSERT INTO t DEFAULT VALUES")
    assert (left(conn), len(durable(conn))) == (4, 1)


def test_a_cancelled_statement_gives_the_charge_back(solo: Conn) -> None:
    define(solo, quota(5))
    solo.execute("SET statement_timeout = '200ms'")
    with raises("57014"):
        solo.execute("SELECT rl_consume('r'), pg_sleep(60)")
    solo.execute("RESET statement_timeout")
    assert left(solo) == 5


@pytest.mark.parametrize("ending", ["terminated", "disconnected"])
def test_a_lost_connection_gives_the_charge_back(db: Database, conn: Conn, ending: str) -> None:
    define(conn, quota(5))
    other = db.connect()
    other.execute("BEGIN; SELECT rl_consume('r'); SAVEPOINT a; SELECT rl_consume('r', cost => 4)")
    assert not conn.allow("r")
    if ending == "terminated":
        conn.one("SELECT pg_terminate_backend(%s)", other.info.backend_pid)
    else:
        other.close()
    eventually(lambda: left(conn) == 5)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("counts", ["commits", "attempts"])
def test_read_only_transactions_are_counted(solo: Conn, storage: str, counts: str) -> None:
    define(solo, fixed(2), storage=storage, counts=counts)
    solo.execute("SET default_transaction_read_only = on")
    rolled_back(solo, 1 if counts == "commits" else 0)
    assert verdicts(solo, 3) == [True, True, False]


@pytest.mark.parametrize("storage", STORAGES)
def test_an_open_transaction_counts_and_holds_nobody_up(
    db: Database, conn: Conn, storage: str
) -> None:
    define(conn, fixed(3), storage=storage)
    other = db.connect()
    other.execute("SET statement_timeout = '20s'")
    with conn.transaction():
        conn.consume("r")
        assert verdicts(other, 3) == [True, True, False]
    assert left(other) == 0


def test_a_late_rollback_does_not_overfill_a_bucket(db: Database, conn: Conn) -> None:
    define(conn, bucket(10, refill_rate=10))
    other = db.connect()
    other.at(1)
    with conn.transaction(force_rollback=True):
        assert conn.allow("r", cost=10)
        assert other.allow("r", cost=10)
    assert left(other) == 0


@pytest.mark.parametrize("commit", [True, False])
def test_a_charge_stays_in_the_window_of_its_call(db: Database, conn: Conn, commit: bool) -> None:
    define(conn, fixed(5))
    other = db.connect()
    other.at(60)
    with conn.transaction(force_rollback=not commit):
        conn.consume("r", cost=5)
        assert other.allow("r", cost=2)
    assert left(other) == 3


@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
def test_an_old_snapshot_sees_new_charges(db: Database, conn: Conn, level: str) -> None:
    define(conn, quota(3))
    conn.execute(f"BEGIN ISOLATION LEVEL {level}; SELECT 1")
    db.connect().consume("r", cost=2)
    assert verdicts(conn, 2) == [True, False]
    conn.execute("COMMIT")
    assert left(conn) == 0


def test_prepare_transaction_is_refused_after_a_commits_charge(solo: Conn) -> None:
    define(solo, quota(5))
    solo.execute("BEGIN; SELECT rl_consume('r')")
    with raises("0A000"):
        solo.execute("PREPARE TRANSACTION 'refused'")
    assert left(solo) == 5


def test_prepare_transaction_works_with_nothing_held(solo: Conn) -> None:
    define(solo, quota(5), counts="attempts")
    solo.define("held", [rule(quota(5))])
    solo.execute("""BEGIN; SELECT rl_consume('r'), rl_peek('held');
                    SAVEPOINT a; SELECT rl_consume('held'); ROLLBACK TO a;
                    PREPARE TRANSACTION 'accepted'""")
    solo.execute("COMMIT PREPARED 'accepted'")
    assert (left(solo), left(solo, rule_set="held")) == (4, 5)


def test_one_transaction_can_charge_more_keys_than_the_lock_table_holds(conn: Conn) -> None:
    define(conn, quota(1), key="{id}")
    conn.execute("SELECT rl_allow('r', jsonb_build_object('id', generate_series(1, 30000)))")
    assert len(durable(conn)) == 30_000


def test_many_charges_on_one_key_write_one_record(db: Database, conn: Conn) -> None:
    define(conn, quota(10**6))
    conn.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
    db.connect().execute("SELECT count(rl_allow('r')) FROM generate_series(1, 50000)")
    assert journaled(conn) == 1
    assert left(conn) == 950_000
