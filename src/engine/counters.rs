//! One atomic operation on several counters.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::counter::CounterMut;
use rate_limit_core::quota::Quota;
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::Sequence;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Counters, Error, ErrorKind, Handle, LatestLimit, Result, encoding};
use smallvec::SmallVec;

use super::clock::Clock;
use super::subscriber;
use crate::flush;
use crate::ledger::{
    Database, Denials, Entries, Fate, Placement, TRANSACTION, Target, Transaction,
};
use crate::pg::session;
use crate::shmem::{CellList, CellRef, Locked, Locking, Pin};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    Change,
    /// A change that a logical subscriber may make even to an account.
    Erase,
}

struct Pinned {
    pin: Pin<Entries>,
    placement: Placement,
    fate: Fate,
}

/// Counters that are pinned and loaded.
pub struct PinnedCounters {
    pub database: Rc<Database>,
    intent: Intent,
    /// The database's `announcements` before any was pinned.
    announcements: u32,
    counters: SmallVec<[Pinned; 8]>,
}

impl PinnedCounters {
    pub fn new(intent: Intent) -> Result<Self> {
        // A parallel worker's holds would belong to no transaction that commits.
        if session::in_parallel_query() {
            return Err(ErrorKind::Unsupported
                .error("cannot use a rate limit during a parallel query")
                .hint("Mark the calling function PARALLEL UNSAFE."));
        }
        let database = flush::database()?;
        let announcements = database.announcements.load(SeqCst);
        Ok(Self { database, intent, announcements, counters: SmallVec::new() })
    }

    /// `fate` is that of what is changed in this counter.
    pub fn add(&mut self, target: Target<'_>, fate: impl Into<Fate>) -> Result<Handle> {
        if target.placement.storage != Storage::Memory {
            if session::in_recovery() {
                return Err(not_on_standby(&target));
            }
            TRANSACTION.with(|open| open.edits.check_untouched(target.placement.storage))?;
            if self.intent == Intent::Change {
                subscriber::check_change(&self.database.schema, &target.identity)?;
            }
            if self.intent != Intent::Read {
                flush::request_worker(&self.database);
            }
        }
        let pin = flush::pin(&self.database, target)?;
        self.counters.push(Pinned { pin, placement: target.placement, fate: fate.into() });
        Ok(Handle(self.counters.len() - 1))
    }

    /// The same, for an operation that only takes usage away. `None` if there is no room for the
    /// counter, and it is empty anyway. What a concurrent call then charges to it stays.
    pub fn add_to_lower(
        &mut self,
        target: Target<'_>,
        fate: impl Into<Fate>,
    ) -> Result<Option<Handle>> {
        match self.add(target, fate) {
            Ok(handle) => Ok(Some(handle)),
            Err(error) if matches!(error.kind, ErrorKind::Full | ErrorKind::OverShare) => {
                let is_empty = target.copy(&self.database)?.expires_at() <= Clock::current()?.now();
                if is_empty { Ok(None) } else { Err(error) }
            }
            Err(error) => Err(error),
        }
    }

    /// Runs `body` with the counters locked. It must not call into Postgres, but for the clock. If
    /// it fails for lack of memory it must have charged nothing, and it is run again.
    pub fn with_locked<T>(
        &mut self,
        mut body: impl FnMut(&mut LockedCounters<'_>) -> Result<T>,
    ) -> Result<T> {
        let database = &self.database;
        loop {
            let counters = &self.counters[..];
            let result = flush::retrying(Some(database), || {
                let mut locked =
                    Entries::lock(counters.iter().map(|counter| counter.pin.partition()).collect());
                if !counters.iter().all(|counter| locked.get(&counter.pin).is_in(database)) {
                    return Ok(None);
                }
                let has_news = database.announcements.load(SeqCst) != self.announcements;
                TRANSACTION.with(|transaction| {
                    body(&mut LockedCounters { database, counters, locked, transaction, has_news })
                        .map(Some)
                })
            })?;
            if let Some(result) = result {
                return Ok(result);
            }
            // A table has been truncated since its counters were pinned.
            for counter in &mut self.counters {
                let identity = encoding::decode(counter.pin.label())?;
                let target = Target { identity, placement: counter.placement };
                counter.pin = flush::pin(database, target)?;
            }
        }
    }
}

/// For what is not worth failing a call whose counters are in memory.
pub fn unless_full<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind, ErrorKind::Full | ErrorKind::OverShare) => Ok(None),
        result => result.map(Some),
    }
}

pub fn not_on_standby(target: &Target<'_>) -> Error {
    ErrorKind::ReadOnly
        .error(format!(
            "storage: {} counters cannot be used on a standby",
            target.placement.storage.name()
        ))
        .in_rule(target.identity.rule)
        .hint("On a standby, memory rules work, and rl_peek reads logged ones.")
}

pub struct LockedCounters<'a> {
    database: &'a Rc<Database>,
    counters: &'a [Pinned],
    locked: Locked<Entries>,
    transaction: &'a mut Transaction,
    has_news: bool,
}

impl LockedCounters<'_> {
    fn run<T>(
        &mut self,
        handle: Handle,
        fate: Fate,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>) -> T,
    ) -> T {
        let entry = &mut self.locked.get(&self.counters[handle.0].pin);
        self.transaction.operate(self.database, entry, fate, operation)
    }

    /// Whether a quota may have got its first accounts since its counters were pinned. An account
    /// would miss a change that is then made without it, so the operation has to start again.
    pub fn may_lack_account(&self, quota: Quota<'_>) -> bool {
        self.has_news && quota.policy.shape.is_quota() && quota.account.handle.is_none()
    }

    /// What `operation` does is held by the transaction, whatever the counter counts.
    pub fn with_held(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>),
    ) {
        self.run(handle, Fate::Held, operation);
    }

    /// Has the transaction's record repeat a charge that has just been made, if that is an attempt
    /// on a logged counter. `restate` gets the attempt's number.
    pub fn journal_attempt(
        &mut self,
        handle: Handle,
        restate: impl FnOnce(&mut CounterMut<'_, CellList<'_>>, Sequence),
    ) {
        let Pinned { placement, fate, .. } = self.counters[handle.0];
        if fate == Fate::Final && placement.storage == Storage::Logged {
            let number = self.database.sequencer.take_number(false);
            self.with_held(handle, |counter| restate(counter, number));
        }
    }

    /// Moves each bucket that is deep in debt to the logged table, if its rule leaves that to us.
    pub fn log_debts(&mut self) {
        for (position, counter) in self.counters.iter().enumerate() {
            let mut entry = self.locked.get(&counter.pin);
            if counter.placement.logs_debt
                && entry.value.storage != Storage::Logged
                && entry.has_lasting_debt()
            {
                entry.move_to(self.database, Storage::Logged);
                // The transaction learns of the move, and so journals its hold.
                self.with(Handle(position), |_| ());
            }
        }
    }

    /// For a counter that is being erased: a journal record would have its key.
    pub fn leave_no_record(&mut self, handle: Handle) {
        let entry = self.locked.get(&self.counters[handle.0].pin);
        entry.value.set_denials(Denials::NONE);
        self.transaction.leave_to_worker(&entry);
    }

    pub fn note_denial(&mut self, handle: Handle, now: Instant) {
        self.locked.get(&self.counters[handle.0].pin).value.note_denial(now);
    }

    /// Remembers the limit that a counter is under, for reports.
    pub fn note_limit(&mut self, handle: Handle, limit: Option<LatestLimit>) {
        self.locked.get(&self.counters[handle.0].pin).value.set_limit(limit);
    }

    /// The same, if no call has said it.
    pub fn note_first_limit(&mut self, handle: Handle, limit: Option<Amount>) {
        let entry = self.locked.get(&self.counters[handle.0].pin);
        let first = limit.map(|amount| LatestLimit { amount, is_scaled: false });
        entry.value.set_limit(entry.value.limit().or(first));
    }
}

impl Counters for LockedCounters<'_> {
    type Ref = CellRef;
    type Cells<'c> = CellList<'c>;

    fn with<T>(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>) -> T,
    ) -> T {
        self.run(handle, self.counters[handle.0].fate, operation)
    }

    fn with_final<T>(
        &mut self,
        handle: Handle,
        operation: impl FnOnce(&mut CounterMut<'_, CellList<'_>>) -> T,
    ) -> T {
        self.run(handle, Fate::Final, operation)
    }
}
