//! Writing JSON in one pass, as jsonb in its binary form or as text.
//!
//! Containers are laid out here, as `jsonb.h` describes, because `pushJsonbValue` took longer than
//! deciding four rules. That layout is the one on disk, so no version of Postgres changes it.

use std::io::Write;

use pgrx::pg_sys::{
    JB_FARRAY, JB_FOBJECT, JB_FSCALAR, JB_OFFSET_STRIDE, JENTRY_HAS_OFF, JENTRY_ISBOOL_FALSE,
    JENTRY_ISBOOL_TRUE, JENTRY_ISCONTAINER, JENTRY_ISNULL, JENTRY_ISNUMERIC, JENTRY_ISSTRING,
    JENTRY_OFFLENMASK, JENTRY_TYPEMASK,
};
use rate_limit_core::Amount;
use rate_limit_core::time::{Instant, NEVER};

use super::backend::Backend;
use super::function::{JsonbResult, TextResult};
use super::jsonb::{Jsonb, JsonbBuf};
use super::text::to_server;
use super::varlena::{self, Varlena};
use super::{numeric, timestamp};

const WORD: usize = size_of::<u32>();
/// The largest buffer that is kept for the next value.
const KEPT_CAPACITY: usize = 64 * 1024;

static BUFFER: Backend<Vec<u8>> = Backend::new(Vec::new());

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
pub struct Encoder<'a>(&'a mut Vec<u8>, Format);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Jsonb,
    /// In UTF-8, with no spaces.
    Text,
}

/// Shows that an [`Encoder`] has been used.
pub struct Encoded(());

impl Encoder<'_> {
    pub fn build(root: impl FnOnce(Encoder<'_>) -> Encoded) -> JsonbBuf {
        with_buffer(|bytes| {
            root(Encoder(bytes, Format::Jsonb));
            JsonbBuf(Varlena::new(bytes))
        })
    }

    /// The same for a function's result, which needs no copy in Rust's heap.
    pub fn build_result(root: impl FnOnce(Encoder<'_>) -> Encoded) -> JsonbResult {
        with_buffer(|bytes| {
            root(Encoder(bytes, Format::Jsonb));
            JsonbResult(varlena::palloc(bytes))
        })
    }

    pub fn build_text(root: impl FnOnce(Encoder<'_>) -> Encoded) -> TextResult {
        with_buffer(|bytes| {
            root(Encoder(bytes, Format::Text));
            let text = str::from_utf8(bytes).expect("it is made of strings");
            TextResult(varlena::palloc(&to_server(text)))
        })
    }

    /// The names must be in jsonb's order: shortest first, and alphabetical within a length.
    pub fn object(self, members: &[(&str, Field<'_>)]) -> Encoded {
        let present = || members.iter().filter(|(_, field)| !matches!(field, Field::Absent));
        debug_assert!(present().map(|(name, _)| order(name)).is_sorted_by(|a, b| a < b));
        if self.1 == Format::Text {
            return object_as_text(self.0, members);
        }
        let count = present().count();
        let mut container = Container::begin(self.0, JB_FOBJECT, count, 2 * count);
        for (name, _) in present() {
            container.bytes.extend_from_slice(&to_server(name));
            container.end_item(JENTRY_ISSTRING);
        }
        for (_, field) in present() {
            container.add(field);
        }
        Encoded(())
    }

    /// An array with an object or array for each index.
    pub fn array(
        self,
        count: usize,
        mut element: impl FnMut(Encoder<'_>, usize) -> Encoded,
    ) -> Encoded {
        if self.1 == Format::Text {
            self.0.push(b'[');
            for index in 0..count {
                self.0.extend((index > 0).then_some(b','));
                element(Encoder(self.0, Format::Text), index);
            }
            self.0.push(b']');
            return Encoded(());
        }
        let mut container = Container::begin(self.0, JB_FARRAY, count, count);
        for index in 0..count {
            container.align();
            element(Encoder(container.bytes, Format::Jsonb), index);
            container.end_item(JENTRY_ISCONTAINER);
        }
        Encoded(())
    }
}

fn with_buffer<T>(body: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut bytes = BUFFER.with(std::mem::take);
    let result = body(&mut bytes);
    if bytes.capacity() <= KEPT_CAPACITY {
        bytes.clear();
        BUFFER.with(|buffer| *buffer = bytes);
    }
    result
}

fn object_as_text(bytes: &mut Vec<u8>, members: &[(&str, Field<'_>)]) -> Encoded {
    // Writing to a vector cannot fail.
    let string = |bytes: &mut Vec<u8>, text: &str| _ = serde_json::to_writer(bytes, text);
    bytes.push(b'{');
    let present = members.iter().filter(|(_, field)| !matches!(field, Field::Absent));
    for (index, (name, field)) in present.enumerate() {
        bytes.extend((index > 0).then_some(b','));
        string(bytes, name);
        bytes.push(b':');
        match *field {
            Field::Bool(true) => bytes.extend_from_slice(b"true"),
            Field::Bool(false) => bytes.extend_from_slice(b"false"),
            Field::Text(Some(text)) => string(bytes, text),
            Field::Number(Some(amount)) => _ = write!(bytes, "{amount}"),
            Field::Time(Some(instant)) if instant < NEVER => {
                bytes.push(b'"');
                timestamp::append(bytes, instant);
                bytes.push(b'"');
            }
            Field::Jsonb(jsonb) => bytes.extend_from_slice(jsonb.to_text().as_bytes()),
            Field::Nested(write) => _ = write(Encoder(bytes, Format::Text)),
            Field::Absent | Field::Text(None) | Field::Number(None) | Field::Time(_) => {
                bytes.extend_from_slice(b"null");
            }
        }
    }
    bytes.push(b'}');
    // The same bound as on jsonb, so that a backend's memory has one.
    if bytes.len() > JENTRY_OFFLENMASK as usize {
        too_large();
    }
    Encoded(())
}

/// What the members of an object are sorted by.
pub fn order(name: &str) -> (usize, std::borrow::Cow<'_, [u8]>) {
    let bytes = to_server(name);
    (bytes.len(), bytes)
}

/// A header, an entry for each item, and then the items.
struct Container<'a> {
    bytes: &'a mut Vec<u8>,
    /// Where the entries, the items, and the current item start.
    entries: usize,
    data: usize,
    item: usize,
    index: usize,
}

impl<'a> Container<'a> {
    fn begin(bytes: &'a mut Vec<u8>, kind: u32, count: usize, items: usize) -> Self {
        bytes.extend_from_slice(&(kind | count as u32).to_ne_bytes());
        let (entries, data) = (bytes.len(), bytes.len() + WORD * items);
        bytes.resize(data, 0);
        Self { bytes, entries, data, item: data, index: 0 }
    }

    /// Every container starts on a word of the buffer.
    fn align(&mut self) {
        let aligned = self.bytes.len().next_multiple_of(WORD);
        self.bytes.extend_from_slice(&[0; WORD]);
        self.bytes.truncate(aligned);
    }

    fn end_item(&mut self, kind: u32) {
        let end = self.bytes.len();
        if end > JENTRY_OFFLENMASK as usize {
            too_large();
        }
        let entry = match self.index as u32 % JB_OFFSET_STRIDE {
            0 => kind | JENTRY_HAS_OFF | (end - self.data) as u32,
            _ => kind | (end - self.item) as u32,
        };
        self.bytes[self.entries + WORD * self.index..][..WORD]
            .copy_from_slice(&entry.to_ne_bytes());
        (self.item, self.index) = (end, self.index + 1);
    }

    fn add(&mut self, field: &Field<'_>) {
        let kind = match *field {
            Field::Bool(true) => JENTRY_ISBOOL_TRUE,
            Field::Bool(false) => JENTRY_ISBOOL_FALSE,
            Field::Text(Some(text)) => {
                self.bytes.extend_from_slice(&to_server(text));
                JENTRY_ISSTRING
            }
            Field::Number(Some(amount)) => {
                self.align();
                numeric::append(self.bytes, amount);
                JENTRY_ISNUMERIC
            }
            Field::Time(Some(instant)) if instant < NEVER => {
                timestamp::append(self.bytes, instant);
                JENTRY_ISSTRING
            }
            Field::Jsonb(jsonb) => self.embed(&jsonb.bytes()[WORD..]),
            Field::Nested(write) => {
                self.align();
                write(Encoder(self.bytes, Format::Jsonb));
                JENTRY_ISCONTAINER
            }
            Field::Absent | Field::Text(None) | Field::Number(None) | Field::Time(_) => {
                JENTRY_ISNULL
            }
        };
        self.end_item(kind);
    }

    fn embed(&mut self, root: &[u8]) -> u32 {
        let word = |index: usize| u32::from_ne_bytes(root.as_chunks().0[index]);
        let (kind, bytes) = match word(0) & JB_FSCALAR {
            0 => (JENTRY_ISCONTAINER, root),
            // A scalar is kept as an array of one.
            _ => (word(1) & JENTRY_TYPEMASK, &root[2 * WORD..]),
        };
        if matches!(kind, JENTRY_ISNUMERIC | JENTRY_ISCONTAINER) {
            self.align();
        }
        self.bytes.extend_from_slice(bytes);
        kind
    }
}

fn too_large() -> ! {
    pgrx::ereport!(
        ERROR,
        pgrx::PgSqlErrorCode::ERRCODE_PROGRAM_LIMIT_EXCEEDED,
        "the JSON value is too large"
    );
}
