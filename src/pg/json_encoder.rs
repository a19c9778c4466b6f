//! Writing JSON in one pass, as jsonb in its binary form or as text.
//!
//! This is for what every call writes. Anything else is built with `json!`.
//!
//! Containers are laid out here, as `jsonb.h` describes, because `pushJsonbValue` took longer than
//! deciding four rules. That layout is the one on disk, so no version of Postgres changes it.

use std::io::{self, Write};

use pgrx::PgSqlErrorCode::{ERRCODE_OUT_OF_MEMORY, ERRCODE_PROGRAM_LIMIT_EXCEEDED};
use pgrx::pg_sys::{
    JB_FARRAY, JB_FOBJECT, JB_OFFSET_STRIDE, JENTRY_HAS_OFF, JENTRY_ISBOOL_FALSE,
    JENTRY_ISBOOL_TRUE, JENTRY_ISCONTAINER, JENTRY_ISNULL, JENTRY_ISNUMERIC, JENTRY_ISSTRING,
    JENTRY_OFFLENMASK,
};
use rate_limit_core::time::{Instant, NEVER};
use rate_limit_core::{Amount, Result};
use smallvec::SmallVec;

use super::function::{JsonbResult, TextResult};
use super::jsonb::{Jsonb, JsonbBuf, Stored};
use super::numeric;
use super::text::to_server;
use super::timestamp::IsoTime;
use super::varlena::{self, Varlena};

const WORD: usize = size_of::<u32>();
/// The most that jsonb can hold. Text is held to it too.
const MAX_BYTES: usize = JENTRY_OFFLENMASK as usize;
/// Room for a decision of a few rules.
const USUAL_BYTES: usize = 2048;
/// Room for the members of a decision, or of one of its rules.
const USUAL_MEMBERS: usize = 16;

/// A member's value. `None` is null.
#[derive(Clone, Copy)]
pub enum Field<'a> {
    /// The member is left out.
    Absent,
    Bool(bool),
    Text(Option<&'a str>),
    Number(Option<Amount>),
    /// ISO 8601 in UTC. Never is null too.
    Time(Option<Instant>),
    Jsonb(Jsonb<'a>),
    Nested(&'a dyn Fn(Encoder<'_>) -> Encoded),
}

/// The place for exactly one object or array.
pub struct Encoder<'a> {
    buffer: &'a mut Buffer,
    format: Format,
}

#[derive(Clone, Copy)]
enum Format {
    Jsonb,
    /// In UTF-8, with no spaces.
    Text,
}

/// Shows that an [`Encoder`] has been used.
pub struct Encoded(());

impl Encoder<'_> {
    pub fn build(root: impl FnOnce(Encoder<'_>) -> Encoded) -> JsonbBuf {
        JsonbBuf(Varlena::new(&Self::run(Format::Jsonb, root)))
    }

    /// The same for a function's result, which needs no copy in Rust's heap.
    pub fn build_result(root: impl FnOnce(Encoder<'_>) -> Encoded) -> JsonbResult {
        JsonbResult(varlena::palloc(&Self::run(Format::Jsonb, root)))
    }

    pub fn build_text(root: impl FnOnce(Encoder<'_>) -> Encoded) -> TextResult {
        let bytes = Self::run(Format::Text, root);
        let text = str::from_utf8(&bytes).expect("it is made of strings");
        TextResult(varlena::palloc(&to_server(text)))
    }

    /// An array of `elements`, of which only one at a time is in Rust's heap.
    pub fn build_array(
        elements: impl ExactSizeIterator<Item = Result<JsonbBuf>>,
    ) -> Result<JsonbResult> {
        let (mut buffer, count) = (Buffer::new(), elements.len());
        let mut array = Container::array(&mut buffer, count);
        for element in elements.take(count) {
            array.add(&Field::Jsonb(element?.get()));
        }
        Ok(JsonbResult(varlena::palloc(&buffer.0)))
    }

    fn run(format: Format, root: impl FnOnce(Encoder<'_>) -> Encoded) -> Vec<u8> {
        let mut buffer = Buffer::new();
        root(Encoder { buffer: &mut buffer, format });
        buffer.0
    }

    /// The members may be in any order, and each name is to be given once.
    pub fn object(self, members: &[(&str, Field<'_>)]) -> Encoded {
        let present = members.iter().filter(|(_, field)| !matches!(field, Field::Absent));
        match self.format {
            Format::Jsonb => object_as_jsonb(self.buffer, present),
            Format::Text => object_as_text(self.buffer, present),
        }
        Encoded(())
    }

    /// An array with an object or array for each index.
    pub fn array(
        self,
        count: usize,
        mut element: impl FnMut(Encoder<'_>, usize) -> Encoded,
    ) -> Encoded {
        let Self { buffer, format } = self;
        match format {
            Format::Jsonb => {
                let mut array = Container::array(buffer, count);
                for index in 0..count {
                    array.buffer.align();
                    element(Encoder { buffer: array.buffer, format }, index);
                    array.end_item(JENTRY_ISCONTAINER);
                }
            }
            Format::Text => {
                buffer.push(b"[");
                for index in 0..count {
                    if index > 0 {
                        buffer.push(b",");
                    }
                    element(Encoder { buffer, format }, index);
                }
                buffer.push(b"]");
            }
        }
        Encoded(())
    }
}

impl JsonbBuf {
    pub fn object(members: &[(&str, Field<'_>)]) -> Self {
        Encoder::build(|encoder| encoder.object(members))
    }
}

impl Jsonb<'_> {
    /// An object with the members that `wanted` chooses.
    pub fn filter(self, wanted: impl Fn(&str) -> bool) -> JsonbBuf {
        let chosen: Vec<_> = self.members().filter(|(name, _)| wanted(name)).collect();
        let members = chosen.iter().map(|(name, value)| (name.as_ref(), Field::Jsonb(*value)));
        JsonbBuf::object(&members.collect::<Vec<_>>())
    }
}

/// Bytes that raise an error where a `Vec` that cannot grow would abort the server.
struct Buffer(Vec<u8>);

impl Buffer {
    fn new() -> Self {
        Self(Vec::with_capacity(USUAL_BYTES))
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn reserve(&mut self, more: usize) {
        if self.len() + more > MAX_BYTES || self.0.try_reserve(more).is_err() {
            no_room(self.len() + more);
        }
    }

    fn push(&mut self, bytes: &[u8]) {
        self.reserve(bytes.len());
        self.0.extend_from_slice(bytes);
    }

    fn push_zeros(&mut self, count: usize) {
        self.reserve(count);
        self.0.resize(self.len() + count, 0);
    }

    /// In jsonb, every container and number starts on a word.
    fn align(&mut self) {
        self.push_zeros(self.len().next_multiple_of(WORD) - self.len());
    }

    fn push_quoted(&mut self, text: &str) {
        serde_json::to_writer(self, text).expect("a buffer takes all that is written");
    }
}

impl Write for Buffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.push(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn no_room(bytes: usize) -> ! {
    if bytes > MAX_BYTES {
        pgrx::ereport!(
            ERROR,
            ERRCODE_PROGRAM_LIMIT_EXCEEDED,
            "a JSON result may be at most 256 MB"
        );
    }
    pgrx::ereport!(ERROR, ERRCODE_OUT_OF_MEMORY, "out of memory");
}

fn object_as_text<'a>(
    buffer: &mut Buffer,
    members: impl Iterator<Item = &'a (&'a str, Field<'a>)>,
) {
    buffer.push(b"{");
    for (index, (name, field)) in members.enumerate() {
        if index > 0 {
            buffer.push(b",");
        }
        buffer.push_quoted(name);
        buffer.push(b":");
        match *field {
            Field::Bool(true) => buffer.push(b"true"),
            Field::Bool(false) => buffer.push(b"false"),
            Field::Text(Some(text)) => buffer.push_quoted(text),
            Field::Number(Some(amount)) => {
                write!(buffer, "{amount}").expect("a buffer takes all that is written");
            }
            Field::Time(Some(instant)) if instant < NEVER => {
                buffer.push(b"\"");
                buffer.push(IsoTime::new(instant).as_bytes());
                buffer.push(b"\"");
            }
            Field::Jsonb(jsonb) => buffer.push(jsonb.to_text().as_bytes()),
            Field::Nested(write) => _ = write(Encoder { buffer, format: Format::Text }),
            Field::Absent | Field::Text(None) | Field::Number(None) | Field::Time(_) => {
                buffer.push(b"null");
            }
        }
    }
    buffer.push(b"}");
}

/// jsonb has all the names before the values: shortest first, and in byte order within a length.
fn object_as_jsonb<'a>(
    buffer: &mut Buffer,
    members: impl Iterator<Item = &'a (&'a str, Field<'a>)>,
) {
    let mut members: SmallVec<[_; USUAL_MEMBERS]> =
        members.map(|(name, field)| (to_server(name), field)).collect();
    members.sort_unstable_by(|(a, _), (b, _)| a.len().cmp(&b.len()).then_with(|| a.cmp(b)));
    let mut object = Container::object(buffer, members.len());
    for (name, _) in &members {
        object.buffer.push(name);
        object.end_item(JENTRY_ISSTRING);
    }
    for (_, field) in &members {
        object.add(field);
    }
}

/// A jsonb object or array: a header, an entry for each item, and then the items.
struct Container<'a> {
    buffer: &'a mut Buffer,
    /// Where the entries, the items, and the current item start.
    entries: usize,
    data: usize,
    item: usize,
    index: usize,
}

impl<'a> Container<'a> {
    fn array(buffer: &'a mut Buffer, elements: usize) -> Self {
        Self::begin(buffer, JB_FARRAY | elements as u32, elements)
    }

    fn object(buffer: &'a mut Buffer, members: usize) -> Self {
        Self::begin(buffer, JB_FOBJECT | members as u32, 2 * members)
    }

    fn begin(buffer: &'a mut Buffer, header: u32, items: usize) -> Self {
        buffer.push(&header.to_ne_bytes());
        let entries = buffer.len();
        buffer.push_zeros(WORD * items);
        let data = buffer.len();
        Self { buffer, entries, data, item: data, index: 0 }
    }

    /// Most entries have their item's length, and every so many its end instead.
    fn end_item(&mut self, kind: u32) {
        let end = self.buffer.len();
        let entry = if self.index.is_multiple_of(JB_OFFSET_STRIDE as usize) {
            kind | JENTRY_HAS_OFF | (end - self.data) as u32
        } else {
            kind | (end - self.item) as u32
        };
        let at = self.entries + WORD * self.index;
        self.buffer.0[at..at + WORD].copy_from_slice(&entry.to_ne_bytes());
        self.item = end;
        self.index += 1;
    }

    fn add(&mut self, field: &Field<'_>) {
        match *field {
            Field::Bool(flag) => self.add_stored(Stored::Bool(flag)),
            Field::Text(Some(text)) => self.add_stored(Stored::String(&to_server(text))),
            Field::Number(Some(amount)) => {
                self.add_stored(Stored::Number(&numeric::encode(amount)))
            }
            Field::Time(Some(instant)) if instant < NEVER => {
                self.add_stored(Stored::String(IsoTime::new(instant).as_bytes()));
            }
            Field::Jsonb(jsonb) => self.add_stored(jsonb.stored()),
            Field::Nested(write) => {
                self.buffer.align();
                write(Encoder { buffer: self.buffer, format: Format::Jsonb });
                self.end_item(JENTRY_ISCONTAINER);
            }
            Field::Absent | Field::Text(None) | Field::Number(None) | Field::Time(_) => {
                self.add_stored(Stored::Null);
            }
        }
    }

    fn add_stored(&mut self, value: Stored<'_>) {
        let (kind, bytes) = match value {
            Stored::Null => (JENTRY_ISNULL, &[][..]),
            Stored::Bool(true) => (JENTRY_ISBOOL_TRUE, &[][..]),
            Stored::Bool(false) => (JENTRY_ISBOOL_FALSE, &[][..]),
            Stored::String(bytes) => (JENTRY_ISSTRING, bytes),
            Stored::Number(bytes) => (JENTRY_ISNUMERIC, bytes),
            Stored::Array(bytes) | Stored::Object(bytes) => (JENTRY_ISCONTAINER, bytes),
        };
        if matches!(kind, JENTRY_ISNUMERIC | JENTRY_ISCONTAINER) {
            self.buffer.align();
        }
        self.buffer.push(bytes);
        self.end_item(kind);
    }
}
