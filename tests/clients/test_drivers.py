"""The calls that docs/clients.md gives for drivers other than Node's, run as they are written."""

import asyncio
import textwrap
from pathlib import Path
from typing import Any

import asyncpg
import pytest
import sqlalchemy

from harness import ROOT, Database, run
from harness.examples import environment
from harness.python_apps import code_block


def example(first_line: str) -> str:
    return code_block(ROOT / "docs/clients.md", first_line)


@pytest.fixture
def names(db: Database) -> dict[str, Any]:
    rule = {"name": "user", "key": "{user}", "policy": {"algorithm": "quota", "limit": 3}}
    db.connect().define("api", [rule])
    return {"context": {"user": 7}, "cost": 0.1}


def test_psycopg(db: Database, names: dict[str, Any]) -> None:
    names["conn"] = db.connect()
    exec(example("# psycopg"), names)
    assert names["decision"]["remaining"] == 2.9


def test_asyncpg(db: Database, names: dict[str, Any]) -> None:
    body = textwrap.indent(example("# asyncpg") + "return decision", " ")
    exec(f"async def call(conn):\n{body}", names)

    async def main() -> Any:
        conn = await asyncpg.connect(db.dsn)
        try:
            return await names["call"](conn)
        finally:
            await conn.close()

    assert asyncio.run(main())["remaining"] == 2.9


def test_sqlalchemy(db: Database, names: dict[str, Any]) -> None:
    url = db.dsn.replace("postgresql:", "postgresql+psycopg:")
    names["engine"] = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    exec(example("# SQLAlchemy"), names)
    assert (
        names["decision"]["remaining"] == db.connect().peek("api", {"user": 7})["remaining"] == 2.9
    )


GO = """package main

import ("database/sql"; "encoding/json"; "fmt"; _ "github.com/lib/pq")

func call(db *sql.DB, context map[string]any, cost float64) (bool, error) {
%s
}

func main() {
    db, _ := sql.Open("postgres", "sslmode=disable")
    for range [3]int{} {
        allowed, err := call(db, map[string]any{"user": "o'neil"}, 1.1)
        if err != nil { panic(err) }
        fmt.Println(allowed)
    }
}"""

# Rails turns the query cache on for each request.
RUBY = """require "active_record"
require "active_support/json"
ActiveRecord::Base.establish_connection(adapter: "postgresql")
context, cost = {user: "o'neil"}, 1.1
ActiveRecord::Base.connection.cache do
  3.times do
    %s
    puts allowed
  end
end"""

JAVA = """import java.sql.*;

class Call {
    static boolean call(Connection connection, String context, double cost) throws SQLException {
        %s
    }

    public static void main(String[] arguments) throws SQLException {
        var connection = DriverManager.getConnection(arguments[0], "postgres", "");
        for (int n = 0; n < 3; n++) {
            System.out.println(call(connection, "{\\"user\\": \\"o'neil\\"}", 1.1));
        }
    }
}"""


def assert_two_of_three_calls_pass(db: Database, command: list[str], **variables: str) -> None:
    assert run(command, env=environment(db) | variables).split() == ["true", "true", "false"]
    assert db.connect().peek("api", {"user": "o'neil"})["remaining"] == 0.8


@pytest.mark.usefixtures("names")
def test_go(db: Database, tmp_path: Path) -> None:
    (source := tmp_path / "call.go").write_text(GO % example("// Go"))
    debian = {"GO111MODULE": "off", "GOPATH": "/usr/share/gocode"}
    assert_two_of_three_calls_pass(db, ["go", "run", str(source)], **debian)


@pytest.mark.usefixtures("names")
def test_rails(db: Database) -> None:
    assert_two_of_three_calls_pass(db, ["ruby", "-e", RUBY % example("# Ruby on Rails")])


@pytest.mark.usefixtures("names")
def test_jdbc(db: Database, tmp_path: Path) -> None:
    (source := tmp_path / "Call.java").write_text(JAVA % example("// JDBC"))
    url = f"jdbc:postgresql://127.0.0.1:{db.server.port}/{db.name}"
    java = ["java", "-XX:TieredStopAtLevel=1", "--class-path=/usr/share/java/postgresql.jar"]
    assert_two_of_three_calls_pass(db, [*java, str(source), url])
