//! One call, from its context to its decision.
//!
//! [`resolving`] finds the overrides and works out what each rule asks. [`evaluation`] pins and
//! locks the counters, and has the core judge and charge them. [`recording`] then counts the call
//! and logs it.
//!
//! Nothing is charged until all is in place, so a call can start again. From the inside out, it
//! does if memory is full or a table has been truncated (`PinnedCounters::with_locked`), if a
//! calendar quota has entered another period (`until_decided`), and if a quota has just got its
//! first accounts (`decide_live`).

mod ban;
mod blocks;
mod endings;
pub mod evaluation;
mod recording;
mod resolving;
