//! Finding the overrides that match a call.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

use rate_limit_core::Result;
use rate_limit_core::host::Context;
use rate_limit_core::member_path::MemberPath;
use rate_limit_core::overrides::{MatchValue, Override, Overrides};
use rate_limit_core::rule::Rule;
use rate_limit_core::time::Instant;

use super::search::search;
use super::summary::{Summary, Watched, in_scope};
use crate::pg::index_scan::IndexScan;
use crate::pg::relation::Access;
use crate::pg::{JsonbBuf, Postgres, hooks};
use crate::store::Schema;
use crate::store::overrides;

/// Finds the overrides of one rule set, and of those that it includes.
pub struct OverrideFinder {
    /// The rule set that is called. A document that is not saved has no name.
    own: Option<String>,
    included: BTreeSet<String>,
    /// The paths whose values some key puts in lower case.
    lowered: BTreeSet<MemberPath>,
    /// [`hooks::override_changes`] before the summary was read.
    changes: Cell<Option<u64>>,
    is_empty: Cell<bool>,
    summary: RefCell<Rc<Summary>>,
}

impl OverrideFinder {
    pub fn new<M: AsRef<Rule<Postgres>>>(rule_set: Option<&str>, members: &[M]) -> Self {
        let rules = members.iter().map(M::as_ref);
        Self {
            own: rule_set.map(String::from),
            included: rules.clone().flat_map(Rule::sources).map(String::from).collect(),
            lowered: rules.flat_map(Rule::lowered_paths).cloned().collect(),
            changes: Cell::new(None),
            is_empty: Cell::new(true),
            summary: RefCell::default(),
        }
    }

    /// For the overrides of a rule set itself.
    pub(super) fn of_one(rule_set: &str) -> Self {
        Self::new::<Rule<Postgres>>(Some(rule_set), &[])
    }

    /// The rule sets whose overrides it finds, in order.
    pub(super) fn rule_sets(&self) -> BTreeSet<&str> {
        self.included.iter().chain(&self.own).map(String::as_str).collect()
    }

    /// Whether there is no override at all, which is all that most calls ask.
    pub fn is_empty(&self) -> Result<bool> {
        if self.changes.get() != Some(hooks::override_changes()) {
            self.refresh()?;
        }
        Ok(self.is_empty.get())
    }

    fn refresh(&self) -> Result<()> {
        let (schema, changes) = (Schema::current()?, hooks::override_changes());
        let mut summary = Summary::default();
        for name in self.rule_sets() {
            summary.add(&schema, name, self.included.contains(name), &self.lowered)?;
        }
        self.is_empty.set(summary.paths.is_empty() && summary.pauses.is_empty());
        self.summary.replace(Rc::new(summary));
        self.changes.set(Some(changes));
        Ok(())
    }

    pub(super) fn summary(&self) -> Result<Rc<Summary>> {
        self.is_empty()?;
        Ok(self.summary.borrow().clone())
    }

    /// The paths at which overrides look.
    pub fn paths(&self) -> Result<Vec<MemberPath>> {
        Ok(self.summary()?.paths.iter().map(|it| it.scope.path.clone()).collect())
    }

    /// Those that match a context, which may be partial, and have not ended by `now`.
    pub fn find(&self, context: &impl Context<Postgres>, now: Instant) -> Result<Overrides> {
        let summary = self.summary()?;
        let mut found: Vec<_> =
            summary.pauses.iter().filter(|it| it.until > now).cloned().collect();
        let wanted: Vec<_> = values(&summary, context).collect();
        if wanted.is_empty() {
            return Ok(Overrides(found));
        }
        let table = overrides::open(&Schema::current()?, Access::Read)?;
        let mut scan = IndexScan::begin(&table);
        for (watched, value) in wanted {
            search(&mut scan, watched, &value, |terms| {
                if terms.until > now {
                    found.push(in_scope(&watched.scope, terms));
                }
            })?;
        }
        Ok(Overrides(found))
    }

    /// An override's match and note, which a decision does not read. Both are `None` if its row has
    /// just gone.
    pub fn match_and_note(found: &Override) -> Result<(Option<JsonbBuf>, Option<String>)> {
        let row = overrides::fetch(&Schema::current()?, &found.id)?;
        Ok(row.map_or((None, None), |row| (row.matches, row.note)))
    }
}

/// The values of a context that overrides could match.
pub(super) fn values<'a>(
    summary: &'a Summary,
    context: &'a impl Context<Postgres>,
) -> impl Iterator<Item = (&'a Watched, MatchValue<'a>)> {
    summary.paths.iter().filter_map(|watched| {
        let value = MatchValue::of(context.member(&watched.scope.path.0))?;
        let is_possible = match value {
            MatchValue::Text(_) => watched.has_texts,
            MatchValue::Network(_) => !watched.prefixes_for(&value).is_empty(),
        };
        is_possible.then_some((watched, value))
    })
}
