//! One call, from its context to its decision.
//!
//! [`resolving`] finds the overrides and works out what each rule asks. [`evaluation`] pins and
//! locks the counters, and has the core judge and charge them. [`recording`] then counts the call
//! and logs it.

mod ban;
mod blocks;
mod endings;
pub mod evaluation;
mod recording;
mod resolving;
