//! Copying jsonb into serde's values, for the documents that are read whole.
//!
//! A copy can be far larger than its source: `1e100000` takes 12 bytes as jsonb, and 100 kB as
//! text. The server aborts if Rust runs out of memory, so a copy has limits.

use rate_limit_core::rule::limits;
use rate_limit_core::{Error, Result};
use serde_json::{Map, Value};

use super::jsonb::{Jsonb, Stored};
use super::numeric;
use super::text::from_server;

const MAX_DEPTH: usize = 100;
const MAX_VALUES: usize = 100_000;

/// How much of a document has been copied.
#[derive(Default)]
struct Copied {
    values: usize,
    /// Of names, strings and digits.
    bytes: usize,
}

impl Jsonb<'_> {
    pub fn to_value(self) -> Result<Value> {
        Copied::default().copy(self, 0)
    }
}

impl Copied {
    fn copy(&mut self, jsonb: Jsonb<'_>, depth: usize) -> Result<Value> {
        self.values += 1;
        if depth > MAX_DEPTH {
            return Err(Error::past_limit("a JSON document may be nested at most 100 deep"));
        }
        if self.values > MAX_VALUES {
            return Err(Error::past_limit("a JSON document may have at most 100,000 values"));
        }
        Ok(match jsonb.stored() {
            Stored::Null => Value::Null,
            Stored::Bool(flag) => flag.into(),
            Stored::String(bytes) => {
                self.add_text(bytes.len())?;
                from_server(bytes).into()
            }
            Stored::Number(number) => {
                // SAFETY: this is a numeric.
                let digits = unsafe { numeric::text(number.as_ptr().into()) };
                self.add_text(digits.len())?;
                Value::Number(digits.parse().expect("jsonb has only finite numbers"))
            }
            Stored::Array(_) => {
                let elements = jsonb.elements().map(|element| self.copy(element, depth + 1));
                Value::Array(elements.collect::<Result<_>>()?)
            }
            Stored::Object(_) => {
                let mut object = Map::new();
                for (name, member) in jsonb.members() {
                    self.add_text(name.len())?;
                    object.insert(name.into_owned(), self.copy(member, depth + 1)?);
                }
                Value::Object(object)
            }
        })
    }

    fn add_text(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        limits::check_text(self.bytes)
    }
}
