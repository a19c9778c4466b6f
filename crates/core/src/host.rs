//! What rules need from the database that runs them.

use std::borrow::Cow;

use crate::error::Error;
use crate::time::{Instant, Interval};

/// What a path found in a context, or what a rule document gave in its place.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Found<'a> {
    Nothing,
    Several,
    Null,
    Bool(bool),
    Integer(i64),
    /// Any number, in decimal notation.
    Number(Cow<'a, str>),
    Text(Cow<'a, str>),
    ObjectOrArray,
    /// A number with too many digits, or text that is too long or has no equivalent in UTF-8. It
    /// is an error only for what needs its value.
    Unreadable(Error),
}

impl Found<'_> {
    pub fn into_owned(self) -> Found<'static> {
        match self {
            Self::Nothing => Found::Nothing,
            Self::Several => Found::Several,
            Self::Null => Found::Null,
            Self::Bool(flag) => Found::Bool(flag),
            Self::Integer(number) => Found::Integer(number),
            Self::Number(digits) => Found::Number(digits.into_owned().into()),
            Self::Text(text) => Found::Text(text.into_owned().into()),
            Self::ObjectOrArray => Found::ObjectOrArray,
            Self::Unreadable(error) => Found::Unreadable(error),
        }
    }

    pub(crate) fn describe(&self) -> &'static str {
        match self {
            Self::Nothing => "nothing",
            Self::Several => "several values",
            Self::Null => "null",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) | Self::Number(_) => "a number",
            Self::Text(_) => "text",
            Self::ObjectOrArray => "an object or array",
            Self::Unreadable(_) => "a value that cannot be read",
        }
    }
}

/// One step of the way into a context.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    Name(String),
    Index(u32),
}

/// Why a context has nothing at the end of a path.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Absence {
    Missing,
    /// A name was asked of an array, in whose elements an SQL/JSON path goes on looking.
    InArray,
    /// The name of the step at `depth` is not there, but one that is the [same](crate::names::same) is.
    NearMiss {
        depth: usize,
        name: String,
    },
}

/// SQL/JSON paths, intervals and the calendar. An `Err` is the host's own message.
///
/// A wall-clock time is written as the instant at which a clock in UTC would show it.
pub trait Host: 'static {
    type Path;
    type Zone: Copy + PartialEq;

    /// Returns the path and its canonical text, in which every member's name is quoted.
    fn path(text: &str) -> Result<(Self::Path, String), String>;
    /// Whether the database's encoding has all these characters.
    fn can_store(text: &str) -> bool;
    fn interval(text: &str) -> Result<Interval, String>;
    /// Reads an ISO 8601 time: as an instant if it has an offset, else as a wall-clock time.
    fn timestamp(text: &str, has_offset: bool) -> Result<Instant, String>;
    fn zone(name: &str) -> Option<Self::Zone>;
    fn wall_clock(zone: Self::Zone, instant: Instant) -> Instant;
    fn instant(zone: Self::Zone, wall_clock: Instant) -> Instant;
    /// The same day of another month, or that month's last.
    fn add_months(wall_clock: Instant, months: i32) -> Instant;
    /// Unwinds if the user has cancelled. For loops that can be long, and that hold no lock.
    fn check_for_interrupts() {}
}

/// The JSON object that describes one call.
pub trait Context<H: Host> {
    fn member(&self, path: &[Step]) -> Found<'_>;
    /// For a path at which [`Self::member`] has found nothing.
    fn absence(&self, path: &[Step]) -> Absence;
    /// `None` if the predicate is unknown.
    fn matches(&self, predicate: &H::Path) -> Result<Option<bool>, String>;
    fn query(&self, path: &H::Path) -> Result<Found<'_>, String>;
}
