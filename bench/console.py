"""The console over HTTP: /check against a static file, and the page beside a large rule set."""

import re
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from harness import ROOT, Conn, eventually
from support.console import console_on

from .postgres import Step, new_database
from .sample import Sample, WrongWorkloadError

CLIENTS = 64
SCRIPT = ROOT / "bench/console.lua"
HIGH = 1_000_000_000


def _define(conn: Conn) -> None:
    """The set `api` of scripts/lib/demo.sql. Over HTTP, the user and the plan are headers."""
    fixed = {"algorithm": "fixed_window", "limit": HIGH}
    sliding = {"algorithm": "sliding_window", "limit": HIGH, "window": "1 minute"}
    user = "acc:{headers.x-user}"
    public = [
        {"name": "global", "key": "global", "policy": {**fixed, "window": 1}},
        {"name": "ip", "key": "ip:{ip|ip}", "policy": {**fixed, "window": "5s"}},
    ]
    plans = [{"when": '$.headers."x-plan" == "pro"', **sliding}, sliding]
    costs = [{"when": '$.path like_regex "export"', "cost": 10}, {"cost": 1}]
    # As in the other loads on this set, it refills in five minutes, and so stays unlogged.
    bucket = {"algorithm": "token_bucket", "capacity": HIGH, "per": 300}
    own = [
        {"name": "plan", "key": user, "policy": plans},
        {"name": "costly", "key": user, "cost": costs, "policy": bucket},
    ]
    conn.define("public", public)
    conn.define("api", [{"include": "public"}, *own])


def _define_constant(conn: Conn) -> None:
    """For the ceiling: the calls are parsed, and each gets a constant answer of the usual size."""
    _define(conn)
    context = {"ip": "10.0.0.1", "path": "/", "headers": {"x-user": "1", "x-plan": "pro"}}
    calls = [{"rule_set": "api", "context": context, "headers": True}]
    answer = conn.one("SELECT rl_batch_text(%s, true)", calls)[1:-1]
    conn.execute(f"""
        CREATE OR REPLACE FUNCTION rl_batch_text(calls jsonb, brief boolean DEFAULT false)
        RETURNS text
        RETURN '[{answer}' || repeat(',{answer}', jsonb_array_length(calls) - 1) || ']'""")


@dataclass(frozen=True)
class Wrk:
    label: str
    path: str
    #: A query that is true afterwards if the requests were what the load says.
    check: str
    set_up: Step = _define

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        with (
            new_database(self.set_up, self.check) as (db, _),
            console_on(db.dsn, "--trusted-proxies=1") as console,
        ):
            _run(console.url + self.path, 1)  # Opens the connections and makes the counters.
            yield _run(console.url + self.path, seconds)


def _run(url: str, seconds: int) -> Sample:
    command = ["wrk", "-t1", f"-c{CLIENTS}", f"-d{seconds}s", "-s", str(SCRIPT), url]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (figures,) = re.findall(r"^figures: (.*)$", output, re.MULTILINE)
    per_second, p50_ms, p99_ms, failed = map(float, figures.split())
    if failed:
        raise WrongWorkloadError(f"{failed:.0f} requests to {url} failed or were denied")
    return Sample(CLIENTS, per_second, p50_ms, p99_ms)


@dataclass(frozen=True)
class Page:
    """Refreshes a second of the dashboard of a set with 100 users, one after another."""

    label: str
    #: Live keys in another rule set.
    others: int

    def measure(self, client_counts: Sequence[int], seconds: int) -> Iterator[Sample]:
        with new_database(self._set_up, "SELECT true") as (db, _), console_on(db.dsn) as console:
            start, refreshes = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < seconds:
                lists = ("overview", "keys", "overrides")
                replies = [console.request(f"/api/{name}?rule_set=shown") for name in lists]
                replies.append(console.post("events", {"rule_set": "shown"}))
                if any(reply.status != 200 for reply in replies) or not replies[1].json["keys"]:
                    raise WrongWorkloadError("the page got an error, or no keys")
                refreshes += 1
            yield Sample(clients=1, per_second=refreshes / elapsed)

    def _set_up(self, conn: Conn) -> None:
        policy = {"algorithm": "sliding_window_counter", "limit": 10, "window": "5 min"}
        fill = (
            "SELECT count(rl_allow(%s, jsonb_build_object('id', n))) FROM generate_series(1, %s) n"
        )
        for name, keys in [("shown", 100), ("other", self.others)]:
            conn.define(
                name, [{"name": "user", "key": "{id}", "policy": policy, "counts": "attempts"}]
            )
            conn.one(fill, name, keys)
        eventually(lambda: conn.one("SELECT unsaved = 0 FROM rate_limit.health"), timeout=120)


check = Wrk(
    "/check, four rules",
    "/check/api",
    "SELECT count(*) = 4 FROM rate_limit.stats WHERE allowed > 0 AND denied = 0",
)
check_ceiling = Wrk(
    "ceiling of /check",
    "/check/api",
    "SELECT sum(allowed) = 1 FROM rate_limit.calls",
    _define_constant,
)
icon = Wrk("The console's icon", "/icon.svg", "SELECT sum(allowed) = 0 FROM rate_limit.stats")
page = Page("The page", 0)
page_beside_a_million = Page("The page, with 1,000,000 keys in another set", 1_000_000)
