"""The ways in which a call ends without being allowed."""

from collections.abc import Mapping

from ._decision import Decision


class RateLimitError(Exception):
    """The database refused the call itself: an unknown rule set, a bad context, no grant."""

    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message, sqlstate)
        self.sqlstate = sqlstate

    def __str__(self) -> str:
        return str(self.args[0])


class ReservationClosed(Exception):
    """A settlement or cancellation came too late. `status` is `expired` or `repeat`."""

    def __init__(self, status: str) -> None:
        super().__init__(status)
        self.status = status

    def __str__(self) -> str:
        if self.status == "expired":
            return "the reservation has expired: its estimate stands, and any overrun is charged"
        return (
            "the reservation is closed, so this changed nothing: it was settled or cancelled,"
            " or it held slots and its block has ended"
        )


class Refusal(Exception):
    """An exception that the middleware turns into an HTTP response."""

    status: int
    headers: Mapping[str, str]
    body: Mapping[str, object]


class RateLimitExceeded(Refusal):
    """A rule denied the call."""

    status = 429

    def __init__(self, decision: Decision) -> None:
        super().__init__(decision)
        self.decision = decision
        self.headers = decision.headers
        self.body = {
            "message": str(self),
            "failed_rule": decision.failed_rule,
            "retry_after": decision.retry_after,
        }

    def __str__(self) -> str:
        return "rate limit exceeded"


class RateLimitUnavailable(Refusal):
    """The database is down, or did not answer in time."""

    status = 503

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.headers = {"Retry-After": "1"}
        self.body = {"message": "rate limiter unavailable"}


def timed_out(seconds: float) -> RateLimitUnavailable:
    return RateLimitUnavailable(f"no answer within {seconds} s")
