//! Values of type numeric with all their digits, for prices finer than an amount.

use std::marker::PhantomData;

use pgrx::pg_sys::{self, Datum};
use rate_limit_core::host::Found;
use rate_limit_core::{Amount, Error, Result};

use super::builtin::{call, catch_bad_input};
use super::function::{Args, NumericResult, Output};
use super::jsonb::{Jsonb, Stored};
use super::numeric;

/// A numeric that something else owns.
#[derive(Clone, Copy)]
pub struct Exact<'a>(Datum, PhantomData<&'a ()>);

impl<'a> Args<'a> {
    pub fn exact(&mut self, name: &str) -> Result<Exact<'a>> {
        // SAFETY: declared as numeric; arguments last for the call.
        self.next(name, pg_sys::NUMERICOID).map(|datum| unsafe { Exact::from_datum(datum) })
    }
}

impl<'a> Jsonb<'a> {
    pub fn number(self) -> Option<Exact<'a>> {
        let Stored::Number(number) = self.stored() else { return None };
        // SAFETY: this is a numeric, which lies within the jsonb.
        Some(unsafe { Exact::from_datum(number.as_ptr().into()) })
    }
}

impl Exact<'_> {
    /// # Safety
    /// `datum` must be a numeric that outlives the result.
    unsafe fn from_datum(datum: Datum) -> Self {
        Self(datum, PhantomData)
    }

    pub fn found(self) -> Found<'static> {
        // SAFETY: this is a numeric.
        unsafe { numeric::read(self.0) }
    }

    /// The product, as the result of a function that returns numeric.
    pub fn times(self, other: Self) -> Result<Output> {
        // SAFETY: `numeric_mul` takes two numerics, and returns a new one in the current context.
        let product = catch_bad_input(|| unsafe { call(pg_sys::numeric_mul, [self.0, other.0]) });
        Ok(Output::Numeric(NumericResult(product.map_err(Error::invalid)?)))
    }
}

impl From<Amount> for Output {
    fn from(amount: Amount) -> Self {
        Self::Numeric(NumericResult(numeric::make(amount)))
    }
}
