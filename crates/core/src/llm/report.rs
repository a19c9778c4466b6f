//! Finding and reading the usage object of one response or event.

use std::iter;

use super::counts::{Counts, Tokens, Usage};
use super::json::{Json, at, shown, text_at};
use super::shapes::{Count, Layout, MESSAGE_DELTA, MESSAGES, ORIGINALS, PLACES, Repeats, WRAPPERS};
use crate::error::{Error, Result};
use crate::host::Found;

const MAX_TOKENS: Tokens = 10i128.pow(15);

/// What a response says that it used.
#[derive(Clone, Copy, Default)]
pub(super) struct Report {
    counts: Counts,
    /// Anthropic's iterations that `counts` leaves out, such as compaction.
    beside: Usage,
    /// The whole call by another account: all its iterations, or the provider's own object.
    at_least: Usage,
}

impl Report {
    /// Two reports of the same response's running totals.
    pub fn max(self, other: Self) -> Self {
        Self {
            counts: self.counts.max(other.counts),
            beside: self.beside.max(other.beside),
            at_least: self.at_least.max(other.at_least),
        }
    }

    pub fn usage(self) -> Usage {
        (self.counts.usage() + self.beside).max(self.at_least)
    }
}

/// A usage object of a known shape.
#[derive(Clone, Copy)]
pub(super) struct UsageObject<J> {
    event: J,
    response: J,
    object: J,
    shape: &'static Layout,
    /// The member of `response` that `object` is.
    pub place: &'static str,
    is_delta: bool,
}

impl<J: Json> UsageObject<J> {
    pub fn find(event: J) -> Option<Self> {
        let wrapped = WRAPPERS.iter().filter_map(|name| event.member(name));
        let mut responses = iter::once(event).chain(wrapped).filter(|json| json.is_object());
        responses.find_map(|response| Self::within(event, response))
    }

    fn within(event: J, response: J) -> Option<Self> {
        PLACES.iter().find_map(|&(place, shapes)| {
            let object = at(response, place).filter(|object| object.is_object())?;
            let is_delta =
                place == "usage" && text_at(response, "type").as_deref() == Some("message_delta");
            let shape = if is_delta {
                &MESSAGE_DELTA
            } else {
                shapes.iter().find(|shape| fits(shape, object))?
            };
            Some(Self { event, response, object, shape, place, is_delta })
        })
    }

    /// Whether this gives the totals so far of the response that `earlier` reported on.
    pub fn restates(&self, earlier: &Self) -> bool {
        let id = |source: &Self| {
            let names = ["id", "responseId", "response_id"];
            names.iter().find_map(|name| text_at(source.response, name))
        };
        match self.shape.repeats {
            _ if self.is_delta => true,
            Repeats::Never => false,
            Repeats::UnderOneId => id(self).is_some_and(|own| Some(own) == id(earlier)),
            Repeats::UnlessIdsDiffer => id(self) == id(earlier),
            Repeats::UntilCompleted => match (id(self), id(earlier)) {
                (Some(own), Some(other)) => own == other,
                (None, None) if !self.is_interim() => true,
                _ => earlier.is_interim(),
            },
        }
    }

    /// Whether this is an event of a Gemini interaction that has yet to complete.
    fn is_interim(&self) -> bool {
        let kind = text_at(self.event, "event_type").unwrap_or_default();
        kind.starts_with("step.")
            || (kind.starts_with("interaction.") && !kind.starts_with("interaction.complete"))
    }

    /// Gemini's early chunks can have a usage object with no count in it.
    pub fn is_blank(&self) -> Result<bool> {
        Ok(self.counts()?.usage().total() == 0)
    }

    pub fn read(&self) -> Result<Report> {
        let mut report = self.read_object()?;
        self.check_complete(&report.counts)?;
        // Version 5 of the AI SDK passes on Bedrock's input as it is, without the cache.
        let place = "providerMetadata.bedrock.usage";
        if let Some(object) = at(self.response, place)
            && at(self.object, "inputTokenDetails").is_none()
        {
            report.counts.read_apart = report.counts.read_within;
            report.counts.write_apart =
                Self { object, place, ..*self }.count(&Count::At("cacheWriteInputTokens"))?;
        }
        for place in ORIGINALS {
            if let Some(object) = at(self.response, place).filter(|&raw| fits(&MESSAGES, raw)) {
                let original = Self { object, place, shape: &MESSAGES, ..*self };
                report.at_least = report.at_least.max(original.read_object()?.usage());
            }
        }
        Ok(report)
    }

    fn check_complete(&self, counts: &Counts) -> Result<()> {
        // An embedding generates nothing, and says so by a total equal to its input.
        let is_embedding = counts.total == counts.input
            && matches!(self.shape.total, Count::At(path) if at(self.object, path).is_some());
        let needs_output = if is_embedding { None } else { self.shape.needs_output };
        let needed = [self.shape.needs_input, needs_output];
        match needed.into_iter().flatten().find(|path| at(self.object, path).is_none()) {
            Some(path) => Err(Error::invalid(format!("response has no {}", self.name(path)))),
            None => Ok(()),
        }
    }

    fn read_object(&self) -> Result<Report> {
        let mut report = Report { counts: self.counts()?, ..Report::default() };
        let Some(iterations) = at(self.object, "iterations") else { return Ok(report) };
        let malformed =
            || Error::invalid(format!("{} is not an array of objects", self.name("iterations")));
        for object in iterations.elements().ok_or_else(malformed)? {
            if !object.is_object() {
                return Err(malformed());
            }
            let iteration = Self { object, shape: &MESSAGES, place: "", ..*self };
            let counts = iteration.counts().map_err(|error| error.within(self.name("iterations")));
            let usage = counts?.usage();
            report.at_least = report.at_least + usage;
            if !matches!(text_at(object, "type").as_deref(), Some("message" | "fallback_message")) {
                report.beside = report.beside + usage;
            }
        }
        Ok(report)
    }

    fn counts(&self) -> Result<Counts> {
        let shape = self.shape;
        Ok(Counts {
            input: self.count(&shape.input)?,
            output: self.count(&shape.output)?,
            total: self.count(&shape.total)?,
            read_within: self.count(&shape.read_within)?,
            write_within: self.count(&shape.write_within)?,
            read_apart: self.count(&shape.read_apart)?,
            write_apart: self.count(&shape.write_apart)?,
        })
    }

    fn count(&self, count: &Count) -> Result<Tokens> {
        match count {
            Count::Sum(parts) => parts.iter().map(|part| self.count(part)).sum(),
            Count::Most(names) => {
                names.iter().try_fold(0, |most, name| Ok(self.count(name)?.max(most)))
            }
            Count::At(path) => {
                let Some(value) = at(self.object, path) else { return Ok(0) };
                let found = value.found();
                tokens(&found).ok_or_else(|| {
                    let (name, value) = (self.name(path), shown(&found));
                    Error::invalid(format!("{name} is not a number of tokens: {value}"))
                })
            }
        }
    }

    fn name(&self, path: &str) -> String {
        match self.place {
            "" => path.to_owned(),
            place => format!("{place}.{path}"),
        }
    }
}

fn fits(shape: &Layout, object: impl Json) -> bool {
    shape.marks.is_empty() || shape.marks.iter().any(|mark| at(object, mark).is_some())
}

/// Cohere's SDK writes whole numbers as `12.0`.
fn tokens(found: &Found<'_>) -> Option<Tokens> {
    let tokens = match found {
        Found::Integer(integer) => (*integer).into(),
        Found::Number(digits) => {
            let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
            if fraction.bytes().any(|digit| digit != b'0') {
                return None;
            }
            whole.parse().ok()?
        }
        _ => return None,
    };
    (0..=MAX_TOKENS).contains(&tokens).then_some(tokens)
}
