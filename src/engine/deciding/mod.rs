//! One call, from its context to its decision.

pub mod evaluation;
mod events;
