"""Client and middleware for the rate_limit extension of PostgreSQL."""

from ._async import AsyncRateLimiter
from ._decision import Decision
from ._errors import RateLimitError, RateLimitExceeded, RateLimitUnavailable, ReservationClosed
from ._protocol import STORES_SQL
from ._reservation import AsyncReservation
from ._sync import RateLimiter, Reservation

__all__ = [
    "STORES_SQL",
    "AsyncRateLimiter",
    "AsyncReservation",
    "Decision",
    "RateLimitError",
    "RateLimitExceeded",
    "RateLimitUnavailable",
    "RateLimiter",
    "Reservation",
    "ReservationClosed",
]
