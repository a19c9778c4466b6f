//! The encoding of everything that is stored: a version byte, then the value in postcard's wire
//! format, which has fields and variants by position.
//!
//! What a release has written must open in every later one. To change a stored type, raise the
//! version and keep a reader for the old one.

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::counter::State;
use crate::error::{Error, ErrorKind, Result};
use crate::policy::Shape;
use crate::rule::Storage;

const VERSION: u8 = 1;

/// The `state` column of a counter's row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredCounter {
    pub shape: Shape,
    pub home: Storage,
    pub storage: Storage,
    /// The limit at the latest call, for reports.
    pub limit: Option<Amount>,
    pub state: State,
}

impl StoredCounter {
    pub fn open(bytes: &[u8]) -> Result<Self> {
        let counter: Self = open(bytes)?;
        counter.state.is_sound(counter.shape).then_some(counter).ok_or_else(corrupt)
    }
}

/// Appends a value, with no version.
pub fn encode(value: &impl Serialize, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("stored types have no sequence of unknown length")
}

pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|_| corrupt())
}

/// The contents of a `state` column.
pub fn seal(value: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(64);
    bytes.push(VERSION);
    encode(value, bytes)
}

pub fn open<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T> {
    match bytes.split_first() {
        Some((&VERSION, value)) => decode(value),
        Some((version, _)) => Err(ErrorKind::Corrupt
            .error(format!("stored state has format {version}, which this release cannot read"))),
        None => Err(corrupt()),
    }
}

fn corrupt() -> Error {
    ErrorKind::Corrupt.error("stored state is corrupt")
}
