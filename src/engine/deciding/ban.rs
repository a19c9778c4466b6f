//! The ban on a call.

use rate_limit_core::time::Instant;

/// What denies a call before any rule is asked.
pub struct Ban<'a> {
    pub until: Instant,
    /// For the log: the name of a rule, and the caller's key in it.
    pub caller: Option<(&'a str, String)>,
}
