//! Everything about rate limiting that needs no PostgreSQL and no clock.
//!
//! A [`rule::Rule`] turns a context into a [`Claim`]. [`decide`] judges a call's claims against
//! their [`counter`]s and charges all or none. What only a database can do comes in through
//! [`host`], and time is always an argument.

pub mod account;
mod amount;
mod applying;
mod calendar;
pub mod counter;
mod counters;
mod decide;
mod decision;
pub mod encoding;
mod error;
mod fraction;
pub mod host;
pub mod http;
mod identity;
mod key;
pub mod line;
pub mod llm;
pub mod local;
pub mod member_path;
pub mod names;
pub mod network;
pub mod overrides;
mod policy;
pub mod quota;
mod rate;
pub mod reads;
pub mod reservation;
pub mod rule;
mod sequence;
pub mod simulate;
pub mod stored;
pub mod terms;
pub mod time;

pub use amount::{Amount, Decimal};
pub use applying::{Applying, Claim, Reason, Verdict};
pub use counters::{Counters, Handle};
pub use decide::{Act, Call, conclude, decide, needs_account};
pub use decision::Decision;
pub use error::{Error, ErrorKind, Result};
pub use identity::{Id, Identity};
pub use key::{Filters, check_length as check_key_length};
pub use policy::{HeldBy, LatestLimit, Policy, Shape};
pub use rate::Rate;
