"""Rules that earlier versions stored, and that are now refused or mean something else."""

import json
from pathlib import Path
from typing import Any

import pytest

from harness import Conn, Database, Installation, Server, raises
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


def test_rules_past_a_limit_are_kept_until_they_are_corrected(scratch: Path) -> None:
    rule = {"name": "n", "key": "k", "policy": quota(5)}
    too_large: dict[str, list[Any]] = {
        "key": [{**rule, "key": "{" + ".".join("a" * 200_000) + "}"}],
        "path": [{**rule, "when": f'$.a == "{"x" * 300_000}"'}],
        "row": [{**rule, "description": "x" * 34_000_000}],
        "rows": [{**rule, "name": f"n{n}", "description": "x" * 800_000} for n in range(4)],
        "values": [{**rule, "cost": [{"when": "true", "cost": 1}] * 34_000}],
    }
    long_name = "x" * 2000
    installation = Release(RELEASES / "0.2.0").install(scratch)
    with Server(installation=installation) as server:
        db = server.create_database()
        for name, rules in {**too_large, long_name: [{**rule, "name": long_name}]}.items():
            db.connect().define(name, rules)
        dump = db.run("pg_dump")
        server.stop()
        installation.copy_extension_from(Installation.staged())
        updated, warnings = server.start().database(db.name).connect(), []
        updated.add_notice_handler(lambda it: warnings.append(str(it.message_primary)))
        updated.execute("ALTER EXTENSION rate_limit UPDATE")
        assert [warning.split('"')[1] for warning in warnings] == sorted(too_large)
        restored = server.create_database(extension=False)
        restored.run("psql", "--no-psqlrc", "--set=ON_ERROR_STOP=1", stdin=dump)

        for conn in (updated, restored.connect()):
            assert conn.consume(long_name)["remaining"] == 4
            for name in too_large:
                with raises("54000"):
                    conn.consume(name)
            assert conn.one("SELECT rl_export('key')") == too_large["key"]
            conn.execute("UPDATE rate_limit.rules SET key = 'k' WHERE rule_set = 'key'")
            conn.execute("UPDATE rate_limit.rules SET description = NULL WHERE rule_set = 'row'")
            for name in ("n3", "n2"):
                conn.one("DELETE FROM rate_limit.rules WHERE name = %s", name)
            conn.define("values", [rule])
            conn.one("SELECT rl_drop('path')")
            for name in ("key", "row", "rows", "values"):
                assert conn.consume(name)["remaining"] == 4
