"""Records the staged build in tests/data/releases/<version>, for every later version to open.

Usage: scripts/python scripts/freeze_release.py
Run it as the last step of a release, and never again for a version that has been published.
"""

import gzip
import json
import re

from harness import Server
from harness.releases import RELEASES, Release
from harness.specimen import USER, populate, populate_accounts, populate_terms


def main() -> None:
    with Server() as server:
        database = server.create_database()
        conn = database.connect()
        version = conn.one("SELECT extversion FROM pg_extension WHERE extname = 'rate_limit'")
        release = Release(RELEASES / version)
        release.path.mkdir(parents=True, exist_ok=True)

        script = server.installation.directory("sharedir") / "extension" / release.script_name
        release.script.write_bytes(gzip.compress(script.read_bytes(), mtime=0))

        questions = populate(conn) + populate_terms(conn) + populate_accounts(conn)
        # A clean restart writes what no transaction carried, such as the block.
        server.restart()
        # While the worker cannot fold it, a charge stays in the journal, and so in the dump.
        holder, conn = database.connect(), database.connect()
        holder.execute("BEGIN; LOCK rate_limit.logged_counters IN SHARE MODE")
        conn.at(2000)
        conn.execute(f"SELECT rl_consume('for_ever', {USER})")
        # Older versions of psql do not know the \restrict lines.
        dump = re.sub(r"(?m)^(\\(un)?restrict .*|--.*)?\n", "", database.run("pg_dump"))
        release.dump.write_text(dump)

        holder.close()
        with release.answers.open("w") as answers:
            for seconds, query in questions:
                conn.at(seconds)
                print(
                    json.dumps({"at": seconds, "query": query, "answer": conn.one(query)}),
                    file=answers,
                )
    print(f"wrote {release.path}")


if __name__ == "__main__":
    main()
