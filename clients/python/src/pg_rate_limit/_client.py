"""What a limiter or a store needs of the database, from any event loop or process."""

import json
import logging
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from psycopg.conninfo import conninfo_to_dict

from ._batcher import Answer, TaskBatcher, ThreadBatcher
from ._errors import RateLimitUnavailable
from ._pool import Pool
from ._protocol import Statements
from ._runtime import Runtime, Threads

logger = logging.getLogger("pg_rate_limit")

_LOG_INTERVAL = 1


@dataclass(frozen=True, slots=True)
class _Local:
    """What one event loop or process shares with no other."""

    runtime: Runtime
    pool: Pool
    batcher: TaskBatcher | ThreadBatcher


class Client:
    def __init__(
        self,
        runtime: type[Runtime],
        conninfo: str,
        *,
        timeout: float = 1,
        allow_when_unavailable: bool = False,
        schema: str | None = None,
        brief: bool = True,
        max_connections: int = 4,
    ) -> None:
        if not (timeout > 0 and max_connections > 0):
            raise ValueError("timeout and max_connections must be above zero")
        self.statements = Statements(schema, brief)
        self._runtime_type = runtime
        self._parameters = conninfo_to_dict(conninfo, client_encoding="UTF8")
        self._timeout = timeout
        self._allow_when_unavailable = allow_when_unavailable
        self._max_connections = max_connections
        self._locals: dict[Hashable, _Local] = {}
        self._logged_at = -math.inf

    @property
    def runtime(self) -> Runtime:
        return self._local().runtime

    async def submit(self, call: str) -> Answer:
        """Sends one call, in a batch with any others."""
        return await self._local().batcher.submit(call)

    async def fetch(
        self, statement: str, values: Sequence[str | None], transaction: object = None
    ) -> Any:
        """The JSON that a statement returns, on the application's connection if it gives one."""
        local = self._local()
        if transaction is not None:
            return json.loads(await local.runtime.fetch_in(transaction, statement, values))
        # Shielded, or each client that hung up would cost a connection.
        deadline = monotonic() + self._timeout
        return await local.runtime.shield(local.pool.fetch(statement, values, deadline))

    async def fetch_or(
        self,
        fallback: Any,
        statement: str,
        values: Sequence[str | None],
        transaction: object = None,
    ) -> Any:
        """Like `fetch`, but returns `fallback` in an outage that the application allows."""
        try:
            return await self.fetch(statement, values, transaction)
        except RateLimitUnavailable as error:
            self.tolerate(error)
            return fallback

    def tolerate(self, error: RateLimitUnavailable) -> None:
        """Raises the error again, unless the application allows outages."""
        if (now := monotonic()) - self._logged_at >= _LOG_INTERVAL:
            self._logged_at = now
            logger.error("rate limiter unavailable: %s", error)
        if not self._allow_when_unavailable:
            raise error

    async def close(self) -> None:
        await self._local().pool.close()

    def _local(self) -> _Local:
        key = self._runtime_type.current()
        # No lock, which a fork could copy while it is held. The loser of a race has opened nothing.
        return self._locals.get(key) or self._locals.setdefault(key, self._new_local())

    def _new_local(self) -> _Local:
        # psycopg closes a connection that is dropped, unless it is that of a parent process.
        for key, local in list(self._locals.items()):
            if local.runtime.has_ended():
                self._locals.pop(key, None)
        runtime = self._runtime_type(self._max_connections)
        pool = Pool(runtime, self._parameters, self._timeout, self._max_connections)
        batcher = ThreadBatcher if isinstance(runtime, Threads) else TaskBatcher
        return _Local(runtime, pool, batcher(runtime, pool, self.statements.batch))
