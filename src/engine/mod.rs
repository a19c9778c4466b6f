//! What works on rules and counters together.
//!
//! The files here are what all of it needs: a rule set and its rules in use, their counters, and
//! the clock. Each folder has one use of those.

mod account_lookup;
pub mod accounts;
pub mod allocations;
mod clock;
mod counters;
mod deciding;
pub mod editing;
pub mod erasure;
mod limiter;
mod member;
pub mod reports;
mod row_context;
mod scan;
mod shortfall;
mod statistics;
mod subscriber;

pub use clock::Clock;
pub use deciding::evaluation::Evaluation;
pub use limiter::{Limiter, LimiterRef};
pub use member::{ApplyingRule, Member};
pub use row_context::{RL, RowContext};
