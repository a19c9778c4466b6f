//! From an LLM provider's response to a cost. These read no rule and no counter.

use rate_limit_core::{Result, llm};
use serde_json::json;

use crate::pg::function::{Args, Output};
use crate::pg::{Jsonb, JsonbBuf};

crate::sql_functions!(rl_llm_usage, rl_llm_cost);

fn rl_llm_usage(args: &mut Args<'_>) -> Result<Output> {
    let usage = llm::usage(args.jsonb("response")?)?;
    let usage = json!({
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "total_tokens": usage.total(),
        "cached_input_tokens": usage.cache_read,
        "cache_write_tokens": usage.cache_write,
    });
    JsonbBuf::from_value(&usage).map(Output::from)
}

fn rl_llm_cost(args: &mut Args<'_>) -> Result<Output> {
    let model = args.text("model")?;
    let tokens = args.exact("tokens")?;
    let weights = args.jsonb("weights")?;
    let default = args.nullable(|args| args.exact("default_weight"))?;
    llm::check_factor("tokens", &tokens.found())?;
    if let Some(default) = default {
        llm::check_factor("default_weight", &default.found())?;
    }
    let listed = llm::weight(&model, weights)?.and_then(Jsonb::number);
    tokens.times(listed.or(default).ok_or_else(|| llm::no_weight(&model))?)
}
