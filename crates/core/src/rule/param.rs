//! Parameters, which are either fixed or read from the context on each call.

use serde_json::Value;

use crate::error::{Error, Result, quoted};
use crate::host::{Context, Found, Host};
use crate::names::text;
use crate::reads::Reads;

/// A compiled SQL/JSON path.
pub(super) struct Path<H: Host> {
    compiled: H::Path,
    pub text: String,
}

impl<H: Host> Path<H> {
    pub fn parse(value: &Value, reads: &mut Reads) -> Result<Self> {
        let text = text(value)?;
        let bad = |why: &str| Error::invalid(format!("{} {why}", quoted(text)));
        let (compiled, canonical) = H::path(text).map_err(|why| {
            bad(&format!("is not an SQL/JSON path: {why}"))
                .hint("Paths look like $.user.plan == \"pro\", with text in double quotes.")
        })?;
        let own = Reads::of_path(&canonical)
            .ok_or_else(|| bad("uses a variable; a member of the context is written $.name"))?;
        reads.extend(&own);
        Ok(Self { compiled, text: text.to_owned() })
    }

    /// Evaluates the path as a `when`.
    pub fn holds(&self, context: &impl Context<H>) -> Result<bool> {
        let unknown = || "is neither true nor false for this context".to_owned();
        let result = context.matches(&self.compiled).and_then(|result| result.ok_or_else(unknown));
        result.map_err(|why| Error::invalid(why).within(&self.text).within("when"))
    }
}

pub(super) type Reader<T> = fn(Found<'_>) -> Result<T>;

pub(super) enum Param<H: Host, T> {
    Fixed(T),
    Path { field: &'static str, path: Path<H>, read: Reader<T> },
}

impl<H: Host, T: Copy> Param<H, T> {
    pub fn parse(
        field: &'static str,
        value: &Value,
        read: Reader<T>,
        reads: &mut Reads,
    ) -> Result<Self> {
        let found = match value {
            Value::String(text) if text.contains('$') => {
                return Ok(Self::Path { field, path: Path::parse(value, reads)?, read });
            }
            Value::String(text) => Found::Text(text.into()),
            Value::Number(number) => Found::Number(number.as_str().into()),
            Value::Bool(flag) => Found::Bool(*flag),
            Value::Null => Found::Null,
            Value::Array(_) | Value::Object(_) => Found::ObjectOrArray,
        };
        read(found).map(Self::Fixed)
    }

    pub fn fixed(&self) -> Option<T> {
        match self {
            Self::Fixed(value) => Some(*value),
            Self::Path { .. } => None,
        }
    }

    pub fn get(&self, context: &impl Context<H>) -> Result<T> {
        match self {
            Self::Fixed(value) => Ok(*value),
            Self::Path { field, path, read } => {
                let found = context.query(&path.compiled).map_err(Error::invalid);
                found.and_then(read).map_err(|error| error.within(&path.text).within(field))
            }
        }
    }
}
