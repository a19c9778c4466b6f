//! Checking that edited rule sets, and those that include them, are still whole.

use std::collections::{BTreeSet, HashMap};

use rate_limit_core::rule::{Outline, expand};
use rate_limit_core::{ErrorKind, Result};

use super::rows::{self, INCLUDE};
use crate::pg::relation::{Access, Range, ScanIndex, Sees};
use crate::pg::{Value, session};
use crate::store::rules::RULE_SET;
use crate::store::{Schema, TableName};

/// The rule set of each line that includes this one.
pub(super) fn includers(schema: &Schema, rule_set: &str) -> Result<Vec<String>> {
    let by_include = schema.open_by(
        TableName::Rules,
        ScanIndex { name: c"rules_include_idx", column: INCLUDE },
        Access::Read,
    )?;
    by_include.collect(Range::Equal(Value::Text(rule_set)), Sees::Newest, |found| {
        Ok(found.row.text(RULE_SET).unwrap_or_default().into_owned())
    })
}

/// A rule set that an earlier version stored may be past the limit on size. It can still be
/// restored, and its rows can be deleted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sizes {
    Checked,
    Ignored,
}

/// The caller holds the catalog's lock.
pub(super) fn check(schema: &Schema, edited: BTreeSet<String>, sizes: Sizes) -> Result<()> {
    let rules = schema.open(TableName::Rules, Access::Read)?;
    let mut outlines: HashMap<String, Vec<(Outline, usize)>> = HashMap::new();
    let load = &mut |rule_set: &str| {
        if !outlines.contains_key(rule_set) {
            let lines = rows::read(&rules, rule_set)?;
            outlines.insert(
                rule_set.to_owned(),
                lines.iter().map(|line| (line.outline(), line.size())).collect(),
            );
        }
        Ok(outlines[rule_set].clone())
    };
    let mut seen = edited.clone();
    let mut pending: Vec<_> = edited.into_iter().collect();
    while let Some(name) = pending.pop() {
        session::check_for_interrupts();
        let lines = load(&name)?;
        let includers = includers(schema, &name)?;
        if lines.is_empty()
            && let Some(includer) = includers.first()
        {
            let message =
                format!("cannot drop rule set \"{name}\" because \"{includer}\" includes it");
            return Err(ErrorKind::StillIncluded.error(message));
        }
        expand(&name, lines, load, |&size| if sizes == Sizes::Checked { size } else { 0 })
            .map_err(|error| error.within(format_args!("rule set \"{name}\"")))?;
        pending.extend(includers.into_iter().filter(|includer| seen.insert(includer.clone())));
    }
    Ok(())
}
