//! A rule, compiled from its document, and what it makes of a context.

mod accounts;
mod allocation;
mod canonical;
mod cases;
mod compiled;
mod condition;
mod document;
mod include;
mod index;
pub mod limits;
mod options;
mod param;
mod partial;
mod periods;
mod pitfalls;
mod predicate;
mod resolve;
mod spec;
mod traces;
pub mod upgrade;
mod value;

pub use cases::Cost;
pub use compiled::{Include, Rule, SHORT_MEMORY};
pub use condition::Condition;
pub use document::{Definition, lines};
pub use include::{Expanded, Outline, check_count, expand};
pub use index::RuleIndex;
pub use options::{Counts, Mode, Storage};
pub use periods::Calendar;
pub use resolve::{Resolved, resolve, resolve_one};
pub use traces::Traces;
pub use value::{cost as read_cost, limit as read_limit};
