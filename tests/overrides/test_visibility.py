"""A call sees each override from its commit on, and no sooner."""

import random
from ipaddress import IPv4Address, IPv4Network

import pytest

from harness import FROZEN, Conn, Database, NewServer, in_parallel
from harness.overrides import ANN, OFFICE, USUAL, define_api, limits, put

MANY = """
    SELECT count(rl_override('api', jsonb_build_object('user', jsonb_build_object('id', n)),
                             to_limit => n))
    FROM generate_series(%s::int, %s::int) n"""
WRONG = """
    SELECT count(*) FROM generate_series(1, %s::int) n, rl_peek('api', jsonb_build_object(
      'user', jsonb_build_object('id', n), 'ip', '192.0.2.1')) AS decision
    WHERE (decision #>> '{rules,0,limit}')::int <> n"""


def test_each_of_many_values_has_its_own(db: Database, conn: Conn) -> None:
    define_api(conn)
    conn.one(MANY, 1, 3000)
    put(conn, "override", OFFICE, factor=2)
    assert conn.one(WRONG, 3000) == 0
    put(conn, "ban", {"ip": "2001:db8::/32"})
    other = db.connect()
    other.execute("BEGIN")
    assert other.one(WRONG, 3000) == 0


@pytest.mark.parametrize("seed", range(3))
def test_every_edit_shows_at_its_commit_and_no_sooner(db: Database, conn: Conn, seed: int) -> None:
    rng, reader = random.Random(seed), db.connect()
    define_api(conn)

    def address() -> IPv4Address:
        return IPv4Address(0x0A000000 + rng.getrandbits(rng.choice([8, 14, 24])))

    def edit(ranges: dict[IPv4Network, int]) -> IPv4Network:
        if ranges and rng.random() < 0.3:
            network = rng.choice(sorted(ranges))
            put(conn, "lift", {"ip": str(network)})
            del ranges[network]
        else:
            length = rng.randint(0, 32) if rng.random() < 0.1 else rng.randint(24, 32)
            network = IPv4Network((address(), length), strict=False)
            ranges[network] = rng.randint(1, 10**6)
            put(conn, "override", {"ip": str(network)}, to_limit=ranges[network])
        return network

    def check(who: Conn, ranges: dict[IPv4Network, int], near: IPv4Network) -> None:
        for ip in (near[0], near[-1], address()):
            around = (IPv4Network((ip, length), strict=False) for length in range(32, -1, -1))
            expected = next((ranges[it] for it in around if it in ranges), USUAL["ip"])
            assert limits(who, {**ANN, "ip": str(ip)})["ip"] == expected

    committed: dict[IPv4Network, int] = {}
    for _ in range(500):
        edit(committed)
    for _ in range(100):
        conn.execute("BEGIN")
        draft = dict(committed)
        changed = edit(draft)
        check(conn, draft, changed)
        check(reader, committed, changed)
        commits = rng.random() < 0.7
        conn.execute("COMMIT" if commits else "ROLLBACK")
        committed = draft if commits else committed
        check(reader, committed, changed)
        check(conn, committed, changed)


def test_a_ban_counts_from_its_commit_on_while_others_load(db: Database, conn: Conn) -> None:
    define_api(conn)
    put(conn, "ban", {"user": {"id": 0}})
    done = []

    def work(number: int) -> None:
        own = db.connect()
        while number > 0 and not done:
            limits(own)
        try:
            for _ in range(300 if number == 0 else 0):
                put(own, "ban", ANN)
                assert limits(conn) == "banned"
                put(own, "lift", ANN)
                assert limits(conn) == USUAL
        finally:
            done.append(True)

    in_parallel(3, work)


def test_a_change_is_not_lost_among_many(db: Database, conn: Conn) -> None:
    reader = db.connect()
    define_api(conn)
    put(conn, "exempt", OFFICE)
    assert limits(reader) == {}
    put(conn, "lift", OFFICE)
    put(conn, "exempt", {"ip": "198.51.100.0/24"})
    conn.one(MANY, 100, 1100)
    assert limits(reader) == USUAL


@pytest.mark.parametrize(
    "statement",
    [
        "DELETE FROM rate_limit.overrides",
        "TRUNCATE rate_limit.overrides",
        "UPDATE rate_limit.overrides SET until = '2000-01-01'",
        """ALTER TABLE rate_limit.overrides DISABLE TRIGGER ALL;
           DELETE FROM rate_limit.overrides;
           ALTER TABLE rate_limit.overrides ENABLE TRIGGER ALL""",
        """ALTER TABLE rate_limit.overrides DISABLE TRIGGER ALL;
           DELETE FROM rate_limit.overrides;
           ALTER TABLE rate_limit.overrides ENABLE ALWAYS TRIGGER before_statement,
             ENABLE ALWAYS TRIGGER before_row, ENABLE ALWAYS TRIGGER after_row""",
    ],
)
def test_plain_sql_shows(db: Database, conn: Conn, statement: str) -> None:
    reader = db.connect()
    define_api(conn)
    put(conn, "ban", ANN)
    conn.one(MANY, 100, 1100)
    assert limits(reader) == "banned"
    conn.execute(statement)
    # This gives calls a reason to look, and is in another part of the cache.
    put(conn, "ban", {"user": {"id": 8}})
    assert limits(reader) == USUAL


def test_a_rolled_back_edit_with_triggers_off_shows_to_nobody(db: Database, conn: Conn) -> None:
    define_api(conn)
    put(conn, "ban", ANN)
    put(conn, "ban", {"user": {"id": 8}})
    conn.execute("""BEGIN; ALTER TABLE rate_limit.overrides DISABLE TRIGGER ALL;
                    DELETE FROM rate_limit.overrides WHERE match = '{"user": {"id": 7}}'""")
    assert limits(conn) == USUAL
    conn.execute("ROLLBACK")
    assert limits(db.connect()) == "banned"


def test_a_dropped_extension_leaves_nothing(new_server: NewServer) -> None:
    conn, sizes = new_server({**FROZEN, "max_worker_processes": 0}).create_database().connect(), []
    for _ in range(5):
        conn.execute("DROP EXTENSION rate_limit; CREATE EXTENSION rate_limit")
        define_api(conn)
        put(conn, "ban", ANN)
        assert limits(conn) == "banned"
        sizes.append(conn.one("SELECT used_bytes FROM rate_limit.memory"))
    assert sizes[-1] - sizes[1] < 20_000


def test_a_prepared_transaction_shows_at_its_commit(new_server: NewServer) -> None:
    db = new_server({**FROZEN, "max_prepared_transactions": 1}).create_database()
    conn, reader = db.connect(), db.connect()
    define_api(conn)
    put(conn, "ban", {"user": {"id": 8}})
    assert limits(reader) == USUAL
    conn.execute("BEGIN")
    put(conn, "ban", ANN)
    conn.execute("PREPARE TRANSACTION 'ban'")
    assert limits(reader) == limits(conn) == USUAL
    conn.execute("COMMIT PREPARED 'ban'")
    assert limits(reader) == limits(conn) == "banned"
