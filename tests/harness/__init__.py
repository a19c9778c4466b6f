"""Throwaway PostgreSQL servers with the staged extension, for the tests and the benchmark."""

from .checks import eventually, in_parallel, raises
from .client import T0, Conn, Database
from .installation import MAJOR, ROOT, UNPRIVILEGED, free_port, scratch_directory
from .server import NewServer, Server

__all__ = [
    "MAJOR",
    "ROOT",
    "T0",
    "UNPRIVILEGED",
    "Conn",
    "Database",
    "NewServer",
    "Server",
    "eventually",
    "free_port",
    "in_parallel",
    "raises",
    "scratch_directory",
]
