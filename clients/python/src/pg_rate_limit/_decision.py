"""What the extension answers, under the names that it uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Decision:
    """True if the call is allowed. Instants are ISO 8601 text, and None means never."""

    allowed: bool
    failed_rule: str | None = None
    reason: str | None = None
    limit: float | None = None
    remaining: float | None = None
    reset_at: str | None = None
    available_at: str | None = None
    #: In seconds.
    retry_after: float | None = 0
    #: Filled if the limiter is not `brief`.
    rules: Sequence[Mapping[str, Any]] = ()
    #: Filled if the call asked for them.
    headers: Mapping[str, str] = field(default_factory=dict)
    #: The database gave no answer, and the application has chosen to allow such calls.
    unavailable: bool = False
    #: `charge` was given an `id` that had been charged before, so nothing was now.
    repeat: bool = False

    def __bool__(self) -> bool:
        return self.allowed
