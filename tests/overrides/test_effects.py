"""What each kind of override does, through every function that decides."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pytest

from harness import Conn, Database, eventually, raises
from harness.calls import define, pick, seconds
from harness.overrides import ANN, CALL, OFFICE, USER, USUAL, after, define_api, limits, put, rows
from harness.rules import ALGORITHMS, bucket, fixed, policies, quota, rule, shaper

ONE = {"id": 1}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("scaling", [{"factor": 3}, {"to_limit": 12}], ids=str)
def test_a_scaled_rule_acts_as_one_with_that_limit(
    conn: Conn, algorithm: str, scaling: dict[str, int]
) -> None:
    define(conn, policies(4)[algorithm], key="{id}")
    conn.define("plain", [rule(policies(12)[algorithm], key="{id}")])
    put(conn, "override", ONE, "r", **scaling)
    for at, cost in [(0, 5), (0, 7), (0, 1), (7, 1), (20, 4), (70, 12), (71, 13)]:
        conn.at(at)
        assert conn.consume("r", ONE, cost) == conn.consume("plain", ONE, cost)
    assert conn.peek("r", {"id": 2})["limit"] == 4


def test_a_factor_speeds_up_a_shaper_with_no_capacity(conn: Conn) -> None:
    define(conn, shaper(1), key="{id}")
    put(conn, "override", ONE, "r", factor=4)
    assert [conn.consume("r", ONE)["retry_after"] for _ in range(3)] == [0, 0.25, 0.5]


def test_start_and_end_keep_usage(conn: Conn) -> None:
    define(conn, quota(10), key="{id}")
    conn.consume("r", ONE, 8)
    put(conn, "override", ONE, "r", factor=10, until=after(60))
    assert conn.consume("r", ONE)["remaining"] == 91
    assert conn.rows('SELECT "limit", used FROM rate_limit.usage') == [(100, 9)]
    conn.at(60)
    assert pick(conn.peek("r", ONE), "limit", "remaining") == (10, 1)


@pytest.mark.parametrize("ends", [True, False])
def test_a_smaller_bucket_locks_nobody_out(conn: Conn, ends: bool) -> None:
    define(conn, bucket(10 if ends else 1000, per=60), key="{id}")
    if ends:
        put(conn, "override", ONE, "r", factor=100, until=after(1))
    assert conn.allow("r", ONE, 1000)
    if not ends:
        put(conn, "override", ONE, "r", factor=0.01)
    conn.at(1)
    assert not conn.allow("r", ONE)
    conn.at(60)
    assert conn.allow("r", ONE, 10)


def test_a_limit_of_zero_denies(conn: Conn) -> None:
    define(conn, bucket(10, per=60), key="{id}")
    for scaling in ("factor", "to_limit"):
        put(conn, "override", ONE, "r", **{scaling: 0})  # type: ignore[arg-type]
        assert pick(conn.consume("r", ONE), "allowed", "limit") == (False, 0)
    assert rows(conn) == [("r", "scale", None)]


def test_a_settlement_reports_the_scaled_limit(conn: Conn) -> None:
    define(conn, quota(10), key="{id}")
    put(conn, "override", ONE, "r", factor=10)
    token = conn.one("SELECT rl_reserve('r', %s, 50)", ONE)["reservation"]
    (settled,) = conn.one("SELECT rl_settle(%s, cost => 30)", token)["rules"]
    assert pick(settled, "limit", "remaining") == (100, 70)


WAYS = {
    "allow": "SELECT rl_allow('r', %s)",
    "consume": "SELECT (rl_consume('r', %s) -> 'allowed')::bool",
    "reserve": "SELECT (rl_reserve('r', %s, 1) -> 'allowed')::bool",
    "wait": "SELECT (rl_wait('r', %s, 1, '0') -> 'allowed')::bool",
    "batch": """SELECT (rl_batch(jsonb_build_array(
                  jsonb_build_object('rule_set', 'r', 'context', %s))) -> 0 -> 'allowed')::bool""",
    "enforce": "SELECT passes(format('SELECT rl_enforce(''r'', %%L)', %s))",
    "request": "SELECT passes(format('SELECT rl_enforce_request(''r'', %%L)', %s))",
    "guard": """SELECT passes(format(
                  'INSERT INTO t SELECT * FROM jsonb_populate_record(NULL::t, %%L)', %s))""",
}


@pytest.mark.parametrize("sql", WAYS.values(), ids=WAYS)
def test_every_deciding_function_knows_of_them(conn: Conn, sql: str) -> None:
    define(conn, fixed(2), key="{id}")
    conn.execute("""
        CREATE TABLE t (id int, ip inet);
        CREATE TRIGGER guard AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION rl_guard('r');
        CREATE FUNCTION passes(statement text) RETURNS bool LANGUAGE plpgsql AS $$
        BEGIN EXECUTE statement; RETURN true;
        EXCEPTION WHEN SQLSTATE 'PT429' OR SQLSTATE 'PGRST' THEN RETURN false; END $$""")

    def passed(**context: Any) -> int:
        return sum(conn.one(sql, context) for _ in range(6))

    assert passed(id=0) == 2
    put(conn, "override", {"id": 1}, "r", factor=2)
    put(conn, "exempt", {"id": 2}, "r")
    put(conn, "ban", OFFICE, "r")
    assert [passed(id=1), passed(id=2), passed(id=3, ip="192.0.2.9"), passed(id=3)] == [4, 6, 0, 2]
    conn.one("SELECT rl_pause('r', '1 min')")
    assert [passed(id=0), passed(id=4, ip="192.0.2.9")] == [6, 0]


def test_a_ban_denies_and_charges_nothing(conn: Conn) -> None:
    define_api(conn)
    put(conn, "ban", ANN, until=after(30))
    decision = conn.consume("api", CALL)
    fields = pick(decision, "allowed", "reason", "failed_rule", "retry_after", "rules")
    assert fields == (False, "banned", None, 30, [])
    assert seconds(decision["available_at"]) == 30
    assert conn.one("SELECT rl_headers(%s)", decision) == {"Retry-After": "30"}
    assert conn.rows("SELECT allowed, denied FROM rate_limit.calls") == [(0, 1)]
    conn.at(30)
    assert conn.consume("api", CALL)["remaining"] == 9
    put(conn, "ban", ANN)
    assert pick(conn.consume("api", CALL), "available_at", "retry_after") == (None, None)


def test_a_ban_does_not_stop_recording_what_has_happened(conn: Conn) -> None:
    define_api(conn)
    put(conn, "ban", ANN)
    assert conn.one("SELECT rl_charge('api', %s, 4)", CALL)["remaining"] == 6


def test_an_exempt_rule_is_skipped_and_needs_no_key(conn: Conn) -> None:
    define_api(conn)
    put(conn, "exempt", OFFICE, rule="user")
    assert [r["name"] for r in conn.consume("api", {"ip": "192.0.2.1"})["rules"]] == [
        "ip",
        "global",
    ]
    assert conn.one("SELECT skipped FROM rate_limit.stats WHERE rule = 'user'") == 1
    put(conn, "exempt", {"role": "admin"})
    assert limits(conn, {"role": "admin"}) == {}


def test_a_wait_outlasts_a_short_ban(conn: Conn) -> None:
    define_api(conn)
    put(conn, "ban", ANN, until=after(0.05))
    assert pick(conn.one("SELECT rl_wait('api', %s)", CALL), "allowed", "remaining") == (True, 9)


def test_a_waiting_call_learns_of_a_ban(db: Database, conn: Conn) -> None:
    define_api(conn)
    conn.consume("api", CALL, 10)
    waiter = db.connect()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(waiter.one, "SELECT rl_wait('api', %s, 1, '1 min')", CALL)
        state = "SELECT wait_event_type <> 'Client' FROM pg_stat_activity WHERE pid = %s"
        eventually(lambda: conn.one(state, waiter.info.backend_pid))
        put(conn, "ban", ANN)
        assert answer.result()["reason"] == "banned"


def test_explain_shows_which_one_applied(conn: Conn) -> None:
    define_api(conn)
    put(conn, "override", ANN, factor=2, until=after(5), note="launch")
    put(conn, "exempt", OFFICE, rule="ip")
    conn.one("SELECT rl_pause('api', '9 s', 'global')")
    user, ip, everyone = conn.one("SELECT rl_explain('api', %s)", CALL)
    assert pick(user["override"], "kind", "match", "factor", "note") == ("scale", ANN, 2, "launch")
    assert (seconds(user["override"]["until"]), user["parameters"]["limit"]) == (5, 20)
    assert (ip["applies"], ip["why"], ip["override"]["match"]) == (
        False,
        "the call is exempt",
        OFFICE,
    )
    assert (everyone["mode"], seconds(everyone["paused_until"])) == ("shadow", 9)
    assert "override" not in everyone
    put(conn, "ban", ANN)
    user = conn.one("SELECT rl_explain('api', %s)", CALL)[0]
    assert (user["override"]["kind"], user["state"]["reason"]) == ("ban", "banned")


def test_a_simulation_has_the_overrides_of_what_it_includes(conn: Conn) -> None:
    define(conn, quota(1), key="{id}")
    put(conn, "override", {"id": 1}, "r", factor=2)
    put(conn, "ban", {"id": 2}, "r", until=after(2))
    conn.one("SELECT rl_pause('r', '1 day')")
    calls = f"""SELECT timestamptz '{after(0)}' + s * interval '1 s', jsonb_build_object('id', id)
                FROM generate_series(1, 3) s, generate_series(1, 2) id ORDER BY s"""
    sql = "SELECT allowed, failed_rule FROM rl_simulate(%s, %s) ORDER BY context, at"
    yes, no = (True, None), (False, "n")
    assert conn.rows(sql, [{"include": "r"}], calls) == [yes, yes, no, (False, None), yes, no]


@pytest.mark.parametrize(
    ("function", "match", "named", "message"),
    [
        *[
            ("ban", m, {}, "exactly one value")
            for m in ("7", [1], {}, CALL, {"a": {}}, {"a": [1, 2]})
        ],
        ("ban", {"a": None}, {}, "matches no call"),
        ("ban", {"a": ""}, {}, "matches no call"),
        ("ban", {"a": [1]}, {}, "not for a list"),
        ("ban", {"user": 7}, {}, "a key reads user.id"),
        ("ban", {"User": {"id": 7}}, {}, "one reads user.id"),
        ("ban", {"ip": "192.0.2"}, {}, "not an IP address"),
        ("ban", {"ip": "192.0.2.0/33"}, {}, "prefix length"),
        ("ban", {"ip": "192.0.2.1/8"}, {}, "192.0.0.0/8"),
        ("ban", ANN, {"until": after(0)}, "already passed"),
        ("override", ANN, {}, "exactly one of"),
        ("override", ANN, {"factor": 2, "to_limit": 2}, "exactly one of"),
        ("override", ANN, {"factor": -1}, "factor"),
        ("override", ANN, {"to_limit": "NaN"}, "to_limit"),
        ("override", ANN, {"to_limit": 5}, "needs a rule"),
        ("override", {"plan": "pro"}, {"factor": 2}, "no key"),
        ("override", ANN, {"factor": 2, "rule": "free"}, "unlimited"),
    ],
    ids=lambda value: json.dumps(value, default=str),
)
def test_what_could_never_apply_is_refused(
    conn: Conn, function: str, match: Any, named: dict[str, Any], message: str
) -> None:
    free = rule({"algorithm": "unlimited"}, name="free", key="{ip|ip}")
    conn.define("api", [USER, {**USER, "name": "daily"}, free])
    with raises("22023", message):
        put(conn, function, match, **named)


def test_unknown_names_and_too_many_paths(conn: Conn) -> None:
    define_api(conn)
    for function in ("exempt", "lift"):
        with raises("42704", "no rule"):
            put(conn, function, ANN, rule="absent")
    with raises("42704"):
        put(conn, "ban", ANN, "absent")
    conn.one("SELECT rl_ban('api', jsonb_build_object('p' || n, 1)) FROM generate_series(1, 64) n")
    put(conn, "ban", {"p1": 2})
    with raises("54000"):
        put(conn, "ban", ANN)
    assert (limits(conn), limits(conn, {**CALL, "p64": 1})) == (USUAL, "banned")


def test_slots_and_unlimited_quotas_can_be_given_other_limits(conn: Conn) -> None:
    define(conn, {"algorithm": "concurrency", "limit": 1}, key="{id}")
    put(conn, "override", ONE, "r", factor=2)
    taken = [conn.one("SELECT rl_reserve('r', %s, 1)", ONE)["allowed"] for _ in range(3)]
    assert taken == [True, True, False]
    conn.define("free", [rule(quota("unlimited"), key="{id}")])
    put(conn, "override", ONE, "free", to_limit=5)
    assert [conn.allow("free", ONE, 5), conn.allow("free", ONE)] == [True, False]


HOUR = 3600
DAILY = {**quota(40), "period": "day"}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("scaling", [{"factor": 0}, {"factor": 0.25}, {"factor": 2}], ids=str)
@pytest.mark.parametrize("end", [0.01, 3, 40, 500])
def test_available_at_is_the_first_moment_that_a_scaled_call_passes(
    solo: Conn, algorithm: str, scaling: dict[str, float], end: float
) -> None:
    define(solo, policies(8)[algorithm], key="{id}")
    put(solo, "override", ONE, "r", until=after(end), **scaling)
    calls = [{"rule_set": "r", "context": ONE, "book": False}] * 17
    denial = solo.one("SELECT rl_batch(%s)", calls)[-1]
    assert not denial["allowed"]
    assert denial["rules"][0]["available_at"] == denial["available_at"]

    def passes_at(instant: float) -> bool:
        solo.at(instant)
        with solo.transaction(force_rollback=True):
            return bool(solo.allow("r", ONE))

    if denial["retry_after"] is None:
        assert not passes_at(10**6)
    else:
        assert passes_at(denial["retry_after"])
        assert not passes_at(denial["retry_after"] - 0.000001)


@pytest.mark.parametrize(
    ("query", "used"),
    [
        ("SELECT (rl_consume('r', %s) -> 'retry_after')::int", 10),
        ("SELECT (rl_peek('r', %s) -> 'retry_after')::int", 39),
        ("SELECT (rl_reserve('r', %s) -> 'retry_after')::int", 10),
        (
            "SELECT extract(epoch FROM"
            " (rl_explain('r', %s) #>> '{0,state,available_at}')::timestamptz"
            " - '2040-01-01 10:00Z')",
            10,
        ),
        ("SELECT (rl_wait('r', %s) -> 'retry_after')::int", 10),
        ("SELECT (rl_headers(rl_consume('r', %s)) ->> 'Retry-After')::int", 10),
    ],
)
def test_a_lowered_quota_is_available_when_the_override_ends(
    solo: Conn, query: str, used: int
) -> None:
    define(solo, DAILY, key="{id}")
    solo.at(10 * HOUR)
    solo.consume("r", ONE, used)
    put(solo, "override", ONE, "r", to_limit=10, until=after(14 * HOUR))
    assert solo.one(query, ONE) == 4 * HOUR
    solo.one("SELECT rl_charge('r', %s, %s)", ONE, 40 - used)
    assert solo.one(query, ONE) == 14 * HOUR


@pytest.mark.parametrize("relief", ["exempt", "pause", "ban"])
def test_available_at_counts_a_rule_that_comes_back(solo: Conn, relief: str) -> None:
    solo.define("r", [rule(DAILY, name="day", key="{id}"), rule(fixed(40, 60), name="minute")])
    solo.consume("r", ONE, 40)

    def retry_after_relief_of(duration: int) -> Any:
        if relief == "pause":
            solo.one("SELECT rl_pause('r', %s * interval '1 s', 'day')", duration)
        else:
            rule_name = {"rule": "day"} if relief == "exempt" else {}
            put(solo, relief, ONE, "r", until=after(duration), **rule_name)
        return solo.consume("r", ONE)["retry_after"]

    assert retry_after_relief_of(60) == 24 * HOUR
    assert retry_after_relief_of(61) == (24 * HOUR if relief == "ban" else 60)


def test_a_block_outlasts_the_override_that_caused_it(solo: Conn) -> None:
    define(solo, DAILY, key="{id}", block_for=100)
    solo.consume("r", ONE, 10)
    put(solo, "override", ONE, "r", to_limit=10, until=after(30))
    assert [call("r", ONE)["retry_after"] for call in (solo.peek, solo.consume)] == [100, 100]
