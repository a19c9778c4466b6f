//! What a rule's counters, reservations and statistics are stored under, whatever it is called today.

use std::fmt;
use std::rc::Rc;

use rate_limit_core::rule::Storage;
use rate_limit_core::time::Instant;
use rate_limit_core::{HeldBy, Identity, Shape};
use serde::{Deserialize, Serialize};

use super::storages::{StoragePair, Storages};

/// A rule set, by the name that it is stored under.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SetName<'a> {
    pub name: &'a str,
    pub generation: i64,
}

impl<'a> SetName<'a> {
    pub fn of(counter: &Identity<'a>) -> Self {
        Self { name: counter.rule_set, generation: counter.generation }
    }
}

/// The `rule` of a counter: the rule's stored name, and the clearing that the counter came after.
#[derive(Clone, Copy)]
pub struct Series<'a> {
    pub rule: &'a str,
    pub cleared_at: Option<Instant>,
}

impl<'a> Series<'a> {
    const MARK: &'static str = "#cleared:";
    /// No clearing is earlier, so a smaller number after the mark is part of a rule's own name.
    pub const FIRST_CLEARING: Instant = 10i64.pow(15);

    pub fn parse(text: &'a str) -> Self {
        if let Some((rule, at)) = text.rsplit_once(Self::MARK)
            && let Ok(at @ Self::FIRST_CLEARING..) = at.parse()
        {
            return Self { rule, cleared_at: Some(at) };
        }
        Self { rule: text, cleared_at: None }
    }

    /// The same rule's credit and history. They count as later than any clearing, and so outlive all.
    pub fn of_accounts(self) -> Self {
        Self { cleared_at: Some(Instant::MAX), ..self }
    }
}

impl fmt::Display for Series<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.cleared_at {
            Some(at) => write!(f, "{}{}{at}", self.rule, Self::MARK),
            None => f.write_str(self.rule),
        }
    }
}

/// It outlives the rule's row: a rule that is put back under its name has the same identity.
pub struct RuleIdentity {
    rule_set: String,
    generation: i64,
    /// The rule's stored name.
    pub rule: String,
    cleared_at: Option<Instant>,
    /// When it was cleared, oldest first.
    pub clearings: Option<Rc<[Instant]>>,
    /// Each [`Series`] as text, which every call needs.
    usage_series: String,
    account_series: String,
    pub storages: Storages,
}

impl RuleIdentity {
    pub(super) fn new(
        set: SetName<'_>,
        series: Series<'_>,
        clearings: Option<Rc<[Instant]>>,
        storages: Storages,
    ) -> Self {
        Self {
            rule_set: set.name.to_owned(),
            generation: set.generation,
            rule: series.rule.to_owned(),
            cleared_at: series.cleared_at,
            clearings,
            usage_series: series.to_string(),
            account_series: series.of_accounts().to_string(),
            storages,
        }
    }

    pub fn set(&self) -> SetName<'_> {
        SetName { name: &self.rule_set, generation: self.generation }
    }

    /// The counter that the rule has today for a key.
    pub fn counter<'a>(&'a self, key: &'a str, shape: Shape) -> Identity<'a> {
        Identity {
            rule_set: &self.rule_set,
            generation: self.generation,
            rule: if shape.is_account() { &self.account_series } else { &self.usage_series },
            key,
            shape,
            first_storage: storage(self.storages.first, shape),
        }
    }

    /// Where the rule keeps its counters of this shape.
    pub fn storage(&self, shape: Shape) -> Storage {
        storage(self.storages.current, shape)
    }

    /// Whether a counter of this shape may still be in an earlier storage.
    pub fn has_moved(&self, shape: Shape) -> bool {
        self.storages.has_moved && fixed_storage(shape).is_none()
    }

    /// Whether a counter is the rule's, or was until a clearing.
    pub fn is_rule_of(&self, counter: &Identity<'_>) -> bool {
        SetName::of(counter) == self.set() && Series::parse(counter.rule).rule == self.rule
    }

    /// Whether a counter was the rule's until a clearing.
    pub fn has_cleared(&self, counter: &Identity<'_>) -> bool {
        self.is_rule_of(counter) && Series::parse(counter.rule).cleared_at < self.cleared_at
    }
}

/// The storage of a shape for which the rule has no say.
fn fixed_storage(shape: Shape) -> Option<Storage> {
    match shape {
        Shape::Concurrency { held_by: HeldBy::Transaction } => Some(Storage::Memory),
        Shape::Allocation => Some(Storage::Logged),
        _ if shape.is_account() => Some(Storage::Logged),
        _ => None,
    }
}

fn storage(pair: StoragePair, shape: Shape) -> Storage {
    fixed_storage(shape).unwrap_or(if shape == Shape::Block { pair.blocks } else { pair.usage })
}
