//! Logging an event.

use rate_limit_core::Result;

use crate::ledger::events::{self, Event};
use crate::{flush, shmem};

/// An event is not worth failing or stalling a call for, so it is lost if memory stays full.
/// `names` are the rule set, the rule and the key.
pub fn log(names: [&str; 3], event: Event) -> Result<()> {
    let database = flush::database()?;
    // Growing comes first: what expired counters leave free is of the wrong size for an event.
    let make_room = || shmem::grow() || flush::evict_some(Some(&database));
    for _ in 0..4 {
        if events::put(&database, names, event).is_ok() || !make_room() {
            break;
        }
    }
    Ok(())
}
