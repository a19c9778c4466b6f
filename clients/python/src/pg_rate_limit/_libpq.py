"""Connecting, asking and cancelling, each of which raises `TimeoutError` at its deadline.

This uses psycopg's `pq` module, since its blocking connections cannot give up on a silent server.
"""

from collections.abc import Sequence
from contextlib import suppress
from selectors import EVENT_READ, EVENT_WRITE
from time import monotonic

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo
from psycopg.pq import DiagnosticField, ExecStatus, PollingStatus
from psycopg.pq.abc import PGconn, PGresult

from ._errors import RateLimitError
from ._runtime import Parameters, Runtime

#: Connection trouble, lack of resources, shutdown or cancellation, I/O errors, lock time-outs.
_OUTAGE = ("08", "53", "57", "58", "55P03")
#: No such function, or no such schema.
_NOT_INSTALLED = ("42883", "3F000")
_HOW_TO_INSTALL = "Create or update the extension rate_limit, or name its schema in `schema`."
_EVENTS: dict[int, int] = {PollingStatus.READING: EVENT_READ, PollingStatus.WRITING: EVENT_WRITE}


async def connect(runtime: Runtime, parameters: Parameters, deadline: float) -> PGconn:
    """Tries the addresses in order. One that is silent for its share of the time is not given up,
    as it may only be slow, but the next is tried beside it."""
    untried = await runtime.resolve(parameters, deadline)
    share = (deadline - monotonic()) / len(untried)
    next_turn = monotonic()
    awaited: dict[PGconn, int] = {}
    failures: list[str] = []

    def fail(connection: PGconn) -> None:
        failures.append(connection.get_error_message())
        del awaited[connection]
        connection.finish()

    try:
        while untried or awaited:
            if monotonic() >= deadline:
                raise TimeoutError
            if untried and (not awaited or monotonic() >= next_turn):
                connection = pq.PGconn.connect_start(make_conninfo(**untried.pop(0)).encode())
                awaited[connection] = EVENT_WRITE
                next_turn = min(monotonic() + share, deadline)
                if connection.status == pq.ConnStatus.BAD:
                    fail(connection)
                    continue

            sockets = {connection.socket: event for connection, event in awaited.items()}
            ready = await runtime.wait(sockets, next_turn if untried else deadline)
            for connection in [it for it in awaited if it.socket in ready]:
                status = connection.connect_poll()
                if status == PollingStatus.OK:
                    del awaited[connection]
                    connection.nonblocking = 1
                    return connection
                if status in _EVENTS:
                    awaited[connection] = _EVENTS[status]
                else:
                    fail(connection)
        raise psycopg.OperationalError("\n".join(failures))
    finally:
        for connection in awaited:
            connection.finish()


async def execute(
    runtime: Runtime,
    connection: PGconn,
    statement: bytes,
    values: Sequence[bytes | None],
    deadline: float,
) -> PGresult:
    """The statement is never prepared, so it needs nothing of a pooler.

    An outage raises `psycopg.OperationalError`. `RateLimitError` leaves the connection good.
    """
    connection.send_query_params(statement, values)
    while connection.flush():
        await _ready(runtime, connection.socket, EVENT_READ | EVENT_WRITE, deadline)
        connection.consume_input()

    results: list[PGresult] = []
    while True:
        while connection.is_busy():
            await _ready(runtime, connection.socket, EVENT_READ, deadline)
            connection.consume_input()
        if (result := connection.get_result()) is None:
            break
        if result.status == ExecStatus.FATAL_ERROR and _is_outage(result):
            raise psycopg.OperationalError(result.get_error_message())
        results.append(result)

    # An error of the commit comes after the rows.
    last = results[-1]
    if last.status == ExecStatus.FATAL_ERROR:
        message = _field(last, DiagnosticField.MESSAGE_PRIMARY)
        sqlstate = _field(last, DiagnosticField.SQLSTATE)
        remedy = f". {_HOW_TO_INSTALL}" if sqlstate in _NOT_INSTALLED else ""
        raise RateLimitError(message + remedy, sqlstate)
    return last


async def abandon(runtime: Runtime, connection: PGconn, deadline: float) -> None:
    """A waiting backend does not notice that its client has left, so it is cancelled first.

    Not so before libpq 17, whose only way to cancel can block every thread of the process.
    """
    try:
        if psycopg.capabilities.has_cancel_safe():
            with suppress(psycopg.OperationalError, TimeoutError):
                await _cancel(runtime, connection, deadline)
    finally:
        connection.finish()


async def _cancel(runtime: Runtime, connection: PGconn, deadline: float) -> None:
    request = connection.cancel_conn()
    try:
        request.start()
        status: int = PollingStatus.WRITING
        while status in _EVENTS:
            await _ready(runtime, request.socket, _EVENTS[status], deadline)
            status = request.poll()
    finally:
        request.finish()


async def _ready(runtime: Runtime, socket: int, events: int, deadline: float) -> None:
    if not await runtime.wait({socket: events}, deadline):
        raise TimeoutError


def _is_outage(error: PGresult) -> bool:
    """An error that ends the connection is one whatever its code: Supavisor's is XX000."""
    sqlstate = _field(error, DiagnosticField.SQLSTATE)
    severity = _field(error, DiagnosticField.SEVERITY_NONLOCALIZED)
    severity = severity or _field(error, DiagnosticField.SEVERITY)
    return not sqlstate or sqlstate.startswith(_OUTAGE) or severity in ("FATAL", "PANIC")


def _field(error: PGresult, name: DiagnosticField) -> str:
    return (error.error_field(name) or b"").decode(errors="replace")
