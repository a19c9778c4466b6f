"""examples/llm_gateway, over HTTP against its fake provider."""

import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from decimal import Decimal
from typing import Any

import pytest

from harness import Conn, Database, in_parallel
from harness.examples import environment, load, serving
from harness.http import Reply, fetch


@pytest.fixture
def accounts(empty_db: Database) -> Conn:
    """One account, with 5 dollars a month from the 31st in Tokyo."""
    load(empty_db, "llm_gateway/schema.sql")
    empty_db.freeze()
    conn = empty_db.connect()
    conn.execute("""
        INSERT INTO accounts (api_key_sha256, monthly_dollars, time_zone, subscribed_at)
        VALUES (sha256('key'), 5, 'Asia/Tokyo', '2039-10-31 00:00+09')""")
    return conn


def gateway(db: Database, provider: str) -> AbstractContextManager[str]:
    command = [sys.executable, "llm_gateway/gateway.py", provider, "--port=0"]
    return serving(command, environment(db))


@pytest.fixture
def url(empty_db: Database, accounts: Conn) -> Iterator[str]:
    command = [sys.executable, "llm_gateway/fake_provider.py", "--port=0"]
    with serving(command, environment(empty_db)) as provider, gateway(empty_db, provider) as url:
        yield url


def chat(url: str, words: int = 5, key: str = "key", **fields: Any) -> Reply:
    """The fake provider reports twice `words` tokens."""
    messages = [{"role": "user", "content": "a " * words}]
    body = {"model": "small", "messages": messages, "max_tokens": words} | fields
    return fetch(url, "POST", "/v1/chat/completions", body, {"Authorization": f"Bearer {key}"})


def spent(admin: Conn) -> dict[str, Decimal]:
    return dict(admin.rows("SELECT rule, used FROM rate_limit.usage WHERE used > 0"))


def test_account_pays_for_what_it_used_by_model(accounts: Conn, url: str) -> None:
    answer = chat(url, max_tokens=4000)
    assert (answer.status, answer.json["choices"][0]["message"]["content"]) == (200, "a a a a a")
    assert chat(url, model="large").status == 200
    assert spent(accounts) == {"requests": 2, "tokens": 20, "dollars": Decimal("0.00023")}


def test_cache_writes_and_reads_have_their_own_prices(accounts: Conn, url: str) -> None:
    messages = [{"role": "system", "content": "a " * 1000}, {"role": "user", "content": "b"}]
    question_and_answer = Decimal("0.00004")
    assert chat(url, model="large", messages=messages).status == 200
    written = spent(accounts)["dollars"]
    assert written == Decimal("0.0125") + question_and_answer

    assert chat(url, model="large", messages=messages).status == 200
    assert spent(accounts)["dollars"] - written == Decimal("0.001") + question_and_answer
    assert spent(accounts)["tokens"] == 2004


def test_requests_a_minute(url: str) -> None:
    assert (
        sorted(in_parallel(4, lambda _: [chat(url).status for _ in range(15)])) == [[200] * 15] * 4
    )
    refused = chat(url)
    assert (refused.json["failed_rule"], refused.headers["Retry-After"]) == ("requests", "60")


def test_tokens_a_minute(url: str) -> None:
    answers = [chat(url, 2000) for _ in range(3)]
    assert [answer.status for answer in answers] == [200, 429, 429]
    assert answers[1].json["failed_rule"] == "tokens"


def test_parallel_calls_stay_within_the_monthly_budget(accounts: Conn, url: str) -> None:
    accounts.execute("UPDATE accounts SET monthly_dollars = 0.02")
    answers = in_parallel(12, lambda _: chat(url, 100, model="large"))
    served = sum(answer.status == 200 for answer in answers)
    assert 0 < spent(accounts)["dollars"] == served * Decimal("0.004") <= Decimal("0.02")

    refused = next(answer for answer in answers if answer.status != 200)
    assert (refused.status, refused.json["failed_rule"]) == (429, "dollars")
    until_the_31st_in_tokyo = (29 * 24 + 15) * 3600
    assert refused.headers["Retry-After"] == str(until_the_31st_in_tokyo)


def test_a_top_up_pays_once_the_budget_is_gone(accounts: Conn, url: str) -> None:
    accounts.execute("UPDATE accounts SET monthly_dollars = 0")
    assert chat(url).status == 429
    assert [accounts.one("SELECT top_up(1, 2, 'payment')") for _ in range(2)] == [True, False]
    assert chat(url).status == 200
    assert accounts.one("SELECT credit_used FROM rate_limit.history") == Decimal("0.00003")


def test_calls_at_once(accounts: Conn, url: str) -> None:
    tokens = accounts.rows("""
        SELECT rl_reserve('llm', jsonb_build_object('account', accounts) || spend('small', 1, 1))
               ->> 'reservation'
        FROM accounts, generate_series(1, 10)""")
    refused = chat(url)
    assert (refused.json["failed_rule"], refused.headers["Retry-After"]) == ("running", "1")
    accounts.one("SELECT rl_cancel(%s)", *tokens[0])
    assert chat(url).status == 200


def test_refusal_by_the_provider_costs_one_request(accounts: Conn, url: str) -> None:
    assert chat(url, messages=[]).status == 502
    assert spent(accounts) == {"requests": 1}


def test_estimate_stands_when_the_provider_does_not_answer(
    empty_db: Database, accounts: Conn
) -> None:
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with gateway(empty_db, f"http://127.0.0.1:{deaf.getsockname()[1]}") as url:
            assert chat(url, messages=[], max_tokens=98).status == 502
    assert "running" not in spent(accounts)
    assert spent(accounts)["tokens"] == 100
    assert spent(accounts)["dollars"] == Decimal("0.000493")


def test_bad_requests_cost_nothing(accounts: Conn, url: str) -> None:
    answers = [chat(url, key="wrong"), chat(url, model="unpriced"), chat(url, max_tokens=-1)]
    assert [answer.status for answer in answers] == [401, 400, 400]
    assert spent(accounts) == {}
