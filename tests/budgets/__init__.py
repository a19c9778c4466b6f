"""Reservations, debt, refunds, calendar quotas and pacing."""
