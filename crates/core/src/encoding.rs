//! The encoding of everything that is stored: a version byte, then the value in postcard's wire
//! format, which has fields and variants by position.
//!
//! What a release has written must open in every later one. To change a stored type, raise its
//! [`Versioned::VERSION`] and keep a reader for the old one.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result};

/// A type that is stored in a column of its own.
pub trait Versioned: Serialize + DeserializeOwned {
    const VERSION: u8;

    /// Reads a version other than the current one.
    fn read_other(version: u8, _bytes: &[u8]) -> Result<Self> {
        Err(unknown_version(version))
    }

    /// Whether the extension could have written this. Rows can be written by hand.
    fn is_sound(&self) -> bool {
        true
    }
}

/// Appends a value, with no version.
pub fn encode(value: &impl Serialize, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("stored types have no sequence of unknown length")
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| corrupt())
}

/// The contents of a column.
pub fn seal<T: Versioned>(value: &T) -> Box<[u8]> {
    encode(&(T::VERSION, value), Vec::new()).into()
}

pub fn open<T: Versioned>(bytes: &[u8]) -> Result<T> {
    let (&version, bytes) = bytes.split_first().ok_or_else(corrupt)?;
    let value = if version == T::VERSION { decode(bytes) } else { T::read_other(version, bytes) }?;
    value.is_sound().then_some(value).ok_or_else(corrupt)
}

pub(crate) fn unknown_version(version: u8) -> Error {
    ErrorKind::Corrupt
        .error(format!("stored state has format {version}, which this release cannot read"))
}

pub fn corrupt() -> Error {
    ErrorKind::Corrupt
        .error("stored state is corrupt")
        .hint("Delete its rows from the tables in schema rate_limit.")
}
