"""Absent values, near misses, paths in keys, and rules that would silently limit nothing."""

import json
import random
from decimal import Decimal
from typing import Any

import psycopg
import pytest

from harness import Conn, Server, raises
from harness.calls import define, left, names
from harness.rules import bucket, fixed, quota, rule

#: Never true, and not compiled, so that Postgres evaluates the whole condition.
BY_POSTGRES = "$.zz.size() == 9 || ({})"
CALLS = [
    *(f"SELECT rl_{name}('r', %s)" for name in ("consume", "allow", "enforce", "peek", "wait")),
    *(f"SELECT rl_{name}('r', %s)" for name in ("charge", "reserve", "enforce_request", "explain")),
    "SELECT rl_simulate(rl_export('r'), format('SELECT now(), %%L::jsonb', %s::jsonb))",
]


def applies(conn: Conn, rule_set: str, context: Any) -> bool | None:
    try:
        return bool(conn.peek(rule_set, context)["rules"])
    except psycopg.errors.InvalidParameterValue:
        return None


@pytest.mark.parametrize("form", ["{}", BY_POSTGRES])
def test_an_absent_value_compares_as_null(solo: Conn, form: str) -> None:
    true = ["$.a.b == null", "null == $.a.b", '$.a.b != "x"', "$.a.b != 1.5", "$.a.b == $.c"]
    true += ["$.a.b != $.n", "$.a.b[0].c == null", "exists($.l[*] ? (@.b == null))"]
    false = ["$.a.b != null", '$.a.b == "x"', "exists($.a.b)", "$.a.b > 1", "$.a.b <= 1"]
    false += ['$.a.b starts with "x"', '$.a.b like_regex "x"', "$.a.b != $.c", "$.a.b == $.n"]
    for when in true + false:
        define(solo, quota(1), when=form.format(when))
        for context in ({}, {"a": {}}, {"a": 1}, {"a": None}, {"a": [{}]}):
            assert applies(solo, "r", {**context, "n": 1, "l": [{}]}) == (when in true), when
    define(solo, quota(1), when="$.flag")
    assert [applies(solo, "r", context) for context in ({}, {"flag": True})] == [False, True]


def test_compiled_conditions_agree_with_postgres(solo: Conn) -> None:
    chance = random.Random(14)
    scalars = [None, True, False, 0, 1, -2, 1.0, 1.5, 10**20, "", "x", "xy", "é", 'a" || (b']

    def value(depth: int) -> Any:
        kind = chance.randrange(8 if depth else 5)
        if kind == 5:
            return [value(depth - 1) for _ in range(chance.randrange(3))]
        return context(depth - 1) if kind > 5 else chance.choice(scalars)

    def context(depth: int) -> dict[str, Any]:
        return {name: value(depth) for name in ("a", "b c") if chance.random() < 0.7}

    def condition(depth: int) -> str:
        path = chance.choice(["$.a", '$."b c"', "$.a.a"])
        if depth and chance.random() < 0.5:
            form = chance.choice(["({} && {})", "({} || {})", "!({} || {})", "{} && {}"])
            return form.format(condition(depth - 1), condition(depth - 1))
        operator = chance.choice(["==", "==", "!=", "!=", "<", "<=", ">", ">="])
        comparison = f"{path} {operator} {json.dumps(chance.choice(scalars))}"
        regex = f'{path} like_regex "{chance.choice(["y", "^x", "^y", "x$", ""])}"'
        return chance.choice(
            [*[comparison] * 4, f"exists({path})", f'{path} starts with "x"', regex]
        )

    seen = set()
    for _ in range(200):
        when = condition(2)
        define(solo, quota(1), when=when)
        solo.define("p", [rule(quota(1), when=BY_POSTGRES.format(when))])
        for sample in (context(2) for _ in range(12)):
            answer = applies(solo, "r", sample)
            assert answer == applies(solo, "p", sample), (when, sample)
            seen.add(answer)
    assert seen == {True, False, None}


def test_many_rules_on_one_member_apply_as_each_would_alone(solo: Conn) -> None:
    conditions = [
        *(f'$.path == "/{n}"' for n in range(5)),
        '$.path == "/1" || $.path == "/7" || $.path == "/1"',
        '$.path == "/2" && $.n == 1',
        '$.n == 1 && $.path == "/3"',
        '$.path == "/4" || $.n == 1',
        '$.path != "/0"',
        '$.other == "/1"',
    ]
    rules = [rule(quota(9), name=str(n), when=when) for n, when in enumerate(conditions)]
    solo.define("all", rules)
    for one in rules:
        solo.define(f"only {one['name']}", [one])
    for path in ["/0", "/1", "/2", "/3", "/4", "/7", "/8", None, ["/1", "/2"]]:
        for context in ({"path": path, "n": 1}, {"path": path, "other": "/1"}):
            alone = [one["name"] for one in rules if applies(solo, f"only {one['name']}", context)]
            assert names(solo.peek("all", context)) == alone, context


@pytest.mark.parametrize(
    "fields",
    [
        {"key": "{u.userId}"},
        {"when": "$.u.userId != null"},
        {"when": "$.u.userId + 1 > 0"},
        {"cost": "$.u.userId"},
        {"block_for": "$.u.userId"},
        {"policy": quota("$.u.userId")},
        {"policy": [{"when": "$.u.userId == 1", **quota(5)}, quota(9)]},
    ],
    ids=str,
)
def test_a_near_miss_names_both(solo: Conn, fields: dict[str, Any]) -> None:
    solo.define("r", [{**rule(quota(5)), **fields}])
    assert solo.allow("r", {"u": {"userId": 1, "user_id": 2}})
    for call in CALLS:
        with raises("22023", "u.userId", "u.user_id"):
            solo.one(call, {"u": {"user_id": 1}})
    (answer,) = solo.one("SELECT rl_batch(%s)", [{"rule_set": "r", "context": {"U": {}}}])
    assert answer["code"] == "22023" and "has no u, but has U" in answer["error"]


def test_a_near_miss_does_not_leave_an_estimate_standing(conn: Conn) -> None:
    define(conn, quota(99), cost="$.sent + $.tokens_out")
    token = conn.one("SELECT rl_reserve('r', %s)", {"sent": 1, "tokens_out": 1})["reservation"]
    with raises("22023", "tokens_out", "tokensOut"):
        conn.one("SELECT rl_settle(%s, %s)", token, {"sent": 1, "tokensOut": 50})


def test_a_header_in_the_wrong_case(conn: Conn) -> None:
    define(conn, quota(1), when='$.headers."X-Api-Key" != null')
    conn.execute("""SET request.headers = '{"x-api-key": "secret"}'""")
    with raises("22023", "X-Api-Key", "x-api-key"):
        conn.one("SELECT rl_enforce_request('r')")


def test_a_guard_reads_rows_as_contexts(conn: Conn) -> None:
    conn.execute("CREATE TABLE t (user_id int, meta jsonb)")
    conn.execute("CREATE TRIGGER g AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION rl_guard('r')")
    insert = """INSERT INTO t VALUES (1, '{"org_id": 2, "hops": ["a"]}')"""
    for fields, named in [
        ({"when": "$.userId != null"}, "but has user_id"),
        ({"key": "{userId}"}, "but has user_id"),
        ({"when": "$.meta.orgId == 2"}, "but has meta.org_id"),
        ({"key": "user_id"}, "{user_id}"),
    ]:
        define(conn, quota(9), **fields)
        with raises("22023", named):
            conn.execute(insert)
    define(conn, quota(1), key="{meta.hops[0]}", when="$.meta.plan == null && $.other == null")
    conn.execute(insert)
    with raises("PT429"):
        conn.execute(insert)


def test_a_key_whose_braces_were_forgotten(solo: Conn) -> None:
    define(solo, quota(5), key="user.id")
    assert solo.allow("r", {"user": {}})
    for call in CALLS:
        with raises("22023", "{user.id}"):
            solo.one(call, {"user": {"id": 7}})


def test_quoted_names_and_indexes_in_keys(solo: Conn) -> None:
    context = {"jwt": {"https://example.org/org": "o", "a|}{": "B"}, "hops": [{"id": 1}, [2, 3]]}
    for template, key in [
        ('{jwt."https://example.org/org"}', "o"),
        ('x{jwt."a|}{"|lower}y', "xby"),
        ("{hops[0].id}:{$.hops[1][1]}", "1:3"),
        ("{filter[name]}", "f"),
    ]:
        define(solo, quota(5), key=template)
        assert solo.consume("r", {**context, "filter[name]": "f"})["rules"][0]["key"] == key
    for template in ("{hops[2]}", "{jwt[0]}"):
        define(solo, quota(5), key=template)
        with raises("22023", template, "nothing"):
            solo.consume("r", context)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"policy": [fixed(100, 1), fixed(2, "1 day")]}, "write two rules"),
        ({"cost": [{"cost": 1}, {"when": "$.a == 1", "cost": 2}]}, "case 2 is never reached"),
        ({"policy": bucket(5, refill_rate=None, per=60)}, "refill_rate: must not be null"),
        ({"when": r'$.path like_regex "^/posts/\d+$"'}, "Double the backslash"),
        ({"policy": [{"when": r'$.a like_regex "\."', **quota(1)}]}, "Double the backslash"),
    ],
    ids=["policy", "cost", "null", "escape", "escape in a case"],
)
def test_refused_when_saved(solo: Conn, fields: dict[str, Any], said: str) -> None:
    line = {**rule(quota(5)), **fields}
    row = "jsonb_populate_record(NULL::rate_limit.rules, %s)"
    define(solo, quota(5), when=r'$.path like_regex "^/posts/\\d+$" || $.a == "\"\u00e9\n"')
    assert solo.peek("r", {"path": "/posts/12"})["rules"]
    for statement, value in [
        ("SELECT rl_define('r', %s)", [line]),
        ("SELECT rl_simulate(%s, '')", [line]),
        (
            f"INSERT INTO rate_limit.rules SELECT * FROM {row}",
            {**line, "rule_set": "s", "position": 1, "storage": "logged"},
        ),
        (
            'UPDATE rate_limit.rules SET (policy, cost, "when") = '
            f'(SELECT policy, cost, "when" FROM {row})',
            line,
        ),
    ]:
        with raises("22023", 'rule "n"', said):
            solo.one(statement, value)


def test_a_cost_that_no_rule_reads(solo: Conn) -> None:
    define(solo, quota(50), cost=2)
    assert solo.allow("r", cost=Decimal("1.0"))
    for call in CALLS[:-1]:
        with raises("22023", "cost: no rule reads it"):
            solo.one(call.replace("%s", "'{}', 5"))
    assert solo.one("SELECT rl_batch(%s)", [{"rule_set": "r", "cost": 5}])[0]["code"] == "22023"
    assert left(solo) == 48


def test_a_cost_from_a_float(solo: Conn) -> None:
    solo.define("r", [rule(quota(10**9)), rule(quota(10**9), name="own", cost="$.c")])
    for given, taken in [
        ("0.1000000000000000055", 0.1),
        ("0.30000000000000004", 0.3),
        (Decimal.from_float(0.00001), 0.00001),
        (Decimal.from_float(123456.789), 123456.789),
        ("0.1000000000000002", 0.100001),
        ("1e-40", 0.000001),
    ]:
        decision = solo.consume("r", {"c": str(given)}, given)
        assert [each["cost"] for each in decision["rules"]] == [taken, taken]


def test_a_shadow_rule_never_fails_the_call(conn: Conn) -> None:
    conn.define("r", [rule(quota(50)), rule(quota(0), name="s", key="{org}", mode="shadow")])
    for call in CALLS:
        conn.one(call, {})
    assert names(conn.consume("r")) == ["n"]
    stats = "SELECT allowed, skipped, errors FROM rate_limit.stats"
    assert conn.rows(stats) == [(7, 0, 0), (0, 0, 7)]
    assert "{org}" in conn.one("SELECT rl_explain('r', '{}')")[1]["why"]

    conn.define(
        "r", [rule(quota(50), cost="$.n"), rule(quota(9), name="s", cost="$.m", mode="shadow")]
    )
    token = conn.one("SELECT rl_reserve('r', %s)", {"n": 1, "m": 1})["reservation"]
    settled = conn.one("SELECT rl_settle(%s, %s)", token, {"n": 3, "m": "bad"})
    assert [each["cost"] for each in settled["rules"]] == [3, 1]


def test_when_and_mode_of_an_include_apply_to_all_that_it_brings(solo: Conn) -> None:
    solo.define("inner", [rule(quota(0), when="$.c == 1", description="Why it is there")])
    solo.define("middle", [{"include": "inner", "when": "$.b == 1"}])
    outer = [{"include": "middle", "when": "$.a == 1"}, rule(quota(9), name="own")]
    solo.define("r", outer)
    assert solo.one("SELECT rl_export('r')") == outer
    assert solo.one("SELECT rl_export('inner')")[0]["description"] == "Why it is there"
    every = {"a": 1, "b": 1, "c": 1}
    assert not solo.allow("r", every)
    for name in every:
        assert names(solo.consume("r", {**every, name: 0})) == ["own"]
        why = solo.one("SELECT rl_explain('r', %s)", {**every, name: 0})[0]["why"]
        assert why == f'"when" is false: $.{name} == 1'
    for mode, applying in [("shadow", ["n", "own"]), ("off", ["own"])]:
        solo.one("UPDATE rate_limit.rules SET mode = %s WHERE include = 'middle'", mode)
        decision = solo.consume("r", every)
        assert (decision["allowed"], names(decision)) == (True, applying)
    assert not solo.allow("middle", every)


def test_lower_case_stays_within_the_encoding(shared_server: Server) -> None:
    admin = shared_server.database("postgres").connect()
    admin.execute("CREATE DATABASE turkish ENCODING 'LATIN5' LOCALE 'C' TEMPLATE template0")
    db = shared_server.database("turkish")
    try:
        conn = db.connect(client_encoding="UTF8")
        conn.execute("CREATE EXTENSION rate_limit")
        for storage in ("memory", "logged"):
            define(conn, quota(1), key="{k|lower}", storage=storage)
            assert [conn.allow("r", {"k": key}) for key in ("İŞ", "iş")] == [True, False]
            assert conn.rows("SELECT key FROM rate_limit.usage") == [("iş",)]
            assert conn.rows("SELECT DISTINCT key FROM rate_limit.events") == [("iş",)]
            conn.one("SELECT rl_drop('r')")
    finally:
        admin.close()
        db.drop()


def test_a_simulation_keeps_its_query_s_error(conn: Conn) -> None:
    conn.execute("""CREATE FUNCTION fail() RETURNS jsonb LANGUAGE plpgsql AS $$
        BEGIN RAISE SQLSTATE 'AB123' USING MESSAGE = 'm1', DETAIL = 'd2', HINT = 'h3'; END $$""")
    simulate = "SELECT rl_simulate(%s, %s)"
    with raises("AB123", "m1", "d2", "h3"):
        conn.one(simulate, [rule(quota(1))], "SELECT now(), fail()")
    with raises("22012"):
        conn.one(simulate, [rule(quota(1))], "SELECT now(), to_jsonb(1 / 0)")


@pytest.mark.parametrize(("test", "joint", "listed"), [("==", "||", True), ("!=", "&&", False)])
def test_a_long_list_works(conn: Conn, test: str, joint: str, listed: bool) -> None:
    define(conn, fixed(9), when=f" {joint} ".join(f"$.a {test} {n}" for n in range(7000)))
    answers = [applies(conn, "r", context) for context in ({"a": 0}, {"a": 6999}, {"a": -1}, {})]
    assert answers == [listed, listed, not listed, not listed]


def test_deep_nesting_is_refused(conn: Conn) -> None:
    define(conn, fixed(9), when="!(" * 150 + "$.a == 1" + ")" * 150)
    assert applies(conn, "r", {"a": 1})
    with raises("54000", "nested"):
        define(conn, fixed(9), when="!(" * 3000 + "$.a == 1" + ")" * 3000)
