"""The wrappers are the extension's functions: the same signatures, answers and errors."""

import runpy

import pytest

from harness import ROOT, Conn, raises
from harness.calls import used
from harness.hosted import Hosted
from harness.rules import per_minute, quota, rule

GENERATOR = runpy.run_path(str(ROOT / "scripts/generate_relay.py"))
ANN = {"user": "ann"}
SIGNATURES = """
    SELECT proname, pg_get_function_arguments(oid), pg_get_function_result(oid) FROM pg_proc
    WHERE pronamespace = 'public'::regnamespace AND starts_with(proname, 'rl_') ORDER BY 1"""
RELAYS = "SELECT pid FROM pg_stat_activity WHERE usename = 'relay' AND datname = current_database()"


@pytest.fixture
def remote(solo_db: Hosted) -> Conn:
    conn = solo_db.limiter.connect()
    conn.define("api", [per_minute(3, "{user}")])
    return conn


def test_the_generated_parts_are_current() -> None:
    for file, text in GENERATOR["files"]().items():
        assert file.read_text() == text, "run scripts/python scripts/generate_relay.py"


def test_each_function_has_a_wrapper_with_its_signature(solo: Conn, remote: Conn) -> None:
    real = [row for row in remote.rows(SIGNATURES) if row[0] not in GENERATOR["NOT_RELAYED"]]
    assert solo.rows(SIGNATURES) == real


def failure(conn: Conn, code: str, call: str) -> tuple[str | None, ...]:
    with raises(code) as caught:
        conn.execute(f"SELECT {call}")
    diag = caught.value.diag
    return diag.message_primary, diag.message_detail, diag.message_hint


def test_each_wrapper_reaches_its_function(solo: Conn, remote: Conn) -> None:
    for function in GENERATOR["relayed_functions"]():
        call = f"{function.name}({', '.join('NULL' for _ in function.types)})"
        assert failure(solo, "22004", call) == failure(remote, "22004", call)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("rl_enforce('api', '{\"user\": 1}', 4)", "PT429"),
        ("rl_allow('nope')", "42704"),
        ("rl_allow('api')", "22023"),
        ("rl_allow('api', 'null')", "22023"),
        ("rl_allow('api', '{\"user\": 1}', 'NaN')", "22023"),
        ("rl_allow('api', NULL)", "22004"),
        ("rl_allow('api', '{}', NULL)", "22004"),
        ("rl_enforce_request('api', '[]')", "22023"),
        ("rl_enforce_request('api', NULL)", "22004"),
    ],
)
def test_errors_are_those_of_the_extension(solo: Conn, remote: Conn, call: str, code: str) -> None:
    assert failure(solo, code, call) == failure(remote, code, call)


def test_answers_are_those_of_the_extension(solo: Conn, remote: Conn) -> None:
    odd = {"user": "it's $$ \\ %s 制限"}
    assert solo.peek("api", odd) == remote.peek("api", odd)
    assert solo.consume("api", odd, 0.5)["remaining"] == 2.5
    assert [solo.allow("api", odd, 2) for _ in range(2)] == [True, False]
    assert used(remote) == {odd["user"]: 2.5}


def test_rows_are_those_of_the_extension(solo: Conn, remote: Conn) -> None:
    monthly = quota(10) | {"period": "1 month", "keep": 2}
    solo.define("r", [rule(monthly, key="{user}"), per_minute(9, "{user}")])
    solo.one("SELECT rl_override('r', %s, factor => 2, rule => 'n')", ANN)
    solo.one("SELECT rl_credit('r', %s, 0.000001, 'n')", ANN)
    solo.consume("r", ANN, 1.5)
    for function, count in [
        ("rl_usage", 2),
        ("rl_history", 1),
        ("rl_credits", 1),
        ("rl_overrides", 1),
    ]:
        query = f"SELECT result::text FROM {function}('r', %s) AS result"
        assert solo.rows(query, ANN) == remote.rows(query, ANN)
        assert len(solo.rows(query, ANN)) == count
    assert solo.rows("SELECT * FROM rl_history('api', %s)", ANN) == []


@pytest.mark.parametrize(
    "style", ["DateStyle = 'SQL, DMY'", "IntervalStyle = sql_standard", "TimeZone = 'Asia/Kolkata'"]
)
def test_times_arrive_as_they_were_meant(solo: Conn, remote: Conn, style: str) -> None:
    block = "make_interval(days => -1, hours => 26)"
    solo.execute(f"SET {style}")
    solo.one("SELECT rl_exempt('api', %s, until => '2040-02-03 04:05Z')", {"user": "bob"})
    solo.one(f"SELECT rl_block('api', %s, {block}, 'minute')", ANN)
    until = remote.one("SELECT until FROM rate_limit.overrides")
    assert until.isoformat() == "2040-02-03T04:05:00+00:00"
    assert solo.peek("api", ANN)["retry_after"] == 7200


def test_one_connection_serves_a_session_and_each_call_is_made_once(hosted: Hosted) -> None:
    owner, remote = hosted.connect(), hosted.limiter.connect()
    owner.define("api", [per_minute(20, "{user}")])
    relays = remote.rows(RELAYS)
    with raises("PT429"):
        owner.one("SELECT rl_enforce('api', %s, 21)", ANN)
    with owner.transaction():
        remaining = [owner.consume("api", ANN)["remaining"] for _ in range(20)]
    assert remaining == list(reversed(range(20)))
    assert remote.rows(RELAYS) == relays and len(relays) == 1
