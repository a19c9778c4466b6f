"""Deep, wide, long and huge-numbered input gets an answer or a clear error, and in time.

Each backend has a cap on its address space, since Rust aborts the server when it runs out.
"""

import json
import os
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import pytest

from harness import FROZEN, UNPRIVILEGED, Conn, Database, Server, raises, run
from harness.rules import fixed, quota, rule

ADDRESS_SPACE = 1 << 30
TIMEOUT = 0.2
#: The processor time that a statement may take beyond its timeout. Other processes add none.
GRACE = 1.5

MANY_MEMBERS = " || ".join(f"$.m{n} == 1" for n in range(6000))
TEXTS = {
    "long": "x" * 5_000_000,
    "longest key": "é" * 32_000,
    "separators": "_" * 1_000_000,
    "digits": "9" * 200_000,
    "exponent": "1e2000000000",
    "deep key": "{" + ".".join("a" * 200_000) + "}",
    "deepest key allowed": "{" + ".".join("a" * 2000) + "}",
    "wide key": "{id}" * 40_000,
    "widest key allowed": "{id|hash}" * 450,
    "many filters": "{id" + "|lower" * 600 + "}",
    "deep path": "$" + ".a" * 100_000,
    "brackets": "!(" * 100_000 + "$.a == 1" + ")" * 100_000,
    "wide brackets": "!(" * 190 + MANY_MEMBERS + ")" * 190,
    "many members": MANY_MEMBERS,
    "alternating": "(" * 150 + '$.a == "x"' + ' && $.b == 1) || $.a == "y")' * 75,
    "nested filters": "$.a == $.b ? (" * 150 + MANY_MEMBERS + ")" * 150,
    "huge literals": " || ".join(["$.a == 1e130000"] * 6000),
    "huge product": "$.n * 1e60000 * 1e60000",
}
DOCUMENTS = {
    "deep array": "[" * 5000 + "]" * 5000,
    "deep object": '{"a":' * 5000 + "1" + "}" * 5000,
    "wide array": json.dumps([0] * 300_000),
    "wide object": json.dumps({f"k{n}": n for n in range(99_000)}),
    "many objects": json.dumps([{"cost": 1}] * 45_000),
    "many cases": json.dumps([{"when": "$.a", **fixed(1, n + 1)} for n in range(12_000)]),
    "long name": json.dumps({"k" * 5_000_000: 1}),
    "huge number": "1e130000",
    "tiny number": "1e-16000",
    "huge numbers": "[" + ",".join(["1e130000"] * 10_000) + "]",
    "long numbers": "[" + ",".join(["1e999"] * 90_000) + "]",
} | {name: json.dumps(text) for name, text in TEXTS.items()}

#: By type, the input that is not a document or a text.
EXTREMES = {
    "numeric": ["1e130000", "-1e130000", "1e-16000", "1e999", "1e15", "NaN", "Infinity"],
    "interval": ["178000000 years", "-178000000 years", "2147483647 days", "2562047788 hours"],
    "timestamp with time zone": ["infinity", "-infinity", "294276-12-31", "4713-01-01 BC"],
    "boolean": ["true"],
}

RULE = {
    "name": "n",
    "key": "{id}",
    "when": "$.id != null",
    "cost": [{"when": "$.n > 1", "cost": "$.n"}, {"cost": 1}],
    "counts": "commits",
    "block_for": 1,
    "description": "text",
    "policy": {**quota("$.limit"), "period": "day", "time_zone": "UTC", "keep": "1 day"},
}
CONTEXT = {"id": 7, "n": 2, "limit": 100}
ALLOWANCE = {"name": "n", "limit": 5, "remaining": 4, "window": 1, "reset_at": "2040-01-01"}
#: By name, an argument with which every function works. Those with a default need none.
ORDINARY: dict[str, Any] = {
    "rule_set": "r",
    "of_rule_set": "r",
    "new_name": "other",
    "rule": "n",
    "rules": [RULE],
    "role": "pg_monitor",
    "key": "7",
    "context": CONTEXT,
    "kind": "ban",
    "match": {"id": 7},
    "calls": [{"rule_set": "r", "context": CONTEXT, "cost": 1, "headers": True}],
    "decision": {"allowed": False, "retry_after": 1, "rules": [ALLOWANCE], **ALLOWANCE},
    "response": [{"id": "a", "usage": {"input_tokens": 1, "output_tokens": 1, "iterations": []}}],
    "query": f"SELECT now(), '{json.dumps(CONTEXT)}'::jsonb",
    "model": "m",
    "trigger_name": "t",
    "weights": {"m": 1},
    "tokens": "1",
    "amount": "1",
    "factor": "2",
    "duration": "1 s",
    "ttl": "1 s",
    "id": "paid",
}
#: What SQL cannot call directly, and a statement that reaches it with a text or a document.
INDIRECT = {
    "rl_guard": "INSERT INTO guarded VALUES (%(text)s, %(json)s::jsonb, 100)",
    "rl_track": "SELECT rl_define(%(text)s, rl_export('seats')), rl_track(%(text)s, 'tracked')",
    "rl_untrack": "SELECT rl_untrack(%(text)s, 'tracked')",
    "follow_row": "INSERT INTO tracked VALUES (%(text)s, %(json)s::jsonb); DELETE FROM tracked",
    "follow_truncate": "INSERT INTO tracked VALUES (%(text)s, '{}'); TRUNCATE tracked",
    "relayed_write": """SELECT rate_limit.relayed_write('seats', r, NULL, true, 1, NULL,
                                                        %(text)s || random(), '{}'),
            rate_limit.relayed_write('seats', NULL, r, false, NULL, r, NULL, NULL)
        FROM jsonb_build_object('id', %(text)s::text, 'n', %(json)s::jsonb) AS r""",
    "relayed_resolve": """SELECT rate_limit.relayed_resolve('seats', r),
            rate_limit.relayed_resolve('seats', %(json)s)
        FROM jsonb_build_object(%(text)s::text, 'aborted') AS r""",
    # The query quotes the document's text, since Postgres cannot cancel the printing of a jsonb.
    "relayed_count": """SELECT rl_untrack('seats', 'tracked');
        SELECT rate_limit.relayed_count('seats',
            format($$SELECT jsonb_build_object('id', %%L::text, 'n', %%L::jsonb)$$, id, n),
            jsonb_build_object('tracked', jsonb_build_object('id', id, 'n', n::jsonb)),
            true, id || random(), '{}')
        FROM (VALUES (%(text)s::text, %(json)s::text)) AS given (id, n)""",
    "follow_edit": """SET LOCAL check_function_bodies = off;
        INSERT INTO rate_limit.rules (rule_set, position, name, key, policy, "when")
        VALUES ('plain', 1, 'n', 'k', %(json)s::jsonb, %(text)s); SELECT rl_allow('plain')""",
    "role_in": "SELECT %(text)s::rate_limit.role",
    "rl_request": """SELECT set_config('request.headers', %(json)s, true),
        set_config('request.path', %(text)s, true), set_config('response.headers', %(json)s, true);
        SELECT pg_column_size(rl_request()), rl_enforce_request('r', '{"id": 1, "limit": 1}')""",
}
#: These are given nothing that a user has written.
WITHOUT_INPUT = {"follow_drops", "keep_triggers", "role_out", "role_send", "role_recv"}


@dataclass
class Function:
    name: str
    #: Each argument's type, by name.
    types: dict[str, str]
    required: list[str]


def functions(conn: Conn) -> list[Function]:
    """All of the extension's that take arguments or return rows."""
    found = conn.rows("""
        SELECT p.oid::regprocedure::text, proname, proargnames,
               proargtypes::regtype[]::text[], pronargs - pronargdefaults
        FROM pg_proc p JOIN pg_depend ON (classid, objid) = ('pg_proc'::regclass, p.oid)
          JOIN pg_extension e ON refobjid = e.oid AND extname = 'rate_limit' ORDER BY 1""")
    return [
        Function(
            signature.partition("(")[0],
            dict(zip(names[: len(types)] if types else [], types, strict=True)),
            (names or [])[:required],
        )
        for signature, name, names, types, required in found
        if name not in INDIRECT and name not in WITHOUT_INPUT
    ]


def splice(chance: random.Random, ordinary: Any, document: str) -> str:
    """`ordinary` in JSON, with one of its values, or all of it, replaced by a document."""

    def replace(value: Any) -> Any:
        if not isinstance(value, dict | list) or not value or chance.random() < 0.15:
            return "<here>"
        copy: Any = value.copy()
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[place] = replace(copy[place])
        return copy

    return json.dumps(replace(ordinary)).replace('"<here>"', document)


class Backend:
    """A connection whose memory is capped, with the rule set "r" and a reservation on it."""

    def __init__(self, db: Database) -> None:
        self.conn = db.connect(cursor_factory=psycopg.ClientCursor)
        self.pid = self.conn.info.backend_pid
        run(["prlimit", f"--pid={self.pid}", f"--as={ADDRESS_SPACE}"], **UNPRIVILEGED)
        self.conn.define("r", [RULE, rule(fixed(1000), name="plain")])
        self.conn.one("SELECT rl_credit('r', %s, 1, 'n', id => 'paid')", CONTEXT)
        self.conn.one("SELECT rl_charge('r', %s, id => 'paid')", CONTEXT)
        reservation = self.conn.one("SELECT rl_reserve('r', %s) ->> 'reservation'", CONTEXT)
        self.ordinary = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in {**ORDINARY, "reservation": reservation}.items()
        }

    def seconds_used(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def survives(self, about: str, sql: str, values: Any, timeout: float = TIMEOUT) -> bool:
        """Runs a statement and rolls it back. Returns whether it had an answer."""
        started = self.seconds_used()
        try:
            with self.conn.transaction(force_rollback=True):
                self.conn.execute(f"SET LOCAL statement_timeout = {timeout * 1000:.0f}")
                self.conn.execute(sql, values)
            has_answer = True
        except psycopg.Error as error:
            # Without a code, the connection is lost. XX000 is a panic.
            assert error.sqlstate not in (None, "XX000"), f"{about}: {str(error)[:300]}"
            has_answer = False
        assert self.seconds_used() - started < timeout + GRACE, f"{about}: not cancelled in time"
        return has_answer

    def call(self, about: str, function: Function, given: Any, timeout: float = TIMEOUT) -> bool:
        """Calls a function with ordinary arguments, but for those that are given."""
        names = [
            name for name in function.types if name in function.required or name in self.ordinary
        ]
        values = {name: self.ordinary[name] for name in names} | given
        listed = ", ".join(f'"{name}" => %({name})s::{function.types[name]}' for name in values)
        sql = f"SELECT count(*) FROM {function.name}({listed})"
        return self.survives(f"{function.name}, {about}", sql, values, timeout)


@pytest.fixture(scope="module")
def expendable_server() -> Iterator[Server]:
    """Statements are not logged, as they have megabytes."""
    with Server({**FROZEN, "log_min_error_statement": "panic"}) as server:
        yield server


@pytest.fixture
def backend(expendable_server: Server) -> Iterator[Backend]:
    log_start = len(expendable_server.log)
    db = expendable_server.create_database()
    yield Backend(db)
    assert "terminated by signal" not in expendable_server.log[log_start:]
    db.drop()


def test_every_argument_of_every_function(backend: Backend) -> None:
    chance = random.Random(1)
    for function in functions(backend.conn):
        # A block outlives the rollback.
        backend.conn.one("SELECT rl_reset('r', %s)", CONTEXT)
        assert backend.call("as usual", function, {}, timeout=30), f"{function.name} is not reached"
        for name, kind in function.types.items():
            if kind == "jsonb":
                values = {
                    about: splice(chance, ORDINARY[name], DOCUMENTS[about])
                    for about in chance.sample(sorted(DOCUMENTS), 8)
                }
            elif kind == "text":
                values = {about: TEXTS[about] for about in chance.sample(sorted(TEXTS), 2)}
            else:
                values = {value: value for value in EXTREMES[kind]}
            for about, value in values.items():
                backend.call(f"{name}: {about}", function, {name: value})


def test_the_functions_that_sql_does_not_call(backend: Backend) -> None:
    chance = random.Random(2)
    backend.conn.execute("""
        CREATE TABLE guarded (id text, n jsonb, "limit" integer);
        CREATE TRIGGER guard AFTER INSERT ON guarded FOR EACH ROW EXECUTE FUNCTION rl_guard('r');
        CREATE TABLE tracked (id text, n jsonb);
        CREATE FUNCTION context_of(tracked) RETURNS jsonb RETURN $1.n""")
    seats = rule({"algorithm": "allocation", "limit": 5}, key="{id}", when="$.n.gone == null")
    backend.conn.define("seats", [seats])
    backend.conn.one("SELECT rl_track('seats', 'tracked', 'context_of')")
    for name, sql in INDIRECT.items():
        for about, document in DOCUMENTS.items():
            values = {"text": TEXTS.get(about, "$.a"), "json": document}
            if about in TEXTS:
                values["json"] = splice(chance, quota(1), "1")
            backend.survives(f"{name}, {about}", sql, values)


@pytest.mark.parametrize("field", ["name", "key", "when", "cost", "policy", "description"])
def test_a_rule_is_refused_or_else_is_safe_to_use(backend: Backend, field: str) -> None:
    chance = random.Random(field)
    on_a_set = [it for it in functions(backend.conn) if "rule_set" in it.types]
    define = "SELECT rl_define('r', %s::jsonb, discard => true)"
    for about, document in DOCUMENTS.items():
        rules = json.dumps([{**RULE, field: "<here>"}]).replace('"<here>"', document)
        backend.survives(f"{field}: {about}", define, [rules])
        try:
            backend.conn.execute(define, [rules])
        except psycopg.Error as error:
            assert error.sqlstate in ("22023", "54000", "53200"), f"{about}: {str(error)[:300]}"
            continue
        for function in chance.sample(on_a_set, 5):
            other = chance.choice(sorted(DOCUMENTS))
            context = splice(chance, CONTEXT, DOCUMENTS[other])
            given = {"context": context} if "context" in function.types else {}
            backend.call(f"{field}: {about}, context: {other}", function, given)


@pytest.mark.parametrize("key", ["deep key", "wide key"])
def test_a_long_key_template_is_refused(backend: Backend, key: str) -> None:
    with raises("54000", "template", "4 kB"):
        backend.conn.define("long", [rule(quota(1), key=TEXTS[key])])


def test_the_deepest_key_has_its_usage(backend: Backend) -> None:
    backend.conn.define("deep", [rule(quota(1), key=TEXTS["deepest key allowed"])])
    assert backend.conn.allow("deep", '{"a":' * 2000 + '"x"' + "}" * 2000)
    assert backend.conn.one("SELECT used FROM rl_key_usage('deep', 'x')") == 1


@pytest.mark.parametrize(("rules", "cause"), [(5000, "256 rules"), (256, "1,000 digits")])
def test_headers_of_huge_limits_are_refused(backend: Backend, rules: int, cause: str) -> None:
    each = ",".join(['{"limit": 1e130000, "remaining": 1e130000}'] * rules)
    with raises("54000", cause):
        backend.conn.one("SELECT rl_headers(%s)", '{"allowed": true, "rules": [' + each + "]}")


@pytest.mark.parametrize(
    "call",
    [
        "rl_allow(long)",
        "rl_allow('r', jsonb_build_object('id', long))",
        "rl_ban('r', '{\"id\": 1}', note => long)",
        "rl_headers(jsonb_build_object('allowed', true, 'available_at', long))",
        "set_config('request.path', long, true), rl_request()",
    ],
)
def test_text_that_would_not_fit_if_it_were_copied(backend: Backend, call: str) -> None:
    with raises("54000", "32 MB"):
        backend.conn.one(f"SELECT {call} FROM (SELECT repeat(repeat('x', 1000), 100000)) _ (long)")


def test_a_batch_of_huge_keys(backend: Backend) -> None:
    conn = backend.conn
    conn.define("many", [rule(fixed(1000), name=f"n{n}", key="{k}") for n in range(256)])

    def calls(value: str) -> str:
        return "[" + ",".join(['{"rule_set": "many", "context": {"k": ' + value + "}}"] * 64) + "]"

    answers = conn.one("SELECT rl_batch(%s, brief => true)", calls("1e60000"))
    assert [answer["code"] for answer in answers] == ["54000"] * 64
    assert conn.one("SELECT count(*) FROM rate_limit.usage WHERE rule_set = 'many'") == 0
    with raises("54000", "256 MB"):
        conn.one("SELECT rl_batch(%s)", calls(json.dumps("k" * 60_000)))


@pytest.mark.parametrize(
    ("field", "text", "most", "message"),
    [
        ("name", "%s", 1024, "1 kB"),
        ("key", "%s", 4096, "4 kB"),
        ("when", '$.a == "%s"', 256 * 1024, "256 kB"),
        ("cost", '$."%s"', 256 * 1024, "256 kB"),
    ],
)
def test_the_limits_of_a_field(solo: Conn, field: str, text: str, most: int, message: str) -> None:
    def of_length(length: int) -> str:
        return text % ("x" * (length - len(text % "")))

    solo.define("r", [{**rule(quota(1)), field: of_length(most)}])
    with raises("54000", field, message):
        solo.define("r", [{**rule(quota(1)), field: of_length(most + 1)}])
    with raises("54000", field, message):
        value = of_length(most + 1)
        value = json.dumps(value) if field == "cost" else value
        solo.one(f'UPDATE rate_limit.rules SET "{field}" = %s', value)


def test_the_limits_of_a_rule_set(solo: Conn) -> None:
    large = {**rule(quota(1)), "description": "x" * 1_200_000}
    with raises("54000", "rule_set", "1 kB"):
        solo.define("x" * 1025, [rule(quota(1))])
    with raises("54000", "2 MB"):
        solo.define("r", [large, {**large, "name": "other"}])
    solo.define("inner", [rule(quota(1), name="inner")])
    solo.define("outer", [large, {"include": "inner"}])
    with raises("54000", "outer", "2 MB"):
        solo.define("inner", [{**large, "name": "inner"}])
    with raises("54000", "outer", "2 MB"):
        solo.one("UPDATE rate_limit.rules SET description = %s", large["description"])
    with raises("54000", "match", "128 kB"):
        solo.one("SELECT rl_ban('outer', %s)", {"id": "x" * 140_000})
    with raises("54000", "match", "1,000 digits"):
        solo.one("SELECT rl_ban('outer', %s)", '{"id": 1e1000}')
    with raises("54000", "context", "100,000"):
        solo.consume("outer", {f"k{n}": n for n in range(100_001)})
    assert solo.allow("outer")
