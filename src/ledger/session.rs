//! One atomic operation on several counters.

use std::rc::Rc;

use rate_limit_core::counter::{Owner, Tally};
use rate_limit_core::memory::LocalCounter;
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::{Amount, Counters, ErrorKind, Part, PerCounter, Result};

use super::entries::{Entries, Target};
use super::holds::{TRANSACTION, Transaction};
use super::room;
use super::space::Space;
use crate::pg::session;
use crate::pg::shared::{CellRef, Locked, Pin, Table};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    Change,
}

/// Counters that are pinned, loaded and locked. Each is known by its target's position.
pub struct Session<'a> {
    space: &'a Rc<Space>,
    targets: &'a [Option<Target<'a>>],
    pins: &'a [Option<Pin<Entries>>],
    locked: Locked<Entries>,
    transaction: &'a mut Transaction,
    owner: Owner,
}

/// Runs `body` with the targets' counters locked. It must not call into Postgres, but for the
/// clock. If it fails for lack of memory it must have charged nothing, and it is run again.
pub fn operate<T>(
    targets: &[Option<Target<'_>>],
    intent: Intent,
    mut body: impl FnMut(&mut Session<'_>) -> Result<T>,
) -> Result<T> {
    // A parallel worker's holds would belong to no transaction that commits.
    if session::in_parallel_query() {
        return Err(ErrorKind::Unsupported
            .error("cannot use a rate limit during a parallel query")
            .hint("Mark the calling function PARALLEL UNSAFE."));
    }
    let space = &Space::current()?;
    if let Some(target) = targets.iter().flatten().find(|target| target.storage != Storage::Memory)
    {
        if session::in_recovery() {
            return Err(not_on_standby(target));
        }
        if intent == Intent::Change {
            space.summon_worker();
        }
    }
    let owner = session::subtransaction();
    let mut pins = PerCounter::new();
    loop {
        pins.clear();
        for target in targets {
            target
                .map(|target| TRANSACTION.with(|open| open.edits.check_untouched(target.storage)))
                .transpose()?;
            pins.push(target.map(|target| target.pin(space)).transpose()?);
        }
        let result = room::retrying(|| {
            let mut locked = Entries::lock(pins.iter().flatten().map(Pin::partition).collect());
            // A table may have been truncated while a row was being read.
            if !pins.iter().flatten().all(|pin| locked.get(pin).is_in(space)) {
                return Ok(None);
            }
            TRANSACTION.with(|transaction| {
                body(&mut Session { space, targets, pins: &pins, locked, transaction, owner })
                    .map(Some)
            })
        })?;
        if let Some(result) = result {
            return Ok(result);
        }
    }
}

/// Copies of the counters, for a peek on a standby.
pub fn copies(targets: &[Option<Target<'_>>]) -> Result<Vec<Option<LocalCounter>>> {
    let space = Space::current()?;
    let copy = |target: &Target<'_>| match target.storage {
        Storage::Unlogged => Err(not_on_standby(target)),
        _ => target.copy(&space),
    };
    targets.iter().map(|target| target.as_ref().map(copy).transpose()).collect()
}

fn not_on_standby(target: &Target<'_>) -> rate_limit_core::Error {
    ErrorKind::ReadOnly
        .error(format!("storage: {} counters cannot be used on a standby", target.storage.name()))
        .in_rule(target.identity.rule)
        .hint("On a standby, memory rules work, and rl_peek reads logged ones.")
}

impl Session<'_> {
    /// Runs an operation on a counter, if there is a target at that position. What it changes is
    /// held by this transaction or final at once, as the target counts.
    pub fn counter<T>(
        &mut self,
        position: usize,
        operation: impl FnOnce(&mut Tally<'_, CellRef>) -> T,
    ) -> Option<T> {
        self.run(position, self.targets.get(position)?.as_ref()?.counts, operation)
    }

    fn run<T>(
        &mut self,
        position: usize,
        counts: Counts,
        operation: impl FnOnce(&mut Tally<'_, CellRef>) -> T,
    ) -> Option<T> {
        let entry = &mut self.locked.get(self.pins.get(position)?.as_ref()?);
        Some(self.transaction.operate(self.space, entry, counts, self.owner, operation))
    }

    /// Remembers the limit that a counter is under, for reports.
    pub(super) fn note_limit(&mut self, position: usize, limit: Option<Amount>) {
        if let Some(Some(pin)) = self.pins.get(position) {
            self.locked.get(pin).value.set_limit(limit);
        }
    }
}

impl Counters for Session<'_> {
    type Ref = CellRef;

    fn with<T>(
        &mut self,
        claim: usize,
        part: Part,
        operation: impl FnOnce(&mut Tally<'_, CellRef>) -> T,
    ) -> Option<T> {
        match part {
            Part::NewBlock => self.run(part.position(claim), Counts::Attempts, operation),
            _ => self.counter(part.position(claim), operation),
        }
    }
}
