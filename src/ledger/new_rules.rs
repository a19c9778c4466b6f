//! The counters of rules that only the current transaction can see.
//!
//! Attempts and blocks outlast a rollback, but not that of their own rule's definition. No other
//! transaction can have a part in such a counter, so the rollback empties it.

use std::collections::{BTreeMap, BTreeSet};

use rate_limit_core::counter::{Bookmark, Effect, Hold, Owner};
use rate_limit_core::{Identity, encoding};

use super::database::SharedDatabase;
use super::state::{Denials, Entries};
use crate::shmem::{Entry, Locking, Pin};

/// A subtransaction that has edited a rule set.
struct Edit {
    owner: Owner,
    generation: i64,
    /// What the set's rules were counted under before.
    rules: BTreeSet<String>,
}

struct NewCounter {
    /// The subtransaction that made its rule.
    owner: Owner,
    pin: Pin<Entries>,
    empty: Bookmark,
}

pub struct NewRules {
    /// By the rule set's stored name, in order.
    edits: BTreeMap<String, Vec<Edit>>,
    counters: BTreeMap<u64, NewCounter>,
    /// No edit is by a later subtransaction.
    last_owner: Owner,
}

impl NewRules {
    pub const fn new() -> Self {
        Self { edits: BTreeMap::new(), counters: BTreeMap::new(), last_owner: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.edits.is_empty()
    }

    /// Whether [`Self::note_edit`] would add nothing.
    pub fn has_noted(&self, (rule_set, generation): (&str, i64), owner: Owner) -> bool {
        let last = self.edits.get(rule_set).and_then(|edits| edits.last());
        last.is_some_and(|edit| (edit.owner, edit.generation) == (owner, generation))
    }

    /// Notes that a rule set, whose rules are counted under these names, is about to be edited.
    pub fn note_edit(
        &mut self,
        (rule_set, generation): (&str, i64),
        owner: Owner,
        rules: BTreeSet<String>,
    ) {
        self.edits.entry(rule_set.to_owned()).or_default().push(Edit { owner, generation, rules });
        self.last_owner = self.last_owner.max(owner);
    }

    /// The subtransaction that made a counter's rule, if it is one of this transaction's.
    fn maker(&self, counter: &Identity<'_>) -> Option<Owner> {
        let edits = self.edits.get(counter.rule_set)?.iter();
        let edits = edits.filter(|edit| edit.generation == counter.generation);
        edits.take_while(|edit| !edit.rules.contains(counter.rule)).last().map(|edit| edit.owner)
    }

    /// Comes before each operation. A counter that is not empty is from an earlier rule of that name.
    pub(super) fn note_use(&mut self, entry: &mut Entry<'_, Entries>) {
        if !self.counters.contains_key(&entry.key())
            && entry.value.counter.expires_at(&entry.cells) == 0
            && let Some(owner) = encoding::decode(entry.label()).ok().and_then(|it| self.maker(&it))
            && let Some(empty) = entry.counter(&mut Hold::default(), 0).bookmark()
        {
            self.counters.insert(entry.key(), NewCounter { owner, pin: entry.pin(), empty });
        }
    }

    /// Comes after the holds have been rolled back. Neither allocates nor fails.
    pub(super) fn roll_back(&mut self, database: &SharedDatabase, owner: Owner) {
        if self.last_owner < owner {
            return;
        }
        self.last_owner = owner.saturating_sub(1);
        self.edits.values_mut().for_each(|edits| edits.retain(|edit| edit.owner < owner));
        self.counters.retain(|_, counter| {
            if counter.owner >= owner {
                counter.erase(database);
            }
            counter.owner < owner
        });
    }
}

impl NewCounter {
    fn erase(&self, database: &SharedDatabase) {
        let mut locked = Entries::lock_one(self.pin.partition());
        let mut entry = locked.get(&self.pin);
        let may_be_saved = !self.empty.is_current(&entry.value.counter);
        if entry.counter(&mut Hold::default(), 0).erase(&self.empty) {
            entry.value.set_limit(None);
            entry.value.set_denials(Denials::NONE);
            if may_be_saved && entry.is_in(database) {
                entry.note_unsaved(database, Effect::Shrank);
            }
        }
    }
}
