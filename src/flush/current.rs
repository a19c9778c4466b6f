//! This process's database: opening it on first use, and leaving it at exit.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::Result;

use super::callbacks::Callbacks;
use super::{eviction, jobs, leftovers, worker_slots};
use crate::ledger::Database;
use crate::pg::{Backend, hooks, session};
use crate::shmem;
use crate::store::Schema;

static CURRENT: Backend<Option<Rc<Database>>> = Backend::new(None);
static HAS_CALLBACKS: Backend<bool> = Backend::new(false);

pub fn database() -> Result<Rc<Database>> {
    let schema = Schema::current()?;
    let current = CURRENT.with(|current| current.clone());
    current.filter(|database| database.schema == schema).map_or_else(|| open(schema), Ok)
}

fn open(schema: Schema) -> Result<Rc<Database>> {
    shmem::attach()?;
    if !HAS_CALLBACKS.with(|registered| std::mem::replace(registered, true)) {
        hooks::register::<Callbacks>();
        hooks::at_exit(leave);
    }
    if let Some(previous) = CURRENT.with(Option::take) {
        previous.activity.processes.fetch_sub(1, SeqCst);
        drop(previous);
        leftovers::drop_dead_databases();
    }
    let database = Rc::new(eviction::retrying(None, || Database::open(schema))?);
    database.activity.processes.fetch_add(1, SeqCst);
    CURRENT.with(|current| *current = Some(database.clone()));
    Ok(database)
}

/// The last process to leave saves everything, so that a clean shutdown loses nothing.
fn leave() {
    let Some(database) = CURRENT.with(Option::take) else { return };
    if database.activity.processes.fetch_sub(1, SeqCst) == 1 && !session::in_recovery() {
        jobs::save_everything(&database);
        // If the last to leave is the worker, it starts a successor later, once it has given up its
        // slot.
        if database.has_backlog() && database.activity.worker.load(SeqCst) == 0 {
            worker_slots::start_workers();
        }
    }
}
