//! Plain SQL on the tables of counters, such as a restore or TRUNCATE. Entries must follow it.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::counter::Owner;
use rate_limit_core::rule::Storage;
use rate_limit_core::{ErrorKind, Result};

use super::database::SharedDatabase;

/// For each storage, the earliest subtransaction that has written its table, and that has
/// truncated it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TableEdits {
    written: [Option<Owner>; 3],
    truncated: [Option<Owner>; 3],
}

impl TableEdits {
    pub const NONE: Self = Self { written: [None; 3], truncated: [None; 3] };

    pub fn note(&mut self, storage: Storage, truncates: bool, owner: Owner) {
        self.written[storage as usize].get_or_insert(owner);
        if truncates {
            self.truncated[storage as usize].get_or_insert(owner);
        }
    }

    fn written(&self, storage: Storage) -> bool {
        self.written[storage as usize].is_some()
    }

    pub fn truncated(&self, storage: Storage) -> bool {
        self.truncated[storage as usize].is_some()
    }

    /// Fails if this transaction has written the storage's table by hand: what it would load from
    /// there into shared memory may yet be rolled back.
    pub fn check_untouched(&self, storage: Storage) -> Result<()> {
        if !self.written(storage) {
            return Ok(());
        }
        let message =
            format!("this transaction has changed rate_limit.{}_counters", storage.name());
        Err(ErrorKind::InUse.error(message).hint("Commit it before deciding."))
    }

    pub fn roll_back(&mut self, subtransaction: Owner) {
        for owner in self.written.iter_mut().chain(&mut self.truncated) {
            owner.take_if(|owner| *owner >= subtransaction);
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::NONE
    }

    pub fn commit(&self, database: &SharedDatabase) {
        if self.is_empty() {
            return;
        }
        for (count, truncated) in database.truncations.iter().zip(self.truncated) {
            count.fetch_add(truncated.is_some().into(), SeqCst);
        }
        database.revision.fetch_add(1, SeqCst);
        database.announcements.fetch_add(1, SeqCst);
        database.has_leftovers.store(true, SeqCst);
        database.has_orphans.store(true, SeqCst);
    }
}
