"""Throwaway PostgreSQL servers with the staged extension, for the tests and the benchmark."""

from .checks import eventually, in_parallel, raises
from .client import FROZEN, T0, Conn, Database
from .installation import (
    MAJOR,
    OLDEST_MAJOR,
    ROOT,
    UNPRIVILEGED,
    Installation,
    free_port,
    run,
    scratch_directory,
)
from .server import NewServer, Server

__all__ = [
    "FROZEN",
    "MAJOR",
    "OLDEST_MAJOR",
    "ROOT",
    "T0",
    "UNPRIVILEGED",
    "Conn",
    "Database",
    "Installation",
    "NewServer",
    "Server",
    "eventually",
    "free_port",
    "in_parallel",
    "raises",
    "run",
    "scratch_directory",
]
