"""A database that publishes all its tables, and one on another server that subscribes."""

from collections.abc import Iterator

import pytest

from .checks import eventually
from .client import Conn, Database
from .installation import MAJOR, OLDEST_MAJOR, Installation
from .server import Server
from .storage import wait_until_saved

#: Every table that is dumped, and so published.
DUMPED_TABLES = (
    "SELECT unnest(extconfig)::regclass::text FROM pg_extension WHERE extname = 'rate_limit'"
)
PUBLISHER = {"wal_level": "logical", "max_replication_slots": 32, "max_wal_senders": 32}
SUBSCRIBER = {
    "wal_retrieve_retry_interval": "20ms",
    "max_logical_replication_workers": 16,
    "max_sync_workers_per_subscription": 12,
    # Each of those workers needs an origin, which has had a setting of its own since 18.
    "max_active_replication_origins" if MAJOR >= 18 else "max_replication_slots": 32,
}


class Link:
    """Both sides have the extension, and an application's table of orders."""

    def __init__(self, source: Database, target: Database) -> None:
        self.source, self.target = source.freeze(), target.freeze()
        self.publisher, self.subscriber = source.connect(), target.connect()
        for conn in (self.publisher, self.subscriber):
            conn.execute("CREATE TABLE orders (id bigserial PRIMARY KEY, tenant int)")
        self.publisher.execute("CREATE PUBLICATION everything FOR ALL TABLES")

    def subscribe(self, *, binary: bool = False) -> None:
        self.subscriber.execute(f"""
            CREATE SUBSCRIPTION {self.source.name} CONNECTION '{self.source.dsn}'
            PUBLICATION everything WITH (binary = {binary}, disable_on_error = true)""")
        self._wait_for_copy()

    def refresh(self) -> None:
        """Subscribes to the tables that are new."""
        self.alter("REFRESH PUBLICATION")
        self._wait_for_copy()

    def _wait_for_copy(self) -> None:
        self._wait_for("SELECT bool_and(srsubstate = 'r') FROM pg_subscription_rel")
        self.catch_up()

    def catch_up(self) -> None:
        """Waits until an application's row has arrived, and so all that came before it."""
        order = self.publisher.one("INSERT INTO orders DEFAULT VALUES RETURNING id")
        self._wait_for(f"SELECT EXISTS (SELECT FROM orders WHERE id = {order})")

    def send(self) -> None:
        """The same, once the publisher has saved its counters."""
        wait_until_saved(self.publisher)
        self.catch_up()

    def pause(self) -> None:
        self.alter("DISABLE")
        eventually(lambda: not self.subscriber.one("SELECT count(pid) FROM pg_stat_subscription"))

    def alter(self, action: str) -> None:
        self.subscriber.execute(f"ALTER SUBSCRIPTION {self.source.name} {action}")

    def cut_over(self) -> None:
        self.catch_up()
        self.subscriber.execute(f"DROP SUBSCRIPTION {self.source.name}")
        self.subscriber.execute("SELECT setval('orders_id_seq', max(id)) FROM orders")

    def crash_subscriber(self) -> None:
        self.target.server.kill()
        self.target.server.start()
        self.subscriber = self.target.connect()

    def _wait_for(self, query: str) -> None:
        def has_happened() -> bool:
            is_enabled = "SELECT subenabled FROM pg_subscription WHERE subname = %s"
            assert self.subscriber.one(is_enabled, self.source.name), self.target.server.log
            return bool(self.subscriber.one(query))

        eventually(has_happened)


def grants(conn: Conn) -> list[tuple[str, str, bool]]:
    return conn.rows("SELECT rule_set, role::text, manage FROM rate_limit.grants ORDER BY 1, 2")


@pytest.fixture
def link() -> Iterator[Link]:
    """From the oldest PostgreSQL to the one under test. Not yet subscribed."""
    oldest = Installation.staged(OLDEST_MAJOR)
    with Server(PUBLISHER, installation=oldest) as old, Server(SUBSCRIBER) as new:
        yield Link(old.create_database(), new.create_database())
