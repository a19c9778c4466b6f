"""rl_llm_usage and rl_llm_cost."""

import copy
import random
from decimal import Decimal
from typing import Any

import psycopg
import pytest

from harness import ROOT, Conn, raises
from harness.manual import statements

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

CHUNK = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [], "usage": None}
EMBEDDING = {"object": "list", "data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}}
DETAILS = {"cached_tokens": 30, "cache_write_tokens": 5}
COMPLETED = {
    "type": "response.completed",
    "response": {
        "id": "resp_1",
        "object": "response",
        "usage": MESSAGES
        | {
            "total_tokens": 120,
            "input_tokens_details": DETAILS,
            "output_tokens_details": {"reasoning_tokens": 12},
        },
    },
}
REALTIME = {
    "type": "response.done",
    "response": {
        "object": "realtime.response",
        "usage": MESSAGES
        | {
            "total_tokens": 120,
            "input_token_details": {"text_tokens": 60, "audio_tokens": 40, "cached_tokens": 30},
        },
    },
}
CLAUDE = MESSAGES | ANTHROPIC_CACHE
COMPACTION = {"type": "compaction", "input_tokens": 9000, "output_tokens": 700} | ANTHROPIC_CACHE
COMPACTED = CLAUDE | {"iterations": [COMPACTION, CLAUDE | {"type": "message"}]}
START = {
    "type": "message_start",
    "message": {"id": "msg_1", "type": "message", "usage": CLAUDE | {"output_tokens": 1}},
}
TEXT = {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hi"}}
CONVERSE = {
    "inputTokens": 100,
    "outputTokens": 20,
    "totalTokens": 155,
    "cacheReadInputTokens": 30,
    "cacheWriteInputTokens": 5,
    "cacheDetails": [{"ttl": "5m", "inputTokens": 5}],
}
COHERE = {
    "billed_units": {"input_tokens": 5.0, "output_tokens": 20.0},
    "tokens": {"input_tokens": 500.0, "output_tokens": 22.0},
    "cached_tokens": 448.0,
}
AI_5 = {"inputTokens": 100, "outputTokens": 20, "totalTokens": 120, "cachedInputTokens": 30}
AI_6 = AI_5 | {
    "inputTokenDetails": {"noCacheTokens": 65, "cacheReadTokens": 30, "cacheWriteTokens": 5},
    "outputTokenDetails": {"textTokens": 8, "reasoningTokens": 12},
}
AI_TOTAL = {"inputTokens": 200, "outputTokens": 40, "totalTokens": 240}
AI_STEP = {"type": "finish-step", "usage": AI_6, "response": {"id": "resp_1"}}


def delta(**usage: Any) -> dict[str, Any]:
    return {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}


def langchain(**details: int) -> dict[str, Any]:
    usage = MESSAGES | {"total_tokens": 120, "input_token_details": details}
    return {"type": "ai", "id": "run-1", "content": "Hi", "usage_metadata": usage}


def interaction(id: str) -> list[Any]:
    """A stream of Gemini's Interactions API. Only its first and last events have the id."""

    def so_far(output: int) -> Any:
        return {"total_input_tokens": 100, "total_output_tokens": output}

    return [
        {"event_type": "interaction.created", "interaction": {"id": id, "usage": so_far(0)}},
        {"event_type": "step.stop", "index": 0, "usage": so_far(5)},
        {"event_type": "step.stop", "index": 1, "usage": so_far(20)},
        {"event_type": "interaction.completed", "interaction": {"id": id, "usage": so_far(20)}},
    ]


# What an API or SDK gives, and its input, output, cache-read and cache-write tokens.
SAMPLES: dict[str, tuple[Any, tuple[int, int, int, int]]] = {
    "chat": (
        {
            "object": "chat.completion",
            "usage": CHAT | {"total_tokens": 120, "prompt_tokens_details": DETAILS},
        },
        (100, 20, 30, 5),
    ),
    "chat stream": ([CHUNK, CHUNK | {"usage": CHAT}, "[DONE]"], (100, 20, 0, 0)),
    "chat running totals": (
        [CHUNK | {"usage": CHAT | {"completion_tokens": 3}}, CHUNK | {"usage": CHAT}],
        (100, 20, 0, 0),
    ),
    "two chats": ([{"id": "a", "usage": CHAT}, {"id": "b", "usage": CHAT}], (200, 40, 0, 0)),
    "two embeddings": ([EMBEDDING, EMBEDDING], (16, 0, 0, 0)),
    "a total that is too low": ({"usage": CHAT | {"total_tokens": 0}}, (100, 20, 0, 0)),
    "tokens both read and written": (
        {"usage": CHAT | {"prompt_tokens_details": dict.fromkeys(DETAILS, 80)}},
        (100, 20, 20, 80),
    ),
    "litellm": (
        {"usage": CHAT | ANTHROPIC_CACHE | {"prompt_tokens_details": {"cached_tokens": 30}}},
        (100, 20, 30, 5),
    ),
    "xai reasoning": (
        {
            "usage": {
                "prompt_tokens": 30,
                "completion_tokens": 10,
                "total_tokens": 940,
                "completion_tokens_details": {"reasoning_tokens": 900},
            }
        },
        (30, 910, 0, 0),
    ),
    "xai cache apart": (
        {"usage": CHAT | {"prompt_tokens_details": {"cached_tokens": 400}}},
        (500, 20, 400, 0),
    ),
    "responses": (COMPLETED["response"], (100, 20, 30, 5)),
    "responses event": (COMPLETED, (100, 20, 30, 5)),
    "responses stream": (
        [
            {"type": "response.created", "response": {"usage": None}},
            {"type": "response.output_text.delta", "delta": "Hi"},
            COMPLETED,
        ],
        (100, 20, 30, 5),
    ),
    "realtime": (REALTIME, (100, 20, 30, 0)),
    "realtime session": ([REALTIME, REALTIME], (200, 40, 60, 0)),
    "anthropic compaction": ({"type": "message", "usage": COMPACTED}, (9170, 720, 60, 10)),
    "anthropic compaction alone": (
        {"usage": CLAUDE | {"iterations": [COMPACTION]}},
        (9170, 720, 60, 10),
    ),
    "anthropic advisor": (
        {
            "usage": MESSAGES
            | {
                "iterations": [
                    MESSAGES | {"type": "message"},
                    MESSAGES | {"type": "advisor_message", "model": "large"},
                ]
            }
        },
        (200, 40, 0, 0),
    ),
    "anthropic fallback": (
        {
            "usage": MESSAGES
            | {
                "iterations": [
                    {"type": "message", "input_tokens": 100, "output_tokens": 0},
                    MESSAGES | {"type": "fallback_message"},
                ]
            }
        },
        (200, 20, 0, 0),
    ),
    "anthropic start": (START, (135, 1, 30, 5)),
    "anthropic delta": (delta(output_tokens=20, input_tokens=None), (0, 20, 0, 0)),
    "anthropic stream": (
        [START, TEXT, delta(output_tokens=9), delta(output_tokens=20), {"type": "message_stop"}],
        (135, 20, 30, 5),
    ),
    "anthropic stream that repeats its input": ([START, delta(**CLAUDE)], (135, 20, 30, 5)),
    "anthropic stream whose input grows": (
        [START, delta(input_tokens=600, output_tokens=20)],
        (635, 20, 30, 5),
    ),
    "anthropic stream with compaction": (
        [START, delta(output_tokens=20, iterations=[COMPACTION])],
        (9170, 720, 60, 10),
    ),
    "two anthropic streams": ([START, delta(output_tokens=20)] * 2, (270, 40, 60, 10)),
    "converse": (
        {"stopReason": "end_turn", "usage": CONVERSE, "metrics": {"latencyMs": 9}},
        (135, 20, 30, 5),
    ),
    "converse stream": (
        [{"messageStart": {"role": "assistant"}}, {"metadata": {"usage": CONVERSE}}],
        (135, 20, 30, 5),
    ),
    "gemini stream": (
        [
            {"usageMetadata": {"trafficType": "ON_DEMAND"}},
            {"usageMetadata": {"promptTokenCount": 100}},
            {"usageMetadata": GEMINI | {"totalTokenCount": 132}},
        ],
        (105, 27, 30, 0),
    ),
    "gemini live": (
        {"usageMetadata": {"promptTokenCount": 100, "responseTokenCount": 20}},
        (100, 20, 0, 0),
    ),
    "gemini interactions": (
        {
            "interaction": {
                "usage": {
                    "total_input_tokens": 100,
                    "total_tool_use_tokens": 5,
                    "total_output_tokens": 20,
                    "total_thought_tokens": 7,
                    "total_cached_tokens": 30,
                    "total_tokens": 132,
                }
            }
        },
        (105, 27, 30, 0),
    ),
    "gemini interaction stream": (interaction("a"), (100, 20, 0, 0)),
    "gemini interaction stream, cut off": (interaction("a")[:-1], (100, 20, 0, 0)),
    "gemini interaction streams": (interaction("a") + interaction("b"), (200, 40, 0, 0)),
    "cohere": ({"finish_reason": "COMPLETE", "usage": COHERE}, (5, 20, 0, 0)),
    "cohere event": ({"type": "message-end", "delta": {"usage": COHERE}}, (5, 20, 0, 0)),
    "cohere 1 event": ({"event_type": "stream-end", "response": {"meta": COHERE}}, (5, 20, 0, 0)),
    "cohere typescript": (
        {"usage": {"billedUnits": {"inputTokens": 5, "outputTokens": 20}}},
        (5, 20, 0, 0),
    ),
    "cohere unbilled": ({"usage": {"tokens": COHERE["tokens"]}}, (500, 22, 0, 0)),
    "cohere embedding": (
        {"meta": {"billed_units": {"input_tokens": 5, "image_tokens": 900}}},
        (905, 0, 0, 0),
    ),
    "ollama stream": (
        [
            {"response": "Hi", "done": False},
            {"done": True, "prompt_eval_count": 100, "eval_count": 20},
        ],
        (100, 20, 0, 0),
    ),
    "ai 5": ({"usage": AI_5}, (100, 20, 30, 0)),
    "ai 5 anthropic": (
        {"steps": [{"usage": AI_5, "providerMetadata": {"anthropic": {"usage": CLAUDE}}}]},
        (135, 20, 30, 5),
    ),
    "ai 5 bedrock": (
        {"usage": AI_5, "providerMetadata": {"bedrock": {"usage": {"cacheWriteInputTokens": 5}}}},
        (135, 20, 30, 5),
    ),
    "ai 6 bedrock": (
        {"usage": AI_6, "providerMetadata": {"bedrock": {"usage": {"cacheWriteInputTokens": 5}}}},
        (100, 20, 30, 5),
    ),
    "ai 6 anthropic": ({"usage": AI_6 | {"raw": COMPACTED}}, (9170, 720, 60, 10)),
    "ai 6 total": ({"usage": AI_6, "totalUsage": AI_TOTAL}, (200, 40, 0, 0)),
    "ai 6 steps": ({"usage": AI_6, "steps": [{"usage": AI_6}] * 2}, (200, 40, 60, 10)),
    "ai 6 stream": (
        [AI_STEP, AI_STEP, {"type": "finish", "totalUsage": AI_TOTAL}],
        (200, 40, 60, 10),
    ),
    "ai 6 middleware": (
        {
            "usage": {
                "inputTokens": {"total": 100, "cacheRead": 30, "cacheWrite": 5},
                "outputTokens": {"total": 20},
            }
        },
        (100, 20, 30, 5),
    ),
    "ai embedding": ({"embedding": [0.5], "usage": {"tokens": 8}}, (8, 0, 0, 0)),
    "langchain": (langchain(cache_read=30, cache_creation=5), (100, 20, 30, 5)),
    "langchain lifetimes": (
        langchain(cache_creation=0, ephemeral_5m_input_tokens=2, ephemeral_1h_input_tokens=3),
        (100, 20, 0, 5),
    ),
    "langchain tier": (langchain(priority_cache_read=30, priority=70), (100, 20, 30, 0)),
    "langchain serialised": (
        {"lc": 1, "type": "constructor", "kwargs": langchain()},
        (100, 20, 0, 0),
    ),
    "langchain anthropic": (
        langchain() | {"response_metadata": {"usage": COMPACTED}},
        (9170, 720, 60, 10),
    ),
    "langchain chunks": ([langchain(), langchain()], (200, 40, 0, 0)),
}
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
    ({"eval_count": 10**15 + 1}, "eval_count is not a number of tokens: 1000000000000001"),
    ({"eval_count": 10**200}, "eval_count"),
    ("5", "known shape"),
    ("null", "known shape"),
    ([], "known shape"),
    ([[{"usage": CHAT}]], "known shape"),
    ([CHUNK, {"usageMetadata": {}}], "known shape"),
    ([CHUNK, {"usage": {"input_tokens": 100}}], "element 1: response has no usage.output_tokens"),
    ({"type": "response.created", "response": {"usage": None}}, "known shape"),
    ({"usage": CHAT | {"total_tokens": -1}}, "usage.total_tokens"),
    ({"usage": MESSAGES | {"iterations": 1}}, "usage.iterations"),
    ({"usage": MESSAGES | {"iterations": [1]}}, "usage.iterations"),
    ({"usage": MESSAGES | {"iterations": [{"input_tokens": -1}]}}, "iterations: input_tokens"),
    ({"usage": {"inputTokens": 100}}, "usage.outputTokens"),
    ({"meta": {"billed_units": {"search_units": 1}}}, "known shape"),
    ({"usage": {"type": "duration", "seconds": 9}}, "known shape"),
]


def test_usage_of_each_provider(solo: Conn) -> None:
    for response, given, generated, cached in RESPONSES:
        assert solo.one("SELECT rl_llm_usage(response => %s)", response) == {
            "input_tokens": given,
            "output_tokens": generated,
            "total_tokens": given + generated,
            "cached_input_tokens": cached,
            "cache_write_tokens": response.get("usage", {}).get("cache_creation_input_tokens") or 0,
        }, response


@pytest.mark.parametrize("name", SAMPLES)
def test_usage_of_whole_responses_and_streams(solo: Conn, name: str) -> None:
    response, (given, generated, read, written) = SAMPLES[name]
    assert solo.one("SELECT rl_llm_usage(%s)", response) == {
        "input_tokens": given,
        "output_tokens": generated,
        "total_tokens": given + generated,
        "cached_input_tokens": read,
        "cache_write_tokens": written,
    }


def test_a_large_stored_response_and_a_long_stream(solo: Conn) -> None:
    solo.execute("CREATE TEMP TABLE responses (body jsonb)")
    chunks = [CHUNK | {"usage": CHAT | {"completion_tokens": n}} for n in range(5001)]
    for body in ({"data": [0.5] * 200_000, "usage": CHAT}, chunks):
        solo.one("INSERT INTO responses VALUES (%s)", body)
    totals = solo.rows("SELECT rl_llm_usage(body) -> 'total_tokens' FROM responses ORDER BY 1")
    assert totals == [(120,), (5100,)]


def test_a_damaged_response_is_refused_or_gives_parts_that_fit_the_whole(solo: Conn) -> None:
    chance = random.Random(0)
    values = [None, True, "7", -1, 0, 3, 0.5, 10**15, 10**40, [], [[]], {}, {"total": 1}]
    for response, _ in list(SAMPLES.values()) * 40:
        damaged = parent = copy.deepcopy(response)
        while True:
            key = chance.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            child = parent[key]
            if not (child and isinstance(child, dict | list)) or chance.random() < 0.15:
                break
            parent = child
        parent[key] = chance.choice(values)
        try:
            usage = solo.one("SELECT rl_llm_usage(%s)", damaged)
        except psycopg.errors.InvalidParameterValue:
            continue
        cache = usage["cached_input_tokens"] + usage["cache_write_tokens"]
        assert min(usage.values()) >= 0 and cache <= usage["input_tokens"], damaged


def test_unknown_or_broken_usage_is_an_error_not_zero(solo: Conn) -> None:
    for response, cause in BAD_RESPONSES:
        with raises("22023", cause):
            solo.one("SELECT rl_llm_usage(%s)", response)
    with raises("22004", "response"):
        solo.one("SELECT rl_llm_usage(NULL)")


def test_cost_is_tokens_times_the_weight(solo: Conn) -> None:
    query = "SELECT rl_llm_cost(model => %s, tokens => 3, weights => %s, default_weight => 10)"
    weights = {"small": 0.00000015, "free": 0}
    costs = [solo.one(query, model, weights) for model in ("small", "free", "new")]
    assert costs == [Decimal("0.00000045"), 0, 30]


def test_cost_keeps_every_digit(solo: Conn) -> None:
    cost = solo.one("""SELECT rl_llm_cost('m', 0.5, '{"m": 3e-30}')""")
    assert cost == Decimal("1.5e-30")


def test_a_dated_model_has_its_own_weight_or_that_of_its_name(solo: Conn) -> None:
    query = """SELECT rl_llm_cost(%s, 1, '{"é-4o": 1, "é-4o-mini": 2, "é-4o-2024-05-13": 3}', 9)"""
    dates = ["-2024-08-06", "-20241022", "@20241022", "-08-2024", "-05-20", "-0613", "-2411"]
    others = ["-2024-13-06", "-20240832", "-4096", "-2024", "-001", "-pro", "-pro-0613", "0613"]
    expected = dict.fromkeys(dates, 1) | dict.fromkeys([*others, "-éééé"], 9)
    expected |= {"-mini-2024-07-18": 2, "-2024-05-13": 3}
    assert {end: solo.one(query, f"é-4o{end}") for end in expected} == expected
    assert solo.one(query, "") == 9


def test_the_manual_prices_each_token_once(conn: Conn) -> None:
    define, call = (s for s in statements(ROOT / "docs/budgets.md") if "dollars(" in s)
    conn.execute(define)
    assert conn.one(call) == Decimal("0.02775")


@pytest.mark.parametrize(
    ("arguments", "sqlstate", "cause"),
    [
        ("""'new', 1, '{"m": 1}'""", "22023", '"new" has no weight'),
        ("""'m', -1, '{"m": 1}'""", "22023", "tokens"),
        ("""'m', 'NaN', '{"m": 1}'""", "22023", "tokens"),
        ("""'m', 1, '{"m": -1}'""", "22023", "weight"),
        ("""'m', 1, '{"m": null}', 1""", "22023", "weight"),
        ("""'m', 1, '["m"]', 1""", "22023", "weights"),
        ("""'m-2024-08-06', 1, '{"m": "1"}', 1""", "22023", 'weight of model "m"'),
        ("""'m', 'Infinity', '{"m": 1}'""", "22023", "tokens"),
        ("""'m', 1e100000, '{"m": 1e100000}'""", "54000", "1,000 digits"),
        ("""'m', 1, '5', 1""", "22023", "weights"),
        ("""'m', 1, '{"m": 1}', 'NaN'""", "22023", "default_weight"),
        ("'m', 1, '{}', -1", "22023", "default_weight"),
        ("NULL, 1, '{}', 1", "22004", "model"),
        ("'m', NULL, '{}', 1", "22004", "tokens"),
        ("'m', 1, NULL, 1", "22004", "weights"),
    ],
)
def test_bad_cost_names_its_cause(solo: Conn, arguments: str, sqlstate: str, cause: str) -> None:
    with raises(sqlstate, cause):
        solo.one(f"SELECT rl_llm_cost({arguments})")
