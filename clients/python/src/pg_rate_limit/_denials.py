"""Recent denials, so that a client that keeps trying does not reach the database each time."""

from ._decision import Decision

_MAX_SECONDS = 1
#: The most characters of calls to keep. Past it, all are forgotten, which only costs round trips.
_MAX_SIZE = 1_000_000


class Denials:
    def __init__(self) -> None:
        self._by_call: dict[str, tuple[Decision, float]] = {}
        self._size = 0

    def get(self, call: str, now: float) -> Decision | None:
        denial = self._by_call.get(call)
        return denial[0] if denial and now < denial[1] else None

    def add(self, call: str, decision: Decision, called_at: float) -> None:
        """Counting from when the call was made, a denial is never kept past its `retry_after`."""
        if self._size > _MAX_SIZE:
            self.clear()
        if call not in self._by_call:
            self._size += len(call)
        wait = _MAX_SECONDS if decision.retry_after is None else decision.retry_after
        self._by_call[call] = (decision, called_at + min(wait, _MAX_SECONDS))

    def clear(self) -> None:
        self._by_call.clear()
        self._size = 0
