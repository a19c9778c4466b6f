//! Background work in batches, for whoever does it: the worker, a commit or an exit.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use rate_limit_core::Result;
use rate_limit_core::time::{Instant, SECOND, Span};

use super::save::Saver;
use super::schedule::{BatchEnd, CLEANUP};
use super::{cleanup, eviction};
use crate::ledger::{Backlog, Database, LastError, TRANSACTION};
use crate::pg::{Backend, error, lock, session, transaction};
use crate::store::Schema;

/// About how many rows one transaction writes, which bounds how long urgent work waits.
const BATCH: usize = 1024;
/// How many rows of each table one batch of cleanup looks at.
const CLEANUP_STRETCH: usize = 2 * BATCH;
/// After an error, for how many passes each partition has a batch of its own, so that one bad row
/// holds up few others.
const CAREFUL_PASSES: u32 = 2;
/// With no worker, after how many changed entries a commit saves them whatever the time.
const HELP_AFTER: usize = 128;
/// For each entry that it has changed, such a commit saves and cleans so many rows more, so that
/// it does more than keep up.
const SAVED_PER_CHANGE: usize = 2;
const CLEANED_PER_CHANGE: usize = 4;
/// How many rows of each table it looks at for cleanup in any case; fewer if it waits for a standby.
const HELPERS_STRETCH: usize = BATCH / 4;
const HELPERS_SHORT_STRETCH: usize = 16;
/// One that waits for a standby takes one stripe, and another for each so many changed entries.
const CHANGES_PER_STRIPE: usize = 32;
/// How long a process goes on saving while DROP DATABASE or the like waits for it to leave.
const LAST_CHANCE: Span = 3 * SECOND / 2;

/// How much one batch may take on.
#[derive(Clone, Copy)]
struct Budget {
    rows: usize,
    stripes: usize,
}

impl Budget {
    const BATCH: Self = Self { rows: BATCH, stripes: usize::MAX };
}

/// Runs a batch in a transaction or a subtransaction.
type Runner = fn(&mut dyn FnMut() -> Result<BatchEnd>) -> Result<BatchEnd>;

const OWN_TRANSACTION: Runner = |batch| transaction::own(batch);
const SUBTRANSACTION: Runner = |batch| {
    let saving = TRANSACTION.with(|open| open.saving.len());
    let result = transaction::nested(batch);
    if result.is_err() {
        TRANSACTION.with(|open| open.give_up_saving(saving));
        // It may have been cancelled.
        session::check_for_interrupts();
    }
    result
};

/// Does one batch of each job that is due, each in a transaction of its own, so that no job keeps
/// another from its turn. Returns whether any was due.
pub fn step(database: &Rc<Database>) -> bool {
    let has_saved = save_due(database, Budget::BATCH, OWN_TRANSACTION);
    if !database.is_cleanup_due() {
        return has_saved;
    }
    run(database, CLEANUP, OWN_TRANSACTION, || {
        let end = cleanup::round(database, CLEANUP_STRETCH)?;
        Ok(if eviction::drop_idle(database) { BatchEnd::Unfinished(0) } else { end })
    });
    true
}

fn save_due(database: &Rc<Database>, budget: Budget, runner: Runner) -> bool {
    let mut was_due = false;
    for backlog in Backlog::ALL {
        if database.is_due(backlog) {
            was_due = true;
            save(database, backlog, budget, runner);
        }
    }
    was_due
}

/// When no worker can be had, each commit does some of its work. `changed` is how many entries
/// this transaction has changed, and so how much it takes to keep up.
pub fn help(database: &Rc<Database>, changed: usize) {
    // After its own edits, this transaction's view of the tables is not what will last.
    let (has_edits, is_urgent) =
        TRANSACTION.with(|open| (!open.edits.is_empty(), open.has_final_logged_change));
    if has_edits {
        return;
    }
    if database.activity.changes.fetch_add(changed, Relaxed) + changed >= HELP_AFTER {
        database.activity.changes.store(0, Relaxed);
        database.hurry();
    }
    if is_urgent {
        database.jobs[Backlog::Urgent as usize].hurried.store(true, Relaxed);
        database.jobs[Backlog::Flood as usize].hurried.store(true, Relaxed);
    }
    let cleans = changed >= HELP_AFTER || database.is_cleanup_due();
    if !database.has_due_backlog() && !cleans {
        return;
    }
    if !session::has_written() {
        transaction::commit_asynchronously();
    }
    // A commit that waits for a standby keeps its stripes for as long, so it takes few.
    let (stripes, stretch) = if session::commit_waits_for_standby() {
        (1 + changed / CHANGES_PER_STRIPE, HELPERS_SHORT_STRETCH)
    } else {
        (usize::MAX, HELPERS_STRETCH)
    };
    let budget = Budget { rows: BATCH + SAVED_PER_CHANGE * changed, stripes };
    session::with_snapshot(|| {
        save_due(database, budget, SUBTRANSACTION);
        if cleans {
            run(database, CLEANUP, SUBTRANSACTION, || {
                cleanup::round(database, stretch + CLEANED_PER_CHANGE * changed)
            });
        }
    });
}

/// Saves all that can be saved without waiting, for a process that is about to exit.
pub fn save_everything(database: &Rc<Database>) {
    static WANTED_AT: Backend<Option<Instant>> = Backend::new(None);
    // The second time round takes what an interrupted pass had left for the next.
    for backlog in Backlog::ALL.into_iter().flat_map(|backlog| [backlog; 2]) {
        database.jobs[backlog as usize].next_partition.store(0, Relaxed);
        while !database.queue(backlog).occupied().is_empty() {
            database.hurry();
            if lock::is_database_wanted()
                && session::has_passed(
                    LAST_CHANCE,
                    WANTED_AT.with(|at| *at.get_or_insert_with(session::clock)),
                )
            {
                return database.activity.abandoned.store(true, Relaxed);
            }
            let end = save(database, backlog, Budget::BATCH, OWN_TRANSACTION);
            if !matches!(end, BatchEnd::Unfinished(_)) {
                break;
            }
        }
    }
}

/// Goes on with a pass over a backlog.
fn save(database: &Rc<Database>, backlog: Backlog, budget: Budget, runner: Runner) -> BatchEnd {
    let job = &database.jobs[backlog as usize];
    let stripes = if job.careful_passes.load(Relaxed) > 0 { 1 } else { budget.stripes };
    job.folds_all.fetch_or(job.hurried.load(Relaxed), Relaxed);
    let folds_all = job.folds_all.load(Relaxed) || database.is_quiet();
    run(database, backlog as usize, runner, || {
        let Some(mut saver) = Saver::new(database, backlog, folds_all, stripes) else {
            return Ok(BatchEnd::Blocked);
        };
        let first = job.next_partition.load(Relaxed);
        let partitions = database.queue(backlog).occupied().iter().filter(|&next| next >= first);
        for (taken, partition) in partitions.enumerate() {
            if saver.done >= budget.rows || taken >= stripes {
                return Ok(BatchEnd::Unfinished(partition));
            }
            // If this fails, the pass goes on with the next partition.
            job.resume_at(partition + 1);
            let is_round_over = saver.save_partition(partition, budget.rows)?;
            if !is_round_over {
                return Ok(BatchEnd::Unfinished(partition));
            }
        }
        Ok(BatchEnd::Finished)
    })
}

/// Runs one batch of a job, and notes how it went.
fn run(
    database: &Database,
    position: usize,
    runner: Runner,
    mut batch: impl FnMut() -> Result<BatchEnd>,
) -> BatchEnd {
    let job = &database.jobs[position];
    job.hurried.store(false, Relaxed);
    let result = runner(&mut || {
        if Schema::find() == Some(database.schema) {
            return batch();
        }
        database.activity.abandoned.store(true, Relaxed);
        Ok(BatchEnd::Blocked)
    });
    let end = result.unwrap_or_else(|error| {
        report(database, LastError::new(position, &error.message));
        BatchEnd::Failed
    });
    match end {
        BatchEnd::Unfinished(partition) => {
            job.stalled.store(false, Relaxed);
            job.resume_at(partition);
        }
        BatchEnd::Finished => {
            job.stalled.store(false, Relaxed);
            job.end_pass();
            let careful_passes = job.careful_passes.load(Relaxed).saturating_sub(1);
            job.careful_passes.store(careful_passes, Relaxed);
            if careful_passes == 0 {
                database.with_housekeeping(|housekeeping| {
                    housekeeping.last_error.take_if(|last| last.job == position)
                });
            }
        }
        BatchEnd::Blocked => {
            job.stalled.store(true, Relaxed);
            job.end_pass();
        }
        BatchEnd::Failed => {
            job.pause();
            job.careful_passes.store(CAREFUL_PASSES, Relaxed);
        }
    }
    end
}

/// Shows an error in `rate_limit.health`, and logs the first of a series.
fn report(database: &Database, new: LastError) {
    let old = database.with_housekeeping(|housekeeping| housekeeping.last_error.replace(new));
    if old.is_none() {
        error::log(&format!("could not save or clean up counters: {}", new.message()));
    }
}
