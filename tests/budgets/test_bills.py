"""Who pays for what, in lives of one key that are easy to get wrong."""

from datetime import timedelta

import pytest

from harness import FROZEN, Conn, Database, NewServer, raises
from harness.quotas import Customer, day
from harness.rules import fixed, quota, rule
from harness.storage import wait_until_saved

HOUR = timedelta(hours=1)
FOR_EVER = {"period": None, "keep": None}
KEEPS = pytest.mark.parametrize("keep", ["1 year", None])


@KEEPS
def test_credit_can_be_spent_after_a_downgrade(conn: Conn, keep: str | None) -> None:
    ann = Customer(conn, 100).define(keep=keep)
    ann.consume(800, limit=1000)
    assert [ann.consume(cost)["allowed"] for cost in (1, 0)] == [False, True]
    ann.top_up(50)
    assert ann.consume(1)["remaining"] == 49


@KEEPS
def test_a_top_up_pays_off_overage_once(conn: Conn, keep: str | None) -> None:
    ann = Customer(conn, 100).define(keep=keep)
    ann.charge(150)
    ann.top_up(80)
    assert ann.consume(30)["allowed"]
    conn.at(day(31))
    assert (ann.left(), ann.bills()) == (100, [(180, 80, 0)] if keep else [])


@KEEPS
def test_a_top_up_pays_off_overage_with_no_further_call(conn: Conn, keep: str | None) -> None:
    ann = Customer(conn, 100).define(keep=keep)
    ann.charge(150)
    ann.top_up(80)
    conn.at(day(31))
    assert ann.credit() == 30


def test_an_upgrade_pays_off_overage(conn: Conn) -> None:
    ann = Customer(conn, 100).define()
    ann.charge(150)
    assert (ann.bills(), ann.left(limit=500)) == ([(150, 0, 50)], 350)
    ann.consume(1, limit=500)
    assert ann.bills() == [(151, 0, 0)]


def test_a_debt_that_expired_credit_has_paid_stays_paid(conn: Conn) -> None:
    ann = Customer(conn, 0).define(**FOR_EVER)
    ann.charge(15)
    ann.top_up(60, expires_at=day(1))
    assert ann.consume(45)["allowed"]
    conn.at(day(2))
    ann.top_up(60)
    assert ann.left() == 60


@pytest.mark.parametrize("tops_up_first", [True, False])
def test_a_rollback_brings_back_credit_that_another_spent(
    db: Database, conn: Conn, tops_up_first: bool
) -> None:
    ann, other = Customer(conn).define(keep=None), db.connect()
    if tops_up_first:
        ann.top_up(10)
    with other.transaction(force_rollback=True):
        ann.on(other).consume(10)
        if not tops_up_first:
            ann.top_up(10)
        assert ann.consume(10)["remaining"] == 0
    assert (ann.credit(), ann.left()) == (10, 10)


def test_a_cancellation_after_a_reset_makes_no_credit(conn: Conn) -> None:
    ann = Customer(conn).define()
    ann.top_up(10)
    token = ann.reserve(10)
    ann.reset()
    ann.consume(20)
    ann.cancel(token)
    assert (ann.credit(), ann.bills()) == (0, [(20, 10, 0)])


@pytest.mark.parametrize(("before", "after"), [(0, 10), (5, 0), (3, 4)])
def test_what_a_refund_has_taken_is_not_cancelled_again(
    conn: Conn, before: int, after: int
) -> None:
    ann = Customer(conn, 20).define()
    ann.consume(before)
    token = ann.reserve(10)
    ann.refund(10)
    ann.consume(after)
    ann.cancel(token)
    assert ann.bills() == [(before + after, 0, 0)]


def test_a_refund_of_a_later_charge_is_not_put_down_to_an_estimate(
    db: Database, conn: Conn
) -> None:
    ann, other = Customer(conn, 50).define(), db.connect()
    with other.transaction(force_rollback=True):
        ann.on(other).consume(10)
        token = ann.reserve(10)
    ann.consume(10)
    ann.refund(5)
    ann.cancel(token)
    assert ann.bills() == [(5, 0, 0)]


@pytest.mark.parametrize("cost", [2, 9])
def test_a_settlement_reaches_the_bill_while_its_rule_is_removed(conn: Conn, cost: int) -> None:
    ann = Customer(conn).define()
    token = ann.reserve(6)
    conn.define("r", [rule(fixed(1), name="other")])
    ann.settle(token, cost)
    assert (ann.define().left(), ann.bills()) == (10 - cost, [(cost, 0, 0)])


@pytest.mark.parametrize("through", ["r", "outer"])
def test_an_overrun_comes_after_the_clearing_of_a_removed_rule(conn: Conn, through: str) -> None:
    ann = Customer(conn).define()
    conn.define("outer", [{"include": "r"}])
    token = conn.one("SELECT rl_reserve(%s, %s, 6) ->> 'reservation'", through, ann.context())
    conn.one("SELECT rl_clear('r')")
    conn.define(through, [rule(fixed(1), name="other")])
    ann.settle(token, 15)
    assert (ann.define().left(), ann.bills()) == (1, [(15, 0, 0)])


def test_credit_that_has_expired_does_not_come_back(conn: Conn) -> None:
    ann = Customer(conn, 0).define()
    ann.top_up(10, expires_at=day(1))
    ann.top_up(10)
    conn.at("2040-01-01 23:55Z")
    token = ann.reserve(10)
    conn.at("2040-01-02 00:01Z")
    ann.consume(10)
    ann.cancel(token)
    assert ann.left() == 0


def test_nor_does_it_long_afterwards_as_allowance(conn: Conn) -> None:
    ann = Customer(conn).define(**FOR_EVER)
    ann.top_up(5, expires_at=day(1))
    ann.consume(10)
    token = ann.reserve(5)
    conn.at(day(11))
    assert ann.cancel(token)["status"] == "cancelled"
    assert ann.left() == 0


def test_an_overrun_is_under_the_latest_limit(conn: Conn) -> None:
    ann = Customer(conn).define()
    ann.top_up(100)
    token = ann.reserve(5)
    ann.consume(100, limit=1000)
    ann.settle(token, 55)
    assert (ann.credit(), ann.bills()) == (100, [(155, 0, 0)])


def test_credit_pays_for_an_overrun_after_the_periods_end(conn: Conn) -> None:
    ann = Customer(conn).define()
    ann.top_up(100)
    conn.at("2040-01-31 23:55Z")
    token = ann.reserve(10, ttl="15 min")
    conn.at("2040-02-01 00:01Z")
    assert ann.settle(token, 60)["rules"][0]["remaining"] == 60
    assert ann.bills() == [(60, 50, 0)]


@pytest.mark.parametrize("credit", [0, 3])
@pytest.mark.parametrize("estimate", [0, 1])
def test_an_overrun_reaches_its_period_days_later(conn: Conn, estimate: int, credit: int) -> None:
    ann = Customer(conn).define(period="day")
    if credit:
        ann.top_up(credit)
    token = ann.reserve(estimate, ttl="1 hour")
    assert conn.one("SELECT rl_extend(%s, '9 days')", token)
    ann.charge(9)
    for later in (1, 2, 3):
        conn.at(day(later))
        ann.consume(1)
    ann.settle(token, 6)
    assert ann.bills()[0] == (15, credit, 5 - credit)


def test_an_attempts_estimate_survives_a_crash_with_its_reservation(new_server: NewServer) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    ann = Customer(db.connect(), 0).define(counts="attempts")
    ann.top_up(20)
    ann.consume(10)
    wait_until_saved(ann.conn)
    token = ann.reserve(10)
    server.kill()
    server.start()
    ann = ann.on(db.connect())
    assert ann.credit() == 0
    ann.cancel(token)
    assert ann.credit() == 10


def test_a_paused_quota_counts_all_that_it_admits(conn: Conn) -> None:
    ann = Customer(conn).define()
    conn.one("SELECT rl_pause('r', '1 day')")
    assert all(ann.consume(1)["allowed"] for _ in range(30))
    assert ann.bills() == [(30, 0, 20)]
    ann.settle(ann.reserve(5), 2)
    assert ann.bills() == [(32, 0, 22)]


@pytest.mark.parametrize("policy", [quota("$.limit"), fixed("$.limit", "1 day")])
def test_usage_has_the_contexts_limit_or_else_the_latest(conn: Conn, policy: object) -> None:
    conn.define("r", [rule(policy, key="{id}")])
    conn.consume("r", {"id": 7, "limit": 100}, 100)
    usage = "SELECT \"limit\", remaining FROM rl_usage('r', %s)"
    assert conn.rows(usage, {"id": 7, "limit": 500}) == [(500, 400)]
    assert conn.rows(usage, {"id": 7}) == [(100, 0)]


def test_usage_does_not_take_a_missing_plan_for_the_default_one(conn: Conn) -> None:
    conn.define("r", [rule([quota(100) | {"when": '$.plan == "pro"'}, quota(5)], key="{id}")])
    conn.consume("r", {"id": 7, "plan": "pro"}, 3)
    usage = "SELECT \"limit\" FROM rl_usage('r', %s)"
    contexts = [{"id": 7}, {"id": 7, "plan": "free"}, {"id": 8}]
    assert [conn.one(usage, context) for context in contexts] == [100, 5, 5]


@pytest.mark.parametrize("limit", [10, "$.limit"])
def test_usage_is_under_the_overrides_as_they_are_now(conn: Conn, limit: object) -> None:
    ann = Customer(conn).define(limit=limit)
    override = "SELECT rl_override('r', %s, factor => %s, until => %s)"
    conn.one(override, {"id": 7}, 10, day(1))
    conn.one(override, {"id": 8}, 10, None)
    ann.consume(30)
    sources = ["rl_usage('r', '{\"id\": 7}')", "rl_key_usage('r', '7')", "rate_limit.usage"]

    def shown() -> set[tuple[int, int]]:
        return {conn.rows(f'SELECT remaining, "limit" FROM {it}')[0] for it in sources}

    assert shown() == {(70, 100)}
    conn.at(day(2))
    assert shown() == {(0, 10)}
    conn.one(override, {"id": 7}, 4, None)
    assert shown() == {(10, 40)}


def test_a_soft_limit_admits_its_overage_and_no_more(conn: Conn) -> None:
    ann = Customer(conn).define(overage=5)
    ann.top_up(3)
    assert ann.left() == 13
    assert ann.consume(19)["reason"] == "cost"
    assert (ann.consume(17)["remaining"], ann.consume(2)["reason"]) == (0, "limit")
    assert ann.consume(1)["allowed"]
    assert ann.bills() == [(18, 3, 5)]


def test_a_soft_limit_counts_from_what_the_plan_has_covered(conn: Conn) -> None:
    ann = Customer(conn, 1000).define(keep=None, overage="$.limit / 10")
    assert [ann.consume(800)["allowed"], ann.consume(11, limit=100)["allowed"]] == [True, False]
    assert [ann.consume(10, limit=100)["allowed"], ann.consume(1, 100)["allowed"]] == [True, False]
    ann.define(keep=None, overage="unlimited")
    assert ann.consume(10**12)["allowed"]


def test_rollover_needs_no_call_and_starts_with_the_first_charge(conn: Conn) -> None:
    ann = Customer(conn, 100).define(rollover=2)
    conn.at("2040-03-10Z")
    assert ann.left() == 100
    ann.consume(30)
    for month, credit in [(4, 70), (5, 170), (6, 200), (12, 200)]:
        conn.at(f"2040-{month:02}-15Z")
        assert (ann.credit(), ann.left()) == (credit, 100 + credit)
    assert ann.consume(250)["remaining"] == 50
    assert ann.credits("id, amount, remaining, to_char(expires_at, 'YYYY-MM-DD')") == [
        (None, 100, 0, "2041-01-01"),
        (None, 100, 50, "2041-02-01"),
    ]


def test_reports_follow_an_anchor_that_the_context_lacks(conn: Conn) -> None:
    ann = Customer(conn, 100).define(rollover=1, anchor="$.since")
    conn.at("2040-03-01Z")
    conn.consume("r", ann.context() | {"since": "2040-01-31"}, 30)
    for now, credit in [("03-30", 0), ("03-31", 70), ("04-29", 70), ("04-30", 100)]:
        conn.at(f"2040-{now} 12:00Z")
        assert ann.credit() == credit


def test_a_lifted_override_does_not_roll_over_from_idle_periods(conn: Conn) -> None:
    ann = Customer(conn).define(rollover=1)
    conn.one("SELECT rl_override('r', %s, factor => 5)", ann.key)
    ann.consume(1)
    conn.at("2040-06-15Z")
    assert ann.credit() == 50
    conn.one("SELECT rl_lift('r', %s)", ann.key)
    assert ann.consume(1)["remaining"] == 19


def test_a_change_of_anchor_rolls_no_time_over_twice(conn: Conn) -> None:
    ann = Customer(conn, 100).define(rollover=12, anchor="$.since")
    for now, since in [("01-02", "01-01"), ("01-20", "01-15"), ("03-20", "01-15")]:
        conn.at(f"2040-{now}Z")
        conn.consume("r", ann.context() | {"since": f"2040-{since}"}, 10)
    assert ann.credit() == 90 + 100


def test_history_goes_on_while_an_edit_has_taken_keep_away(conn: Conn) -> None:
    ann = Customer(conn).define(keep=None)
    for keep in ("1 year", None, "1 year"):
        ann.consume(2)
        ann.define(keep=keep)
    assert ann.consume(2)["remaining"] == 2
    assert ann.bills() == [(8, 0, 0)]


def test_clearing_ends_the_debt_and_leaves_the_bill(conn: Conn) -> None:
    ann = Customer(conn).define()
    ann.charge(25)
    conn.one("SELECT rl_clear('r')")
    ann.top_up(7)
    assert (ann.consume(4)["remaining"], ann.consume(4)["remaining"]) == (13, 9)
    assert ann.bills() == [(33, 0, 15)]


@pytest.mark.parametrize("first", ["nothing", "rollback", "reset"])
def test_what_a_clearing_frees_rolls_over_whatever_comes_next(conn: Conn, first: str) -> None:
    # A clearing has the real time.
    now = conn.one("SELECT now()")
    ann = Customer(conn).define(period="day", rollover=1, anchor=(now - HOUR).isoformat())
    conn.at(now)
    ann.consume(10)
    conn.one("SELECT rl_clear('r')")
    conn.at(now + 24 * HOUR)
    if first == "reset":
        ann.reset()
    elif first == "rollback":
        with conn.transaction(force_rollback=True):
            ann.consume(1)
    assert ann.left() == 20
    assert ann.consume(1)["remaining"] == 19


def test_it_rolls_over_even_if_the_next_period_is_cleared_too(conn: Conn) -> None:
    now = conn.one("SELECT now()")
    ann = Customer(conn).define(period="day", rollover=1, anchor=(now - HOUR).isoformat())
    conn.at(now - 3 * HOUR)
    ann.consume(10)
    conn.one("SELECT rl_clear('r')")
    # The first clearing is moved into that period, in the form that version 0.2.0 stored.
    cleared = {"n": int((now - 2 * HOUR).timestamp()) * 1_000_000}
    conn.one("UPDATE rate_limit.generations SET cleared = %s RETURNING 1", cleared)
    conn.one("SELECT rl_clear('r')")
    conn.at(now + HOUR)
    assert ann.left() == 20
    assert ann.consume(1)["remaining"] == 19


@pytest.mark.parametrize("counts", ["commits", "attempts"])
@pytest.mark.parametrize("commits", [True, False])
def test_a_clearing_and_the_calls_after_it_follow_the_transaction(
    conn: Conn, counts: str, commits: bool
) -> None:
    ann = Customer(conn).define(counts)
    ann.consume(8)
    with conn.transaction(force_rollback=not commits):
        conn.one("SELECT rl_clear('r')")
        assert ann.consume(4)["remaining"] == 6
        ann.refund(1)
    assert (ann.left(), ann.bills()) == ((7, [(11, 0, 0)]) if commits else (2, [(8, 0, 0)]))


@pytest.mark.parametrize(
    ("parameters", "code", "message"),
    [
        ({"rollover": 1.5}, "22023", "whole number"),
        ({"rollover": 121}, "54000", "at most 120"),
        ({"rollover": 1, **FOR_EVER}, "22023", 'needs a "period"'),
        ({"overage": -1}, "22023", "overage"),
    ],
)
def test_bad_parameters_are_refused(
    conn: Conn, parameters: dict[str, str], code: str, message: str
) -> None:
    with raises(code, message):
        Customer(conn).define(**parameters)


def test_a_definition_cannot_silently_put_credit_out_of_reach(conn: Conn) -> None:
    ann = Customer(conn).define(keep=None)
    renamed, rekeyed = rule(quota(10), key="{id}", name="m"), rule(quota(10), key="u:{id}")
    with conn.transaction(force_rollback=True):
        ann.top_up(5)
    conn.define("r", [rekeyed])
    ann.define()
    ann.top_up(5)
    for rules, change in [([renamed], "removing it"), ([rekeyed], "changing its key")]:
        with raises("2BP01", change):
            conn.define("r", rules)
    conn.define("r", [renamed | {"renamed_from": "n", "key": "{ id }"}])
    assert ann.left() == 15
    conn.one("SELECT rl_define('r', %s, discard => true)", [rekeyed])
    assert ann.left() == 10


@pytest.mark.parametrize("change", ["top-up", "revocation", "refund"])
def test_idle_periods_roll_over_an_override_whatever_comes_next(conn: Conn, change: str) -> None:
    ann = Customer(conn).define(period="day", rollover=2)
    conn.one("SELECT rl_override('r', %s, factor => 10)", ann.key)
    ann.top_up(1, "spent")
    ann.consume(101)
    conn.at(day(3))
    if change == "top-up":
        ann.top_up(1)
    elif change == "revocation":
        ann.revoke("spent")
    else:
        ann.refund()
    assert ann.left() == 300 + (change == "top-up")


@pytest.mark.parametrize("period", ["month", None])
def test_a_low_settlement_forgives_no_later_overage(conn: Conn, period: str | None) -> None:
    ann = Customer(conn, 5).define(keep=None, period=period, overage=6)
    token = ann.reserve(10, limit=30)
    ann.consume(4)
    ann.settle(token, 5)
    assert [ann.consume(cost)["allowed"] for cost in (3, 2)] == [False, True]


def test_a_rolled_back_upgrade_forgives_no_debt_under_a_rule_with_credit(conn: Conn) -> None:
    ann, bob = Customer(conn).define(keep=None), Customer(conn, key=8)
    bob.top_up(1)
    ann.charge(50)
    with conn.transaction(force_rollback=True):
        ann.consume(1, limit=1000)
    ann.top_up(45)
    assert ann.credit() == 5
