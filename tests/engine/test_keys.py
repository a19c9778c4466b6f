"""Key templates and their filters."""

import hashlib
import itertools
from typing import Any

import pytest

from harness import Conn, Server, raises
from harness.calls import define, flood, left, verdicts
from harness.rules import quota, rule
from harness.storage import durable

#: A template, and groups of JSON values. Each group is one key, and no two groups share one.
GROUPS = {
    "{v}": [
        ["7", "7.0", '"7"', "0.7e1", "7.000"],
        ['"07"'],
        ["7.5", "7.50", '"7.5"'],
        ["70", "7e1"],
        ["0", "-0.0"],
        ["9007199254740992"],
        ["9007199254740993", '"9007199254740993"'],
        ["true", '"true"'],
        ['"a@example.org"'],
        ['"A@Example.org"'],
        ['" a@example.org "'],
    ],
    "{v|lower}": [
        ['"a@example.org"', '"A@Example.org"', '" a@example.org "', r'"\ta@example.org\n"'],
        ['"émile"', '"ÉMILE"'],
    ],
    "{v|lower|hash}": [['"Secret"', '" secret"'], ['"other"']],
    "{v|hash}": [['"Secret"'], ['"secret"'], ["7", "7.0", '"7"']],
    "{v|ip}": [
        ['"192.0.2.1"', '"::ffff:192.0.2.1"', '"192.0.2.1:5000"', '"[::ffff:c000:201]:80"'],
        ['"::ffff:192.0.2.2"'],
        ['"2001:db8::1"', '"2001:DB8:0:0:ffff::2"', '"[2001:db8::3]"', '"[2001:db8::4]:443"'],
        ['"2001:db8:0:1::1"'],
    ],
}


@pytest.mark.parametrize("template", GROUPS)
def test_which_values_are_one_key(solo: Conn, template: str) -> None:
    define(solo, quota(1), key=template)
    for first, *rest in GROUPS[template]:
        assert solo.allow("r", f'{{"v": {first}}}'), first
        for value in rest:
            assert not solo.allow("r", f'{{"v": {value}}}'), value


@pytest.mark.parametrize("template", ["{a}:{b}", "{a}{b}", "{a}x{b}", "{a}\\{b}", "{a}%{b}"])
def test_different_values_never_make_one_key(solo: Conn, template: str) -> None:
    define(solo, quota(1), key=template)
    values = ["x", "y", "z", "xx", "x:y", "y:z", ":", "::", "\\", "\\:", "x\\", "%", "%3A", '"']
    for a, b in itertools.product(values, repeat=2):
        assert solo.allow("r", {"a": a, "b": b}), (a, b)


def test_many_keys_never_collide(solo: Conn) -> None:
    define(solo, quota(1), key="{id}", storage="memory")
    assert [flood(solo, "r", 0, 20_000), flood(solo, "r", 0, 20_000)] == [20_000, 0]


@pytest.mark.parametrize(
    "context",
    [{}, {"user": 7}, {"user": [{"id": 1}]}, {"user.id": 1}]
    + [{"user": {"id": value}} for value in (None, "", {"a": 1}, [1])],
    ids=str,
)
def test_a_value_that_cannot_be_a_key_is_an_error(solo: Conn, context: Any) -> None:
    define(solo, quota(1), name="account", key="acc:{user.id}")
    with raises("22023", "account", "user.id"):
        solo.consume("r", context)


def test_a_value_that_a_filter_empties_is_an_error(solo: Conn) -> None:
    define(solo, quota(1), name="account", key="{email|lower}")
    with raises("22023", "account", "email"):
        solo.consume("r", {"email": "  "})


def test_the_ip_filter_takes_only_addresses(solo: Conn) -> None:
    define(solo, quota(1), name="client", key="{peer|ip}")
    bad = ["junk", "192.0.2", "192.0.2.256", "192.0.2.1:x", "192.0.2.0/24", "192.0.2.1, 192.0.2.2"]
    for peer in [*bad, "[2001:db8::1", "2001:db8::1::2", 3221225985]:
        with raises("22023", "client", "peer"):
            solo.consume("r", {"peer": peer})


def test_a_hashed_value_is_neither_shown_nor_stored(conn: Conn) -> None:
    define(conn, quota(1), key="t:{token|hash}")
    key = "t:" + hashlib.sha256(b"hunter2").hexdigest()
    assert conn.consume("r", {"token": "hunter2"})["rules"][0]["key"] == key
    assert durable(conn) == [("r", "n", key)]


def test_long_keys_are_compared_in_full(solo: Conn) -> None:
    define(solo, quota(1), key="{v}")
    noise = "".join(hashlib.sha256(bytes([i % 256, i // 256])).hexdigest() for i in range(990))
    for suffix in "ab":
        assert verdicts(solo, 2, {"v": noise + suffix}) == [True, False]


def test_a_latin1_database(shared_server: Server) -> None:
    options = "TEMPLATE template0 ENCODING 'LATIN1' LOCALE 'C'"
    db = shared_server.create_database(options=options).freeze()
    conn = db.connect(client_encoding="UTF8")
    key = "clé:{prénom|lower}"
    conn.define("café", [rule(quota(2), name="règle", key=key, when='$.année == "été"')])
    (entry,) = conn.consume("café", {"prénom": "ÉMILE", "année": "été"})["rules"]
    assert (entry["name"], entry["key"]) == ("règle", "clé:émile")
    assert left(conn, {"prénom": "émile", "année": "été"}, "café") == 1
    assert durable(conn) == [("café", "règle", "clé:émile")]
    assert conn.one("SELECT rl_export('café')")[0]["key"] == key
    with raises("22023", "règle", "prénom"):
        conn.consume("café", {"année": "été"})
    with raises("PT429", "règle"):
        conn.one("SELECT rl_enforce('café', %s, 2)", {"prénom": "émile", "année": "été"})
    db.drop()
