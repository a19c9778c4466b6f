//! The life of a background worker.
//!
//! A call starts it, and it leaves soon after the last one, since DROP DATABASE waits for it.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rate_limit_core::Result;
use rate_limit_core::time::{SECOND, Span};

use super::schedule::TICK;
use super::{current, jobs, leftovers, worker_slots};
use crate::ledger::{Database, Databases};
use crate::pg::{Backend, hooks, lock, process, session, transaction};
use crate::shmem;
use crate::store::{DatabaseKey, Schema, TableName};

/// How often a worker looks whether one that is leaving has gone, when a database waits for its slot.
const HANDOVER_POLL: Span = SECOND / 200;

/// The database that this worker was started for, and whether it has opened it.
static ASSIGNMENT: Backend<Option<DatabaseKey>> = Backend::new(None);
static HAS_SERVED: Backend<bool> = Backend::new(false);

crate::worker_main!(main);

fn main(argument: u64) -> Result<()> {
    let key = DatabaseKey::from_bits(argument);
    shmem::attach()?;
    ASSIGNMENT.with(|assignment| *assignment = Some(key));
    hooks::at_exit(hand_over);
    process::connect(key.database)?;
    let is_wanted = worker_slots::occupy(key);
    let database = transaction::own(|| {
        leftovers::drop_dead_databases();
        let is_installed =
            Schema::find().is_some_and(|schema| schema.oid(TableName::Rules) == key.rules);
        (is_wanted && is_installed).then(current::database).transpose()
    })?;
    if let Some(database) = database {
        HAS_SERVED.with(|has_served| *has_served = true);
        database.activity.worker.store(process::id(), SeqCst);
        database.activity.refused.store(false, Relaxed);
        serve(&database);
    }
    Ok(())
}

fn serve(database: &Rc<Database>) {
    let started = session::clock();
    while !worker_slots::is_surplus() {
        if lock::is_database_wanted() {
            // Save first, since DROP DATABASE or the like may yet fail.
            jobs::save_everything(database);
            // A successor would only find the database gone.
            return database.activity.abandoned.store(true, Relaxed);
        }
        database.activity.is_saving.store(true, Relaxed);
        let was_busy = jobs::step(database);
        database.activity.is_saving.store(false, Relaxed);
        let waiting = worker_slots::start_workers();
        let is_wanted_elsewhere = waiting.iter().any(|other| other.fixed().has_due_backlog());
        let has_had_turn = !was_busy || session::has_passed(TICK, started);
        let should_leave =
            (is_wanted_elsewhere && has_had_turn) || (!was_busy && !database.needs_worker());
        if should_leave && worker_slots::leave(!waiting.is_empty()) {
            return;
        }
        drop(waiting);
        process::rest(if was_busy {
            0
        } else if is_wanted_elsewhere || should_leave {
            HANDOVER_POLL
        } else {
            TICK / 2
        });
    }
}

/// Runs however the worker ends, and after it has saved what it must.
fn hand_over() {
    let Some(key) = ASSIGNMENT.with(Option::take) else { return };
    worker_slots::release_unstarted(key);
    worker_slots::finish();
    for database in Databases::all().iter().filter(|database| database.fixed().key == key) {
        let activity = &database.fixed().activity;
        _ = activity.worker.compare_exchange(process::id(), 0, SeqCst, SeqCst);
        activity.is_saving.store(false, Relaxed);
        if !HAS_SERVED.with(|has_served| *has_served) {
            activity.abandoned.store(true, Relaxed);
        }
    }
    // A call that came just now has either seen that there is no worker, or is seen here.
    worker_slots::start_workers();
    worker_slots::wake_workers();
}
