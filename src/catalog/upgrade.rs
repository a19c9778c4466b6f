//! Bringing the rules of version 0.1.0 up to date.

use rate_limit_core::rule::Definition;
use rate_limit_core::rule::upgrade::{KnownMembers, changes_of_meaning};
use rate_limit_core::{Error, Result};

use super::edit::edit;
use super::plain_sql::warn_of_repairs;
use super::rows;
use crate::pg::error;
use crate::store::rules::rule_sets;

/// Repairs each rule that could no longer be saved, and warns of each whose meaning changes.
pub fn upgrade_rules() -> Result<()> {
    edit(|_, table| {
        let (mut compiled, mut known) = (Vec::new(), KnownMembers::default());
        let rule_sets = rule_sets(table)?;
        for rule_set in &rule_sets {
            rows::update(table, rule_set, |row| {
                // A rule that is already broken, say by a change of time zones, must not stop this.
                let Ok(line) = row.compile() else { return false };
                let pitfalls = line.repair(&mut row.fields);
                let is_repaired = !pitfalls.is_empty();
                warn_of_repairs(rule_set, pitfalls);
                if let Definition::Rule(rule) = line {
                    known.add(&rule);
                    compiled.push((rule_set, rule, row.clone()));
                }
                is_repaired
            })?;
        }
        for (rule_set, rule, row) in compiled {
            for change in changes_of_meaning(&rule, row.text("key").unwrap_or_default(), &known) {
                let change = Error::invalid(change).in_rule(&rule.name);
                error::warn(&format!("rule set \"{rule_set}\": {change}"));
            }
        }
        Ok(())
    })
}
