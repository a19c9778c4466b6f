//! The limits on the size of what users write. With them, the time and memory that a rule set or
//! a call can take have a bound. docs/reference.md states each one.

use crate::error::{Error, Result};

const MAX_DIGITS: usize = 1000;

/// For a number in a context. Postgres stores `1e100000` in 12 bytes.
pub fn check_digits(digits: usize) -> Result<()> {
    check(digits <= MAX_DIGITS, "a number may have at most 1,000 digits")
}

fn check(is_within: bool, message: &str) -> Result<()> {
    if is_within { Ok(()) } else { Err(Error::past_limit(message)) }
}
