//! Undoing what `rate_limit.now` has done to counters, when its transaction rolls back.
//!
//! A counter's time never steps back, so a call in the year 2040 would otherwise leave its key
//! there for everyone.

use rate_limit_core::counter::{Bookmark, Effect, Hold, Owner};
use rate_limit_core::time::Instant;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::database::SharedDatabase;
use super::state::Entries;
use crate::shmem::{Entry, Locking, Pin};

/// The most bookmarks that a transaction keeps. Each pins its entry, so there are fewer for
/// entries that no hold would pin anyway.
const MOST: usize = 100_000;
const MOST_WITHOUT_HOLD: usize = 256;

struct Rewind {
    owner: Owner,
    pin: Pin<Entries>,
    bookmark: Bookmark,
    /// The time of the entry's earliest bookmark that is current.
    since: Instant,
    /// The position of the entry's bookmark before this one.
    previous: Option<usize>,
    /// A worker may have saved the counter at the later time.
    was_behind: bool,
}

pub struct Rewinds {
    /// This transaction has read a clock that is set by hand.
    pub is_frozen: bool,
    rewinds: Vec<Rewind>,
    /// The position of each entry's latest bookmark.
    latest: FxHashMap<u64, usize>,
}

impl Rewinds {
    pub const fn new() -> Self {
        Self {
            is_frozen: false,
            rewinds: Vec::new(),
            latest: FxHashMap::with_hasher(FxBuildHasher),
        }
    }

    fn current(&self, entry: &Entry<'_, Entries>) -> Option<usize> {
        let is_current = |&at: &usize| self.rewinds[at].bookmark.is_current(&entry.value.counter);
        self.latest.get(&entry.key()).copied().filter(is_current)
    }

    /// The earliest time that a rollback may take an entry back to.
    pub(super) fn since(&self, entry: &Entry<'_, Entries>) -> Instant {
        self.current(entry).map_or(entry.value.counter.time(0), |at| self.rewinds[at].since)
    }

    /// Notes an operation, given the bookmark from before it.
    pub(super) fn note(
        &mut self,
        entry: &Entry<'_, Entries>,
        bookmark: Bookmark,
        owner: Owner,
        is_held: bool,
    ) {
        let (previous, was_behind) = (self.current(entry), !entry.value.pending.is_empty());
        if let Some(own) = previous.filter(|&at| self.rewinds[at].owner == owner) {
            self.rewinds[own].was_behind |= was_behind;
        } else if entry.value.counter.time(0) > bookmark.time()
            && self.rewinds.len() < if is_held { MOST } else { MOST_WITHOUT_HOLD }
        {
            let since = previous.map_or(bookmark.time(), |at| self.rewinds[at].since);
            self.latest.insert(entry.key(), self.rewinds.len());
            let pin = entry.pin();
            self.rewinds.push(Rewind { owner, pin, bookmark, since, previous, was_behind });
        }
    }

    /// Comes after the holds have been rolled back. Neither allocates nor fails.
    pub(super) fn roll_back(&mut self, database: &SharedDatabase, owner: Owner) {
        while let Some(rewind) = self.rewinds.pop_if(|rewind| rewind.owner >= owner) {
            match rewind.previous.zip(self.latest.get_mut(&rewind.pin.key())) {
                Some((previous, latest)) => *latest = previous,
                None => _ = self.latest.remove(&rewind.pin.key()),
            }
            let mut locked = Entries::lock_one(rewind.pin.partition());
            let mut entry = locked.get(&rewind.pin);
            let is_rewound = entry.counter(&mut Hold::default(), 0).rewind(&rewind.bookmark);
            if is_rewound && rewind.was_behind && entry.is_in(database) {
                entry.note_unsaved(database, Effect::Shrank);
            }
        }
    }
}
