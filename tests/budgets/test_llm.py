"""rl_llm_usage and rl_llm_cost."""

from decimal import Decimal
from typing import Any

import pytest

from harness import Conn, raises

CHAT = {"prompt_tokens": 100, "completion_tokens": 20}
MESSAGES = {"input_tokens": 100, "output_tokens": 20}
GEMINI = {
    "promptTokenCount": 100,
    "toolUsePromptTokenCount": 5,
    "candidatesTokenCount": 20,
    "thoughtsTokenCount": 7,
    "cachedContentTokenCount": 30,
}
GEMINI_SNAKE = {
    "prompt_token_count": 100,
    "tool_use_prompt_token_count": 5,
    "candidates_token_count": 20,
    "thoughts_token_count": 7,
    "cached_content_token_count": 30,
}
ANTHROPIC_CACHE = {"cache_read_input_tokens": 30, "cache_creation_input_tokens": 5}

# A response, and its input, output and cached tokens.
RESPONSES: list[tuple[dict[str, Any], int, int, int]] = [
    ({"usage": CHAT}, 100, 20, 0),
    ({"usage": CHAT | {"prompt_tokens_details": None}}, 100, 20, 0),
    ({"usage": CHAT | {"prompt_tokens_details": {"cached_tokens": 30}}}, 100, 20, 30),
    ({"usage": {"prompt_tokens": 8, "total_tokens": 8}}, 8, 0, 0),
    ({"usage": MESSAGES | {"input_tokens_details": {"cached_tokens": 30}}}, 100, 20, 30),
    ({"usage": MESSAGES | ANTHROPIC_CACHE}, 135, 20, 30),
    ({"usage": MESSAGES | dict.fromkeys(ANTHROPIC_CACHE)}, 100, 20, 0),
    ({"usageMetadata": GEMINI}, 105, 27, 30),
    ({"usage_metadata": GEMINI_SNAKE}, 105, 27, 30),
    ({"usageMetadata": {"promptTokenCount": 100}}, 100, 0, 0),
    ({"prompt_eval_count": 100, "eval_count": 20, "prompt_eval_cached_count": 30}, 100, 20, 30),
    ({"eval_count": 20}, 0, 20, 0),
]
# A response, and what the error says of it.
BAD_RESPONSES: list[tuple[Any, str]] = [
    ({}, "known shape"),
    ([CHAT], "known shape"),
    (CHAT, "known shape"),
    ({"usage": None}, "known shape"),
    ({"error": {"message": "overloaded"}}, "known shape"),
    ({"usage": {"output_tokens": 20}}, "known shape"),
    ({"usage": {"prompt_tokens": 8, "total_tokens": 9}}, "usage.completion_tokens"),
    ({"usage": {"input_tokens": 100}}, "usage.output_tokens"),
    ({"usageMetadata": {}}, "promptTokenCount"),
    ({"usage": CHAT | {"prompt_tokens": -1}}, "usage.prompt_tokens"),
    ({"usage": CHAT | {"completion_tokens": "20"}}, "usage.completion_tokens"),
    ({"eval_count": 1.5}, "eval_count"),
    ({"eval_count": [1]}, "eval_count"),
]


def test_usage_of_each_provider(conn: Conn) -> None:
    for response, given, generated, cached in RESPONSES:
        assert conn.one("SELECT rl_llm_usage(response => %s)", response) == {
            "input_tokens": given,
            "output_tokens": generated,
            "total_tokens": given + generated,
            "cached_input_tokens": cached,
        }, response


def test_unknown_or_broken_usage_is_an_error_not_zero(conn: Conn) -> None:
    for response, cause in BAD_RESPONSES:
        with raises("22023", cause):
            conn.one("SELECT rl_llm_usage(%s)", response)
    with raises("22004", "response"):
        conn.one("SELECT rl_llm_usage(NULL)")


def test_cost_is_tokens_times_the_weight(conn: Conn) -> None:
    query = "SELECT rl_llm_cost(model => %s, tokens => 3, weights => %s, default_weight => 10)"
    weights = {"small": 0.00000015, "free": 0}
    costs = [conn.one(query, model, weights) for model in ("small", "free", "new")]
    assert costs == [Decimal("0.00000045"), 0, 30]


@pytest.mark.parametrize(
    ("arguments", "sqlstate", "cause"),
    [
        ("""'new', 1, '{"m": 1}'""", "22023", '"new" has no weight'),
        ("""'m', -1, '{"m": 1}'""", "22023", "tokens"),
        ("""'m', 'NaN', '{"m": 1}'""", "22023", "tokens"),
        ("""'m', 1, '{"m": -1}'""", "22023", "weight"),
        ("""'m', 1, '{"m": null}', 1""", "22023", "weight"),
        ("""'m', 1, '["m"]', 1""", "22023", "weights"),
        ("'m', 1, '{}', -1", "22023", "default_weight"),
        ("NULL, 1, '{}', 1", "22004", "model"),
        ("'m', NULL, '{}', 1", "22004", "tokens"),
        ("'m', 1, NULL, 1", "22004", "weights"),
    ],
)
def test_bad_cost_names_its_cause(conn: Conn, arguments: str, sqlstate: str, cause: str) -> None:
    with raises(sqlstate, cause):
        conn.one(f"SELECT rl_llm_cost({arguments})")
