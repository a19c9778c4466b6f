//! One call from context to decision, and all else that works on rules and counters together:
//! blocks, corrections, budgets and reports.

mod accounts;
mod arrivals;
pub mod budgets;
pub mod clearing;
mod clock;
pub mod corrections;
mod counters;
pub mod customer;
pub mod edits;
pub mod erasure;
mod evaluation;
mod events;
mod limiter;
mod member;
mod overrides;
pub mod reports;
mod scan;
pub mod settlement;
mod statistics;
pub mod usage;

pub use accounts::TopUp;
pub use clock::Clock;
pub use evaluation::{ApplyingRule, Evaluation};
pub use limiter::{Limiter, LimiterRef};
pub use member::Member;
