//! What a token of a model weighs.

use super::json::{Json, shown};
use crate::error::{Error, Result, quoted};
use crate::host::Found;

/// The ways in which providers end a model's name with a date, longest first. `CCYY` is a year in
/// full, and `YY` its last two digits.
const DATES: [&str; 7] =
    ["-CCYY-MM-DD", "-CCYYMMDD", "@CCYYMMDD", "-MM-CCYY", "-MM-DD", "-MMDD", "-YYMM"];

/// The number in `weights` for a model, or else for its name without a date.
pub fn weight<J: Json>(model: &str, weights: J) -> Result<Option<J>> {
    if !weights.is_object() {
        return Err(Error::invalid("weights must be an object of model names and numbers"));
    }
    let listed = |name| weights.member(name).map(|weight| (name, weight));
    match listed(model).or_else(|| listed(undated(model)?)) {
        Some((_, weight)) if is_factor(&weight.found()) => Ok(Some(weight)),
        Some((name, weight)) => Err(Error::invalid(format!(
            "weight of model {} must be a number and not negative: {}",
            quoted(name),
            shown(&weight.found())
        ))),
        None => Ok(None),
    }
}

pub fn no_weight(model: &str) -> Error {
    Error::invalid(format!("model {} has no weight", quoted(model)))
        .hint("Add the model to weights, or pass default_weight.")
}

/// Checks an argument that is to be multiplied.
pub fn check_factor(name: &str, number: &Found<'_>) -> Result<()> {
    if let Found::Unreadable(error) = number {
        return Err(error.clone().within(name));
    }
    if is_factor(number) {
        return Ok(());
    }
    Err(Error::invalid(format!("{name} must be finite and not negative: {}", shown(number))))
}

fn is_factor(found: &Found<'_>) -> bool {
    match found {
        Found::Integer(integer) => *integer >= 0,
        // Anything else starts with a minus, or is NaN or Infinity.
        Found::Number(digits) => digits.starts_with(|first: char| first.is_ascii_digit()),
        _ => false,
    }
}

fn undated(model: &str) -> Option<&str> {
    DATES.iter().find_map(|form| {
        let (name, end) = model.split_at_checked(model.len().checked_sub(form.len())?)?;
        is_date(end.as_bytes(), form.as_bytes()).then_some(name)
    })
}

fn is_date(text: &[u8], form: &[u8]) -> bool {
    let (range, rest) = match form {
        [] => return true,
        [b'C', b'C', rest @ ..] => (20..=20, rest),
        [b'Y', b'Y', rest @ ..] => (20..=49, rest),
        [b'M', b'M', rest @ ..] => (1..=12, rest),
        [b'D', b'D', rest @ ..] => (1..=31, rest),
        [separator, rest @ ..] => {
            return text.strip_prefix(&[*separator]).is_some_and(|text| is_date(text, rest));
        }
    };
    let [tens @ b'0'..=b'9', ones @ b'0'..=b'9', text @ ..] = text else { return false };
    range.contains(&((tens - b'0') * 10 + (ones - b'0'))) && is_date(text, rest)
}
