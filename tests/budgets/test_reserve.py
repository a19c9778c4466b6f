"""rl_reserve: estimates, tokens, ids, privileges, and the life of a reservation's row."""

from datetime import timedelta

import pytest

from harness import FROZEN, T0, Conn, Database, NewServer, eventually, in_parallel, raises
from harness.budgets import (
    PARAMETERS,
    SHAPER,
    budget_rule,
    cancel,
    define_budget,
    remaining,
    reserve,
    settle,
)


def test_fifty_connections_never_pass_the_budget(solo_db: Database, solo: Conn) -> None:
    clients = [solo_db.connect() for _ in range(50)]
    for algorithm in PARAMETERS:
        define_budget(solo, algorithm, name=algorithm)
        decisions = in_parallel(50, lambda index: reserve(clients[index], 7))
        tokens = {decision["reservation"] for decision in decisions if decision["allowed"]}
        assert (len(tokens), remaining(solo)) == (14, 2), algorithm


def test_one_of_five_large_estimates_is_granted(solo_db: Database, solo: Conn) -> None:
    define_budget(solo)
    clients = [solo_db.connect() for _ in range(5)]
    decisions = in_parallel(5, lambda index: reserve(clients[index], 60))
    [granted] = [decision for decision in decisions if "reservation" in decision]
    assert [settle(solo, granted, 25) for _ in range(2)] == ["settled", "repeat"]
    assert remaining(solo) == 75


def test_decision_is_that_of_rl_consume_with_a_token(solo: Conn) -> None:
    define_budget(solo)
    with solo.transaction(force_rollback=True):
        consumed = solo.consume("budget", cost=60)
    reserved = reserve(solo, 60)
    assert len(reserved.pop("reservation")) >= 22
    assert reserved == consumed
    assert reserve(solo, 60) == solo.consume("budget", cost=60)


def test_shaper_books_a_future_slot(solo: Conn) -> None:
    define_budget(solo, SHAPER)
    reserve(solo, 50)
    assert reserve(solo, 10)["available_at"] == (T0 + timedelta(minutes=30)).isoformat()


@pytest.mark.parametrize(("counts", "left"), [("commits", 100), ("attempts", 40)])
def test_rollback_takes_the_reservation_away(solo: Conn, counts: str, left: int) -> None:
    define_budget(solo, counts=counts)
    with solo.transaction(force_rollback=True):
        decision = reserve(solo, 60, id="call")
    with raises("42704"):
        cancel(solo, decision)
    assert remaining(solo) == left


def test_same_id_returns_the_first_answer(solo: Conn) -> None:
    define_budget(solo)
    first = reserve(solo, 60, id="call")
    solo.at(5)
    assert reserve(solo, 60, id="call") == first
    assert remaining(solo) == 40


def test_same_id_at_once_is_charged_once(solo_db: Database, solo: Conn) -> None:
    """The estimate leaves no room for a second, so a retry that was judged would be denied."""
    define_budget(solo)
    clients = [solo_db.connect() for _ in range(10)]
    decisions = in_parallel(10, lambda index: reserve(clients[index], 60, id="call"))
    assert decisions == [decisions[0]] * 10
    assert remaining(solo) == 40


def test_id_belongs_to_its_rule_set_and_keys(solo: Conn) -> None:
    define_budget(solo, key="{user}")
    solo.define("other", [budget_rule(key="{user}")])
    decisions = [
        reserve(solo, 60, {"user": "a"}, id="call"),
        reserve(solo, 60, {"user": "b"}, id="call"),
        solo.one("SELECT rl_reserve('other', %s, 60, 'call')", {"user": "a"}),
    ]
    assert len({decision["reservation"] for decision in decisions}) == 3
    assert remaining(solo, {"user": "b"}) == 40


def test_token_cannot_be_derived_from_the_id(solo: Conn) -> None:
    define_budget(solo)
    with solo.transaction(force_rollback=True):
        first = reserve(solo, id="call")
    assert reserve(solo, id="call")["reservation"] != first["reservation"]


def test_same_id_with_another_cost_or_once_settled_is_an_error(solo: Conn) -> None:
    define_budget(solo, cost="$.tokens")
    decision = reserve(solo, context={"tokens": 10}, id="call")
    with raises("22023", "cost"):
        reserve(solo, context={"tokens": 11}, id="call")
    settle(solo, decision, context={"tokens": 5})
    with raises("22023", "settled"):
        reserve(solo, context={"tokens": 10}, id="call")
    assert solo.peek("budget", {"tokens": 0})["remaining"] == 95


def test_denial_is_not_remembered(solo: Conn) -> None:
    define_budget(solo)
    other = reserve(solo, 60)
    assert not reserve(solo, 60, id="call")["allowed"]
    cancel(solo, other)
    assert reserve(solo, 60, id="call")["allowed"]


def test_open_reservation_makes_no_other_id_wait(solo_db: Database, solo: Conn) -> None:
    define_budget(solo)
    other = solo_db.connect()
    other.execute("SET lock_timeout = '5s'")
    with solo.transaction():
        reserve(solo, id="open")
        for number in range(90):
            assert reserve(other, id=str(number))["allowed"]


def test_read_only_transaction_is_refused_uncharged(solo: Conn) -> None:
    define_budget(solo, counts="attempts")
    decision = reserve(solo, 10)
    solo.execute("SET default_transaction_read_only = on")
    with raises("25006"):
        reserve(solo, 10)
    with raises("25006"):
        cancel(solo, decision)
    assert remaining(solo) == 90


@pytest.mark.parametrize(
    ("call", "sqlstate"),
    [
        ("rl_reserve(NULL, '{}')", "22004"),
        ("rl_reserve('budget', NULL)", "22004"),
        ("rl_reserve('budget', '{}', cost => NULL)", "22004"),
        ("rl_reserve('budget', '{}', ttl => NULL)", "22004"),
        ("rl_reserve('budget', '{}', cost => -1)", "22023"),
        ("rl_reserve('budget', '{}', ttl => '0')", "22023"),
        ("rl_reserve('budget', '{}', ttl => '-1 min')", "22023"),
        ("rl_reserve('missing', '{}')", "42704"),
        ("rl_settle(NULL)", "22004"),
        ("rl_cancel(NULL)", "22004"),
        ("rl_settle('')", "42704"),
        ("rl_settle('not a token')", "42704"),
        ("rl_cancel(gen_random_uuid()::text)", "42704"),
    ],
)
def test_bad_arguments_charge_nothing(solo: Conn, call: str, sqlstate: str) -> None:
    define_budget(solo, counts="attempts")
    with raises(sqlstate):
        solo.one(f"SELECT {call}")
    assert remaining(solo) == 100


def test_token_with_one_character_changed_is_unknown(solo: Conn) -> None:
    define_budget(solo)
    token = reserve(solo, 60, id="call")["reservation"]
    for index in (0, len(token) // 2, len(token) - 1):
        other = "1" if token[index] == "0" else "0"
        with raises("42704"):
            cancel(solo, {"reservation": token[:index] + other + token[index + 1 :]})


def test_plain_grant_covers_reserving_and_settling(conn: Conn) -> None:
    define_budget(conn)
    conn.execute("CREATE ROLE app; CREATE ROLE stranger; SELECT rl_grant('budget', 'app')")
    conn.execute("SET ROLE app")
    decision = reserve(conn, 60)
    conn.execute("SET ROLE stranger")
    with raises("42501"):
        cancel(conn, decision)
    conn.execute("SET ROLE app")
    assert (settle(conn, decision, 25), remaining(conn)) == ("settled", 75)


def test_old_reservations_are_removed_by_themselves(live: Conn) -> None:
    define_budget(live, key="{user}")
    live.at("2020-01-01 00:00Z")
    old = [reserve(live, context={"user": "old"}) for _ in range(20)]
    live.execute("RESET rate_limit.now")
    new = reserve(live, context={"user": "new"})

    def only_the_new_one_is_left() -> bool:
        live.consume("budget", {"user": "traffic"}, 0.000001)
        return bool(live.one("SELECT count(*) = 1 FROM rate_limit.reservations"))

    eventually(only_the_new_one_is_left)
    assert cancel(live, new) == "cancelled"
    with raises("42704"):
        cancel(live, old[0])


@pytest.mark.parametrize("event", ["restart", "crash", "dump"])
def test_reservations_of_every_algorithm_survive(new_server: NewServer, event: str) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    conn = db.connect()
    conn.define("budget", [budget_rule(algorithm, name=algorithm) for algorithm in PARAMETERS])
    done, live = reserve(conn, 10), reserve(conn, 60, id="call")
    settle(conn, done, 10)

    if event == "dump":
        script = db.run("pg_dump")
        db = server.create_database(extension=False)
        db.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=script)
    else:
        server.restart("fast" if event == "restart" else "immediate")

    conn = db.connect()
    assert reserve(conn, 60, id="call") == live
    assert (cancel(conn, done), settle(conn, live, 25)) == ("repeat", "settled")
    left = {each["name"]: each["remaining"] for each in conn.peek("budget")["rules"]}
    assert left == dict.fromkeys(PARAMETERS, 65) | {SHAPER: 30}


def test_cancel_after_a_crash_forgot_the_counter_grants_nothing(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    conn = db.connect()
    define_budget(conn, storage="unlogged")
    decision = reserve(conn, 60)
    server.restart("immediate")
    conn = db.connect()
    assert (cancel(conn, decision), remaining(conn)) == ("cancelled", 100)
    assert [conn.allow("budget", cost=100), conn.allow("budget")] == [True, False]
