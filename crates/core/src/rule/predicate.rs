//! The common conditions, compiled so that they need no jsonpath executor.
//!
//! A predicate answers only where Postgres would say true or false, and says the same. It leaves
//! the rest to Postgres: arrays, fractions, mixed types, and any test that it does not know.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use serde_json::Value;

use super::canonical::{group, member, split};
use crate::error::Result;
use crate::host::{Absence, Context, Found, Host};
use crate::member_path::MemberPath;

pub(super) enum Predicate {
    Any(Vec<Predicate>),
    All(Vec<Predicate>),
    Not(Box<Predicate>),
    Test(MemberPath, Test),
    Other,
}

pub(super) enum Test {
    /// The member is the whole condition.
    IsTrue,
    Exists,
    Equals(Found<'static>),
    Differs(Found<'static>),
    /// Holds if the member is in one of these relations to the number.
    Ordered(&'static [Ordering], i64),
    StartsWith(String),
    Contains(String),
}

/// The value of a member, if that is known beforehand.
pub(super) type Known<'a> = &'a dyn Fn(&MemberPath) -> Option<Found<'static>>;

/// What is left of a predicate once some members are known.
pub(super) enum Remainder<'a> {
    Decided(bool),
    /// It depends on these members.
    Tests(Vec<&'a MemberPath>),
}

impl Predicate {
    pub fn parse<H: Host>(canonical: &str) -> Self {
        H::check_for_interrupts();
        let each = |operands: &[&str]| operands.iter().map(|text| Self::parse::<H>(text)).collect();
        if let operands @ [_, _, ..] = &split(canonical, " || ")[..] {
            Self::Any(each(operands))
        } else if let operands @ [_, _, ..] = &split(canonical, " && ")[..] {
            Self::All(each(operands))
        } else if let Some(inner) = group(canonical, "") {
            Self::parse::<H>(inner)
        } else if let Some(inner) = group(canonical, "!") {
            Self::Not(Box::new(Self::parse::<H>(inner)))
        } else {
            Test::parse(canonical).map_or(Self::Other, |(path, test)| Self::Test(path, test))
        }
    }

    /// A member and some texts: if the member is any other text, the predicate is false.
    pub fn wanted_texts(&self) -> Option<(&MemberPath, Vec<&str>)> {
        match self {
            Self::Test(member, Test::Equals(Found::Text(text))) => Some((member, vec![text])),
            Self::All(operands) => operands.first()?.wanted_texts(),
            Self::Any(operands) => {
                let (first, others) = operands.split_first()?;
                let (member, mut texts) = first.wanted_texts()?;
                for operand in others {
                    let (_, more) = operand.wanted_texts().filter(|&(it, _)| it == member)?;
                    texts.extend(more);
                }
                Some((member, texts))
            }
            _ => None,
        }
    }

    /// A part that is left to Postgres may test any of `members`.
    pub fn given<'a>(&'a self, known: Known<'_>, members: &[&'a MemberPath]) -> Remainder<'a> {
        let until = |decisive: bool, operands: &'a [Self]| {
            let mut tested = Vec::new();
            for operand in operands {
                match operand.given(known, members) {
                    Remainder::Decided(answer) if answer == decisive => {
                        return Remainder::Decided(decisive);
                    }
                    Remainder::Decided(_) => {}
                    Remainder::Tests(paths) => tested.extend(paths),
                }
            }
            tested.sort();
            tested.dedup();
            if tested.is_empty() { Remainder::Decided(!decisive) } else { Remainder::Tests(tested) }
        };
        match self {
            Self::Test(path, test) => match known(path).and_then(|found| test.holds(&found)) {
                Some(answer) => Remainder::Decided(answer),
                None => Remainder::Tests(vec![path]),
            },
            Self::Any(operands) => until(true, operands),
            Self::All(operands) => until(false, operands),
            Self::Not(operand) => match operand.given(known, members) {
                Remainder::Decided(answer) => Remainder::Decided(!answer),
                tests => tests,
            },
            Self::Other => Remainder::Tests(members.to_vec()),
        }
    }

    /// `None` leaves the answer to Postgres.
    pub fn holds<H: Host>(&self, context: &impl Context<H>) -> Result<Option<bool>> {
        let until = |decisive: bool, operands: &[Self]| {
            for operand in operands {
                match operand.holds(context)? {
                    Some(answer) if answer != decisive => {}
                    answer => return Ok(answer),
                }
            }
            Ok(Some(!decisive))
        };
        match self {
            Self::Test(path, test) => Ok(match context.member(&path.0) {
                Found::Nothing if path.absence(context)? == Absence::InArray => None,
                found => test.holds(&found),
            }),
            Self::Any(operands) => until(true, operands),
            Self::All(operands) => until(false, operands),
            Self::Not(operand) => Ok(operand.holds(context)?.map(|answer| !answer)),
            Self::Other => Ok(None),
        }
    }
}

impl Test {
    fn parse(text: &str) -> Option<(MemberPath, Self)> {
        if let Some(inner) = group(text, "exists ") {
            return Some((member(inner)?, Self::Exists));
        }
        let (path, operator, operand) = match split(text, " ")[..] {
            [path] => return Some((member(path)?, Self::IsTrue)),
            [path, operator, operand] | [path, operator @ "starts", "with", operand] => {
                (member(path)?, operator, literal(operand)?)
            }
            _ => return None,
        };
        let test = match (operator, operand) {
            ("==", operand) => Self::Equals(operand),
            ("!=", operand) => Self::Differs(operand),
            ("<", Found::Integer(number)) => Self::Ordered(&[Less], number),
            ("<=", Found::Integer(number)) => Self::Ordered(&[Less, Equal], number),
            (">", Found::Integer(number)) => Self::Ordered(&[Greater], number),
            (">=", Found::Integer(number)) => Self::Ordered(&[Greater, Equal], number),
            ("starts", Found::Text(prefix)) => Self::StartsWith(prefix.into()),
            ("like_regex", Found::Text(pattern)) => Self::of_pattern(&pattern)?,
            _ => return None,
        };
        Some((path, test))
    }

    /// A regular expression that is plain text, after an optional `^`.
    fn of_pattern(pattern: &str) -> Option<Self> {
        let prefix = pattern.strip_prefix('^');
        let text = prefix.unwrap_or(pattern).to_owned();
        let is_plain = text.bytes().all(|c| c.is_ascii_alphanumeric() || b"/_- ".contains(&c));
        is_plain
            .then(|| if prefix.is_some() { Self::StartsWith(text) } else { Self::Contains(text) })
    }

    fn holds(&self, found: &Found<'_>) -> Option<bool> {
        match (self, found) {
            (Self::Equals(literal), _) => equals(found, literal),
            (Self::Differs(literal), _) => equals(found, literal).map(|equal| !equal),
            (_, Found::Nothing) => Some(false),
            (Self::Exists, _) => Some(true),
            (Self::IsTrue, Found::Bool(flag)) => Some(*flag),
            (Self::Ordered(wanted, bound), Found::Integer(number)) => {
                Some(wanted.contains(&number.cmp(bound)))
            }
            (Self::StartsWith(prefix), Found::Text(text)) => Some(text.starts_with(prefix)),
            (Self::Contains(part), Found::Text(text)) => Some(text.contains(part)),
            _ => None,
        }
    }
}

fn equals(found: &Found<'_>, literal: &Found<'_>) -> Option<bool> {
    match (found, literal) {
        (Found::Text(a), Found::Text(b)) => Some(a == b),
        (Found::Integer(a), Found::Integer(b)) => Some(a == b),
        (Found::Bool(a), Found::Bool(b)) => Some(a == b),
        (Found::Nothing | Found::Null, _) => Some(*literal == Found::Null),
        (Found::ObjectOrArray, _) => None,
        (_, Found::Null) => Some(false),
        _ => None,
    }
}

fn literal(text: &str) -> Option<Found<'static>> {
    match serde_json::from_str(text).ok()? {
        Value::Null => Some(Found::Null),
        Value::Bool(flag) => Some(Found::Bool(flag)),
        Value::Number(number) => number.as_i64().map(Found::Integer),
        Value::String(text) => Some(Found::Text(text.into())),
        Value::Array(_) | Value::Object(_) => None,
    }
}
