//! Readers for the values that parameters take, alike from a rule document and from a context.

use std::borrow::Cow;

use super::periods::MAX_ROLLOVER;
use crate::amount::{Amount, Decimal, Notation};
use crate::calendar::{Anchor, Period};
use crate::error::{Error, Result, quoted};
use crate::host::{Found, Host};
use crate::names::choose;
use crate::policy::HeldBy;
use crate::time::{self, Instant, Interval, NEVER, Span};

const MAX_SLICES: i64 = 1000;

fn scalar<'a>(found: Found<'a>, wanted: &str) -> Result<Cow<'a, str>> {
    match found {
        Found::Integer(number) => Ok(number.to_string().into()),
        Found::Number(text) | Found::Text(text) => Ok(text),
        Found::Unreadable(error) => Err(error),
        other => Err(Error::invalid(format!("expected {wanted}, found {}", other.describe()))),
    }
}

fn decimal(found: Found<'_>) -> Result<Decimal> {
    scalar(found, "a number")?.parse()
}

fn amount(found: Found<'_>, round: fn(Decimal) -> Amount) -> Result<Amount> {
    match found {
        Found::Integer(units @ 0..) if Amount::ONE.times(units) <= Amount::MAX => {
            Ok(Amount::ONE.times(units))
        }
        _ => decimal(found).map(round),
    }
}

pub fn limit(found: Found<'_>) -> Result<Amount> {
    amount(found, Decimal::floor)
}

/// A limit, or the word for none.
pub fn quota_limit(found: Found<'_>) -> Result<Option<Amount>> {
    match found {
        Found::Text(text) if text.trim().eq_ignore_ascii_case("unlimited") => Ok(None),
        _ => limit(found).map(Some),
    }
}

/// Whether a window starts at a key's first call.
pub fn start(found: Found<'_>) -> Result<bool> {
    choose("option", &scalar(found, "text")?, &[("clock", false), ("first_call", true)])
}

pub fn held_by(found: Found<'_>) -> Result<HeldBy> {
    let options = [HeldBy::Reservation, HeldBy::Transaction].map(|it| (it.name(), it));
    choose("option", &scalar(found, "text")?, &options)
}

/// A length of time that may have months.
pub fn keep<H: Host>(found: Found<'_>) -> Result<Interval> {
    let interval = interval::<H>(&scalar(found, "a duration")?)?;
    match (interval.months, interval.fixed_part()) {
        (1201.., _) => Err(time::too_long()),
        (1.., 0) => Ok(interval),
        (0.., micros) => time::span(micros).map(|_| interval),
        _ => interval.span().map(|_| interval),
    }
}

/// A cost, rounded as [`Decimal::to_cost`] does.
pub fn cost(found: Found<'_>) -> Result<Amount> {
    amount(found, Decimal::to_cost)
}

pub fn rate(found: Found<'_>) -> Result<Decimal> {
    let units = decimal(found)?;
    (units.scaled() > 0).then_some(units).ok_or_else(|| Error::invalid("a rate must be positive"))
}

/// A number of periods.
pub fn rollover(found: Found<'_>) -> Result<u32> {
    let periods = cost(found)?;
    if periods > Amount::ONE.times(MAX_ROLLOVER.into()) {
        return Err(Error::past_limit(format!("may be at most {MAX_ROLLOVER} periods")));
    }
    let whole = periods.as_integer().map(|periods| periods as u32);
    whole.ok_or_else(|| Error::invalid(format!("{periods} is not a whole number of periods")))
}

pub fn slices(found: Found<'_>) -> Result<u32> {
    match cost(found)? {
        slices if slices.0 > Amount::ONE.0 * i128::from(MAX_SLICES) => {
            Err(Error::past_limit("a window may have at most 1,000 slices"))
        }
        slices => match slices.as_integer() {
            Some(count @ 1..) => Ok(count as u32),
            _ => Err(Error::invalid(format!("{slices} is not a whole number from 1 up"))),
        },
    }
}

/// A number of seconds, or interval text.
fn interval<H: Host>(text: &str) -> Result<Interval> {
    if Notation::of(text).is_some() {
        let micros = time::span(text.parse::<Decimal>()?.ceil().0)?;
        return Ok(Interval { micros, ..Interval::default() });
    }
    let text = text.trim();
    if let Some(why) = ambiguity(text) {
        return Err(Error::invalid(format!("{} {why}", quoted(text))));
    }
    H::interval(text)
        .map_err(|why| Error::invalid(format!("{} is not a duration: {why}", quoted(text))))
}

/// Interval text that Postgres reads otherwise than many who write it mean.
fn ambiguity(text: &str) -> Option<&'static str> {
    let mut words = text.split(|c: char| !c.is_alphabetic());
    if text.starts_with('P') {
        None
    } else if words.any(|word| word == "M") {
        Some("could be minutes or months; write \"min\" or \"month\"")
    } else if text.ends_with(|c: char| c.is_ascii_digit()) && !text.contains(':') {
        Some("ends in a number with no unit")
    } else {
        None
    }
}

pub fn duration<H: Host>(found: Found<'_>) -> Result<Span> {
    let interval = interval::<H>(&scalar(found, "a duration")?)?;
    interval.span().map_err(|error| match interval.months {
        1.. => Error::invalid(format!("{error}, or a quota with a period")),
        _ => error,
    })
}

pub fn period<H: Host>(found: Found<'_>) -> Result<Period> {
    const WORDS: [(&str, Period); 10] = [
        ("hour", Period::Hours(1)),
        ("hourly", Period::Hours(1)),
        ("day", Period::Hours(24)),
        ("daily", Period::Hours(24)),
        ("week", Period::Hours(7 * 24)),
        ("weekly", Period::Hours(7 * 24)),
        ("month", Period::Months(1)),
        ("monthly", Period::Months(1)),
        ("year", Period::Months(12)),
        ("yearly", Period::Months(12)),
    ];
    let text = scalar(found, "a period")?;
    choose("period", &text, &WORDS).or_else(|_| Period::new(interval::<H>(&text)?))
}

pub fn zone<H: Host>(found: Found<'_>) -> Result<H::Zone> {
    let text = scalar(found, "a time zone")?;
    let name = text.trim();
    // Other names with digits would be read as POSIX rules, where "UTC+9" is west of Greenwich.
    let upper = name.to_ascii_uppercase();
    let iana = !name.contains(|c: char| c.is_ascii_digit())
        || upper.strip_prefix("ETC/GMT").is_some_and(is_etc_offset)
        || ["EST5EDT", "CST6CDT", "MST7MDT", "PST8PDT"].contains(&upper.as_str());
    iana.then(|| H::zone(name)).flatten().ok_or_else(|| {
        Error::invalid(format!("{} is not an IANA time zone, such as \"Asia/Tokyo\"", quoted(name)))
    })
}

/// Whether `Etc/GMT` and this make the name of a zone. The host would take any other ending for a
/// POSIX rule, and keep it in memory for good.
fn is_etc_offset(ending: &str) -> bool {
    ["0", "-0"].contains(&ending) || (-14..=12).any(|hours: i32| ending == format!("{hours:+}"))
}

pub fn anchor<H: Host>(found: Found<'_>) -> Result<Anchor> {
    let text = scalar(found, "a time")?;
    let text = text.trim();
    let bad = |why: &str| Error::invalid(format!("{} {why}", quoted(text)));
    let in_range = |micros: i128| match Instant::try_from(micros) {
        Ok(instant) if instant.unsigned_abs() < NEVER as u64 => Ok(instant),
        _ => Err(bad("is out of range; a Unix time is in seconds")),
    };
    if text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(bad("could be a date or a Unix time; write a date as \"2030-01-31\""));
    }
    if Notation::of(text).is_some() {
        return in_range(text.parse::<Decimal>()?.floor().0).map(Anchor::At);
    }
    let is_date = |date: &str| {
        let pattern = date.bytes().map(|byte| if byte.is_ascii_digit() { b'0' } else { byte });
        pattern.eq(*b"0000-00-00")
    };
    let Some((_, time)) = text.split_at_checked(10).filter(|(date, _)| is_date(date)) else {
        return Err(bad("is neither ISO 8601, such as \"2030-01-31T09:00:00Z\", nor Unix seconds"));
    };
    let offset = time.trim_start_matches(|c: char| c.is_ascii_digit() || "Tt :.".contains(c));
    let has_offset = offset.starts_with(['+', '-'])
        || ["Z", "UTC"].iter().any(|utc| offset.eq_ignore_ascii_case(utc));
    if !has_offset && !offset.is_empty() {
        return Err(bad("is not ISO 8601"));
    }
    let at = H::timestamp(text, has_offset).map_err(|why| bad(&format!("is not a time: {why}")))?;
    in_range(at.into()).map(if has_offset { Anchor::At } else { Anchor::WallClock })
}
