//! Rules and grants: loading, compiling, caching and editing them.
//!
//! All edits of a database's rules and grants take one lock, so that no two can together make a
//! cycle of includes or a name that is used twice. Calls never take it.

mod access;
mod cache;
mod check;
pub mod edit;
pub mod overrides;
pub mod plain_sql;
mod rows;
mod rule_set;
mod upgrade;

pub use access::{Managers, Right, is_grant_to_nobody, require_administrator, require_observer};
pub use cache::{Cache, Cached};
pub use rows::{all_rule_sets, all_rules, export};
pub use rule_set::{DefinedRule, RuleSet, compile_document};
pub use upgrade::upgrade_rules;
