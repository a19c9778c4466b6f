"""Rules that 0.1.0 stored, and that are now refused or mean something else."""

import json
from pathlib import Path
from typing import Any

import pytest

from harness import Conn, Database, Installation, Server
from harness.releases import RELEASES, Release
from harness.rules import quota

REFUSED: dict[str, dict[str, Any]] = {
    "cases": {"policy": [quota(100), quota(2)], "storage": "logged"},
    "costs": {"policy": quota(100), "cost": [{"cost": 3}, {"cost": 5}]},
    "null": {"policy": {"algorithm": "token_bucket", "capacity": 7, "refill_rate": None, "per": 9}},
    "escape": {"policy": quota(5), "when": r'$.path like_regex "^/\d+$"'},
}
CHANGED: dict[str, dict[str, Any]] = {
    "absent": {"policy": quota(5), "when": '$.plan != "pro"'},
    "braces": {"policy": quota(5), "key": "user.id"},
}
UNCHANGED: dict[str, dict[str, Any]] = {
    "present": {"policy": quota(5), "when": '$.id != null && !($.plan == "pro")'},
}
COLUMNS = (
    'rule_set, "position", name, key, policy, cost, "when", counts, storage, block_for, mode, '
    "include, default_storage"
)


def check_acts_as_before(conn: Conn) -> None:
    for name in REFUSED:
        conn.define(name, conn.one("SELECT rl_export(%s)", name))
    remaining = {name: conn.consume(name, {"path": "/dd"})["remaining"] for name in REFUSED}
    assert remaining == {"cases": 99, "costs": 97, "null": 6, "escape": 4}
    assert conn.consume("escape", {"path": "/12"})["rules"] == []


def test_the_update_repairs_and_warns(scratch: Path) -> None:
    installation = Release(RELEASES / "0.1.0").install(scratch)
    with Server(installation=installation) as server:
        db = server.create_database()
        for name, fields in (REFUSED | CHANGED | UNCHANGED).items():
            db.connect().define(name, [{"name": name, "key": "global", **fields}])
        server.stop()
        installation.copy_extension_from(Installation.staged())
        conn, warnings = server.start().database(db.name).connect(), []
        conn.add_notice_handler(lambda it: warnings.append((it.severity, str(it.message_primary))))
        conn.execute("ALTER EXTENSION rate_limit UPDATE")
        named = [(severity, message.split('"')[3]) for severity, message in warnings]
        assert sorted(named) == [("WARNING", name) for name in sorted(REFUSED | CHANGED)]
        check_acts_as_before(conn)


@pytest.mark.parametrize("form", ["COPY", "INSERT"])
def test_a_dump_restores(db: Database, form: str) -> None:
    dump = "SET check_function_bodies = false;\n"
    for name, fields in REFUSED.items():
        cost = json.dumps(fields["cost"]) if "cost" in fields else None
        row = [name, "1", name, "global", json.dumps(fields["policy"]), cost, fields.get("when")]
        row += [None, fields.get("storage"), None, None, None]
        row += [None if "storage" in fields else "logged"]
        if form == "COPY":
            line = "\t".join(value.replace("\\", "\\\\") if value else r"\N" for value in row)
            dump += f"COPY rate_limit.rules ({COLUMNS}) FROM stdin;\n{line}\n\\.\n"
        else:
            values = ", ".join(f"'{value}'" if value else "NULL" for value in row)
            dump += f"INSERT INTO rate_limit.rules VALUES ({values});\n"
    db.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)
    check_acts_as_before(db.connect())
