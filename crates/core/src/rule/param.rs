//! Parameters, which are either fixed or read from the context on each call.

use serde_json::Value;

use super::limits;
use crate::error::{Error, Result, quoted};
use crate::host::{Context, Found, Host};
use crate::member_path::MemberPath;
use crate::names::text;
use crate::reads::Reads;

/// A compiled SQL/JSON path.
pub(super) struct Path<H: Host> {
    pub compiled: H::Path,
    pub text: String,
    /// The members of the context that it starts from.
    pub members: Vec<MemberPath>,
}

impl<H: Host> Path<H> {
    pub fn with_canonical_text(value: &Value, reads: &mut Reads) -> Result<(Self, String)> {
        let text = text(value)?;
        limits::check_path(text)?;
        let bad = |why: &str| Error::invalid(format!("{} {why}", quoted(text)));
        let (compiled, canonical) = H::path(text).map_err(|why| {
            bad(&format!("is not an SQL/JSON path: {why}"))
                .hint("Paths look like $.user.plan == \"pro\", with text in double quotes.")
        })?;
        let own = Reads::of_path(&canonical)
            .ok_or_else(|| bad("uses a variable; a member of the context is written $.name"))?;
        reads.extend(&own);
        Ok((Self { compiled, text: text.to_owned(), members: own.members().collect() }, canonical))
    }

    /// Fails if the context spells one of the path's members in another way.
    pub fn check_spelling(&self, context: &impl Context<H>) -> Result<()> {
        for path in &self.members {
            if context.member(&path.0) == Found::Nothing {
                path.absence(context)?;
            }
        }
        Ok(())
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
                return Ok(Self::Path {
                    field,
                    path: Path::with_canonical_text(value, reads)?.0,
                    read,
                });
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
                found.and_then(read).map_err(|error| {
                    let near_miss = path.check_spelling(context).err();
                    near_miss.unwrap_or(error).within(&path.text).within(field)
                })
            }
        }
    }
}
