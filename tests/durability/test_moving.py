"""Counters keep their usage when they move from one storage to another."""

from itertools import permutations

import pytest

from harness import FROZEN, Conn, NewServer, eventually
from harness.calls import define, left
from harness.durability import crash_once
from harness.rules import ALGORITHMS, bucket, policies, quota, rule
from harness.storage import STORAGES, durable, stored, wait_until_saved

MOVES = list(permutations([*STORAGES, None], 2))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_editing_the_storage_keeps_usage_and_blocks(conn: Conn, algorithm: str) -> None:
    policy = policies(100, 100)[algorithm]
    for number, (before, after) in enumerate(MOVES):
        name = str(number)
        conn.define(name, [rule(policy, key="{id}", storage=before)])
        conn.consume(name, {"id": 1}, 60)
        conn.one("SELECT rl_block(%s, %s, '1 day', 'n')", name, {"id": 2})
        conn.one("UPDATE rate_limit.rules SET storage = %s WHERE rule_set = %s", after, name)
        assert conn.consume(name, {"id": 1}, 10)["remaining"] == 30, (before, after)
        conn.define(name, [rule(policy, key="{id}", storage=before)])
        assert left(conn, {"id": 1}, name) == 30, (before, after)
        assert conn.peek(name, {"id": 2})["reason"] == "blocked", (before, after)


def test_a_counter_on_disk_moves_when_it_is_next_used(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    moves = list(permutations(STORAGES, 2))

    def define_all(conn: Conn, side: int) -> None:
        conn.define(
            "r", [rule(quota(9), name=" ".join(move), storage=move[side]) for move in moves]
        )

    def remaining(conn: Conn, cost: int) -> dict[str, int]:
        return {it["name"]: it["remaining"] for it in conn.consume("r", cost=cost)["rules"]}

    define_all(conn, 0)
    conn.consume("r", cost=3)
    db.server.restart()
    conn = db.connect()
    define_all(conn, 1)
    expected = {" ".join(move): 8 if move[0] == "memory" else 5 for move in moves}
    assert remaining(conn, 1) == expected
    db.server.restart()
    conn = db.connect()
    assert remaining(conn, 0) == {
        name: 9 if name.endswith("memory") else n for name, n in expected.items()
    }
    assert [name for _, name, _ in durable(conn)] == ["memory logged", "unlogged logged"]
    assert conn.one("SELECT count(*) FROM rate_limit.usage") == 4


@pytest.mark.parametrize(("before", "after"), list(permutations(STORAGES, 2)))
def test_a_move_that_is_rolled_back_loses_nothing(live: Conn, before: str, after: str) -> None:
    define(live, quota(9), storage=before, counts="attempts")
    live.consume("r", cost=3)
    with live.transaction(force_rollback=True):
        define(live, quota(9), storage=after, counts="attempts")
        assert live.consume("r")["remaining"] == 5
    assert live.consume("r")["remaining"] == 4
    # A counter that the worker is saving moves back at a later call.
    eventually(
        lambda: (
            live.consume("r", cost=0)["remaining"] == 4
            and [stored(live, it) for it in ("logged", "unlogged")]
            == [before == "logged", before == "unlogged"]
        )
    )


@pytest.mark.parametrize("counts", ["commits", "attempts"])
@pytest.mark.parametrize("by", ["rl_charge", "rl_settle"])
def test_a_lasting_debt_survives_a_crash(new_server: NewServer, by: str, counts: str) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    names = ["token_bucket", "leaky_bucket", "gcra", "shaping_leaky_bucket"]
    conn.define("r", [rule(policies(100)[it], name=it, key="{id}", counts=counts) for it in names])
    for id, cost in enumerate([100_000, 900]):
        if by == "rl_charge":
            conn.one("SELECT rl_charge('r', %s, %s)", {"id": id}, cost)
        else:
            settle = "SELECT rl_settle(rl_reserve('r', %s) ->> 'reservation', cost => %s)"
            conn.one(settle, {"id": id}, cost)
    before = conn.peek("r", {"id": 0})
    conn = crash_once(db, "(SELECT count(*) FROM rate_limit.logged_counters) = 4")
    assert conn.peek("r", {"id": 0}) == before
    assert left(conn, {"id": 1}) == 100


def test_a_bucket_is_unlogged_again_once_its_debt_is_short(conn: Conn) -> None:
    define(conn, bucket(100, per=60))
    conn.one("SELECT rl_charge('r', '{}', 2000)")
    assert len(durable(conn)) == 1
    wait_until_saved(conn)
    conn.at(1000)
    assert [conn.allow("r"), conn.allow("r")] == [False, False]
    eventually(lambda: not durable(conn))
    assert conn.peek("r", cost=0)["retry_after"] == 140
