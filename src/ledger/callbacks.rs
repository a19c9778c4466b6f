//! What happens when a transaction or a process ends.

use rate_limit_core::rule::Storage;
use rate_limit_core::{ErrorKind, Result};

use super::holds::{TRANSACTION, Transaction};
use super::table_edits::TableEdits;
use super::{save, write_behind};
use crate::pg::hooks::Transactions;
use crate::pg::session;

pub struct Callbacks;

impl Transactions for Callbacks {
    fn may_write() -> bool {
        TRANSACTION.with(|open| {
            let in_memory = || open.held.iter().all(|held| held.storage == Storage::Memory);
            let only_memory = || !open.held.is_empty() && open.dirtied == 0 && in_memory();
            // A transaction that only saves has done so already.
            open.space.is_some() && open.saved.is_empty() && !only_memory()
        })
    }

    fn before_commit() -> Result<()> {
        let space = TRANSACTION.with(|open| open.space.clone());
        let Some(space) = space.filter(|_| !session::in_recovery()) else { return Ok(()) };
        let worker = space.summon_worker();
        if session::is_read_only() && !session::has_written() {
            return Ok(());
        }
        // A crash erases unlogged rows anyway. Leaving them to the worker saves a transaction id.
        TRANSACTION.with(|open| open.can_defer = worker);
        save::held(&space, |storage| storage == Storage::Logged || !worker)?;
        if space.worker.is_unavailable() {
            write_behind::stand_in(&space)?;
        }
        Ok(())
    }

    /// No callback says how a prepared transaction ends.
    fn before_prepare() -> Result<()> {
        let holds = |open: &mut Transaction| {
            open.edits != TableEdits::NONE || open.held.iter().any(|held| !held.hold.is_empty())
        };
        match TRANSACTION.with(holds) {
            true => Err(ErrorKind::Unsupported
                .error("cannot PREPARE a transaction that has changed a rate limit's counter")
                .hint("Rules that count attempts can be used in prepared transactions.")),
            false => Ok(()),
        }
    }

    fn commit() {
        TRANSACTION.with(Transaction::commit);
    }

    fn abort() {
        TRANSACTION.with(Transaction::abort);
    }

    fn commit_subtransaction(child: u32, parent: u32) {
        TRANSACTION.with(|open| open.commit_subtransaction(child, parent));
    }

    fn abort_subtransaction(child: u32) {
        TRANSACTION.with(|open| open.abort_subtransaction(child));
    }

    fn exit() -> Result<()> {
        write_behind::before_exit()
    }
}
