//! From an LLM provider's response to a cost. These read no rule and no counter.

use rate_limit_core::{Amount, Result, llm};

use crate::pg::JsonbWriter;
use crate::pg::function::{Args, Output};
use crate::pg::jsonb_node::Node;

crate::sql_functions!(rl_llm_usage, rl_llm_cost);

fn rl_llm_usage(args: &mut Args<'_>) -> Result<Output> {
    let usage = llm::usage(Node::root(args.jsonb("response")?))?;
    Ok(Output::from(JsonbWriter::object(|object| {
        for (name, tokens) in [
            ("input_tokens", usage.input),
            ("total_tokens", usage.total()),
            ("output_tokens", usage.output),
            ("cache_write_tokens", usage.cache_write),
            ("cached_input_tokens", usage.cache_read),
        ] {
            object.key(name).number(Amount(tokens * Amount::ONE.0));
        }
    })))
}

fn rl_llm_cost(args: &mut Args<'_>) -> Result<Output> {
    let model = args.text("model")?;
    let tokens = args.exact("tokens")?;
    let weights = Node::root(args.jsonb("weights")?);
    let default = args.nullable(|args| args.exact("default_weight"))?;
    llm::check_factor("tokens", &tokens.found())?;
    if let Some(default) = default {
        llm::check_factor("default_weight", &default.found())?;
    }
    let listed = llm::weight(&model, weights)?.and_then(Node::number);
    tokens.times(listed.or(default).ok_or_else(|| llm::no_weight(&model))?)
}
