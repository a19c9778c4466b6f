//! Counters in shared memory, the holds of open transactions, and what commit and abort do to them.
//!
//! Locking protocol:
//!
//! 1. A call pins each of its counters' entries, and loads a new one from its row. It reads the
//!    newest version of the row under no lock. That is safe because whoever writes a row pins its
//!    loaded entry until the transaction ends: if the read races with a write, the entry is
//!    loaded already and what was read is thrown away.
//! 2. It locks the entries' partitions, reads the clock, decides, and unlocks. Nothing that can
//!    wait or be interrupted happens under a partition's lock. A call that finds its only entry
//!    loaded may skip step 1, since the lock keeps the entry there.
//! 3. Before commit, a transaction locks the stripes of the rows that it has to write, and writes
//!    what will be final. Entries change only at commit, which comes before those locks go. So
//!    whoever holds a stripe sees in its entries all that the rows have.
//! 4. An entry that is newer than its row is dirty. It is saved under the same stripe lock, and
//!    becomes clean when that commits, unless it has changed meanwhile.

mod callbacks;
mod clock;
mod decide;
mod entries;
pub mod events;
mod holds;
mod room;
mod save;
mod session;
mod shortcut;
mod source;
mod space;
pub mod stats;
mod table_edits;
pub mod usage;
mod write_behind;

pub use clock::Clock;
pub use decide::{Batch, Request};
pub use entries::Target;
pub use holds::{note_drop, note_table_edit};
pub use room::memory_usage;
pub use session::{Intent, operate};
pub use shortcut::{Answers, Shortcut};
pub use source::Source;
