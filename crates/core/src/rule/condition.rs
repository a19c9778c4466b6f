//! A `when`, of a rule, a case or an include.

use serde_json::Value;

use super::canonical;
use super::param::Path;
use super::predicate::{Known, Predicate, Remainder};
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::member_path::MemberPath;
use crate::reads::Reads;

pub struct Condition<H: Host> {
    predicate: Predicate,
    /// For what the predicate leaves to Postgres.
    pub(super) path: Path<H>,
}

impl<H: Host> Condition<H> {
    pub(super) fn parse(value: &Value, reads: &mut Reads) -> Result<Self> {
        let (mut path, text) = Path::<H>::with_canonical_text(value, reads)?;
        if canonical::is_strict(&text) {
            return Ok(Self { predicate: Predicate::Other, path });
        }
        let text = canonical::flatten(&text)?;
        let rewritten = canonical::absent_as_null::<H>(&text)?;
        if rewritten != text {
            path.compiled = H::path(&rewritten).map_err(Error::invalid)?.0;
        }
        Ok(Self { predicate: Predicate::parse::<H>(&text), path })
    }

    pub fn text(&self) -> &str {
        &self.path.text
    }

    pub(super) fn wanted_texts(&self) -> Option<(&MemberPath, Vec<&str>)> {
        self.predicate.wanted_texts()
    }

    pub(super) fn given(&self, known: Known<'_>) -> Remainder<'_> {
        let members = Vec::from_iter(&self.path.members);
        self.predicate.given(known, &members)
    }

    pub fn holds(&self, context: &impl Context<H>) -> Result<bool> {
        let answer = self.predicate.holds(context);
        answer
            .and_then(|answer| answer.map_or_else(|| self.ask_host(context), Ok))
            .map_err(|error| error.within(&self.path.text).within("when"))
    }

    fn ask_host(&self, context: &impl Context<H>) -> Result<bool> {
        self.path.check_spelling(context)?;
        let answer = context.matches(&self.path.compiled).map_err(Error::invalid)?;
        answer.ok_or_else(|| Error::invalid("is neither true nor false for this context"))
    }
}
