//! Where each API and SDK keeps its counts.

use Count::{At, Most, Sum};

/// How to get a count from a usage object.
pub(super) enum Count {
    At(&'static str),
    Sum(&'static [Count]),
    /// The largest of several names for the same tokens.
    Most(&'static [Count]),
}

const NONE: Count = Sum(&[]);

/// Whether the chunks of a stream may each give the totals so far.
pub(super) enum Repeats {
    Never,
    /// Chunks always have their response's id. What has none, such as an embedding, stands alone.
    UnderOneId,
    UnlessIdsDiffer,
    /// Events before the last may lack the id that the last one has.
    UntilCompleted,
}

pub(super) struct Layout {
    /// The shape applies if the usage object has any of these. With none, it always does.
    pub marks: &'static [&'static str],
    /// The counts of input and of output that must be there.
    pub needs_input: Option<&'static str>,
    pub needs_output: Option<&'static str>,
    pub repeats: Repeats,
    pub input: Count,
    pub output: Count,
    pub total: Count,
    pub read_within: Count,
    pub write_within: Count,
    pub read_apart: Count,
    pub write_apart: Count,
}

const EMPTY: Layout = Layout {
    marks: &[],
    needs_input: None,
    needs_output: None,
    repeats: Repeats::Never,
    input: NONE,
    output: NONE,
    total: NONE,
    read_within: NONE,
    write_within: NONE,
    read_apart: NONE,
    write_apart: NONE,
};

/// A shape with one count of input and one of output, both required.
const fn pair(input: &'static str, output: &'static str) -> Layout {
    Layout {
        needs_input: Some(input),
        needs_output: Some(output),
        input: At(input),
        output: At(output),
        ..EMPTY
    }
}

/// The members under which a stream's event, or a serialised LangChain message, has its response.
pub(super) const WRAPPERS: &[&str] =
    &["response", "message", "delta", "metadata", "interaction", "kwargs", "data"];

/// The AI SDK's sum over the steps of a call, beside which `usage` is only the last step's.
pub(super) const ALL_STEPS: &str = "totalUsage";

/// The members of a response that can be its usage object, and their shapes. The first fit wins.
pub(super) const PLACES: &[(&str, &[Layout])] = &[
    (ALL_STEPS, &[CONVERSE_OR_AI_SDK]),
    (
        "usage",
        &[
            CHAT,
            MESSAGES,
            AI_SDK_PROVIDER,
            CONVERSE_OR_AI_SDK,
            GEMINI_INTERACTIONS,
            COHERE_BILLED,
            COHERE_BILLED_CAMEL,
            COHERE_TOKENS,
            AI_SDK_EMBEDDING,
        ],
    ),
    ("usageMetadata", &[GEMINI]),
    ("usage_metadata", &[LANGCHAIN, GEMINI_SNAKE]),
    ("meta", &[COHERE_BILLED, COHERE_BILLED_CAMEL, COHERE_TOKENS]),
    ("", &[OLLAMA]),
];

/// Where the AI SDK and LangChain keep Anthropic's own usage object. Their counts can lack its
/// cache traffic or its iterations.
pub(super) const ORIGINALS: &[&str] =
    &["usage.raw", "providerMetadata.anthropic.usage", "response_metadata.usage"];

/// OpenAI Chat and embeddings, and the many APIs that copy them.
const CHAT: Layout = Layout {
    marks: &["prompt_tokens"],
    repeats: Repeats::UnderOneId,
    total: At("total_tokens"),
    read_within: At("prompt_tokens_details.cached_tokens"),
    // The second is how gateways such as LiteLLM pass on Anthropic's count.
    write_within: Most(&[
        At("prompt_tokens_details.cache_write_tokens"),
        At("cache_creation_input_tokens"),
    ]),
    ..pair("prompt_tokens", "completion_tokens")
};

/// Anthropic, OpenAI Responses and OpenAI Realtime, which differ only in optional members.
pub(super) const MESSAGES: Layout = Layout {
    marks: &["input_tokens"],
    total: At("total_tokens"),
    read_within: Most(&[
        At("input_tokens_details.cached_tokens"),
        At("input_token_details.cached_tokens"),
    ]),
    write_within: At("input_tokens_details.cache_write_tokens"),
    read_apart: At("cache_read_input_tokens"),
    write_apart: At("cache_creation_input_tokens"),
    ..pair("input_tokens", "output_tokens")
};

/// Anthropic's `message_delta` event, which need not repeat the input.
pub(super) const MESSAGE_DELTA: Layout = Layout { needs_input: None, ..MESSAGES };

/// Bedrock Converse counts the cache apart and the AI SDK within, under different names.
const CONVERSE_OR_AI_SDK: Layout = Layout {
    marks: &["inputTokens"],
    total: At("totalTokens"),
    read_within: Most(&[At("inputTokenDetails.cacheReadTokens"), At("cachedInputTokens")]),
    write_within: At("inputTokenDetails.cacheWriteTokens"),
    read_apart: At("cacheReadInputTokens"),
    write_apart: At("cacheWriteInputTokens"),
    ..pair("inputTokens", "outputTokens")
};

/// What the AI SDK's middleware sees.
const AI_SDK_PROVIDER: Layout = Layout {
    marks: &["inputTokens.total"],
    read_within: At("inputTokens.cacheRead"),
    write_within: At("inputTokens.cacheWrite"),
    ..pair("inputTokens.total", "outputTokens.total")
};

const AI_SDK_EMBEDDING: Layout = Layout { marks: &["tokens"], input: At("tokens"), ..EMPTY };

const GEMINI: Layout = Layout {
    needs_input: Some("promptTokenCount"),
    repeats: Repeats::UnlessIdsDiffer,
    input: Sum(&[At("promptTokenCount"), At("toolUsePromptTokenCount")]),
    // The Live API has `responseTokenCount` in place of the first.
    output: Sum(&[At("candidatesTokenCount"), At("responseTokenCount"), At("thoughtsTokenCount")]),
    total: At("totalTokenCount"),
    read_within: At("cachedContentTokenCount"),
    ..EMPTY
};

const GEMINI_SNAKE: Layout = Layout {
    needs_input: Some("prompt_token_count"),
    repeats: Repeats::UnlessIdsDiffer,
    input: Sum(&[At("prompt_token_count"), At("tool_use_prompt_token_count")]),
    output: Sum(&[
        At("candidates_token_count"),
        At("response_token_count"),
        At("thoughts_token_count"),
    ]),
    total: At("total_token_count"),
    read_within: At("cached_content_token_count"),
    ..EMPTY
};

const GEMINI_INTERACTIONS: Layout = Layout {
    marks: &["total_input_tokens"],
    repeats: Repeats::UntilCompleted,
    input: Sum(&[At("total_input_tokens"), At("total_tool_use_tokens")]),
    output: Sum(&[At("total_output_tokens"), At("total_thought_tokens")]),
    total: At("total_tokens"),
    read_within: At("total_cached_tokens"),
    ..EMPTY
};

/// With OpenAI, the details are named after the service tier. With Anthropic, writes may be only
/// under their lifetimes.
const LANGCHAIN: Layout = Layout {
    marks: &["input_tokens"],
    total: At("total_tokens"),
    read_within: Most(&[
        At("input_token_details.cache_read"),
        At("input_token_details.priority_cache_read"),
        At("input_token_details.flex_cache_read"),
    ]),
    write_within: Most(&[
        At("input_token_details.cache_creation"),
        At("input_token_details.priority_cache_creation"),
        At("input_token_details.flex_cache_creation"),
        Sum(&[
            At("input_token_details.ephemeral_5m_input_tokens"),
            At("input_token_details.ephemeral_1h_input_tokens"),
        ]),
    ]),
    ..pair("input_tokens", "output_tokens")
};

/// Cohere's `cached_tokens` is a part of its `tokens`, not of what it bills, so it is not read.
const COHERE_BILLED: Layout = Layout {
    marks: &["billed_units.input_tokens", "billed_units.text_tokens", "billed_units.image_tokens"],
    input: Sum(&[
        Most(&[At("billed_units.input_tokens"), At("billed_units.text_tokens")]),
        At("billed_units.image_tokens"),
    ]),
    output: At("billed_units.output_tokens"),
    ..EMPTY
};

const COHERE_BILLED_CAMEL: Layout = Layout {
    marks: &["billedUnits.inputTokens", "billedUnits.textTokens", "billedUnits.imageTokens"],
    input: Sum(&[
        Most(&[At("billedUnits.inputTokens"), At("billedUnits.textTokens")]),
        At("billedUnits.imageTokens"),
    ]),
    output: At("billedUnits.outputTokens"),
    ..EMPTY
};

/// All that the model saw, for a response that does not say what is billed.
const COHERE_TOKENS: Layout = Layout {
    marks: &["tokens.input_tokens", "tokens.inputTokens"],
    input: Most(&[At("tokens.input_tokens"), At("tokens.inputTokens")]),
    output: Most(&[At("tokens.output_tokens"), At("tokens.outputTokens")]),
    ..EMPTY
};

const OLLAMA: Layout = Layout {
    marks: &["eval_count", "prompt_eval_count"],
    input: At("prompt_eval_count"),
    output: At("eval_count"),
    read_within: At("prompt_eval_cached_count"),
    ..EMPTY
};
