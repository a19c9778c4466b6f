"""An account outlives `rl_clear`. Attempts on it go with the clearing, not a later savepoint."""

import random

import pytest

from harness import FROZEN, Conn, NewServer
from harness.quotas import Customer, day

CLEAR = "SELECT rl_clear('r')"


@pytest.fixture
def ann(conn: Conn) -> Customer:
    customer = Customer(conn).define("attempts")
    customer.consume(8)
    return customer


def test_a_savepoint_gives_no_attempt_back(conn: Conn, ann: Customer) -> None:
    with conn.transaction():
        conn.one(CLEAR)
        with conn.transaction(force_rollback=True):
            ann.consume(4)
        assert ann.left() == 6
    assert (ann.left(), ann.bills()) == (6, [(12, 0, 0)])


def test_a_savepoint_takes_back_only_its_top_up(conn: Conn, ann: Customer) -> None:
    with conn.transaction():
        conn.one(CLEAR)
        with conn.transaction(force_rollback=True):
            ann.top_up(20)
            assert ann.consume(4)["remaining"] == 6
            assert not ann.consume(7)["allowed"]
    assert (ann.left(), ann.credit(), ann.bills()) == (6, 0, [(12, 0, 0)])


def test_attempts_go_with_their_own_clearing(conn: Conn, ann: Customer) -> None:
    with conn.transaction():
        conn.one(CLEAR)
        ann.consume(1)
        with conn.transaction(force_rollback=True):
            conn.one(CLEAR)
            with conn.transaction(force_rollback=True):
                ann.consume(4)
            assert ann.left() == 6
        assert ann.left() == 9
    assert ann.bills() == [(9, 0, 0)]


@pytest.mark.parametrize("commits", [False, True])
def test_a_clock_that_is_set_by_hand_goes_back_with_the_clearing(
    conn: Conn, ann: Customer, commits: bool
) -> None:
    with conn.transaction(force_rollback=not commits):
        conn.one(CLEAR)
        with conn.transaction(force_rollback=True):
            conn.at(day(35))
            ann.top_up(20)
            conn.at(day(40))
            ann.consume(4)
        assert ann.left() == 6
    ann.consume(1)
    assert ann.bills() == ([(8, 0, 0), (5, 0, 0)] if commits else [(9, 0, 0)])


def test_a_crash_keeps_them_with_the_clearing(new_server: NewServer) -> None:
    db = new_server(FROZEN).create_database()
    conn = db.connect()
    ann = Customer(conn).define("attempts")
    with conn.transaction():
        conn.one(CLEAR)
        with conn.transaction(force_rollback=True):
            ann.consume(4)
    db.server.kill()
    db.server.start()
    assert ann.on(db.connect()).left() == 6


class Twins:
    """Two quotas that take the same calls. Only the first has accounts."""

    def __init__(self, conn: Conn, seed: int) -> None:
        self.conn, self.chance = conn, random.Random(seed)
        self.ann = Customer(conn, limit=10_000, key=seed)
        self.credit = 0

    def check(self) -> None:
        first, second = self.conn.peek("r", self.ann.context(), 0)["rules"]
        assert first["used"] == second["used"]

    def step(self, depth: int) -> None:
        kind, amount = self.chance.randrange(10), self.chance.randint(1, 9)
        if kind < 3:
            self.ann.consume(amount)
        elif kind == 3:
            self.conn.one(CLEAR)
        elif kind == 4:
            self.ann.top_up(amount)
            self.credit += amount
        elif kind == 5:
            self.ann.refund(amount)
        elif depth < 4:
            self.savepoint(depth + 1)
        self.check()

    def savepoint(self, depth: int) -> None:
        credit, rolls_back = self.credit, self.chance.random() < 0.5
        with self.conn.transaction(force_rollback=rolls_back):
            for _ in range(self.chance.randint(1, 5)):
                self.step(depth)
        if rolls_back:
            self.credit = credit


def test_any_savepoints_leave_what_a_quota_with_no_account_has(conn: Conn) -> None:
    policy = {"algorithm": "quota", "limit": "$.limit", "period": "month"}
    common = {"key": "{id}", "counts": "attempts"}
    conn.define(
        "r",
        [
            {"name": "n", "policy": policy | {"keep": "1 year"}, **common},
            {"name": "plain", "policy": policy, **common},
        ],
    )
    for seed in range(150):
        print("seed", seed)
        twins = Twins(conn, seed)
        for _ in range(3):
            twins.savepoint(1)
            twins.check()
        assert sum(left for (left,) in twins.ann.credits("remaining")) == twins.credit
