//! Edits of rules, overrides and the tables themselves, and what they mean for shared memory.

mod arrivals;
pub mod clearing;
pub mod edits;
mod overrides;
pub mod top_ups;
