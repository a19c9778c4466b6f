"""Which calls an override matches, and which of several wins."""

import hashlib
import ipaddress
import random

import pytest

from harness import Conn, raises
from harness.calls import define
from harness.overrides import (
    ANN,
    CALL,
    GLOBAL,
    IP,
    OFFICE,
    USER,
    USUAL,
    after,
    define_api,
    limits,
    put,
    rows,
)
from harness.rules import Json, fixed, rule


def test_values_compare_as_keys_do(conn: Conn) -> None:
    define(conn, fixed(1), key="{id}:{name}:{email|lower}:{hops[1].id}")
    call = {"id": 0, "name": "x", "email": "x", "hops": [0, {"id": 0}]}
    hop = {"hops": [None, {"id": 5}]}
    for match in ({"id": 7}, {"name": "Ann"}, {"email": "Ann@x"}, hop):
        put(conn, "ban", match, "r")
    for same in ({"id": "7"}, {"id": 7.0}, {"name": "Ann"}, {"email": " ANN@X"}, hop):
        assert limits(conn, call | same, "r") == "banned"
    for other in ({"id": "7.0"}, {"id": 70}, {"name": "ann"}, {"email": "bob@x"}):
        assert limits(conn, call | other, "r") == {"n": 1}
    put(conn, "ban", {"email": "ann@X"}, "r")
    lifted = [put(conn, "lift", m, "r") for m in ({"email": "ann@x"}, {"name": "ann"}, {"id": "7"})]
    assert lifted == [1, 0, 1]


def test_what_a_key_hashes_is_not_stored(conn: Conn) -> None:
    define(conn, fixed(1), key="{token|hash}")
    put(conn, "override", {"token": "s3cret"}, "r", factor=2)
    assert limits(conn, {"token": "s3cret"}, "r") == {"n": 2}
    digest = hashlib.sha256(b"s3cret").hexdigest()
    assert conn.one("SELECT match FROM rate_limit.overrides") == {"token": digest}
    assert put(conn, "lift", {"token": "s3cret"}, "r") == 1


def test_a_range_matches_every_spelling(conn: Conn) -> None:
    conn.define("api", [GLOBAL])
    put(conn, "ban", {"ip": "::ffff:192.0.2.0/120"})
    put(conn, "ban", {"ip": "2001:DB8::1"})
    inside = ["192.0.2.0", "192.0.2.255:80", "::ffff:c000:201", "192.0.2.1/32", "[2001:db8:0::1]:1"]
    for ip in inside:
        assert limits(conn, {"ip": ip}) == "banned", ip
    for ip in ("192.0.3.0", "192.0.1.255", "c000:201::", "2001:db8::2", "localhost"):
        assert limits(conn, {"ip": ip}) != "banned", ip
    assert put(conn, "lift", {"ip": "192.0.2.1"}) == 0
    assert put(conn, "lift", OFFICE) == 1


@pytest.mark.parametrize(
    ("family", "width"), [(ipaddress.IPv4Network, 32), (ipaddress.IPv6Network, 128)]
)
def test_the_narrowest_of_many_ranges_decides(
    conn: Conn, family: type[ipaddress.IPv4Network | ipaddress.IPv6Network], width: int
) -> None:
    chance = random.Random(width)

    def address() -> int:
        """Few bits vary, so that ranges nest and lie side by side."""
        return sum(chance.getrandbits(1) << bit for bit in range(0, width, width // 11))

    conn.define("api", [IP])
    ranges = {family((address(), chance.randint(0, width)), strict=False) for _ in range(150)}
    live = {}
    for limit, network in enumerate(sorted(ranges, key=str), 1000):
        has_ended = chance.random() < 0.3
        put(
            conn,
            "override",
            {"ip": str(network)},
            to_limit=limit,
            until=after(1 if has_ended else 9),
        )
        if not has_ended:
            live[network] = limit
    conn.at(1)
    for _ in range(300):
        ip = family(address()).network_address
        around = [(net.prefixlen, limit) for net, limit in live.items() if ip in net]
        assert limits(conn, {"ip": str(ip)}) == {"ip": max(around, default=(0, 100))[1]}


def test_a_narrower_range_beats_any_kind(conn: Conn) -> None:
    define_api(conn)
    put(conn, "ban", {"ip": "0.0.0.0/0"}, until=after(50))
    assert limits(conn) == "banned"
    put(conn, "exempt", {"ip": "192.0.0.0/16"}, until=after(40))
    assert limits(conn) == {}
    put(conn, "override", OFFICE, factor=2, until=after(30))
    assert limits(conn) == {"ip": 200}
    put(conn, "ban", {"ip": "192.0.2.1"}, until=after(20))
    assert conn.peek("api", CALL)["retry_after"] == 20
    put(conn, "ban", ANN, until=after(45))
    assert conn.peek("api", CALL)["retry_after"] == 50


@pytest.mark.parametrize(
    ("banned_on", "made_on", "function", "arguments", "is_lifted"),
    [
        ("outer", "outer", "exempt", {}, True),
        ("inner", "inner", "exempt", {}, True),
        ("inner", "middle", "exempt", {}, True),
        ("inner", "outer", "exempt", {}, True),
        ("outer", "inner", "exempt", {}, False),
        ("middle", "inner", "exempt", {}, False),
        ("inner", "beside", "exempt", {}, False),
        ("outer", "outer", "exempt", {"rule": "ip"}, False),
        ("outer", "inner", "override", {"factor": 0.5}, False),
        ("outer", "outer", "override", {"factor": 0.5}, False),
        ("inner", "outer", "override", {"to_limit": 1000, "rule": "ip"}, False),
    ],
)
def test_what_lifts_a_ban_on_a_range(
    conn: Conn, banned_on: str, made_on: str, function: str, arguments: Json, is_lifted: bool
) -> None:
    conn.define("inner", [IP])
    conn.define("middle", [{"include": "inner"}])
    conn.define("beside", [GLOBAL])
    conn.define("outer", [{"include": "middle"}, {"include": "beside"}])
    put(conn, "ban", {"ip": "10.0.0.0/8"}, banned_on)
    put(conn, function, {"ip": "10.1.2.0/24"}, made_on, **arguments)
    assert conn.allow("outer", {"ip": "10.1.2.3"}) == is_lifted
    assert limits(conn, {"ip": "10.1.3.3"}, "outer") == "banned"
    replay = """SELECT now(), '{"ip": "10.1.2.3"}'::jsonb"""
    simulated = conn.one("SELECT allowed FROM rl_simulate(%s, %s)", [{"include": "outer"}], replay)
    assert simulated == is_lifted


def test_precedence_otherwise(conn: Conn) -> None:
    define_api(conn)
    call = {**CALL, "plan": "pro"}
    put(conn, "override", ANN, factor=2)
    assert limits(conn, call) == {**USUAL, "user": 20}
    put(conn, "override", ANN, factor=5, rule="user")
    assert limits(conn, call)["user"] == 50
    put(conn, "override", {"plan": "pro"}, to_limit=40, rule="user")
    assert limits(conn, call)["user"] == 40
    put(conn, "exempt", OFFICE)
    assert limits(conn, call) == {}
    put(conn, "ban", ANN)
    assert limits(conn, call) == "banned"
    assert [put(conn, "lift", ANN, rule="user"), put(conn, "lift", ANN)] == [1, 2]
    assert rows(conn) == [("api", "exempt", None), ("api", "scale", "user")]


def test_overrides_follow_their_rules_into_other_sets(conn: Conn) -> None:
    conn.define("base", [USER])
    conn.define("middle", [{"include": "base"}, IP])
    conn.define("api", [{"include": "middle", "when": '$.via != "cron"'}, GLOBAL])
    conn.define("trial", [{"include": "base", "mode": "shadow"}])
    put(conn, "override", ANN, "base", factor=2)
    assert limits(conn) == {**USUAL, "user": 20}
    put(conn, "override", ANN, "api", factor=3, rule="user")
    assert (limits(conn)["user"], limits(conn, CALL, "base")) == (30, {"user": 20})
    put(conn, "exempt", OFFICE, "middle")
    assert (limits(conn), limits(conn, CALL, "base")) == ({"global": 1000}, {"user": 20})
    put(conn, "ban", ANN, "base")
    assert (limits(conn), limits(conn, {**CALL, "via": "cron"})) == ("banned", {"global": 1000})
    assert conn.allow("trial", CALL)


@pytest.mark.parametrize(
    ("filters", "keys"),
    [
        ("ip:24,48", ["192.0.2.0/24", "2001:db8:1::/48"]),
        ("ip: 16", ["192.0.0.0/16", "2001:db8:1:2::/64"]),
        ("ip:32,128", ["192.0.2.77", "2001:db8:1:2::3"]),
        ("ip:0,0", ["0.0.0.0/0", "::/0"]),
    ],
)
def test_a_key_counts_by_network(conn: Conn, filters: str, keys: list[str]) -> None:
    define(conn, fixed(1), key=f"{{ip|{filters}}}")
    calls = [{"ip": "::ffff:192.0.2.77"}, {"ip": "2001:db8:1:2::3"}]
    assert [conn.peek("r", call)["rules"][0]["key"] for call in calls] == keys


@pytest.mark.parametrize("filters", ["ip:", "ip:33", "ip:24,129", "ip:1,2,3", "ip:-1", "lower:1"])
def test_bad_prefix_lengths_are_refused(conn: Conn, filters: str) -> None:
    with raises("22023", "filter"):
        conn.define("r", [rule(fixed(1), key=f"{{ip|{filters}}}")])
