//! Finding the entries of several counters side by side.

use rate_limit_core::Id;
use rate_limit_core::rule::Storage;
use smallvec::SmallVec;

use super::database::Database;
use super::state::Entries;
use super::target::Target;
use crate::shmem::{Locking, Pin, Purpose, USUAL_ENTRY};

/// The search for one counter's entry.
pub struct Lookup {
    pub id: Id,
    storage: Storage,
    /// Set once the entry has been found, loaded and in the storage where it belongs.
    pub pin: Option<Pin<Entries>>,
}

impl Lookup {
    pub fn new(target: &Target<'_>) -> Self {
        Self { id: target.identity.id(), storage: target.placement.storage, pin: None }
    }

    /// Pins the entries that are ready for use and can be had without waiting. The others are left
    /// to [`Target::pin`].
    pub fn try_all<'a>(database: &Database, lookups: impl Iterator<Item = &'a mut Self>) {
        let mut lookups: SmallVec<[_; 64]> = lookups.collect();
        let ids: SmallVec<[_; 64]> = lookups.iter().map(|lookup| lookup.id).collect();
        Entries::prefetch(&ids, (USUAL_ENTRY, Purpose::Write), |position, locked| {
            let Self { id, storage, pin } = &mut *lookups[position];
            let entry = locked.find(*id, |entry| entry.is_current(database));
            *pin = entry.filter(|entry| entry.value.storage == *storage).map(|entry| {
                entry.cells.prefetch();
                entry.pin()
            });
        });
    }
}
