//! Adding and removing overrides.

use std::ops::ControlFlow;

use rate_limit_core::host::Context;
use rate_limit_core::overrides::{Effect, Match};
use rate_limit_core::time::Instant;
use rate_limit_core::{Error, Filters, Result};

use super::lookup::{OverrideFinder, values};
use super::summary::Watched;
use crate::pg::function::Output;
use crate::pg::lock::Lock;
use crate::pg::relation::{Access, Range, Sees};
use crate::pg::trigger::Trigger;
use crate::pg::{JsonbBuf, Postgres};
use crate::store::Schema;
use crate::store::override_ids::{OverrideId, Shared};
use crate::store::overrides::{self, OverrideRow, Terms};

/// Each path costs every call a search, and every backend some memory.
const MAX_PATHS: usize = 64;

/// An override that is about to be saved.
pub struct Draft<'a> {
    pub rule: Option<&'a str>,
    pub effect: Effect,
    pub until: Instant,
    pub note: Option<&'a str>,
}

impl Draft<'_> {
    fn row(&self, rule_set: &str, id: OverrideId, matches: Option<JsonbBuf>) -> OverrideRow {
        let &Self { rule, effect, until, note } = self;
        let id = id.of_kind(effect).for_rule(rule);
        let terms = Terms { id, rule: rule.map(String::from), effect, until };
        OverrideRow { terms, rule_set: rule_set.to_owned(), matches, note: note.map(String::from) }
    }
}

/// Waits for a transaction that is renaming or dropping the rule set or one of its rules, and
/// keeps the next one out. The rule set has to be looked up again afterwards.
pub fn hold_names(rule_set: &str) {
    Lock::OverrideNames(OverrideId::first(rule_set).stripe()).share();
}

/// Replaces the override of that kind on the same value and rule. `filters` are the keys' on its path.
pub fn save(rule_set: &str, matches: &Match, filters: Filters, draft: &Draft<'_>) -> Result<()> {
    let (schema, on_path) = (Schema::current()?, OverrideId::first(rule_set).at(&matches.path));
    check_room(&schema, rule_set, on_path)?;
    let shown = JsonbBuf::from_value(&matches.shown(filters)?)?;
    let row = draft.row(rule_set, on_path.of_value(&matches.value()?), Some(shown));
    let is_repeated =
        |old: &Terms| old.effect.kind() == draft.effect.kind() && old.rule.as_deref() == draft.rule;
    overrides::replace(
        &schema,
        (row.terms.id, Shared::by_text(filters.lower)),
        is_repeated,
        Some(&row),
    )?;
    Ok(())
}

fn check_room(schema: &Schema, rule_set: &str, on_path: OverrideId) -> Result<()> {
    let (mut is_known, end) = (false, on_path.end(Shared::Path));
    let range = Range::Between(on_path.bytes(), end.bytes());
    overrides::open(schema, Access::Read)?.scan(range, Sees::Newest, |_| {
        is_known = true;
        Ok(ControlFlow::Break(()))
    })?;
    if !is_known && OverrideFinder::of_one(rule_set).summary()?.paths.len() >= MAX_PATHS {
        return Err(Error::past_limit(
            "a rule set's overrides may match at most 64 different paths",
        ));
    }
    Ok(())
}

/// Which of the overrides on one value are meant.
#[derive(Clone, Copy)]
pub struct Choice<'a> {
    /// With a kind, this is one override, and no rule means the one that names none.
    pub kind: Option<&'a str>,
    pub rule: Option<&'a str>,
}

impl Choice<'_> {
    const ALL: Self = Self { kind: None, rule: None };

    fn takes(self, terms: &Terms) -> bool {
        let has_rule = terms.rule.as_deref() == self.rule;
        match self.kind {
            Some(kind) => has_rule && terms.effect.kind() == kind,
            None => has_rule || self.rule.is_none(),
        }
    }
}

/// Removes the chosen overrides on one value. Returns how many.
pub fn lift(
    rule_set: &str,
    matches: &Match,
    filters: Filters,
    choice: Choice<'_>,
) -> Result<usize> {
    let id = OverrideId::first(rule_set).at(&matches.path).of_value(&matches.value()?);
    match remove(id, Shared::by_text(filters.lower), choice)? {
        0 if filters.hash => lift_by_digest(id, matches, choice),
        removed => Ok(removed),
    }
}

/// The table shows only the digest of a hashed value, and that must be enough to lift its row.
/// An id cannot be made from it, so this reads every row on the path of `on_path`.
fn lift_by_digest(on_path: OverrideId, matches: &Match, choice: Choice<'_>) -> Result<usize> {
    let (schema, wanted) = (Schema::current()?, matches.shown(Filters::default())?);
    let end = on_path.end(Shared::Path);
    let range = Range::Between(on_path.start(Shared::Path), end.bytes());
    let ids = overrides::open(&schema, Access::Read)?.collect(range, Sees::Newest, |found| {
        let OverrideRow { terms, matches, .. } = OverrideRow::read(found.row)?;
        let shown = matches.map(|it| it.get().to_value()).transpose()?;
        Ok((shown.as_ref() == Some(&wanted)).then_some(terms.id))
    })?;
    ids.into_iter().flatten().map(|id| remove(id, Shared::Spelling, choice)).sum()
}

pub fn pause(rule_set: &str, rule: Option<&str>, until: Instant) -> Result<()> {
    let draft = Draft { rule, effect: Effect::Pause, until, note: None };
    overrides::put(&Schema::current()?, &draft.row(rule_set, OverrideId::first(rule_set), None))
}

/// Ends the pause that names `rule`, or all of the rule set's. Returns how many.
pub fn resume(rule_set: &str, rule: Option<&str>) -> Result<usize> {
    remove(OverrideId::first(rule_set), Shared::Value, Choice { kind: None, rule })
}

fn remove(id: OverrideId, shared: Shared, choice: Choice<'_>) -> Result<usize> {
    Ok(overrides::replace(&Schema::current()?, (id, shared), |old| choice.takes(old), None)?.len())
}

/// Removes the overrides on the values of a context, but no wider range. Returns how many.
pub fn erase(finder: &OverrideFinder, context: &impl Context<Postgres>) -> Result<usize> {
    for name in finder.rule_sets() {
        hold_names(name);
    }
    let summary = finder.summary()?;
    let erase = |(watched, value): (&Watched, _)| {
        remove(watched.first.of_value(&value), Shared::by_text(watched.ignores_case), Choice::ALL)
    };
    values(&summary, context).map(erase).sum()
}

/// The trigger on the table, which is how restored and replicated rows take effect.
pub fn follow(trigger: &Trigger<'_>) -> Result<Output> {
    if trigger.operation() != "DELETE"
        && let Some(row) = trigger.row()
    {
        overrides::check(row, trigger.updated_row())?;
    }
    if trigger.row().is_none() || trigger.is_after() {
        overrides::announce(&Schema::current()?);
    }
    Ok(trigger.proceed(&[]))
}
