//! Declaring tables, and the types that may be kept in them.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64, AtomicUsize};

use rate_limit_core::counter::{Counter, StateChange};
use rate_limit_core::rule::Storage;
use rate_limit_core::{Amount, Id, Reason};

use crate::pg::Oid;

pub(super) const TABLES: usize = 6;

/// A type whose values mean the same in every process. [`shareable!`](crate::shareable) declares
/// a struct of such fields.
///
/// # Safety
/// It holds no address, and owns nothing that has to be dropped.
pub unsafe trait Shareable: 'static {}

macro_rules! plain {
    ($($kind:ty),+) => {$(
        // SAFETY: these are made of integers.
        unsafe impl Shareable for $kind {}
    )+};
}

plain!((), bool, u8, u32, u64, i32, i64, usize, Oid, Id, Amount, Counter, StateChange, Storage);
plain!(Reason);
plain!(AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64, AtomicUsize);
// SAFETY: it adds nothing to its elements.
unsafe impl<T: Shareable, const N: usize> Shareable for [T; N] {}
// SAFETY: it adds only a tag.
unsafe impl<T: Shareable> Shareable for Option<T> {}

/// Declares a struct that is [`Shareable`], which compiles only if each of its fields is.
#[macro_export]
macro_rules! shareable {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $kind:ty),+ $(,)?
    }) => {
        $(#[$meta])*
        #[repr(C)]
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $kind),+
        }

        #[allow(unsafe_code)]
        // SAFETY: the bounds say that every field is.
        unsafe impl $crate::shmem::declare::Shareable for $name
        where
            $($kind: $crate::shmem::declare::Shareable),+
        {}
    };
}

/// Describes a table, in which several entries may have one id. [`shared_table!`](crate::shared_table)
/// declares one.
///
/// # Safety
/// No other type has the same `NUMBER`.
pub unsafe trait Table: Sized + 'static {
    const NUMBER: usize;
    /// The part of an entry that can be used through a pin alone.
    type Fixed: Shareable + Sync;
    /// The part that the partition's lock guards.
    type Value: Shareable + Copy;
}

pub struct Number<const N: usize>;

/// Rust allows one implementation for each [`Number`].
#[allow(dead_code, reason = "it is there to be implemented, not to be used")]
pub trait Taken {}

/// Makes a type a [`Table`]. Two tables with one number do not compile.
#[macro_export]
macro_rules! shared_table {
    ($name:ident, number: $number:literal, fixed: $fixed:ty, value: $value:ty) => {
        impl $crate::shmem::declare::Taken for $crate::shmem::declare::Number<$number> {}

        #[allow(unsafe_code)]
        // SAFETY: the line above has claimed the number.
        unsafe impl $crate::shmem::declare::Table for $name {
            const NUMBER: usize = $number;
            type Fixed = $fixed;
            type Value = $value;
        }
    };
}
