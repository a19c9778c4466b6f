//! What is in shared memory: counters' entries, the holds of open transactions, statistics and
//! events. Nothing here waits. When memory is full it says so, and the caller evicts.
//!
//! Locking protocol:
//!
//! 1. A call pins each of its counters' entries, and loads a new one from its row and journal
//!    records. It reads their newest versions under no lock. That is safe because whoever writes a
//!    row or a record keeps the loaded entry pinned until the transaction ends: if the read races
//!    with a write, the entry is loaded already and what was read is thrown away.
//! 2. It locks the entries' partitions, reads the clock, decides, and unlocks. Nothing that can
//!    wait or be interrupted happens under a partition's lock.
//! 3. Before commit, a transaction adds a journal record for each logged hold. After commit, it
//!    makes its holds final, and says so for each partition under that partition's lock.
//! 4. An entry whose row is behind is in one of its database's backlogs, and cannot be evicted.
//!    Whoever saves it holds its stripe. Under the partition's lock it copies what is final and
//!    learns which records that includes. It writes the row and deletes just those records. If
//!    that transaction aborts, the entry goes back into its backlog.

mod database;
mod entries;
pub mod events;
mod reading;
mod state;
pub mod stats;
mod table_edits;
mod target;
mod transaction;
mod undo_log;

pub use database::{Backlog, Database, Databases, Job, LastError, SharedDatabase};
pub use reading::{Reader, Remarks, each_entry};
pub use state::{Denials, Entries, Pending};
pub use target::{Placement, Target};
pub use transaction::{Fate, Held, SavedBy, Saving, TRANSACTION, Transaction};
