//! Hash tables in shared memory that grows on demand, with no preloading.
//!
//! Locking protocol:
//!
//! - Each table has [`PARTITIONS`] partitions. A partition's LWLock guards its buckets and groups, the
//!   value, cells and lines of each of its entries, and its part of every [`Queue`]. An entry's id, label and
//!   fixed part never change. Several partitions of a table are locked in ascending order, and no
//!   process locks two tables at once. The lock in [`commits`] may be taken under any of those.
//! - A [`Pin`] keeps an entry from being removed. It is taken under the partition's lock, or from
//!   another pin, and dropped under none.
//! - Entries, cells and lines never move. Following a pointer in the arena may have to map a segment,
//!   which can fail, so every operation does that before it changes anything. A [`Pin`], a
//!   [`CellRef`] and a [`LinePin`] carry addresses that are already mapped: through them, commit and abort
//!   callbacks neither allocate nor fail.

mod arena;
mod cells;
pub mod commits;
mod control;
pub mod declare;
mod entry;
mod group;
mod header;
mod index;
mod lines;
mod padded;
mod partition;
mod pin;
mod queue;
mod share;
mod table;

pub use arena::{grow, usage};
pub use cells::{CellList, CellRef};
pub use control::{attach, next_to_sweep, note_release, releases};
pub use entry::Entry;
pub use lines::LinePin;
pub use padded::Padded;
pub use partition::{PARTITIONS, partition_of};
pub use pin::Pin;
pub use queue::Queue;
pub use share::{Share, has_room_for_large_transaction, is_nearly_full};
pub use table::{Locked, Locking};
