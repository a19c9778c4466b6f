//! Reading counters without taking shared memory. That works when it is full, and on a standby,
//! where rows change without our knowing.

use std::rc::Rc;

use rate_limit_core::counter::{Cells, CounterMut};
use rate_limit_core::local::LocalCounter;
use rate_limit_core::{Id, LatestLimit, Result};

use super::database::Database;
use super::state::{Denials, Entries};
use super::target::Target;
use super::transaction::{Fate, TRANSACTION};
use crate::pg::session;
use crate::shmem::{Entry, Locking, PARTITIONS, Pin};

/// What is known of a counter besides its usage.
pub struct Remarks {
    pub limit: Option<LatestLimit>,
    pub denials: Denials,
}

/// A closure that takes a counter, wherever its cells are. It may run under a partition's lock.
pub trait Reader {
    type Output;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, remarks: Remarks) -> Self::Output;
}

impl Target<'_> {
    /// Reads the counter as this transaction sees it: from its entry, or else from the tables.
    /// Like any use of an entry, this makes the transaction's end look at it.
    pub fn look<R: Reader>(&self, database: &Rc<Database>, reader: R) -> Result<R::Output> {
        let id = self.identity.id();
        if let Some(mut entry) = Entries::lock_for(id).find(id, |entry| entry.is_current(database))
        {
            let remarks = Remarks { limit: entry.value.limit(), denials: entry.value.denials() };
            return Ok(TRANSACTION.with(|open| {
                open.operate(database, &mut entry, Fate::Held, |it| reader.read(it, remarks))
            }));
        }
        let stored = self.read_tables(database, id)?.counter;
        let remarks =
            Remarks { limit: stored.as_ref().and_then(|it| it.limit), denials: Denials::NONE };
        let mut copy =
            LocalCounter::restore(self.identity.shape, stored.as_ref().map(|it| &it.state))?;
        Ok(copy.with(|counter| reader.read(counter, remarks)))
    }

    /// A copy of the counter, with what open transactions hold.
    pub fn copy(&self, database: &Rc<Database>) -> Result<LocalCounter> {
        let state = self.look(database, LiveState)?;
        LocalCounter::restore(self.identity.shape, Some(&state))
    }
}

struct LiveState;

impl Reader for LiveState {
    type Output = rate_limit_core::counter::State;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Self::Output {
        counter.live_state()
    }
}

/// Visits the entries that are `wanted`, of one group or of all. `visit` runs under no lock.
pub fn each_entry(
    group: Option<Id>,
    wanted: impl Fn(&Entry<'_, Entries>) -> bool,
    mut visit: impl FnMut(Pin<Entries>) -> Result<()>,
) -> Result<()> {
    for partition in 0..PARTITIONS {
        // A pin keeps an entry from being loaded again, so only one is pinned at a time.
        let mut ids = Vec::new();
        let note = |entry: &mut Entry<'_, Entries>| ids.extend(wanted(entry).then(|| entry.id()));
        match group {
            Some(group) => Entries::lock_one(partition).for_each_in(group, note),
            None => Entries::lock_one(partition).for_each(note),
        }
        for id in ids {
            session::check_for_interrupts();
            let pin = Entries::lock_one(partition).find(id, &wanted).map(|entry| entry.pin());
            if let Some(pin) = pin {
                visit(pin)?;
            }
        }
    }
    Ok(())
}
