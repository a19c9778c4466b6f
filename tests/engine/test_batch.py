"""rl_batch makes the decisions that rl_consume would, for calls that are independent."""

import json
from collections.abc import Callable
from typing import Any

import pytest

from harness import Conn, Database, Server, raises
from harness.calls import define, left
from harness.rules import ALGORITHMS, fixed, policies, quota, rule, shaper

Batch = Callable[..., list[Any]]


def as_string(id_in_json: str) -> str:
    return '{"rule_set": "r", "context": {"id": ' + id_in_json + "}}"


@pytest.fixture(params=["rl_batch", "rl_batch_text"])
def batch(request: pytest.FixtureRequest) -> Batch:
    def call(conn: Conn, calls: list[Any], brief: bool = False) -> list[Any]:
        return list(conn.one(f"SELECT {request.param}(%s::jsonb, %s)::jsonb", calls, brief))

    return call


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_decisions_are_those_of_rl_consume(batch: Batch, solo: Conn, algorithm: str) -> None:
    for name in ("one", "many"):
        solo.define(name, [rule(policies(5)[algorithm], key="{id}")])
    calls = [({"id": n % 2}, cost) for n, cost in enumerate([1, 2.5, 3, 0, 4, 1, 9, 2])]
    expected = [solo.consume("one", context, cost) for context, cost in calls]
    sent = [{"rule_set": "many", "context": context, "cost": cost} for context, cost in calls]
    assert batch(solo, sent) == expected
    assert {decision["allowed"] for decision in expected} == {True, False}


def test_brief_leaves_out_the_rules_and_headers_are_those_of_rl_headers(
    batch: Batch, solo: Conn
) -> None:
    define(solo, quota(5))
    (full,) = batch(solo, [{"rule_set": "r", "cost": 0}])
    (brief,) = batch(solo, [{"rule_set": "r", "cost": 0, "headers": True}], brief=True)
    assert brief.pop("headers") == solo.one("SELECT rl_headers(%s)", full)
    assert brief == {key: value for key, value in full.items() if key != "rules"}


def test_a_call_that_does_not_book_takes_no_future_slot(batch: Batch, solo: Conn) -> None:
    define(solo, shaper(1))
    calls = [{"rule_set": "r", "book": book} for book in (False, False, True, True)]
    answers = [(each["allowed"], each["retry_after"]) for each in batch(solo, calls)]
    assert answers == [(True, 0), (False, 1), (True, 1), (True, 2)]


@pytest.mark.parametrize(
    ("call", "code", "message"),
    [
        ({"rule_set": "nope"}, "42704", "nope"),
        ({"rule_set": "r"}, "22023", "{id}"),
        ({"rule_set": "r", "context": {"id": 1}, "cost": -1}, "22023", "cost"),
        ({"rule_set": "r", "context": {"id": 1}, "cost": None}, "22004", "cost"),
        ({"rule_set": "r", "context": "{}"}, "22023", "object"),
        ({"rule_set": "r", "context": {"id": 1}, "costs": 2}, "22023", "costs"),
        ({"rule_set": "r", "context": {"id": 1}, "book": "no"}, "22023", "book"),
        ({"context": {}}, "22023", "rule_set"),
        (7, "22023", "object"),
        ("r", "22023", "object"),
        ('"{}"', "22023", "object"),
        (as_string(r'"a\u0000b"'), "22023", "Unicode"),
        (as_string(r'"\ud800"'), "22023", "invalid input"),
        (as_string("1e1000000"), "22023", "overflows"),
        (as_string("1e60000"), "54000", "1,000 digits"),
        pytest.param(as_string("[" * 200_000 + "]" * 200_000), "22023", "stack", id="deep"),
    ],
)
def test_a_call_that_fails_stops_no_other(
    batch: Batch, solo: Conn, call: Any, code: str, message: str
) -> None:
    define(solo, quota(5), key="{id}")
    good = {"rule_set": "r", "context": {"id": 1}}
    first, failed, last = batch(solo, [good, call, good])
    assert (set(failed), failed["code"]) == ({"code", "error"}, code)
    assert message in failed["error"]
    assert (first["remaining"], last["remaining"]) == (4, 3)


def test_a_call_in_a_string_is_the_same_call(batch: Batch, solo: Conn) -> None:
    define(solo, quota(5), key="{id}")
    call = {"rule_set": "r", "context": {"id": "é😀"}, "cost": 0, "headers": True}
    plain, escaped, raw = batch(
        solo, [call, json.dumps(call), json.dumps(call, ensure_ascii=False)]
    )
    assert plain == escaped == raw
    assert plain["rules"][0]["key"] == "é😀"


@pytest.mark.parametrize("function", ["rl_batch", "rl_batch_text"])
@pytest.mark.parametrize(
    ("encoding", "byte", "escape"), [("WIN1252", 129, r"\u4e2d"), ("SQL_ASCII", 233, r"\u00e9")]
)
def test_text_that_cannot_be_converted_fails_only_its_call(
    shared_server: Server, function: str, encoding: str, byte: int, escape: str
) -> None:
    options = f"TEMPLATE template0 LOCALE 'C' ENCODING {encoding}"
    database = shared_server.create_database(options=options)
    conn = database.connect(client_encoding="UTF8")
    conn.define("r", [rule({**fixed(5, "$.window"), "start": "first_call"}, key="{id}")])
    good = {"rule_set": "r", "context": {"id": 1, "window": "1 day"}}
    # The server puts the byte in place of each tilde.
    bad: list[Any] = [
        {"rule_set": "r", "context": {"id": "~", "window": 1}},
        {"rule_set": "r", "context": {"id": 1, "window": "~"}},
        {"rule_set": "r", "context": {"~": 1}},
        {"rule_set": "~"},
        {**good, "cost": "~"},
        {**good, "~": 1},
        as_string('"~"'),
        as_string(f'"{escape}"'),
    ]
    unread = {"rule_set": "r", "context": {"id": 1, "window": "1 day", "name": "~"}}
    sql = f"SELECT {function}(replace(%s, '~', chr(%s))::jsonb)::jsonb"
    first, *failed, last = conn.one(sql, json.dumps([good, *bad, unread]), byte)
    assert [each["code"] for each in failed] == ["22023"] * len(bad)
    assert (first["remaining"], last["remaining"]) == (4, 3)
    database.drop()


def test_each_call_needs_its_grant(batch: Batch, db: Database, conn: Conn) -> None:
    define(conn, quota(5))
    conn.define("other", [rule(quota(5))])
    conn.execute("CREATE ROLE app LOGIN; SELECT rl_grant('r', 'app')")
    granted, refused = batch(db.connect("app"), [{"rule_set": "r"}, {"rule_set": "other"}])
    assert (granted["allowed"], refused["code"]) == (True, "42501")


def test_the_size_of_a_batch(batch: Batch, solo: Conn) -> None:
    define(solo, quota(10_001))
    assert batch(solo, []) == []
    with raises("54000", "10,000"):
        batch(solo, [{"rule_set": "r"}] * 10_001)
    with raises("22023", "array"):
        solo.one("SELECT rl_batch(%s)", {"rule_set": "r"})
    with solo.transaction(force_rollback=True):
        assert batch(solo, [{"rule_set": "r"}] * 10_000, brief=True)[-1]["remaining"] == 1
    assert left(solo) == 10_001


@pytest.mark.parametrize("encoding", ["UTF8", "LATIN1"])
def test_the_text_is_the_jsonb_whatever_a_key_holds(shared_server: Server, encoding: str) -> None:
    name = f"batch_{encoding.lower()}"
    with shared_server.database("postgres").connect() as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 LOCALE 'C' ENCODING {encoding}")
    database = shared_server.database(name)
    conn = database.connect()
    conn.execute("SET client_encoding = UTF8; CREATE EXTENSION rate_limit")
    conn.at(0.25)
    conn.define("r", [rule(quota(10**15), key="{id}", name='naïve "rule"')])
    keys = ['a"b\\c', "line\nbreak\x01", "café", "</script>"]
    calls = [{"rule_set": "r", "context": {"id": key}, "headers": True, "cost": 0} for key in keys]
    calls += [{"rule_set": 'no "such" set'}, {**calls[0], "cost": "1e-300", "book": 1}]
    text, jsonb = conn.rows(
        "SELECT rl_batch_text(c)::jsonb, rl_batch(c) FROM (SELECT %s) _ (c)", calls
    )[0]
    assert text == jsonb
    assert [decision["rules"][0]["key"] for decision in text[:4]] == keys
    assert conn.one("SELECT rl_batch_text('[]')") == "[]"
    database.drop()
