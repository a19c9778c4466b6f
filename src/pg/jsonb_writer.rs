//! Building a jsonb object member by member, in any order.

use std::ops::Range;

use rate_limit_core::Amount;
use rate_limit_core::time::Instant;

use super::json_encoder::{Encoded, Encoder, Field, order};
use super::jsonb::{Jsonb, JsonbBuf};

enum Stored {
    Plain(Field<'static>),
    Text(Range<usize>),
    Jsonb(JsonbBuf),
}

pub struct JsonbWriter {
    /// The names and texts, end to end.
    text: String,
    members: Vec<(Range<usize>, Stored)>,
}

/// The place for one member's value. A member is added when its value is given.
pub struct Slot<'a> {
    writer: &'a mut JsonbWriter,
    name: &'a str,
}

impl JsonbWriter {
    /// Each name is to be given once.
    pub fn object(fill: impl FnOnce(&mut Self)) -> JsonbBuf {
        Encoder::build(|encoder| Self::encode(encoder, fill))
    }

    /// An array with an object for each item.
    pub fn array<T>(
        items: impl IntoIterator<Item = T>,
        mut fill: impl FnMut(&mut Self, T),
    ) -> JsonbBuf {
        let mut items = items.into_iter().collect::<Vec<_>>().into_iter();
        Encoder::build(|encoder| {
            encoder.array(items.len(), |element, _| {
                Self::encode(element, |object| _ = items.next().map(|item| fill(object, item)))
            })
        })
    }

    pub fn key<'a>(&'a mut self, name: &'a str) -> Slot<'a> {
        Slot { writer: self, name }
    }

    fn encode(encoder: Encoder<'_>, fill: impl FnOnce(&mut Self)) -> Encoded {
        let mut writer = Self { text: String::with_capacity(256), members: Vec::with_capacity(16) };
        fill(&mut writer);
        let text = |range: &Range<usize>| &writer.text[range.clone()];
        let members = writer.members.iter().map(|(name, value)| {
            let field = match value {
                Stored::Plain(field) => *field,
                Stored::Text(range) => Field::Text(Some(text(range))),
                Stored::Jsonb(jsonb) => Field::Jsonb(jsonb.get()),
            };
            (text(name), field)
        });
        let mut members: Vec<_> = members.collect();
        members.sort_by_key(|&(name, _)| order(name));
        encoder.object(&members)
    }

    fn add_text(&mut self, text: &str) -> Range<usize> {
        self.text.push_str(text);
        self.text.len() - text.len()..self.text.len()
    }
}

impl Slot<'_> {
    fn put(self, value: Stored) {
        let name = self.writer.add_text(self.name);
        self.writer.members.push((name, value));
    }

    pub fn null(self) {
        self.put(Stored::Plain(Field::Text(None)));
    }

    pub fn bool(self, flag: bool) {
        self.put(Stored::Plain(Field::Bool(flag)));
    }

    pub fn text<'t>(self, text: impl Into<Option<&'t str>>) {
        let Some(text) = text.into() else { return self.null() };
        let text = self.writer.add_text(text);
        self.put(Stored::Text(text));
    }

    pub fn number(self, amount: impl Into<Option<Amount>>) {
        self.put(Stored::Plain(Field::Number(amount.into())));
    }

    /// ISO 8601 in UTC; null for never.
    pub fn time(self, instant: impl Into<Option<Instant>>) {
        self.put(Stored::Plain(Field::Time(instant.into())));
    }

    pub fn object(self, fill: impl FnOnce(&mut JsonbWriter)) {
        self.put(Stored::Jsonb(JsonbWriter::object(fill)));
    }

    pub fn jsonb(self, jsonb: Jsonb<'_>) {
        self.put(Stored::Jsonb(jsonb.to_owned()));
    }
}

impl Jsonb<'_> {
    /// An object with the members that `wanted` chooses.
    pub fn filter(self, wanted: impl Fn(&str) -> bool) -> JsonbBuf {
        JsonbWriter::object(|object| {
            for (name, member) in self.members().iter().filter(|(name, _)| wanted(name)) {
                object.key(name).jsonb(member.to_jsonb());
            }
        })
    }
}
