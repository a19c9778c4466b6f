//! Keeping a logical subscriber's charges of a quota for a bill that its publisher may yet start.
//!
//! Whatever stores such a charge also adds a record to the key's account, past any entry of it. The
//! publisher's rows keep those records like any [surplus](super::surplus).

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::counter::{Delta, NO_OWNER, SumOf};
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::JournalRecord;
use rate_limit_core::{Error, ErrorKind, Identity, Result, Shape, encoding};

use super::{replication, surplus};
use crate::ledger::{Database, Entries, SavedBy, TRANSACTION};
use crate::pg::relation::Relation;
use crate::pg::{hooks, session};
use crate::shmem::{Locking, partition_of};
use crate::store::counters::CounterRow;
use crate::store::{Series, journal};

/// The account that a quota's sum would be carried into.
pub struct FutureAccount<'a> {
    usage: Identity<'a>,
    series: String,
    pub sum: SumOf,
}

impl<'a> FutureAccount<'a> {
    /// `None` for any other counter.
    pub fn of(usage: &Identity<'a>) -> Option<Self> {
        let Shape::Quota { period: cycle } = usage.shape else { return None };
        let series = Series::parse(usage.rule);
        let sum = SumOf { cycle, clearing: series.cleared_at.unwrap_or(0) };
        Some(Self { usage: *usage, series: series.of_accounts().to_string(), sum })
    }

    fn identity(&self) -> Identity<'_> {
        let (shape, first_storage) = (Shape::Account, Storage::Logged);
        Identity { rule: &self.series, shape, first_storage, ..self.usage }
    }

    /// Fails if a call has taken the account up since a cutover. That call pins the entry before it looks
    /// for records that are being written, so either it or this gives way.
    pub fn append(&self, database: &Database, journal: &Relation, delta: Delta) -> Result<()> {
        database.has_surplus_lines.store(true, SeqCst);
        let (account, sequence) = (self.identity(), database.sequencer.take_number(true));
        let (id, record) = (account.id(), JournalRecord::new(&account, None, delta));
        journal::append(journal, id, sequence, &account, &record);
        if Entries::lock_for(id).find(id, |entry| entry.is_in(database)).is_none() {
            return Ok(());
        }
        if !is_still_subscriber(database) {
            return Err(self.overtaken());
        }
        replication::supersede(database, id);
        Ok(())
    }

    fn overtaken(&self) -> Error {
        ErrorKind::ReadOnly
            .error("a charge on a logical subscriber cannot commit after the cutover")
            .detail("The key's account has come into use in the meantime.".to_owned())
            .in_rule(Series::parse(&self.series).rule)
            .hint("Repeat the transaction.")
    }

    pub fn partition(&self) -> u32 {
        partition_of(self.identity().id())
    }

    /// Folds its records, unless the account has been started. The caller has its stripe. Returns false
    /// if its row or a record is locked.
    pub fn fold(&self, database: &Database, journal: &Relation, rows: &Relation) -> Result<bool> {
        if self.is_started(database)? {
            return Ok(true);
        }
        // What this command has written could not be deleted.
        hooks::next_command();
        let account = self.identity();
        let Some(row) = CounterRow::find(rows, account.id())? else { return Ok(false) };
        replication::fold_from_tables(database, journal, row, &account, None)
    }

    fn is_started(&self, database: &Database) -> Result<bool> {
        let stored = journal::recover(&database.schema, self.identity().id(), |_, _| true);
        Ok(surplus::unless_corrupt(stored)?.is_some_and(|it| !it.state.has_only_surplus()))
    }
}

/// Whether this transaction commits as a subscriber's. Fails if it has charged a sum as one, and the
/// key's account has come into use here without that charge.
pub fn commits_as_subscriber(database: &Database) -> Result<bool> {
    if !TRANSACTION.with(|open| open.has_surplus) {
        return Ok(database.schema.is_subscriber());
    }
    if is_still_subscriber(database) {
        return Ok(true);
    }
    for position in 0..TRANSACTION.with(|open| open.held.len()) {
        session::check_for_interrupts();
        let pin = TRANSACTION.with(|open| open.held[position].pin.clone());
        let Some(account) = FutureAccount::of(&encoding::decode(pin.label())?) else { continue };
        let is_charged = TRANSACTION.with(|open| {
            let (held, mut locked) = (&mut open.held[position], Entries::lock_one(pin.partition()));
            let mut entry = locked.get(&pin);
            let surplus = entry.counter(&mut held.hold, NO_OWNER).held_surplus(account.sum);
            held.saved_by == SavedBy::Journal && surplus.is_some()
        });
        if is_charged && account.is_started(database)? {
            return Err(account.overtaken());
        }
    }
    Ok(false)
}

fn is_still_subscriber(database: &Database) -> bool {
    hooks::catch_up();
    database.schema.is_subscriber()
}
