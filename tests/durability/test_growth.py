"""A backend's memory has a bound. bench/bounds.py checks that times grow in line with the work."""

import re
from pathlib import Path

import pytest

from harness import FROZEN, Conn, NewServer, raises
from harness.calls import define, flood, left
from harness.rules import bucket, log, quota


def peak_kb(conn: Conn) -> int:
    """The most address space that the backend has had. Mapping shared memory again adds none."""
    status = Path(f"/proc/{conn.info.backend_pid}/status").read_text()
    return int(re.findall(r"VmPeak:\s+(\d+)", status)[0])


def test_usage_stays_within_work_mem(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "work_mem": "1MB"}).create_database()
    define(db.connect(), quota(5), key="{id}")
    flood(db.connect(), "r", 0, 100_000)
    conn = db.connect()
    assert sum(conn.peek("r", {"id": id})["remaining"] for id in range(0, 100_000, 200)) == 2000
    before = peak_kb(conn)
    assert conn.rows("SELECT count(*), sum(used) FROM rate_limit.usage") == [(100_000, 100_000)]
    assert peak_kb(conn) - before < 8 * 1024


@pytest.mark.parametrize("zone", ["Etc/GMTabc5", "Etc/GMT+13", "Etc/GMT+05", "Etc/GMT-1x2"])
def test_a_made_up_zone_is_refused(live: Conn, zone: str) -> None:
    define(live, {**quota(5), "period": "day", "time_zone": "$.zone"})
    with raises("22023", zone):
        live.consume("r", {"zone": zone})
    for real in ("Etc/GMT", "etc/gmt-14", "Etc/GMT+12", "Etc/GMT0", "Etc/GMT-0", "Etc/GMT+0"):
        assert live.allow("r", {"zone": real}, 0)


def test_thousands_of_settlements_find_their_own_cells(conn: Conn) -> None:
    define(conn, log(10**6, 3000))
    conn.execute("""CREATE TABLE calls AS
        SELECT n, rl_reserve('r', '{}', 10, ttl => '1 day') ->> 'reservation' AS token
        FROM generate_series(0, 2999) n, to_timestamp(2208988800 + n) now,
             set_config('rate_limit.now', now::text, false)""")
    conn.execute("""SELECT rl_settle(token, cost => n % 20)
                    FROM (SELECT * FROM calls ORDER BY md5(n::text) OFFSET 0) shuffled""")
    for expired in (0, 1, 777, 2047, 2998):
        conn.at(2999 + expired)
        assert left(conn) == 10**6 - sum(n % 20 for n in range(expired, 3000))


@pytest.mark.parametrize("policy", [bucket(10**5, per="1 day"), log(10**5)], ids=["bucket", "log"])
def test_thousands_of_nested_savepoints(conn: Conn, policy: object) -> None:
    define(conn, policy)
    nested = (f"SAVEPOINT s{n}; SELECT rl_allow('r');" for n in range(2000))
    conn.execute(f"BEGIN; {''.join(nested)} RELEASE s1500; ROLLBACK TO s1000")
    assert left(conn) == 99_000
    conn.execute("RELEASE s10; SELECT rl_allow('r'); ROLLBACK TO s5; COMMIT")
    assert left(conn) == 99_995
