//! Reading jsonb in its binary form.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::slice;

use pgrx::pg_sys::{self, Datum, JsonbContainer, JsonbIteratorToken, JsonbValue, jbvType};
use rate_limit_core::host::{Absence, Found, Step};
use rate_limit_core::{Error, Result, names};
use serde_json::Value;

use super::builtin::{call, catch_bad_input, parse};
use super::context::scoped;
use super::text::{from_cstring, from_server, to_server};
use super::varlena::{self, Varlena, detoast, with_header};
use super::{numeric, unguarded};

/// A detoasted jsonb value that something else owns.
#[derive(Clone, Copy)]
pub struct Jsonb<'a>(*mut pg_sys::Jsonb, PhantomData<&'a ()>);

/// A jsonb value in Rust's heap.
#[derive(Clone)]
pub struct JsonbBuf(pub(super) Varlena);

/// A member of an object.
pub struct Member<'a>(JsonbValue, PhantomData<&'a ()>);

impl JsonbBuf {
    /// An `Err` is the parser's message.
    pub fn parse(text: &str) -> std::result::Result<Self, String> {
        // SAFETY: `jsonb_in` is an input function, and returns a varlena.
        catch_bad_input(|| Self(unsafe { Varlena::copy_of(parse(pg_sys::jsonb_in, text)) }))
    }

    pub fn from_value(value: &Value) -> Result<Self> {
        Self::parse(&value.to_string()).map_err(Error::invalid)
    }

    pub fn get(&self) -> Jsonb<'_> {
        Jsonb(self.0.datum().cast_mut_ptr(), PhantomData)
    }
}

impl<'a> Jsonb<'a> {
    /// # Safety
    /// `datum` must be a jsonb, and it and the current memory context must outlive `'a`.
    pub(super) unsafe fn from_datum(datum: Datum) -> Self {
        // SAFETY: a jsonb is a varlena.
        Self(unsafe { detoast(datum) }.cast(), PhantomData)
    }

    pub(super) fn datum(self) -> Datum {
        self.0.into()
    }

    pub(super) fn root(self) -> *mut JsonbContainer {
        // SAFETY: `self.0` points to a whole jsonb.
        unsafe { &raw mut (*self.0).root }
    }

    pub fn is_object(self) -> bool {
        // SAFETY: the root is a container.
        unsafe { is_object(self.root()) }
    }

    pub fn to_owned(self) -> JsonbBuf {
        JsonbBuf(Varlena::new(&self.bytes()[pg_sys::VARHDRSZ..]))
    }

    pub fn to_text(self) -> String {
        // SAFETY: `jsonb_out` takes a jsonb and returns a C string.
        unsafe { from_cstring(call(pg_sys::jsonb_out, [self.datum()]).cast_mut_ptr()) }
    }

    pub fn to_value(self) -> Result<Value> {
        serde_json::from_str(&self.to_text())
            .map_err(|why| Error::invalid(format!("the JSON cannot be read: {why}")))
    }

    /// The value at a chain of member names.
    pub fn find(self, names: &[String]) -> Found<'a> {
        self.at(&names.iter().cloned().map(Step::Name).collect::<Vec<_>>())
    }

    pub fn at(self, path: &[Step]) -> Found<'a> {
        self.follow(path).map_or(Found::Nothing, |value| value.found())
    }

    pub(super) fn why_absent(self, path: &[Step]) -> Absence {
        let Err((depth, Some(container))) = self.follow(path) else { return Absence::Missing };
        let Step::Name(wanted) = &path[depth] else { return Absence::Missing };
        // SAFETY: the container lies within `self`.
        if !unsafe { is_object(container) } {
            return Absence::InArray;
        }
        // SAFETY: it is an object, too.
        let mut members = unsafe { members(container) };
        let near = members.find(|(name, _)| names::same(name, wanted));
        near.map_or(Absence::Missing, |(name, _)| Absence::NearMiss { depth, name: name.into() })
    }

    /// An `Err` has the step that leads nowhere, and the container that it was taken in, if any.
    fn follow(
        self,
        path: &[Step],
    ) -> std::result::Result<Member<'a>, (usize, Option<*mut JsonbContainer>)> {
        let mut container = Some(self.root());
        let mut value = JsonbValue::default();
        for (depth, step) in path.iter().enumerate() {
            // SAFETY: `container` lies within `self`, and is searched only as what it is. The
            // union's field is the one that the type names.
            unsafe {
                let found = match (step, container) {
                    (Step::Name(name), Some(object)) if is_object(object) => {
                        let name = to_server(name);
                        let (name, length) = (name.as_ptr().cast(), name.len() as i32);
                        !unguarded::getKeyJsonValueFromContainer(object, name, length, &mut value)
                            .is_null()
                    }
                    (&Step::Index(index), Some(array)) if !is_object(array) => {
                        let element = pg_sys::getIthJsonbValueFromContainer(array, index);
                        element.as_ref().map(|element| value = *element).is_some()
                    }
                    _ => false,
                };
                if !found {
                    return Err((depth, container));
                }
                container = (value.type_ == jbvType::jbvBinary).then_some(value.val.binary.data);
            }
        }
        Ok(Member(value, PhantomData))
    }

    /// The only element of an array.
    pub(super) fn single(self) -> Found<'a> {
        // SAFETY: the root is a container; the first element of an array of one exists.
        unsafe {
            match (*self.root()).header & pg_sys::JB_CMASK {
                0 => Found::Nothing,
                1 => Member(*pg_sys::getIthJsonbValueFromContainer(self.root(), 0), PhantomData)
                    .found(),
                _ => Found::Several,
            }
        }
    }

    /// How many elements this has, if it is an array.
    pub fn array_length(self) -> Option<usize> {
        // SAFETY: the root is a container.
        let header = unsafe { (*self.root()).header };
        let is_array = header & (pg_sys::JB_FARRAY | pg_sys::JB_FSCALAR) == pg_sys::JB_FARRAY;
        is_array.then_some((header & pg_sys::JB_CMASK) as usize)
    }

    /// Runs `body` on an element of an array. What that allocates in Postgres's memory is freed.
    pub fn with_element<T>(self, index: usize, body: impl FnOnce(Member<'_>) -> T) -> T {
        assert!(self.array_length().is_some_and(|length| index < length), "it exists");
        // SAFETY: the element exists, and `body` can keep nothing of its argument.
        unsafe {
            scoped(|| {
                let element = pg_sys::getIthJsonbValueFromContainer(self.root(), index as u32);
                body(Member(*element, PhantomData))
            })
        }
    }

    pub fn object(self) -> Option<Members<'a>> {
        // SAFETY: the root is a container.
        unsafe { Members::of(self.root()) }
    }

    /// The members of an object; none if this is not one.
    pub fn members(self) -> Vec<(Cow<'a, str>, Member<'a>)> {
        // SAFETY: the root is an object, which lasts as long as `self`.
        if self.is_object() { unsafe { members(self.root()) }.collect() } else { Vec::new() }
    }

    /// This object with the members of `over` added or put in place of its own.
    pub fn merge(self, over: Jsonb<'_>) -> JsonbBuf {
        // SAFETY: `jsonb_concat` takes two jsonb values and returns one.
        JsonbBuf(unsafe {
            Varlena::copy_of(call(pg_sys::jsonb_concat, [self.datum(), over.datum()]))
        })
    }

    pub(super) fn bytes(self) -> &'a [u8] {
        // SAFETY: the value is detoasted.
        unsafe { with_header(self.datum()) }
    }

    /// A copy in the current memory context.
    pub(super) fn palloc(self) -> Datum {
        varlena::palloc(&self.bytes()[pg_sys::VARHDRSZ..])
    }
}

/// The members of an object, by name.
#[derive(Clone, Copy)]
pub struct Members<'a>(*mut JsonbContainer, PhantomData<&'a ()>);

impl<'a> Members<'a> {
    /// # Safety
    /// `container` must point to a container that outlives `'a`.
    unsafe fn of(container: *mut JsonbContainer) -> Option<Self> {
        // SAFETY: as the caller promises.
        unsafe { is_object(container) }.then_some(Self(container, PhantomData))
    }

    pub fn count(self) -> usize {
        // SAFETY: this is a container.
        (unsafe { (*self.0).header } & pg_sys::JB_CMASK) as usize
    }

    pub fn get(self, name: &str) -> Option<Member<'a>> {
        let (name, mut value) = (to_server(name), JsonbValue::default());
        // SAFETY: this is an object, and the value points into it.
        let found = unsafe {
            unguarded::getKeyJsonValueFromContainer(
                self.0,
                name.as_ptr().cast(),
                name.len() as i32,
                &mut value,
            )
        };
        (!found.is_null()).then_some(Member(value, PhantomData))
    }

    pub fn names(self) -> Vec<Cow<'a, str>> {
        // SAFETY: this is an object.
        unsafe { members(self.0) }.map(|(name, _)| name).collect()
    }
}

impl<'a> Member<'a> {
    pub fn to_jsonb(&self) -> Jsonb<'a> {
        // SAFETY: makes a new jsonb of the value, which it only reads.
        Jsonb(unsafe { pg_sys::JsonbValueToJsonb(&mut { self.0 }) }, PhantomData)
    }

    pub fn members(&self) -> Option<Members<'a>> {
        // SAFETY: the union's field is the one that the type names.
        (self.0.type_ == jbvType::jbvBinary)
            .then(|| unsafe { Members::of(self.0.val.binary.data) })?
    }

    pub fn found(&self) -> Found<'a> {
        let value = &self.0;
        // SAFETY: each arm reads the union's field that the type names.
        unsafe {
            match value.type_ {
                jbvType::jbvNull => Found::Null,
                jbvType::jbvBool => Found::Bool(value.val.boolean),
                jbvType::jbvString => Found::Text(string(value)),
                jbvType::jbvNumeric => numeric::read(value.val.numeric.into()),
                _ => Found::ObjectOrArray,
            }
        }
    }
}

/// # Safety
/// `object` must point to an object that outlives `'a`.
unsafe fn members<'a>(
    object: *mut JsonbContainer,
) -> impl Iterator<Item = (Cow<'a, str>, Member<'a>)> {
    let (mut name, mut value) = (JsonbValue::default(), JsonbValue::default());
    // SAFETY: after its start, an object yields a string and a value in turn, all of which point
    // into it.
    unsafe {
        let mut iterator = pg_sys::JsonbIteratorInit(object);
        pg_sys::JsonbIteratorNext(&mut iterator, &mut name, true);
        std::iter::from_fn(move || {
            let token = pg_sys::JsonbIteratorNext(&mut iterator, &mut name, true);
            (token == JsonbIteratorToken::WJB_KEY).then(|| {
                pg_sys::JsonbIteratorNext(&mut iterator, &mut value, true);
                (string(&name), Member(value, PhantomData))
            })
        })
    }
}

/// # Safety
/// `container` must point to a container.
unsafe fn is_object(container: *mut JsonbContainer) -> bool {
    // SAFETY: as the caller promises.
    unsafe { (*container).header & pg_sys::JB_FOBJECT != 0 }
}

/// # Safety
/// `value` must be a string whose bytes outlive `'a`.
unsafe fn string<'a>(value: &JsonbValue) -> Cow<'a, str> {
    // SAFETY: as the caller promises.
    from_server(unsafe {
        slice::from_raw_parts(value.val.string.val.cast(), value.val.string.len as usize)
    })
}
