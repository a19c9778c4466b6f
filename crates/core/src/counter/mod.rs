//! A counter: what is final for one key, and what open transactions hold on it.
//!
//! A [`Counter`] and its [`Cells`] are shared by all transactions. Each transaction keeps its own
//! [`Hold`]. A [`CounterMut`] puts the three together for one operation, and the caller sees to it
//! that there is one at a time.

mod access;
mod bucket;
mod catch_up;
mod cells;
mod change;
mod corrections;
mod delta;
mod estimates;
mod hold;
mod level;
mod notes;
mod postings;
mod refunds;
mod rewind;
mod slots;
mod state;
mod tally;
mod window;

pub use access::{CounterMut, Effect, Reading};
pub use cells::{Cell, CellQueue, Cells};
pub use corrections::Amendment;
pub use delta::{Delta, Replay};
pub use estimates::{Receipt, Reserving};
pub use hold::Hold;
pub use level::Counter;
pub use notes::Owner;
pub use rewind::Bookmark;
pub use state::State;
pub(crate) use state::StateV1;
pub(crate) use tally::{Heading, Item, Label};
