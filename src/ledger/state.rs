//! The table of counters' entries.

use rate_limit_core::counter::{Counter, StateChange};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::Sequence;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, LatestLimit};

use crate::store::DatabaseKey;
use crate::{shareable, shared_table};

/// An entry's label is its counter's encoded identity, and its id is the digest of that.
pub struct Entries;

shared_table!(Entries, number: 1, fixed: DatabaseKey, value: EntryState);

shareable! {
    /// What an entry has that its row lacks.
    #[derive(Clone, Copy)]
    pub struct Pending {
        /// When the oldest unsaved change was made.
        pub since: Instant,
        /// The counter has no journal record with a lower number. This keeps a fold from going
        /// through the records that earlier folds have deleted.
        pub first_record: Sequence,
        /// What a window has been charged in no record, in millionths. A publisher's change to the
        /// counter leaves only this of what is unsaved.
        pub charged: u64,
        /// How many journal records there are to fold.
        pub records: u32,
        /// One of them is from after the last pass that left the counter unfolded.
        pub has_new_record: bool,
        /// How what is final differs from the row and the journal together.
        pub unsaved: StateChange,
        /// The counter has moved, and may have left a row or records in another storage.
        pub moved: bool,
    }
}

impl Pending {
    pub const NONE: Self = Self {
        since: 0,
        first_record: 0,
        charged: 0,
        records: 0,
        has_new_record: false,
        unsaved: StateChange::Unchanged,
        moved: false,
    };

    pub fn is_unsaved(&self) -> bool {
        self.unsaved != StateChange::Unchanged
    }

    /// Has what is unsaved go into the row, and not into a record that adds to it.
    pub fn must_rewrite(&mut self) {
        if self.is_unsaved() {
            self.unsaved = StateChange::NeedsRewrite;
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.is_unsaved() && self.records == 0 && !self.moved
    }
}

shareable! {
    #[derive(Clone, Copy)]
    pub struct EntryState {
        pub counter: Counter,
        /// Twice the limit at the latest call, and one more if it is scaled. Negative for none.
        /// As bytes it needs no padding.
        pub(super) limit: [u8; 16],
        pub pending: Pending,
        /// See [`Denials`]. As two fields they fit where there would be padding.
        pub(super) last_denied_at: Instant,
        pub(super) denied: u32,
        /// The database's `truncations` and `revision` when the row was read.
        pub truncations: u32,
        pub revision: u32,
        pub storage: Storage,
        pub loaded: bool,
        /// A publisher has changed the row or the records since they were loaded, or is about to.
        /// The entry's own state is then never saved, and each call reads the tables.
        pub superseded: bool,
        /// Being superseded, it may have changes that are neither pending nor in a table.
        pub has_lost_changes: bool,
    }
}

pub(super) const NO_LIMIT: [u8; 16] = (-1i128).to_ne_bytes();

// With a label of up to 64 bytes, an entry then fits the arena's size class of 448 bytes.
const _: () = assert!(size_of::<EntryState>() <= 264);

/// The calls that a counter has denied since its entry was made. They are never saved.
#[derive(Clone, Copy)]
pub struct Denials {
    pub count: u32,
    pub latest: Instant,
}

impl Denials {
    pub const NONE: Self = Self { count: 0, latest: 0 };

    pub fn plus(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            latest: self.latest.max(other.latest),
        }
    }
}

impl EntryState {
    pub fn denials(&self) -> Denials {
        Denials { count: self.denied, latest: self.last_denied_at }
    }

    pub fn set_denials(&mut self, denials: Denials) {
        (self.denied, self.last_denied_at) = (denials.count, denials.latest);
    }

    pub fn note_denial(&mut self, now: Instant) {
        (self.denied, self.last_denied_at) = (self.denied.saturating_add(1), now);
    }

    pub fn limit(&self) -> Option<LatestLimit> {
        let packed = i128::from_ne_bytes(self.limit);
        (packed >= 0)
            .then_some(LatestLimit { amount: Amount(packed >> 1), is_scaled: packed & 1 == 1 })
    }

    pub fn set_limit(&mut self, limit: Option<LatestLimit>) {
        let pack = |limit: LatestLimit| limit.amount.0 << 1 | i128::from(limit.is_scaled);
        self.limit = limit.map_or(NO_LIMIT, |limit| pack(limit).to_ne_bytes());
    }
}
