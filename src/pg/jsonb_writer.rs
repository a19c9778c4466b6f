//! Building jsonb in its binary form.

use std::ffi::CStr;
use std::ptr;

use pgrx::pg_sys::JsonbIteratorToken::{
    self as Token, WJB_BEGIN_ARRAY, WJB_BEGIN_OBJECT, WJB_END_ARRAY, WJB_END_OBJECT, WJB_KEY,
    WJB_VALUE,
};
use pgrx::pg_sys::{self, JsonbValue, jbvType};
use rate_limit_core::Amount;
use rate_limit_core::time::{Instant, NEVER};

use super::datum::{numeric, to_timestamp};
use super::jsonb::{Jsonb, JsonbBuf, Member};
use super::memory::Varlena;
use super::text::to_cstring;

/// An object that is being built.
pub struct Writer {
    state: *mut pg_sys::JsonbParseState,
}

/// The place for one member's value. A member is added when its value is given.
pub struct Slot<'a> {
    writer: &'a mut Writer,
    name: &'a str,
}

impl Writer {
    pub fn object(fill: impl FnOnce(&mut Self)) -> JsonbBuf {
        let object = Self { state: ptr::null_mut() }.nest(fill);
        // SAFETY: closing the outermost container returned the finished value.
        JsonbBuf(unsafe { Varlena::copy_of(pg_sys::JsonbValueToJsonb(object).into()) })
    }

    /// An array with an object for each item.
    pub fn array<T>(
        items: impl IntoIterator<Item = T>,
        fill: impl FnMut(&mut Self, T),
    ) -> JsonbBuf {
        let array = Self { state: ptr::null_mut() }.list(items, fill);
        // SAFETY: closing the outermost container returned the finished value.
        JsonbBuf(unsafe { Varlena::copy_of(pg_sys::JsonbValueToJsonb(array).into()) })
    }

    pub fn key<'a>(&'a mut self, name: &'a str) -> Slot<'a> {
        Slot { writer: self, name }
    }

    fn push(&mut self, token: Token::Type, value: Option<JsonbValue>) -> *mut JsonbValue {
        let mut value = value;
        let value = value.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
        // SAFETY: this file's methods push tokens in a valid order, and what a value points to is
        // in the current memory context.
        unsafe { pg_sys::pushJsonbValue(&mut self.state, token, value) }
    }

    fn nest(&mut self, fill: impl FnOnce(&mut Self)) -> *mut JsonbValue {
        self.push(WJB_BEGIN_OBJECT, None);
        fill(self);
        self.push(WJB_END_OBJECT, None)
    }

    fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut fill: impl FnMut(&mut Self, T),
    ) -> *mut JsonbValue {
        self.push(WJB_BEGIN_ARRAY, None);
        for item in items {
            self.nest(|object| fill(object, item));
        }
        self.push(WJB_END_ARRAY, None)
    }
}

impl<'a> Slot<'a> {
    fn open(self) -> &'a mut Writer {
        self.writer.push(WJB_KEY, Some(string(to_cstring(self.name))));
        self.writer
    }

    fn put(self, kind: jbvType::Type, set: impl FnOnce(&mut JsonbValue)) {
        let mut value = JsonbValue { type_: kind, ..JsonbValue::default() };
        set(&mut value);
        self.open().push(WJB_VALUE, Some(value));
    }

    pub fn null(self) {
        self.put(jbvType::jbvNull, |_| ());
    }

    pub fn bool(self, flag: bool) {
        self.put(jbvType::jbvBool, |value| value.val.boolean = flag);
    }

    pub fn text<'t>(self, text: impl Into<Option<&'t str>>) {
        match text.into() {
            Some(text) => _ = self.open().push(WJB_VALUE, Some(string(to_cstring(text)))),
            None => self.null(),
        }
    }

    pub fn number(self, amount: impl Into<Option<Amount>>) {
        match amount.into().map(numeric) {
            Some(datum) => self.put(jbvType::jbvNumeric, |v| v.val.numeric = datum.cast_mut_ptr()),
            None => self.null(),
        }
    }

    /// ISO 8601 in UTC; null for never.
    pub fn time(self, instant: impl Into<Option<Instant>>) {
        let Some(instant) = instant.into().filter(|&instant| instant < NEVER) else {
            return self.null();
        };
        let timestamp = to_timestamp(instant).into();
        // SAFETY: with no buffer, this allocates the result; the last argument is the offset.
        let text = unsafe {
            pg_sys::JsonEncodeDateTime(ptr::null_mut(), timestamp, pg_sys::TIMESTAMPTZOID, &0)
        };
        self.open().push(WJB_VALUE, Some(string(text)));
    }

    pub fn object(self, fill: impl FnOnce(&mut Writer)) {
        self.open().nest(fill);
    }

    pub fn array<T>(self, items: impl IntoIterator<Item = T>, fill: impl FnMut(&mut Writer, T)) {
        self.open().list(items, fill);
    }

    pub fn jsonb(self, jsonb: Jsonb<'_>) {
        let mut value = JsonbValue::default();
        // SAFETY: the copy is a jsonb, which lasts as long as the writer.
        unsafe { pg_sys::JsonbToJsonbValue(jsonb.palloc().cast_mut_ptr(), &mut value) };
        self.open().push(WJB_VALUE, Some(value));
    }

    /// What `member` points into must outlive the writer.
    pub(super) fn member(self, member: &Member<'_>) {
        self.open().push(WJB_VALUE, Some(member.0));
    }
}

fn string(text: *mut std::ffi::c_char) -> JsonbValue {
    let mut value = JsonbValue { type_: jbvType::jbvString, ..JsonbValue::default() };
    value.val.string.val = text;
    // SAFETY: every caller in this file passes a C string that Postgres has just made.
    value.val.string.len = unsafe { CStr::from_ptr(text) }.count_bytes() as i32;
    value
}
