//! The limits on the size of what users write. With them, the time and memory that a rule set or
//! a call can take have a bound. docs/reference.md states each one.

use serde_json::Value;

use crate::error::{Error, Result};

const KB: usize = 1024;

const MAX_DIGITS: usize = 1000;
const MAX_TEXT_BYTES: usize = 32 * KB * KB;
const MAX_CONTEXT_MEMBERS: usize = 100_000;
pub const MAX_NAME_BYTES: usize = KB;
const MAX_TEMPLATE_BYTES: usize = 4 * KB;
const MAX_PATH_BYTES: usize = 256 * KB;
const MAX_MATCH_BYTES: usize = 128 * KB;
pub const MAX_RULE_SET_BYTES: usize = 2 * KB * KB;

/// What each value of a document counts for beside its text.
const BYTES_PER_VALUE: usize = 8;

/// For a number in a context. Postgres stores `1e100000` in 12 bytes.
pub fn check_digits(digits: usize) -> Result<()> {
    check(digits <= MAX_DIGITS, "a number may have at most 1,000 digits")
}

/// For any text that is read: an argument, a setting, a string, or all the text of a document.
pub fn check_text(bytes: usize) -> Result<()> {
    check(bytes <= MAX_TEXT_BYTES, "text may be at most 32 MB")
}

pub fn check_context(members: usize) -> Result<()> {
    check(members <= MAX_CONTEXT_MEMBERS, "context: may have at most 100,000 members")
}

/// For the name of a rule or a rule set.
pub fn check_name(name: &str) -> Result<()> {
    check(name.len() <= MAX_NAME_BYTES, "a name may be at most 1 kB")
}

pub(crate) fn check_template(template: &str) -> Result<()> {
    check(template.len() <= MAX_TEMPLATE_BYTES, "a key's template may be at most 4 kB")
}

/// For an SQL/JSON path, which a condition is too.
pub(crate) fn check_path(path: &str) -> Result<()> {
    check(path.len() <= MAX_PATH_BYTES, "a path or condition may be at most 256 kB")
}

/// For the values that pick out a customer, in an override or an erasure.
pub fn check_match(values: &Value) -> Result<()> {
    check(size(values) <= MAX_MATCH_BYTES, "it may be at most 128 kB")
}

/// `bytes` is the sum of the lines' [`size`]s.
pub fn check_rule_set(bytes: usize) -> Result<()> {
    check(bytes <= MAX_RULE_SET_BYTES, "a rule set may be at most 2 MB, included rules counted")
}

/// The bytes that a document counts for. Its depth was limited when it was read.
pub fn size(value: &Value) -> usize {
    let text = match value {
        Value::Null | Value::Bool(_) => 0,
        Value::Number(number) => number.as_str().len(),
        Value::String(text) => text.len(),
        Value::Array(elements) => elements.iter().map(size).sum(),
        Value::Object(members) => members.iter().map(|(name, it)| name.len() + size(it)).sum(),
    };
    BYTES_PER_VALUE + text
}

fn check(is_within: bool, message: &str) -> Result<()> {
    if is_within { Ok(()) } else { Err(Error::past_limit(message)) }
}
