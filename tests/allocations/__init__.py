"""Allocations: limits on what a customer has."""
