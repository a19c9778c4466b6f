//! What a rollback undoes in counters besides holds. Both kinds matter most in users' tests.
//!
//! - A counter's time never steps back, so a call with `rate_limit.now` in the year 2040 would leave
//!   its key there for everyone. A rollback rewinds the counter.
//! - Attempts and blocks outlast a rollback, but not that of their own rule's definition. No other
//!   transaction can have a part in such a counter, so the rollback erases it.

use std::collections::{BTreeMap, BTreeSet};

use rate_limit_core::counter::{Bookmark, Hold, NO_OWNER, Owner, StateChange};
use rate_limit_core::time::Instant;
use rate_limit_core::{Identity, encoding};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::database::SharedDatabase;
use super::state::{Denials, Entries};
use crate::shmem::{Entry, Locking, Pin};
use crate::store::{Series, SetName};

/// The most rewinds that a transaction keeps. Each pins its entry, so there are fewer for entries
/// that no hold would pin anyway.
const MOST_REWINDS: usize = 100_000;
const MOST_REWINDS_WITHOUT_HOLD: usize = 256;

/// How to take one counter back to a bookmark.
struct Undo {
    /// The subtransaction whose rollback looks at it.
    owner: Owner,
    /// The subtransaction that made or cleared the counter's rule. The rollback of a later one keeps
    /// this undo for an outer one. `Owner::MAX` if every rollback applies it.
    maker: Owner,
    pin: Pin<Entries>,
    bookmark: Bookmark,
    action: Action,
}

enum Action {
    Rewind {
        /// The time of the entry's earliest bookmark that is current.
        since: Instant,
        /// The position of the entry's rewind before this one.
        previous: Option<usize>,
        /// A worker may have saved the counter at the later time.
        may_be_saved: bool,
    },
    Erase,
}

/// A subtransaction's first edit of a rule set.
struct Edit {
    owner: Owner,
    generation: i64,
    /// The `rule` of each counter that the set could have had before.
    series: BTreeSet<String>,
}

pub struct UndoLog {
    /// This transaction has read a clock that is set by hand.
    pub is_frozen: bool,
    /// Oldest first.
    undos: Vec<Undo>,
    /// The position of each entry's latest rewind.
    rewinds: FxHashMap<u64, usize>,
    /// The entries that are to be erased.
    new_counters: FxHashSet<u64>,
    /// By the rule set's stored name, oldest first.
    edits: BTreeMap<String, Vec<Edit>>,
    /// No edit is by a later subtransaction.
    last_editor: Owner,
}

impl UndoLog {
    pub const fn new() -> Self {
        Self {
            is_frozen: false,
            undos: Vec::new(),
            rewinds: FxHashMap::with_hasher(FxBuildHasher),
            new_counters: FxHashSet::with_hasher(FxBuildHasher),
            edits: BTreeMap::new(),
            last_editor: 0,
        }
    }

    /// Whether [`Self::note_edit`] would add nothing.
    pub fn has_edit(&self, set: SetName<'_>, owner: Owner) -> bool {
        let last = self.edits.get(set.name).and_then(|edits| edits.last());
        last.is_some_and(|edit| edit.owner == owner && edit.generation == set.generation)
    }

    /// Notes that a rule set with these rules is about to be edited.
    pub fn note_edit<'a>(
        &mut self,
        set: SetName<'_>,
        owner: Owner,
        rules: impl Iterator<Item = Series<'a>>,
    ) {
        let series = rules.flat_map(|rule| [rule, rule.of_accounts()]).map(|it| it.to_string());
        let edit = Edit { owner, generation: set.generation, series: series.collect() };
        self.edits.entry(set.name.to_owned()).or_default().push(edit);
        self.last_editor = self.last_editor.max(owner);
    }

    /// Whether a rollback of `owner` may undo an edit.
    pub(super) fn may_have_edits_of(&self, owner: Owner) -> bool {
        self.last_editor >= owner
    }

    /// Whether the transaction has used a rule that only it can see.
    pub fn has_new_counters(&self) -> bool {
        !self.new_counters.is_empty()
    }

    /// The subtransaction that made a counter's rule, if it is one of this transaction's.
    pub fn maker(&self, counter: &Identity<'_>) -> Option<Owner> {
        let edits = self.edits.get(counter.rule_set)?.iter();
        let edits = edits.filter(|edit| edit.generation == counter.generation);
        edits.take_while(|edit| !edit.series.contains(counter.rule)).last().map(|edit| edit.owner)
    }

    /// Comes before each operation. A counter that is not empty is from an earlier rule of that name.
    pub(super) fn note_use(&mut self, entry: &mut Entry<'_, Entries>, owner: Owner) {
        if !self.edits.is_empty()
            && !self.new_counters.contains(&entry.key())
            && entry.value.counter.expires_at(&entry.cells) == 0
            && let Some(maker) = encoding::decode(entry.label()).ok().and_then(|it| self.maker(&it))
            && let Some(bookmark) = entry.counter(&mut Hold::default(), NO_OWNER).bookmark()
        {
            self.new_counters.insert(entry.key());
            let (pin, action) = (entry.pin(), Action::Erase);
            self.undos.push(Undo { owner, maker, pin, bookmark, action });
        }
    }

    /// The position of an entry's latest rewind, unless something has become final since.
    fn current_rewind(&self, entry: &Entry<'_, Entries>) -> Option<usize> {
        let position = *self.rewinds.get(&entry.key())?;
        self.undos[position].bookmark.is_current(&entry.value.counter).then_some(position)
    }

    /// The earliest time that a rollback may take an entry back to.
    pub(super) fn earliest_time(&self, entry: &Entry<'_, Entries>) -> Instant {
        match self.current_rewind(entry).map(|position| &self.undos[position].action) {
            Some(&Action::Rewind { since, .. }) => since,
            _ => entry.value.counter.time(0),
        }
    }

    /// Comes after an operation under a frozen clock, with the bookmark from before it.
    pub(super) fn note_time(
        &mut self,
        entry: &Entry<'_, Entries>,
        bookmark: Bookmark,
        owner: Owner,
        is_held: bool,
    ) {
        let (previous, is_behind) = (self.current_rewind(entry), !entry.value.pending.is_empty());
        if let Some(undo) = previous.map(|position| &mut self.undos[position])
            && let Action::Rewind { may_be_saved, .. } = &mut undo.action
            && undo.owner == owner
        {
            *may_be_saved |= is_behind;
            return;
        }
        let most = if is_held { MOST_REWINDS } else { MOST_REWINDS_WITHOUT_HOLD };
        let count = self.undos.len() - self.new_counters.len();
        if entry.value.counter.time(0) > bookmark.time() && count < most {
            let since = self.earliest_time(entry).min(bookmark.time());
            let action = Action::Rewind { since, previous, may_be_saved: is_behind };
            self.rewinds.insert(entry.key(), self.undos.len());
            self.undos.push(Undo { owner, maker: Owner::MAX, pin: entry.pin(), bookmark, action });
        }
    }

    /// Keeps an entry's time from going back before attempts that only `clearer`'s rollback drops.
    pub(super) fn leave_time_to(&mut self, entry: &Entry<'_, Entries>, clearer: Owner) {
        let mut next = self.rewinds.get(&entry.key()).copied();
        while let Some(undo) = next.map(|position| &mut self.undos[position])
            && let Action::Rewind { previous, .. } = undo.action
            && undo.maker > clearer
        {
            (undo.maker, next) = (clearer, previous);
        }
    }

    /// Undoes what `owner` and all that started after it have done. Comes after their holds have
    /// been rolled back. Neither allocates nor fails.
    pub(super) fn roll_back(&mut self, database: &SharedDatabase, owner: Owner) {
        let parent = owner.saturating_sub(1);
        if self.may_have_edits_of(owner) {
            self.last_editor = parent;
            self.edits.values_mut().for_each(|edits| edits.retain(|edit| edit.owner < owner));
        }
        let start =
            self.undos.iter().rposition(|undo| undo.owner < owner).map_or(0, |last| last + 1);
        for undo in self.undos[start..].iter_mut().rev() {
            match undo.action {
                // The rule stays, until the rollback of an outer subtransaction.
                _ if undo.maker < owner => undo.owner = parent,
                Action::Rewind { previous, may_be_saved, .. } => {
                    undo.rewind(database, may_be_saved);
                    match (previous, self.rewinds.get_mut(&undo.pin.key())) {
                        (Some(previous), Some(latest)) => *latest = previous,
                        _ => _ = self.rewinds.remove(&undo.pin.key()),
                    }
                }
                Action::Erase => {
                    undo.erase(database);
                    self.new_counters.remove(&undo.pin.key());
                }
            }
        }
        self.undos.extract_if(start.., |undo| undo.owner >= owner).for_each(drop);
        self.link_rewinds(start);
    }

    /// Finds the rewinds from `start` on again, after others among them have been removed.
    fn link_rewinds(&mut self, start: usize) {
        for (position, undo) in self.undos.iter_mut().enumerate().skip(start) {
            if let Action::Rewind { previous, .. } = &mut undo.action
                && let Some(latest) = self.rewinds.get_mut(&undo.pin.key())
            {
                if *previous >= Some(start) {
                    *previous = Some(*latest);
                }
                *latest = position;
            }
        }
    }
}

impl Undo {
    fn rewind(&self, database: &SharedDatabase, may_be_saved: bool) {
        let mut locked = Entries::lock_one(self.pin.partition());
        let mut entry = locked.get(&self.pin);
        let is_rewound = entry.counter(&mut Hold::default(), NO_OWNER).rewind(&self.bookmark);
        if is_rewound && may_be_saved && entry.is_in(database) {
            entry.note_unsaved(database, StateChange::NeedsRewrite);
        }
    }

    fn erase(&self, database: &SharedDatabase) {
        let mut locked = Entries::lock_one(self.pin.partition());
        let mut entry = locked.get(&self.pin);
        let may_be_saved = !self.bookmark.is_current(&entry.value.counter);
        if entry.counter(&mut Hold::default(), NO_OWNER).erase(&self.bookmark) {
            entry.value.set_limit(None);
            entry.value.set_denials(Denials::NONE);
            if may_be_saved && entry.is_in(database) {
                entry.note_unsaved(database, StateChange::NeedsRewrite);
            }
        }
    }
}
