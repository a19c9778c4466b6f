"""One side of a load: what its clients send, and the servers that they send it to."""

import hashlib
import json
import os
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Literal

from harness import ROOT, Database, eventually, free_port
from harness.hosted import link, provide, start_limiter, start_service

from .builds import Build
from .distant_standby import distant_standby
from .turns import Player

SETTINGS = {"fsync": "on", "shared_buffers": "512MB", "max_wal_size": "4GB"}
#: scripts/setup installs Redis 8.8 here. It is the first to have INCREX.
REDIS_PROGRAMS = f"{os.environ['RATE_LIMIT_CACHE']}/redis/bin"
BASELINES = ROOT / "bench/baselines"
#: How many different batches a side picks from.
BATCHES = 4000


@dataclass(frozen=True)
class Command:
    """A Redis command, in which {} stands for the key."""

    words: str
    reply_lines: int

    @classmethod
    def script(cls, name: str, arguments: str, reply_lines: int) -> "Command":
        digest = hashlib.sha1((BASELINES / name).read_bytes()).hexdigest()
        return cls(f"EVALSHA {digest} 1 {{}} {arguments}", reply_lines)

    def encode(self, key: int) -> str:
        words = self.words.format(key).split()
        return f"*{len(words)}\r\n" + "".join(f"${len(word)}\r\n{word}\r\n" for word in words)


@dataclass(frozen=True)
class Native:
    """Each request is the Redis command, if any, and then the statement, if any."""

    #: $1 is the key's context, or a batch's calls. $2 is the key.
    sql: str = ""
    redis: Command | None = None
    context: Callable[[int], object] = lambda key: {"id": key}
    #: Above 1, a request has so many calls: as a batch in $1, or as a pipeline.
    depth: int = 1

    def command(self, build: Build, clients: int, keys: int, dsn: str, port: int) -> list[str]:
        pick = random.Random(0)
        groups = [[key] for key in range(keys)]
        if self.depth > 1:
            groups = [pick.choices(range(keys), k=self.depth) for _ in range(BATCHES)]
        requests = build.scratch / f"requests-{port}"
        requests.write_bytes(b"".join(map(self._request, groups)))
        lines = self.redis.reply_lines * self.depth if self.redis else 0
        return [build.native_driver, *map(str, (clients, requests, dsn, self.sql, port, lines))]

    def _request(self, keys: list[int]) -> bytes:
        commands = "".join(map(self.redis.encode, keys)) if self.redis else ""
        calls = [{"rule_set": "bench", "context": self.context(key)} for key in keys]
        argument = json.dumps(
            calls if self.depth > 1 else calls[0]["context"], separators=(",", ":")
        )
        return f"{commands}\0{argument}\0{keys[0]}\0".encode()


@dataclass(frozen=True)
class Package:
    """One of the limiters of drivers/node.mjs or drivers/python.py."""

    language: Literal["node", "python"]
    limiter: str

    def command(self, build: Build, clients: int, keys: int, dsn: str, port: int) -> list[str]:
        arguments = [self.limiter, str(clients), str(keys), dsn, f"redis://127.0.0.1:{port}"]
        if self.language == "node":
            return ["node", build.node_driver, *arguments]
        python = ["env", f"PYTHONPATH={build.clients}/python/src", sys.executable]
        return [*python, str(ROOT / "bench/drivers/python.py"), *arguments]


@dataclass(frozen=True)
class Side:
    label: str
    driver: Native | Package
    #: SQL, in which $keys stands for the load's number of keys.
    set_up: str = ""
    #: SQL that runs before each turn.
    before_turn: str = ""
    #: A query that is true afterwards if the calls were answered as the load says.
    check: str = "SELECT true"
    uses_redis: bool = False
    #: SQL for a second server. If there is any, that one has the extension and answers `check`, and
    #: the first has the relay.
    limiter_set_up: str = ""


@dataclass(frozen=True)
class Load:
    title: str
    ours: Side
    peer: Side
    #: Connections, or calls in flight.
    clients: int = 4
    keys: int = 10_000
    #: How many calls each request makes.
    calls: int = 1
    #: Whether commits wait for a synchronous standby that is 20 ms away.
    standby: bool = False

    @contextmanager
    def start(self, side: Side, build: Build) -> Iterator[Player]:
        """On new servers, so that no side inherits another's dirty pages or counters."""
        with ExitStack() as stack:
            db, limiter = stack.enter_context(_databases(side, build))
            port = stack.enter_context(redis_server())
            conn = db.connect()
            conn.execute(side.set_up.replace("$keys", str(self.keys)))
            conn.execute("VACUUM ANALYZE")
            if self.standby:
                stack.enter_context(distant_standby(db.server))
            command = side.driver.command(build, self.clients, self.keys, db.dsn, port)
            servers = {db.server, limiter.server}
            with Player(command, servers, lambda: conn.execute(side.before_turn)) as player:
                yield player
            if not limiter.connect().one(side.check):
                raise RuntimeError(f"after {self.title!r}, this does not hold: {side.check}")


@contextmanager
def _databases(side: Side, build: Build) -> Iterator[tuple[Database, Database]]:
    """The one that the clients use, and the one that has the extension."""
    with start_limiter(SETTINGS, installation=build.installation) as server:
        limiter = server.database("postgres")
        limiter.connect().execute(f"CREATE EXTENSION rate_limit; {side.limiter_set_up}")
        if not side.limiter_set_up:
            yield limiter, limiter
            return
        with start_service(SETTINGS, installation=build.installation) as service:
            yield link(provide(service), limiter), limiter


@contextmanager
def redis_server() -> Iterator[int]:
    """Yields the port of a new server that saves nothing, and knows the baselines' scripts."""
    port = str(free_port())
    server = [f"{REDIS_PROGRAMS}/redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]
    client = [f"{REDIS_PROGRAMS}/redis-cli", "-h", "127.0.0.1", "-p", port]
    with subprocess.Popen(server, cwd=REDIS_PROGRAMS, stdout=subprocess.DEVNULL) as process:
        try:
            eventually(lambda: subprocess.run([*client, "PING"], capture_output=True).stdout)
            for script in BASELINES.glob("*.lua"):
                subprocess.check_output([*client, "SCRIPT", "LOAD", script.read_text()])
            yield int(port)
        finally:
            process.terminate()
