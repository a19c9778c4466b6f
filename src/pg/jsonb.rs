//! Reading jsonb in place, in its binary form.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::{iter, ptr, slice};

use pgrx::pg_sys::{self, Datum, JsonbContainer, JsonbIteratorToken, JsonbValue, jbvType};
use rate_limit_core::host::{Absence, Found, Step};
use rate_limit_core::llm::Json;
use rate_limit_core::{Error, Result, names};

use super::builtin::{call, catch_bad_input, is_encodable, parse, try_from_server};
use super::context::scoped;
use super::session::check_for_interrupts;
use super::text::{from_cstring, to_server};
use super::varlena::{self, Varlena, detoast, payload};
use super::{numeric, unguarded};

/// A jsonb that something else owns, or any value within one.
#[derive(Clone, Copy)]
pub struct Jsonb<'a> {
    value: JsonbValue,
    /// The detoasted jsonb, if this is the whole of one.
    whole: Option<Datum>,
    lifetime: PhantomData<&'a ()>,
}

/// A jsonb in Rust's heap.
#[derive(Clone)]
pub struct JsonbBuf(pub(super) Varlena);

/// A value as it lies in a jsonb.
pub(super) enum Stored<'a> {
    Null,
    Bool(bool),
    /// In the database's encoding.
    String(&'a [u8]),
    /// A numeric, with its header.
    Number(&'a [u8]),
    Array(&'a [u8]),
    Object(&'a [u8]),
}

impl JsonbBuf {
    /// An `Err` is the parser's message.
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        // SAFETY: `jsonb_in` is an input function and returns a varlena, of which only a copy
        // leaves the scope.
        unsafe {
            scoped(|| catch_bad_input(|| Self(Varlena::copy_of(parse(pg_sys::jsonb_in, text)))))
        }
    }

    pub fn from_value(value: &serde_json::Value) -> Result<Self> {
        Self::parse(&value.to_string()).map_err(Error::invalid)
    }

    pub fn get(&self) -> Jsonb<'_> {
        // SAFETY: this is a jsonb, and has no toasting to undo.
        unsafe { Jsonb::from_datum(self.0.datum()) }
    }

    /// A copy in the current memory context.
    pub(super) fn palloc(&self) -> Datum {
        // SAFETY: this is a varlena, which outlives the copying.
        varlena::palloc(unsafe { payload(self.0.datum()) })
    }
}

impl<'a> Jsonb<'a> {
    /// # Safety
    /// `datum` must be a jsonb, and it and the current memory context must outlive `'a`.
    pub(super) unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: a jsonb is a varlena that holds a container. A scalar is kept as an array of one.
        unsafe {
            let whole = detoast(datum).cast::<pg_sys::Jsonb>();
            let root = &raw mut (*whole).root;
            let mut value = JsonbValue { type_: jbvType::jbvBinary, ..JsonbValue::default() };
            value.val.binary.data = root;
            value.val.binary.len = (pgrx::varsize_4b(whole.cast()) - pg_sys::VARHDRSZ) as i32;
            if (*root).header & pg_sys::JB_FSCALAR != 0 {
                pg_sys::JsonbExtractScalar(root, &mut value);
            }
            Self { value, whole: Some(whole.into()), lifetime: PhantomData }
        }
    }

    /// # Safety
    /// `value` must have been read from a container that lies within `self`.
    unsafe fn part(self, value: JsonbValue) -> Self {
        Self { value, whole: None, lifetime: PhantomData }
    }

    /// Good for as long as both `self` and the current memory context are.
    pub(super) fn datum(mut self) -> Datum {
        match self.whole {
            Some(whole) => whole,
            // SAFETY: makes a new jsonb of the value, which it only reads.
            None => unsafe { pg_sys::JsonbValueToJsonb(&mut self.value) }.into(),
        }
    }

    pub(super) fn stored(self) -> Stored<'a> {
        let value = self.value.val;
        // SAFETY: each arm reads the union's field that the type names, whose bytes lie within
        // the jsonb.
        unsafe {
            match self.value.type_ {
                jbvType::jbvNull => Stored::Null,
                jbvType::jbvBool => Stored::Bool(value.boolean),
                jbvType::jbvString => {
                    let (start, length) = (value.string.val.cast(), value.string.len as usize);
                    Stored::String(slice::from_raw_parts(start, length))
                }
                jbvType::jbvNumeric => {
                    let length = pgrx::varsize_any(value.numeric.cast());
                    Stored::Number(slice::from_raw_parts(value.numeric.cast(), length))
                }
                _ => {
                    let (start, length) = (value.binary.data.cast(), value.binary.len as usize);
                    let bytes = slice::from_raw_parts(start, length);
                    if self.is_object() { Stored::Object(bytes) } else { Stored::Array(bytes) }
                }
            }
        }
    }

    /// The container and its number of items, if this is of that kind: `JB_FOBJECT` or `JB_FARRAY`.
    fn container(self, kind: u32) -> Option<(*mut JsonbContainer, usize)> {
        if self.value.type_ != jbvType::jbvBinary {
            return None;
        }
        // SAFETY: the union's field is the one that the type names, and points to a container.
        let (container, header) =
            unsafe { (self.value.val.binary.data, (*self.value.val.binary.data).header) };
        (header & kind != 0).then_some((container, (header & pg_sys::JB_CMASK) as usize))
    }

    pub fn is_object(self) -> bool {
        self.container(pg_sys::JB_FOBJECT).is_some()
    }

    pub fn is_null(self) -> bool {
        self.value.type_ == jbvType::jbvNull
    }

    /// How many elements this has, if it is an array.
    pub fn array_length(self) -> Option<usize> {
        self.container(pg_sys::JB_FARRAY).map(|(_, length)| length)
    }

    /// How many members this has, if it is an object.
    pub fn member_count(self) -> Option<usize> {
        self.container(pg_sys::JB_FOBJECT).map(|(_, count)| count)
    }

    /// `None` if this is not an object, or has no such member.
    pub fn member(self, name: &str) -> Option<Self> {
        let (object, _) = self.container(pg_sys::JB_FOBJECT)?;
        if !is_encodable(name) {
            return None;
        }
        let (name, mut value) = (to_server(name), JsonbValue::default());
        let (start, length) = (name.as_ptr().cast(), name.len() as i32);
        // SAFETY: the container is an object within `self`.
        unsafe {
            let found = unguarded::getKeyJsonValueFromContainer(object, start, length, &mut value);
            (!found.is_null()).then(|| self.part(value))
        }
    }

    /// `None` if this is not an array, or is too short.
    pub fn element(self, index: usize) -> Option<Self> {
        let (array, length) = self.container(pg_sys::JB_FARRAY)?;
        if index >= length {
            return None;
        }
        // SAFETY: the container is an array within `self`, and has the element. What is freed
        // only describes that.
        unsafe {
            let found = pg_sys::getIthJsonbValueFromContainer(array, index as u32);
            let element = self.part(*found);
            pg_sys::pfree(found.cast());
            Some(element)
        }
    }

    /// Runs `body` on an element of an array. What that allocates in Postgres's memory is freed.
    pub fn with_element<T>(self, index: usize, body: impl FnOnce(Jsonb<'_>) -> T) -> T {
        let element = self.element(index).expect("the array has that element");
        // SAFETY: `body` can keep nothing of its argument.
        unsafe { scoped(|| body(element)) }
    }

    /// The elements of an array; none if this is not one.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        (0..).map_while(move |index| {
            check_for_interrupts();
            self.element(index)
        })
    }

    /// The members of an object; none if this is not one. A name that cannot be read as text
    /// is given as the replacement character.
    pub fn members(self) -> impl Iterator<Item = (Cow<'a, str>, Self)> {
        let mut iterator = match self.container(pg_sys::JB_FOBJECT) {
            // SAFETY: this is a container.
            Some((object, _)) => unsafe { pg_sys::JsonbIteratorInit(object) },
            None => ptr::null_mut(),
        };
        iter::from_fn(move || {
            check_for_interrupts();
            let (mut name, mut value) = (JsonbValue::default(), JsonbValue::default());
            // SAFETY: between its start and its end, an object yields a string and a value in
            // turn, both within `self`. An iterator that has ended is null, and is then done.
            let (name, value) = unsafe {
                loop {
                    match pg_sys::JsonbIteratorNext(&mut iterator, &mut name, true) {
                        JsonbIteratorToken::WJB_KEY => break,
                        JsonbIteratorToken::WJB_DONE => return None,
                        _ => {}
                    }
                }
                pg_sys::JsonbIteratorNext(&mut iterator, &mut value, true);
                (self.part(name), self.part(value))
            };
            let Stored::String(name) = name.stored() else { unreachable!("a name is a string") };
            Some((try_from_server(name).unwrap_or(Cow::Borrowed("\u{FFFD}")), value))
        })
    }

    pub fn found(self) -> Found<'a> {
        match self.stored() {
            Stored::Null => Found::Null,
            Stored::Bool(flag) => Found::Bool(flag),
            Stored::String(bytes) => match try_from_server(bytes) {
                Ok(text) => Found::Text(text),
                Err(error) => Found::Unreadable(error),
            },
            // SAFETY: this is a numeric.
            Stored::Number(number) => unsafe { numeric::read(number.as_ptr().into()) },
            Stored::Array(_) | Stored::Object(_) => Found::ObjectOrArray,
        }
    }

    fn step(self, step: &Step) -> Option<Self> {
        match step {
            Step::Name(name) => self.member(name),
            Step::Index(index) => self.element(*index as usize),
        }
    }

    pub fn at(self, path: &[Step]) -> Found<'a> {
        path.iter().try_fold(self, Self::step).map_or(Found::Nothing, Self::found)
    }

    pub(super) fn why_absent(self, path: &[Step]) -> Absence {
        let mut outer = self;
        for (depth, step) in path.iter().enumerate() {
            if let Some(inner) = outer.step(step) {
                outer = inner;
                continue;
            }
            let Step::Name(wanted) = step else { break };
            if outer.array_length().is_some() {
                return Absence::InArray;
            }
            if let Some((name, _)) = outer.members().find(|(name, _)| names::same(name, wanted)) {
                return Absence::NearMiss { depth, name: name.into() };
            }
            break;
        }
        Absence::Missing
    }

    pub fn to_owned(self) -> JsonbBuf {
        // SAFETY: a jsonb is a varlena.
        JsonbBuf(unsafe { Varlena::copy_of(self.datum()) })
    }

    /// For a value that the extension has made. A user's can be 10,000 times as long in text.
    pub fn to_text(self) -> String {
        // SAFETY: `jsonb_out` takes a jsonb and returns a C string.
        unsafe { from_cstring(call(pg_sys::jsonb_out, [self.datum()]).cast_mut_ptr()) }
    }

    /// This object with the members of `over` added or put in place of its own.
    pub fn merge(self, over: Jsonb<'_>) -> JsonbBuf {
        // SAFETY: `jsonb_concat` takes two jsonb values and returns one.
        JsonbBuf(unsafe {
            Varlena::copy_of(call(pg_sys::jsonb_concat, [self.datum(), over.datum()]))
        })
    }
}

impl Json for Jsonb<'_> {
    fn member(self, name: &str) -> Option<Self> {
        Jsonb::member(self, name)
    }

    fn elements(self) -> Option<impl Iterator<Item = Self>> {
        self.array_length().map(|_| Jsonb::elements(self))
    }

    fn is_object(self) -> bool {
        Jsonb::is_object(self)
    }

    fn is_null(self) -> bool {
        Jsonb::is_null(self)
    }

    fn found(&self) -> Found<'_> {
        Jsonb::found(*self)
    }
}
