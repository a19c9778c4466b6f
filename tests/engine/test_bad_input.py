"""A bad rule is refused when saved and a bad context when used, naming the rule and the field."""

from typing import Any

import pytest

from harness import Conn, raises
from harness.calls import define, left
from harness.rules import Json, bucket, counter, fixed, quota, rule, shaper

CENTURY = 36_525 * 86_400

#: Fields laid over a good rule, and a word that the error must contain.
BAD_RULES: list[tuple[Json, str]] = [
    ({"polcy": 1}, "polcy"),
    ({"key": None}, "key"),
    ({"key": ""}, "key"),
    ({"key": ["a"]}, "key"),
    ({"key": "{id"}, "key"),
    ({"key": "{}"}, "key"),
    ({"key": "{a..b}"}, "key"),
    ({"key": "{id|upper}"}, "upper"),
    ({"key": "{id|hash|ip}"}, "hash"),
    ({"policy": None}, "policy"),
    ({"policy": []}, "policy"),
    ({"policy": "fixed_window"}, "policy"),
    ({"policy": {"limit": 1, "window": 1}}, "algorithm"),
    ({"policy": {"algorithm": "magic"}}, "magic"),
    ({"policy": {"algorithm": "fixed_window", "limit": 1}}, "window"),
    ({"policy": {"algorithm": "unlimited", "limit": 1}}, "limit"),
    ({"policy": {**fixed(1), "capacity": 1}}, "capacity"),
    ({"policy": {**fixed(1), "Limit": 2}}, "imit"),
    ({"policy": [fixed(1), {**fixed(1), "wehn": "$.a"}]}, "wehn"),
    ({"policy": [{**fixed(1), "when": "$.a =="}]}, "when"),
    ({"policy": fixed(-1)}, "limit"),
    ({"policy": fixed(True)}, "limit"),
    ({"policy": fixed("many")}, "limit"),
    ({"policy": fixed("1,000")}, "limit"),
    ({"policy": fixed("$.a +")}, "limit"),
    ({"policy": fixed(1, 0)}, "window"),
    ({"policy": fixed(1, "-5s")}, "window"),
    ({"policy": fixed(1, "soon")}, "window"),
    ({"policy": fixed(1, "1M")}, "window"),
    ({"policy": fixed(1, "1h30")}, "window"),
    ({"policy": fixed(1, "1 month")}, "quota"),
    ({"policy": fixed(1, "P1Y")}, "30 days"),
    ({"policy": counter(1, slices=0)}, "slices"),
    ({"policy": counter(1, slices=1.5)}, "slices"),
    ({"policy": bucket(1)}, "refill_rate"),
    ({"policy": bucket(1, refill_rate=0)}, "refill_rate"),
    ({"policy": shaper(0)}, "leak_rate"),
    ({"cost": -1}, "cost"),
    ({"cost": "dear"}, "cost"),
    ({"cost": []}, "cost"),
    ({"cost": [{"when": "$.a == 1"}]}, "cost"),
    ({"cost": [{"cost": 1, "price": 2}]}, "price"),
    ({"when": 'plan = "pro"'}, "when"),
    ({"when": '$.a like_regex "("'}, "when"),
    ({"when": "$.n == $limit"}, "when"),
    ({"counts": "calls"}, "counts"),
    ({"storage": "disk"}, "storage"),
    ({"mode": "on"}, "mode"),
    ({"block_for": 0}, "block_for"),
    ({"block_for": "1 year"}, "block_for"),
]

#: Fields laid over a good rule, a context that they cannot use, and a word of the error.
BAD_CONTEXTS: list[tuple[Json, Json, str]] = [
    ({"when": "$.n > 1"}, {"n": "text"}, "when"),
    ({"when": "$.n"}, {"n": 1}, "when"),
    ({"when": "1 / $.n > 1"}, {"n": 0}, "when"),
    ({"policy": [{"when": '$.plan == "pro"', **fixed(1)}]}, {"plan": "gold"}, "policy"),
    ({"policy": [{"when": "$.n > 1", **fixed(1)}, fixed(9)]}, {"n": "text"}, "when"),
    ({"policy": fixed("$.n")}, {}, "limit"),
    ({"policy": fixed("$.n")}, {"n": None}, "limit"),
    ({"policy": fixed("$.n")}, {"n": "NaN"}, "limit"),
    ({"policy": fixed("$.n")}, {"n": -1}, "limit"),
    ({"policy": fixed("$.n")}, {"n": "$.m", "m": 5}, "limit"),
    ({"policy": fixed("$.n[*]")}, {"n": [1, 2]}, "limit"),
    ({"policy": fixed(1, "$.n")}, {"n": 0}, "window"),
    ({"policy": fixed(1, "$.n")}, {"n": "soon"}, "window"),
    ({"policy": fixed(1, "$.n")}, {"n": "1 month"}, "window"),
    ({"cost": "$.n"}, {}, "cost"),
    ({"cost": "$.n"}, {"n": -1}, "cost"),
    ({"cost": "1 / $.n"}, {"n": 0}, "cost"),
    ({"cost": [{"when": "$.n == 1", "cost": 1}]}, {"n": 2}, "cost"),
    ({"block_for": "$.n"}, {}, "block_for"),
]


@pytest.mark.parametrize(("fields", "word"), BAD_RULES, ids=str)
def test_a_bad_rule_is_refused_and_the_old_one_stays(solo: Conn, fields: Json, word: str) -> None:
    define(solo, fixed(5))
    with raises("22023", "culprit", word):
        solo.define("r", [{**rule(fixed(1), name="culprit"), **fields}])
    assert left(solo) == 5


@pytest.mark.parametrize(
    "document",
    [
        [],
        "null",
        '"text"',
        [1],
        [{}],
        [{"key": "k", "policy": fixed(1)}],
        [rule(fixed(1), name="")],
        [rule(fixed(1)), rule(fixed(2))],
        [{"include": 7}],
        [{"include": "base", "cost": 1}],
        [{"include": "base"}, rule(fixed(1))],
        [{"include": "base"}, {"include": "base"}],
    ],
    ids=str,
)
def test_a_bad_document_is_refused(solo: Conn, document: Any) -> None:
    solo.define("base", [rule(fixed(1))])
    with raises("22023"):
        solo.define("r", document)
    with raises("42704"):
        solo.consume("r")


@pytest.mark.parametrize(("fields", "context", "word"), BAD_CONTEXTS, ids=str)
def test_a_bad_context_charges_nothing(solo: Conn, fields: Json, context: Json, word: str) -> None:
    first = rule(fixed(5), counts="attempts")
    solo.define("r", [first, {**rule(fixed(1), name="culprit"), **fields}])
    for decide in (solo.consume, solo.allow, solo.peek):
        with raises("22023", "culprit", word):
            decide("r", context)
    solo.define("r", [first])
    assert left(solo) == 5


def test_a_failure_is_not_hidden_by_an_earlier_denial(solo: Conn) -> None:
    solo.define("r", [rule(fixed(1), cost=2), rule(fixed(1), name="culprit", key="{id}")])
    with raises("22023", "culprit"):
        solo.allow("r")


def test_a_context_is_an_object_and_a_cost_is_an_amount(solo: Conn) -> None:
    define(solo, fixed(5))
    for context in ("[]", "[{}]", "null", "7", '"{}"'):
        with raises("22023", "context"):
            solo.consume("r", context)
    for cost in ("-1", "-1e-30", "NaN", "-Infinity"):
        with raises("22023", "cost"):
            solo.consume("r", cost=cost)
    assert left(solo) == 5


@pytest.mark.parametrize(
    ("largest", "past"),
    [
        (quota(10**15), quota(10**15 + 1)),
        (bucket(10**15, per=1), bucket(10**15 + 1, per=1)),
        (fixed(1, 36_500 * 86_400), fixed(1, CENTURY + 1)),
        (fixed(1, "36500 days"), fixed(1, "36526 days")),
        (counter(1, 1000, slices=1000), counter(1, 1001, slices=1001)),
    ],
    ids=str,
)
def test_the_limits_of_parameters(solo: Conn, largest: Json, past: Json) -> None:
    with raises("54000", "culprit"):
        define(solo, past, name="culprit")
    paths = {name: value if name == "algorithm" else f"$.{name}" for name, value in past.items()}
    define(solo, paths, name="culprit")
    with raises("54000", "culprit"):
        solo.consume("r", past)
    assert solo.allow("r", largest)
    define(solo, largest)
    assert solo.allow("r")


def test_the_limits_of_a_call(solo: Conn) -> None:
    define(solo, quota(10**15), key="{id}")
    for cost in ("1000000000000000.000001", "1e1000"):
        with raises("54000", "cost"):
            solo.consume("r", {"id": 1}, cost)
    with raises("54000", "key"):
        solo.consume("r", {"id": "x" * 65_537})
    with raises("54000"):
        solo.one("""SELECT rl_block('r', '{"id": 1}', '36526 days', 'n')""")
    assert solo.allow("r", {"id": "x" * 65_536}, 10**15)


def test_the_limit_of_rules_counts_included_ones(solo: Conn) -> None:
    rules = [rule(quota(1), name=f"n{i}") for i in range(257)]
    with raises("54000", "256"):
        solo.define("r", rules)
    solo.define("base", rules[:255])
    solo.define("r", [{"include": "base"}, rules[256]])
    with raises("54000", "256"):
        solo.define("base", rules[:256])
    assert len(solo.consume("r")["rules"]) == 256


def test_the_limit_of_include_depth(solo: Conn) -> None:
    solo.define("0", [rule(fixed(1))])
    for depth in range(1, 17):
        solo.define(str(depth), [{"include": str(depth - 1)}])
    with raises("54000", "16"):
        solo.define("17", [{"include": "16"}])
    assert [solo.allow("16"), solo.allow("0")] == [True, False]


def test_deep_nesting_is_an_error_not_a_crash(solo: Conn) -> None:
    deep = '{"a":' * 3000 + "1" + "}" * 3000
    with raises("54000", "100 deep"):
        solo.define("r", f'[{{"name": "n", "key": "k", "policy": {deep}}}]')
    define(solo, fixed(1), when="$.**.b == 1")
    assert solo.allow("r", deep)


@pytest.mark.parametrize(
    ("declaration", "call"),
    [
        ("(int, jsonb, numeric) RETURNS jsonb", "1, '{}', 1"),
        ("(text, int, numeric) RETURNS jsonb", "'r', 1, 1"),
        ("(text, jsonb, int) RETURNS jsonb", "'r', '{}', 1"),
        ("(text) RETURNS jsonb", "'r'"),
        ("(text, jsonb, numeric) RETURNS text", "'r', '{}', 1"),
    ],
)
def test_a_declaration_from_another_version_is_refused(
    conn: Conn, declaration: str, call: str
) -> None:
    conn.define("r", [{"name": "n", "key": "k", "policy": {"algorithm": "quota", "limit": 1}}])
    conn.execute(f"CREATE FUNCTION old {declaration} LANGUAGE c AS 'rate_limit', 'rl_consume'")
    with raises("55000", "ALTER EXTENSION rate_limit UPDATE"):
        conn.one(f"SELECT old({call})")
    assert conn.allow("r")
