-- Updates 0.2.0 to 0.3.0. The result must equal a fresh installation: tests/test_upgrades.py compares them.

\echo Use "ALTER EXTENSION rate_limit UPDATE" to load this file. \quit
