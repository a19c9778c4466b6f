//! A quota's account: what has happened to one key, and the replay that derives who paid.
//!
//! The account stores facts in time order: charges, top-ups, revocations and resets. Charges
//! between which nothing else happens are one **segment**, with one sum. Whatever comes back is
//! added to a second sum of the segment that it was charged in. So every change is an addition to
//! one [`Line`], and holds and the journal can make those in any order.
//!
//! Nothing stores who paid. [`Books`] replays the facts to find what the allowance covered, what
//! credit paid for and what is overage. Facts that nothing can change any more are replaced by
//! the books as of then: the **opening**.
//!
//! All of this is pure. [`crate::counter`] keeps the lines, and says what a transaction sees of them.

mod books;
mod facts;
mod opening;
mod statement;
mod surplus;
mod wallet;

pub(crate) use books::Books;
pub(crate) use facts::{Fact, Facts};
pub use statement::{CreditRow, FormerUsage, PeriodRow, Statement};
