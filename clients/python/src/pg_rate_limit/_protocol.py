"""The statements, and the JSON that goes into and comes out of them."""

import dataclasses
import json
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv6Address
from types import SimpleNamespace
from typing import Any
from uuid import UUID

from psycopg.sql import Identifier

from ._decision import Decision
from ._errors import RateLimitError

Amount = int | float | Decimal | str

#: The answer in an outage that the application allows.
UNAVAILABLE = {"allowed": True, "unavailable": True}

#: Defines the one rule set that serves the stores for other limiters.
STORES_SQL = """SELECT rl_define('stores', '[
  {"name": "fixed", "key": "{key}", "when": "exists($.fixed)", "counts": "attempts",
   "policy": {"algorithm": "fixed_window", "start": "first_call", "limit": "$.fixed", "window": "$.window"}},
  {"name": "moving", "key": "{key}", "when": "exists($.moving)", "counts": "attempts",
   "policy": {"algorithm": "sliding_window", "limit": "$.moving", "window": "$.window"}},
  {"name": "block", "key": "{key}", "when": "exists($.block)", "counts": "attempts",
   "policy": {"algorithm": "unlimited"}}]');"""  # noqa: E501

_DECISION_FIELDS = frozenset(field.name for field in dataclasses.fields(Decision))


class Statements:
    """Each returns JSON as text, which no loader of the application's touches."""

    def __init__(self, schema: str | None, brief: bool) -> None:
        prefix = "" if schema is None else Identifier(schema).as_string() + "."

        def with_headers(call: str) -> str:
            return (
                f"SELECT jsonb_set(decision, '{{headers}}', {prefix}rl_headers(decision))::text"
                f" FROM {prefix}{call} AS decision"
            )

        self.batch = f"SELECT {prefix}rl_batch_text($1, {bool(brief)})"
        self.peek = with_headers("rl_peek($1, $2, $3)")
        self.charge = with_headers("rl_charge($1, $2, $3, $4, $5)")
        self.reserve = with_headers("rl_reserve($1, $2, $3, $4, $5)")
        self.settle = f"SELECT {prefix}rl_settle($1, $2, $3)::text"
        self.cancel = f"SELECT {prefix}rl_cancel($1)::text"
        self.extend = f"SELECT {prefix}rl_extend($1, $2)::text"
        self.reset = f"SELECT {prefix}rl_reset($1, $2, $3)::text"
        self.usage = f"SELECT coalesce(json_agg(u), '[]')::text FROM {prefix}rl_usage($1, $2) AS u"
        self.refund = f"SELECT 'null' FROM {prefix}rl_refund($1, $2, $3)"
        self.clear = f"SELECT 'null' FROM {prefix}rl_clear($1)"


def _plain(value: Any) -> object:
    match value:
        case UUID() | IPv4Address() | IPv6Address():
            return str(value)
        case Decimal():
            # A number, so that conditions can compare it, unless a float would lose digits.
            return float(value) if Decimal(repr(float(value))) == value else str(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case Enum():
            return value.value
        case Mapping():
            return dict(value)
        case SimpleNamespace():
            return vars(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"a context cannot hold a {type(value).__name__}")


_encode = json.JSONEncoder(default=_plain, allow_nan=False, separators=(",", ":")).encode


def encode_context(context: object) -> str:
    return _encode({} if context is None else context)


def encode_seconds(seconds: float) -> str:
    return f"{seconds:f} seconds"


def encode_instant(at: datetime | None) -> str | None:
    if at is None:
        return None
    if at.utcoffset() is None:
        raise ValueError("at needs a time zone, as in datetime.now(UTC)")
    return at.isoformat()


def encode_call(rule_set: str, context: object, cost: Amount, headers: bool, book: bool) -> str:
    call = {"rule_set": rule_set, "context": {} if context is None else context, "book": book}
    if cost != 1:
        call["cost"] = cost
    if headers:
        call["headers"] = True
    return _encode(call)


def encode_batch(calls: list[str]) -> str:
    """Each call goes as a string of ASCII, which the server parses by itself. So one that it cannot
    read, such as one with a NUL, fails alone."""
    return f"[{','.join(map(_encode, calls))}]"


def to_decision(answer: dict[str, Any]) -> Decision:
    if "error" in answer:
        raise RateLimitError(answer["error"], answer["code"])
    if not _DECISION_FIELDS.issuperset(answer):
        answer = {name: value for name, value in answer.items() if name in _DECISION_FIELDS}
    return Decision(**answer)
