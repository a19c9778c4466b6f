//! Forgetting all usage of some rules, by giving their counters new names.

use rate_limit_core::Result;

use super::edits;
use crate::engine::member::Member;
use crate::pg::hooks;
use crate::store::{Schema, generations};

/// Passes over allocations, which change only with their rows.
pub fn clear(members: &[&Member]) -> Result<()> {
    start_series(&Vec::from_iter(members.iter().copied().filter(|it| !it.rule.is_allocation())))
}

/// Cleanup removes the old counters once this has committed.
pub fn start_series(members: &[&Member]) -> Result<()> {
    for of_set in members.chunk_by(|a, b| a.rule_set == b.rule_set) {
        let rule_set = &of_set[0].rule_set;
        edits::prepare(rule_set)?;
        let rules = of_set.iter().map(|member| member.rule.name.as_str());
        generations::clear_rules(&Schema::current()?, rule_set, rules)?;
        hooks::next_command();
    }
    edits::note_rules_edit()
}
