//! A counter: what is final for one key, and what open transactions hold on it.
//!
//! A [`Counter`] and its [`Cells`] are shared by all transactions. Each transaction keeps its own
//! [`Hold`]. A [`CounterMut`] puts the three together for one operation, and the caller sees to it
//! that there is one at a time.

mod access;
mod attempts;
mod bookings;
mod bucket;
mod carrying;
mod catch_up;
mod cells;
mod change;
mod corrections;
mod cover;
mod covering;
mod delta;
mod estimates;
mod format2;
mod former;
mod held_lines;
mod hold;
mod horizon;
mod level;
mod lines;
mod notes;
mod plain_usage;
mod postings;
mod refunds;
mod restating;
mod returns;
mod rewind;
mod slots;
mod state;
mod surplus;
mod surplus_lines;
mod survey;
mod tally;
mod two_servers;
mod window;

pub use access::{CounterMut, Growth, Reading, StateChange};
pub use bookings::Booking;
pub use cells::{Cell, CellQueue, Cells};
pub use corrections::Amendment;
pub use delta::{Delta, Replay};
pub use estimates::{GRACE, Receipt, Reserving};
pub(crate) use format2::{Delta2, State1, State2};
pub use hold::Hold;
pub use level::Counter;
pub use lines::{LineMap, Lines};
pub use notes::{NO_OWNER, Owner};
pub use plain_usage::PlainUsage;
pub use rewind::Bookmark;
pub use slots::Lease;
pub use state::{State, Surplus};
pub use surplus_lines::SumOf;
pub use survey::Situation;
pub(crate) use survey::Survey;
pub(crate) use two_servers::TwoServers;
