"""What is delivered twice counts once, what is late lands in its period, and both can be undone."""

import random

import pytest

from harness import FROZEN, Conn, Database, NewServer, in_parallel, raises
from harness.calls import define, left
from harness.quotas import DAY, Customer, day
from harness.rules import bucket, fixed, log, policies, quota, rule


def test_an_event_counts_once_for_35_days_and_on_each_key(conn: Conn) -> None:
    ann, bob = Customer(conn).define(), Customer(conn, key=8)
    first, again = ann.charge(3, "e"), ann.charge(5, "e")
    assert (first["repeat"], again["repeat"], again["remaining"]) == (False, True, 7)
    assert "repeat" not in ann.charge(0)
    assert not bob.charge(3, "e")["repeat"]
    conn.at(35 * DAY - 1)
    assert ann.charge(3, "e")["repeat"]
    conn.at(35 * DAY)
    assert not ann.charge(3, "e")["repeat"]


@pytest.mark.parametrize("counts", ["commits", "attempts"])
def test_an_event_that_was_rolled_back_counts_when_it_comes_again(conn: Conn, counts: str) -> None:
    ann = Customer(conn).define(counts=counts)
    with conn.transaction(force_rollback=True):
        ann.charge(3, "e")
    assert not ann.charge(3, "e")["repeat"]
    assert ann.bills() == [(3, 0, 0)]


def test_an_exemption_in_between_does_not_make_an_event_new(conn: Conn) -> None:
    conn.define("r", [rule(quota(10), key="{id}"), rule(fixed(10), key="{id}", name="m")])
    ann = Customer(conn)
    ann.charge(3, "e")
    conn.one("SELECT rl_exempt('r', %s, 'm')", ann.key)
    assert ann.charge(3, "e")["repeat"]


def test_a_crowd_delivers_once_and_spends_no_more_than_there_is(db: Database, conn: Conn) -> None:
    ann = Customer(conn, 100).define(overage=40)
    crowd = [ann.on(db.connect()) for _ in range(50)]
    assert sum(in_parallel(50, lambda i: not crowd[i].charge(30, "event")["repeat"])) == 1

    def spend(i: int) -> int:
        chance, spent, allowed = random.Random(i), 0, True
        is_new = crowd[i].top_up(200, "payment")
        while allowed:
            with crowd[i].conn.transaction(force_rollback=(undone := chance.random() < 0.3)):
                allowed = crowd[i].consume(1)["allowed"]
            spent += allowed and not undone
        return spent + 1000 * int(is_new)

    assert sum(in_parallel(50, spend)) == 1000 + 310
    assert ann.bills() == [(340, 200, 40)]


def test_the_first_top_up_misses_no_call_that_is_under_way(db: Database, conn: Conn) -> None:
    ann = Customer(conn, 150).define(keep=None)
    crowd = [ann.on(db.connect()) for _ in range(8)]

    def spend(i: int) -> int:
        spent = 0
        for call in range(40):
            spent += crowd[i].consume(1)["allowed"]
            if (i, call) == (0, 5):
                crowd[i].top_up(50)
        return spent

    assert sum(in_parallel(8, spend)) + ann.left() == 200


def test_a_late_event_is_charged_to_its_own_period(conn: Conn) -> None:
    ann = Customer(conn).define(rollover=1)
    ann.consume(4)
    conn.at("2040-02-02Z")
    ann.top_up(100)
    assert ann.consume(13)["remaining"] == 103
    # January has 6 left, and no credit: the top-up came later.
    assert ann.charge(9, "late", "2040-01-31 23:00Z")["remaining"] == 97
    assert ann.bills() == [(13, 0, 3), (13, 3, 0)]
    ann.refund(event="late")
    assert (ann.left(), ann.bills()) == (103, [(4, 0, 0), (13, 3, 0)])


def test_an_event_can_be_neither_too_old_nor_ahead(conn: Conn) -> None:
    ann = Customer(conn).define(keep=None)
    conn.at("2040-03-15Z")
    for at in ("2040-01-31 23:59Z", "-infinity", "2040-03-15 00:01:01Z", "infinity"):
        with raises("22023", "at: "):
            ann.charge(1, "e", at)
    for at in ("2040-02-01Z", "2040-03-01Z", "2040-03-15 00:01Z"):
        ann.charge(1, at=at)
    assert ann.left() == 8


@pytest.mark.parametrize("policy", [fixed(10, 100), log(10, 100), bucket(10, per=100)])
def test_other_algorithms_charge_now_unless_they_have_forgotten(conn: Conn, policy: object) -> None:
    define(conn, policy)
    conn.at(1050)
    conn.one("SELECT rl_charge('r', '{}', 2, at => %s)", day(1010 / DAY))
    conn.one("SELECT rl_charge('r', '{}', 3, at => %s)", day(940 / DAY))
    assert left(conn) == 8


@pytest.mark.parametrize("name", [name for name in policies(10) if "shaping" not in name])
def test_a_refund_by_id_gives_back_that_charge_once(conn: Conn, name: str) -> None:
    define(conn, policies(10)[name])
    conn.execute("SELECT rl_charge('r', '{}', 3, 'a'), rl_charge('r', '{}', 4, 'b')")
    for _ in range(2):
        conn.one("SELECT rl_refund('r', '{}', id => 'a')")
        assert left(conn) == 6
    assert conn.one("SELECT rl_charge('r', '{}', 3, 'a') -> 'repeat'")
    with raises("42704", "have not been charged"):
        conn.one("SELECT rl_refund('r', '{}', id => 'c')")


def test_a_refund_by_id_needs_only_the_keys_and_can_name_a_rule(conn: Conn) -> None:
    rules = [rule(quota("$.limit"), key="{id}", name=name, cost="$.tokens") for name in "ab"]
    conn.define("r", rules)
    conn.one("SELECT rl_charge('r', %s, id => 'e')", {"id": 7, "limit": 9, "tokens": 4})
    used = "SELECT array_agg(used) FROM rl_usage('r', '{\"id\": 7}')"
    conn.one("SELECT rl_refund('r', %s, rule => 'b', id => 'e')", {"id": 7})
    assert conn.one(used) == [4, 0]
    conn.one("SELECT rl_refund('r', %s, id => 'e')", {"id": 7})
    assert conn.one(used) == [0, 0]


def test_credits_are_listed_and_can_be_revoked(conn: Conn) -> None:
    ann = Customer(conn, 0).define(keep="10 days")
    conn.one("SELECT rl_credit('r', %s, 50, 'n', 'order 1', note => 'Für Ann')", ann.key)
    conn.at(day(1))
    ann.top_up(20, expires_at=day(5))
    ann.consume(30)
    given = ann.credits()[1][0]
    assert ann.credits("rule, key, id, amount, remaining, granted_at, expires_at, note") == [
        ("n", "7", "order 1", 50, 40, day(0), None, "Für Ann"),
        ("n", "7", given, 20, 0, day(1), day(5), None),
    ]
    with conn.transaction(force_rollback=True):
        assert ann.revoke("order 1") == 40
    assert [ann.revoke(name) for name in ("order 1", "order 1", given)] == [40, 0, 0]
    assert (ann.left(), ann.bills(), ann.top_up(50, "order 1")) == (0, [(30, 30, 0)], False)
    assert ann.credits("remaining, expires_at") == [(0, day(1))] * 2
    conn.at(day(11))
    assert ann.credits() == []


def test_others_cannot_spend_credit_while_it_is_being_revoked(db: Database, conn: Conn) -> None:
    ann = Customer(conn, 0).define()
    other = ann.on(db.connect())
    ann.top_up(50, "order")
    with conn.transaction(force_rollback=True):
        ann.revoke("order")
        assert not other.consume(1)["allowed"]
    assert other.consume(1)["allowed"]


def test_a_revocation_that_is_rolled_back_does_not_prolong_credit(db: Database, conn: Conn) -> None:
    ann = Customer(conn, 0).define()
    other = ann.on(db.connect())
    ann.top_up(50, "order", day(1))
    with conn.transaction(force_rollback=True):
        ann.revoke("order")
        other.charge(3)
        other.conn.at(day(2))
        other.charge(4)
    assert other.bills() == [(7, 3, 4)]


def test_a_payments_id_has_one_amount_and_only_a_manager_revokes(db: Database, conn: Conn) -> None:
    ann = Customer(conn).define()
    ann.top_up(50, "order")
    with raises("22023", "was credited with 50"):
        ann.top_up(60, "order")
    with raises("42704", "no credit"):
        ann.revoke("other")
    conn.execute("CREATE ROLE cashier LOGIN; SELECT rl_grant('r', 'cashier')")
    cashier = ann.on(db.connect("cashier"))
    assert cashier.credits() == [("order", 50, 50)]
    with raises("42501"):
        cashier.revoke("order")


def test_events_and_payments_follow_a_rename_and_are_forgotten(conn: Conn) -> None:
    ann = Customer(conn).define(rollover=1)
    ann.top_up(50, "order")
    ann.charge(15, "event")
    conn.execute("SELECT rl_rename('r', 'old'); UPDATE rate_limit.rules SET name = 'm'")
    assert conn.one("SELECT rl_charge('old', %s, 15, 'event') -> 'repeat'", ann.context())
    assert conn.rows("SELECT rule, id FROM rl_credits('old', %s)", ann.key) == [("m", "order")]
    conn.execute("SELECT rl_rename('old', 'r'); UPDATE rate_limit.rules SET name = 'n'")
    conn.one("SELECT rl_forget('r', %s)", ann.key)
    assert conn.one("SELECT count(*) FROM rate_limit.reservations") == 0
    conn.at(day(40))
    assert (ann.credits(), ann.bills(), ann.left()) == ([], [], 10)


@pytest.mark.parametrize("ending", ["expires", "is cancelled"])
def test_the_id_of_a_reservation_that_has_ended_is_decided_afresh(conn: Conn, ending: str) -> None:
    define(conn, {"algorithm": "concurrency", "limit": 1})
    reserve = "SELECT rl_reserve('r', '{}', id => %s, ttl => '1 s') ->> 'reservation'"
    first = conn.one(reserve, "a")
    if ending == "expires":
        conn.at(1)
    else:
        conn.one("SELECT rl_cancel(%s)", first)
    other = conn.one(reserve, "b")
    assert conn.one(reserve, "a") is None
    conn.one("SELECT rl_settle(%s)", other)
    second = conn.one(reserve, "a")
    assert second not in (None, first)
    assert conn.one(reserve, "a") == second


def test_an_expired_reservation_can_overrun_after_its_id_was_taken(conn: Conn) -> None:
    define(conn, quota(100))
    reserve = "SELECT rl_reserve('r', '{}', 10, 'a', '1 s') ->> 'reservation'"
    first = conn.one(reserve)
    conn.at(1)
    conn.one(reserve)
    assert conn.one("SELECT rl_settle(%s, cost => 15) ->> 'status'", first) == "expired"
    assert left(conn) == 75


@pytest.mark.parametrize(("mail", "cost"), [("ann@example.org", 14), ("bob@example.org", 7)])
def test_a_reservation_stores_no_value_that_a_key_hashes(conn: Conn, mail: str, cost: int) -> None:
    cases = [{"when": '$.user.mail starts with "ann"', "cost": "$.n * 2"}, {"cost": "$.n"}]
    define(conn, quota(100), key="{user.mail|hash}", cost=cases)
    context = {"user": {"mail": mail}, "n": 10}
    token = conn.one("SELECT rl_reserve('r', %s, id => 'a') ->> 'reservation'", context)
    assert b"example" not in conn.one("SELECT state FROM rate_limit.reservations")
    conn.one("SELECT rl_settle(%s, %s)", token, {"n": 7})
    assert left(conn, context) == 100 - cost


def test_an_event_stays_a_repeat_after_an_edit_and_from_another_address(conn: Conn) -> None:
    monthly = rule(quota(100) | {"period": "month", "keep": "1 year"}, key="{id}")
    conn.define("r", [monthly])
    ann = Customer(conn)
    ann.charge(30, "e")
    conn.define("r", [monthly, rule(fixed(9), key="{ip}", name="ip"), rule(fixed(9), name="all")])
    for ip in "ab":
        assert conn.one("SELECT rl_charge('r', %s, 30, 'e') -> 'repeat'", ann.key | {"ip": ip})
    assert ann.bills() == [(30, 0, 0)]
    ann.refund(event="e")
    assert ann.bills() == []


def test_one_id_counts_once_for_each_quota_that_it_is_reported_to(conn: Conn) -> None:
    conn.define("r", [rule(quota(10), key="{id}", name=it, when=f'$.of == "{it}"') for it in "ab"])
    charge = "SELECT rl_charge('r', %s, 3, 'job') -> 'repeat'"
    assert [conn.one(charge, {"id": 7, "of": it}) for it in "abab"] == [False, False, True, True]
    conn.one("SELECT rl_refund('r', %s, rule => 'a', id => 'job')", {"id": 7})
    assert conn.rows("SELECT used FROM rl_usage('r', '{\"id\": 7}')") == [(0,), (3,)]


def usage(conn: Conn) -> dict[tuple[str, str], int]:
    rows = conn.rows("SELECT rule, key, used FROM rate_limit.usage WHERE used > 0")
    return {(name, key): used for name, key, used in rows}


def is_repeat(conn: Conn, context: object, rule_set: str = "r") -> bool:
    return bool(conn.one("SELECT rl_charge(%s, %s, 3, 'e') -> 'repeat'", rule_set, context))


def test_a_quota_that_is_added_bills_no_other_again(conn: Conn) -> None:
    org, context = rule(quota(10), key="{org}", name="org"), {"org": 1, "user": 2}
    conn.define("r", [org])
    assert not is_repeat(conn, context)
    conn.define("r", [org, rule(quota(10), key="{user}", name="user")])
    assert [is_repeat(conn, context) for _ in range(2)] == [False, True]
    assert usage(conn) == {("org", "1"): 3, ("user", "2"): 3}
    with raises("22023", "user"):
        conn.one("SELECT rl_refund('r', %s, id => 'e')", {"org": 1})
    conn.one("SELECT rl_refund('r', %s, id => 'e')", context)
    assert usage(conn) == {}


def test_a_retry_from_another_address_bills_no_key_twice(conn: Conn) -> None:
    quotas = [rule(quota(10), key=f"{{{it}}}", name=it) for it in ("id", "ip")]
    conn.define("r", [*quotas, rule(quota(10), key="all", name="all")])
    for ip in "ab":
        is_repeat(conn, {"id": 7, "ip": ip})
    assert usage(conn) == {("id", "7"): 3, ("ip", "a"): 3, ("ip", "b"): 3, ("all", "all"): 3}


def test_a_global_quota_makes_no_two_customers_events_one(conn: Conn) -> None:
    conn.define("r", [rule(quota(10), key="all", name="all"), rule(fixed(10), key="{id}")])
    assert [is_repeat(conn, {"id": it}) for it in (1, 2, 1)] == [False, False, True]
    conn.one("SELECT rl_refund('r', %s, id => 'e')", {"id": 2})
    assert usage(conn) == {("all", "all"): 3, ("n", "1"): 3}


def test_an_event_is_known_through_an_include_and_under_another_path(conn: Conn) -> None:
    conn.define("r", [rule(quota(10), key="{id}")])
    conn.define("outer", [{"include": "r"}, rule(fixed(10), key="{id}", name="own")])
    assert [is_repeat(conn, {"id": 7}, it) for it in ("outer", "r")] == [False, True]
    conn.define("r", [rule(quota(10), key="{account.id}")])
    context = {"id": 7, "account": {"id": 7}}
    assert is_repeat(conn, context)
    conn.one("SELECT rl_refund('r', %s, id => 'e')", context)
    assert usage(conn) == {("own", "7"): 3}
    conn.one("SELECT rl_refund('outer', %s, id => 'e')", context)
    assert usage(conn) == {}


def test_a_refund_by_id_reaches_the_rule_of_an_earlier_plan(conn: Conn) -> None:
    plans = [rule(quota(10), key="{id}", name=it, when=f'$.plan == "{it}"') for it in "ab"]
    conn.define("r", plans)
    is_repeat(conn, {"id": 7, "plan": "a"})
    conn.one("SELECT rl_refund('r', %s, id => 'e')", {"id": 7, "plan": "b"})
    assert usage(conn) == {}


def test_a_shadow_quota_has_no_say_in_whose_an_event_is(conn: Conn) -> None:
    trial = rule(quota(10), key="{org}", name="trial", mode="shadow")
    conn.define("r", [trial, rule(fixed(10), key="{id}")])
    assert [is_repeat(conn, {"org": 1, "id": it}) for it in (1, 2)] == [False, False]
    conn.one("SELECT rl_refund('r', %s, id => 'e')", {"id": 1})
    assert usage(conn) == {("trial", "1"): 3, ("n", "2"): 3}


def test_an_event_of_an_exempt_customer_stays_free(conn: Conn) -> None:
    ann = Customer(conn).define()
    conn.one("SELECT rl_exempt('r', %s, until => %s)", ann.key, day(1))
    assert not ann.charge(3, "e")["repeat"]
    conn.at(day(2))
    assert ann.charge(3, "e")["repeat"]
    ann.refund(event="e")
    assert ann.bills() == []


def test_a_refund_by_id_needs_nothing_that_only_a_condition_or_a_window_reads(conn: Conn) -> None:
    paid = rule(quota(10), key="{id}", when='$.plan == "pro"')
    conn.define("r", [paid, rule(fixed(10), key="{ip}", name="ip")])
    is_repeat(conn, {"id": 7, "plan": "pro", "ip": "a"})
    conn.one("SELECT rl_refund('r', %s, id => 'e')", {"id": 7})
    assert usage(conn) == {}


def test_a_refund_by_id_takes_the_events_own_cost_or_none(conn: Conn) -> None:
    ann = Customer(conn, 100).define()
    ann.charge(100, "e")
    with raises("22023", "cost: is not what"):
        ann.refund(30, "e")
    assert ann.left() == 0
    ann.refund(100, "e")
    assert ann.left() == 100


def test_crowds_that_share_only_some_keys_bill_each_once(db: Database, conn: Conn) -> None:
    conn.define("r", [rule(quota(99), key=f"{{{it}}}", name=it) for it in "ab"])
    crowd = [db.connect() for _ in range(12)]
    in_parallel(12, lambda i: is_repeat(crowd[i], {"a": i % 2, "b": i % 3}))
    assert list(usage(conn).values()) == [3] * 5


@pytest.mark.parametrize("storage", ["logged", "unlogged"])
def test_a_crash_after_the_first_event_hides_no_later_usage(
    new_server: NewServer, storage: str
) -> None:
    server = new_server(FROZEN)
    db = server.create_database()
    ann = Customer(db.connect(), 100)
    ann.conn.define("r", [rule(quota(100) | {"period": "month"}, key="{id}", storage=storage)])
    ann.charge(10, "e")
    server.kill()
    server.start()
    ann = ann.on(db.connect())
    ann.consume(80)
    Customer(ann.conn, key=8).charge(1, "other")
    assert ann.left() == 10


@pytest.mark.parametrize("period", ["month", None])
@pytest.mark.parametrize("wipe", ["reset", "refund"])
def test_a_refund_by_id_takes_no_other_charge(conn: Conn, wipe: str, period: str | None) -> None:
    ann = Customer(conn).define(keep=None, period=period)
    ann.charge(10, "e")
    if wipe == "reset":
        ann.reset()
    else:
        ann.refund(10)
    ann.consume(10)
    ann.refund(event="e")
    assert ann.left() == 0


def test_a_late_event_is_under_the_limit_of_its_own_period(conn: Conn) -> None:
    ann, bob = Customer(conn).define(period="day"), Customer(conn, key=8)
    override = "SELECT rl_override('r', %s, factor => 10, until => %s)"
    conn.one(override, bob.key, day(1))
    ann.charge(50)
    bob.charge(50)
    conn.at(day(1))
    conn.one(override, ann.key, None)
    for customer in (ann, bob):
        customer.charge(5, at=day(0.9))
    assert (ann.bills(), bob.bills()) == ([(55, 0, 45)], [(55, 0, 0)])
