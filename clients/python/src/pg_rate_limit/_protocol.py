"""The statements, and the JSON that goes into and comes out of them."""

import dataclasses
import json
from collections.abc import Mapping
from datetime import date, time, timedelta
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

_DECISION_FIELDS = frozenset(field.name for field in dataclasses.fields(Decision))


class Statements:
    """Each returns JSON as text, which no loader of the application's touches."""

    def __init__(self, schema: str | None, brief: bool) -> None:
        prefix = "" if schema is None else Identifier(schema).as_string() + "."
        self.batch = f"SELECT {prefix}rl_batch_text($1, {bool(brief)})"
        self.reserve = (
            f"SELECT jsonb_set(decision, '{{headers}}', {prefix}rl_headers(decision))::text"
            f" FROM {prefix}rl_reserve($1, $2, $3, $4, $5) AS decision"
        )
        self.settle = f"SELECT {prefix}rl_settle($1, $2, $3)::text"
        self.cancel = f"SELECT {prefix}rl_cancel($1)::text"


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


def encode_call(rule_set: str, context: object, cost: Amount, headers: bool, book: bool) -> str:
    """One element of a batch.

    Defaults are left out, and the rest are in jsonb's order, which spares Postgres the sorting.
    """
    call: dict[str, object] = {} if book else {"book": False}
    if cost != 1:
        call["cost"] = cost
    call["context"] = {} if context is None else context
    if headers:
        call["headers"] = True
    call["rule_set"] = rule_set
    return _encode(call)


def to_decision(answer: dict[str, Any]) -> Decision:
    if "error" in answer:
        raise RateLimitError(answer["error"], answer["code"])
    if not _DECISION_FIELDS.issuperset(answer):
        answer = {name: value for name, value in answer.items() if name in _DECISION_FIELDS}
    return Decision(**answer)
