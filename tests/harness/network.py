"""A network between a client and its database, which fails on demand."""

import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from select import select
from typing import Literal

from .client import Database

_FIELDS = b"SFATAL\0VFATAL\0CXX000\0Mthe pooler has failed\0\0"
_POOLER_ERROR = b"E" + struct.pack("!I", 4 + len(_FIELDS)) + _FIELDS


class Network(socketserver.ThreadingTCPServer):
    """Passes bytes on while `state` is "up". When it is "silent", it accepts and never answers.
    When it is "fatal", it answers as a pooler that has lost its server."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, db: Database) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.db = db
        self.port = self.server_address[1]
        self.dsn = f"postgresql://postgres@127.0.0.1:{self.port}/{db.name}"
        self.state: Literal["up", "silent", "fatal"] = "up"
        self.drops = 0

    def drop_connections(self) -> None:
        """As a NAT does: nothing passes on those that are open, and neither end is told."""
        self.drops += 1


class _Relay(socketserver.BaseRequestHandler):
    server: Network

    def handle(self) -> None:
        network, client = self.server, self.request
        drops = network.drops
        address = ("127.0.0.1", network.db.server.port)
        with suppress(OSError), socket.create_connection(address) as database:
            while True:
                [source, *_], _, _ = select([client, database], [], [])
                if not (data := source.recv(65536)):
                    return
                if network.state == "fatal":
                    return client.sendall(_POOLER_ERROR)
                if network.state == "up" and network.drops == drops:
                    (database if source is client else client).sendall(data)


@contextmanager
def network_to(db: Database) -> Iterator[Network]:
    with Network(db) as network:
        threading.Thread(target=network.serve_forever, args=[0.05]).start()
        try:
            yield network
        finally:
            network.shutdown()
