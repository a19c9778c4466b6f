"""Calendar quotas: periods, time zones and anchors."""

import random
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

import pytest

from harness import T0, Conn, raises

TICK = timedelta(microseconds=1)
NEW_YORK = "America/New_York"

# Each policy with consecutive instants, in UTC, at which its period turns.
TURNS: dict[str, tuple[dict[str, Any], str]] = {
    "month ends": (
        {"period": "1 month"},
        "2040-12-01 2041-01-01 2041-02-01 2041-03-01 2041-04-01 2041-05-01",
    ),
    "leap February": ({"period": "1 day"}, "2040-02-28 2040-02-29 2040-03-01"),
    "2100 is no leap year": ({"period": "1 day"}, "2100-02-27 2100-02-28 2100-03-01"),
    "years": ({"period": "1 year"}, "2040-01-01 2041-01-01 2042-01-01"),
    "quarters": ({"period": "3 months"}, "2040-01-01 2040-04-01 2040-07-01 2040-10-01"),
    "weeks from Monday": ({"period": "1 week"}, "2040-12-24 2040-12-31 2041-01-07"),
    "six hours": ({"period": "6 hours"}, "2040-01-01T18 2040-01-02T00 2040-01-02T06"),
    "hours in a half-hour zone": (
        {"period": "1 hour", "time_zone": "Asia/Kolkata"},
        "2040-01-01T00:30 2040-01-01T01:30 2040-01-01T02:30",
    ),
    "a day of 23 hours": (
        {"period": "1 day", "time_zone": NEW_YORK},
        "2040-03-10T05 2040-03-11T05 2040-03-12T04 2040-03-13T04",
    ),
    "a day of 25 hours": (
        {"period": "1 day", "time_zone": NEW_YORK},
        "2040-11-03T04 2040-11-04T04 2040-11-05T05 2040-11-06T05",
    ),
    "the skipped hour": (
        {"period": "1 hour", "time_zone": NEW_YORK},
        "2040-03-11T05 2040-03-11T06 2040-03-11T07 2040-03-11T08",
    ),
    "the repeated hour": (
        {"period": "1 hour", "time_zone": NEW_YORK},
        "2040-11-04T04 2040-11-04T05 2040-11-04T06 2040-11-04T07",
    ),
    "a day with no midnight": (
        {"period": "1 day", "time_zone": "America/Havana"},
        "2040-03-10T05 2040-03-11T05 2040-03-12T04",
    ),
    "a week across the change": (
        {"period": "1 week", "time_zone": "Europe/Berlin"},
        "2040-03-18T23 2040-03-25T22 2040-04-01T22",
    ),
    "anchor on the 29th": (
        {"period": "1 month", "anchor": "2040-01-29T00:00:00Z"},
        "2041-01-29 2041-02-28 2041-03-29 2041-04-29",
    ),
    "anchor on the 30th": (
        {"period": "1 month", "anchor": "2040-01-30T00:00:00Z"},
        "2040-01-30 2040-02-29 2040-03-30 2040-04-30",
    ),
    "anchor on the 31st": (
        {"period": "1 month", "anchor": "2039-01-31T09:30:00Z"},
        "2041-01-31T09:30 2041-02-28T09:30 2041-03-31T09:30 2041-04-30T09:30 2041-05-31T09:30",
    ),
    "anchor on a leap day": (
        {"period": "1 year", "anchor": "2040-02-29T00:00:00Z"},
        "2042-02-28 2043-02-28 2044-02-29 2045-02-28",
    ),
    "anchor in the future": (
        {"period": "1 month", "anchor": "2050-05-31T00:00:00Z"},
        "2040-01-31 2040-02-29 2040-03-31",
    ),
    "anchor in Unix seconds": (
        {"period": "2 weeks", "anchor": int(T0.timestamp()) + 60},
        "2040-01-01T00:01 2040-01-15T00:01 2040-01-29T00:01",
    ),
    "anchor on another date in the zone": (
        {"period": "1 month", "time_zone": "Asia/Tokyo", "anchor": "2040-01-30T15:00:00Z"},
        "2040-01-30T15 2040-02-28T15 2040-03-30T15 2040-04-29T15",
    ),
    "anchor without an offset is local": (
        {"period": "1 month", "time_zone": NEW_YORK, "anchor": "2040-01-15"},
        "2040-02-15T05 2040-03-15T04 2040-04-15T04",
    ),
    "anchor in the skipped hour": (
        {"period": "1 day", "time_zone": NEW_YORK, "anchor": "2040-01-01T02:30:00-05:00"},
        "2040-03-10T07:30 2040-03-11T07:30 2040-03-12T06:30",
    ),
    "anchor in the repeated hour": (
        {"period": "1 day", "time_zone": NEW_YORK, "anchor": "2040-01-01T01:30:00-05:00"},
        "2040-11-03T05:30 2040-11-04T06:30 2040-11-05T06:30",
    ),
}


def define_quota(conn: Conn, **parameters: Any) -> None:
    policy = {"algorithm": "quota", "limit": 1, **parameters}
    conn.define("quota", [{"name": "plan", "key": "{user}", "policy": policy}])


def assert_turns_at(conn: Conn, context: dict[str, Any], instants: list[datetime]) -> None:
    for start, end in pairwise(instants):
        conn.at(start)
        first = conn.consume("quota", context)
        assert first["allowed"], (context, start)
        assert datetime.fromisoformat(first["reset_at"]) == end, (context, start)
        assert first["rules"][0]["window"] == (end - start).total_seconds()
        conn.at(end - TICK)
        assert conn.consume("quota", context)["retry_after"] == 0.000001, (context, end)


@pytest.mark.parametrize("case", TURNS)
def test_period_turns_whatever_the_connections_settings(solo: Conn, case: str) -> None:
    parameters, turns = TURNS[case]
    instants = [datetime.fromisoformat(text).replace(tzinfo=UTC) for text in turns.split()]
    define_quota(solo, **parameters)
    assert_turns_at(solo, {"user": "from the rule"}, instants)

    solo.execute("SET TimeZone = 'Pacific/Chatham'; SET DateStyle = 'SQL, DMY'")
    solo.execute("SET IntervalStyle = sql_standard")
    define_quota(solo, **{name: f"$.{name}" for name in parameters})
    assert_turns_at(solo, {"user": "from the context", **parameters}, instants)


def test_random_anchors_agree_with_postgres_interval_arithmetic(solo: Conn) -> None:
    define_quota(solo, period="$.period", time_zone="$.zone", anchor="$.anchor")
    zones = ["UTC", NEW_YORK, "Europe/London", "Australia/Lord_Howe", "Pacific/Kiritimati"]
    chance = random.Random(5)
    for number in range(150):
        anchor = T0 + timedelta(minutes=chance.randrange(4 * 366 * 24 * 60))
        period = chance.choice(["1 day", "3 days", "1 week", "1 month", "5 months", "1 year"])
        zone, first = chance.choice(zones), chance.randrange(40)
        turns = solo.rows(
            """SELECT (%s AT TIME ZONE zone + n * %s::interval) AT TIME ZONE zone
               FROM generate_series(%s::int, %s::int) AS n, CAST(%s AS text) AS zone""",
            *(anchor, period, first, first + 2, zone),
        )
        context = {"user": number, "period": period, "zone": zone, "anchor": anchor.isoformat()}
        assert_turns_at(solo, context, [turn for (turn,) in turns])


@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo", "America/Los_Angeles"])
def test_spent_month_in_tokyo_renews_at_local_midnight(solo: Conn, zone: str) -> None:
    define_quota(solo, period="1 month", time_zone="Asia/Tokyo", limit=5)
    solo.at("2040-07-10 00:00Z")
    solo.consume("quota", {"user": 1}, 5)
    solo.execute(f"SET TimeZone = '{zone}'")
    solo.at("2040-07-31 14:59:59Z")
    denial = solo.consume("quota", {"user": 1})
    assert (denial["retry_after"], denial["reset_at"]) == (1, "2040-07-31T15:00:00+00:00")
    solo.at("2040-07-31 15:00:00Z")
    assert solo.consume("quota", {"user": 1})["remaining"] == 4
    assert solo.one("SHOW TimeZone") == zone


def test_quota_without_a_period_never_renews(solo: Conn) -> None:
    define_quota(solo)
    solo.at(0)
    assert solo.consume("quota", {"user": 1})["reset_at"] is None
    solo.at("2400-01-01 00:00Z")
    denial = solo.consume("quota", {"user": 1})
    assert (denial["reason"], denial["available_at"]) == ("limit", None)


def test_upgrade_in_the_middle_of_a_month_keeps_what_was_used(solo: Conn) -> None:
    define_quota(solo, period="1 month", limit="$.limit")
    solo.at(0)
    solo.consume("quota", {"user": 1, "limit": 10}, 8)
    solo.at("2040-01-20 00:00Z")
    assert solo.peek("quota", {"user": 1, "limit": 100})["remaining"] == 92


def test_moving_the_zone_or_anchor_does_not_renew_a_spent_quota(solo: Conn) -> None:
    define_quota(solo, period="1 month", time_zone="$.zone", anchor="$.anchor")
    solo.at("2040-01-20 00:00Z")
    context = {"user": 1, "zone": "UTC", "anchor": "2040-01-01"}
    assert solo.allow("quota", context)
    for change in [{"zone": "Asia/Tokyo"}, {"zone": NEW_YORK}, {"anchor": "2040-01-02"}]:
        assert not solo.allow("quota", context | change), change


def test_clock_stepping_back_into_the_last_period_grants_nothing(solo: Conn) -> None:
    define_quota(solo, period="1 day")
    for instant, allowed in [(-1, True), (0, True), (-1, False), (1, False)]:
        solo.at(instant)
        assert solo.allow("quota", {"user": 1}) == allowed, instant


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("period", "90 minutes"),
        ("period", "1 month 1 day"),
        ("period", "0 days"),
        ("period", "-1 month"),
        ("period", "fortnightly"),
        ("time_zone", "Mars/Olympus"),
        ("time_zone", "UTC+3"),
        ("time_zone", ""),
        ("time_zone", 3),
        ("anchor", "2040-02-30"),
        ("anchor", "now"),
        ("anchor", "infinity"),
        ("anchor", "01/02/2040"),
    ],
)
def test_bad_calendar_names_the_rule_and_field(solo: Conn, field: str, value: Any) -> None:
    with raises("22023", "plan", field):
        define_quota(solo, **{"period": "1 month", field: value})
    define_quota(solo, **{"period": "1 month", field: "$.value"})
    with raises("22023", "plan", field):
        solo.consume("quota", {"user": 1, "value": value})
