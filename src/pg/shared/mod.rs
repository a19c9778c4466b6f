//! Hash tables in shared memory that grows on demand, with no preloading.
//!
//! Locking protocol:
//!
//! - Each table has [`PARTITIONS`] partitions. A partition's LWLock guards its buckets, its queue,
//!   and the value and cells of each of its entries. An entry's id, label and fixed part never
//!   change. Several partitions of a table are locked in ascending order, and no process locks two
//!   tables at once.
//! - A [`Pin`] keeps an entry from being removed. It is taken under the partition's lock, or from
//!   another pin, and dropped under none.
//! - Entries and cells never move. Following a pointer in the arena may have to map a segment,
//!   which can fail, so every operation does that before it changes anything. A [`Pin`] and a
//!   [`CellRef`] carry addresses that are already mapped: through them, commit and abort
//!   callbacks neither allocate nor fail.

mod apart;
mod arena;
mod entry;
mod partition;
mod pin;
mod table;

pub use apart::Apart;
pub use arena::{attach, grow, usage};
pub use entry::{CellRef, Entry};
pub use partition::partition_of;
pub use pin::Pin;
pub use table::{Locked, Partitions, Table};

pub const PARTITIONS: u32 = u128::BITS;
const TABLES: usize = 4;
