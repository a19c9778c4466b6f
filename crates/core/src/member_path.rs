//! The way from a context to one of its values, such as `hops[0].id`.

use std::fmt;

use serde_json::{Deserializer, Value};

use crate::error::{Error, Result};
use crate::host::{Absence, Context, Host, Step};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct MemberPath(pub Vec<Step>);

impl MemberPath {
    pub(crate) fn of_names(names: impl IntoIterator<Item = String>) -> Self {
        Self(names.into_iter().map(Step::Name).collect())
    }

    /// Reads names, which may be quoted, and indexes, up to a `|`, a `}` or the end. Returns what
    /// follows as well.
    pub(crate) fn parse(text: &str) -> Option<(Self, &str)> {
        let (mut steps, mut rest) = (Vec::new(), text.trim_start());
        rest = rest.strip_prefix("$.").unwrap_or(rest);
        loop {
            rest = rest.trim_start();
            let (name, after) = if rest.starts_with('"') {
                string(rest)?
            } else {
                let end = rest.find(['.', '[', '|', '{', '}']).unwrap_or(rest.len());
                let name = Some(rest[..end].trim()).filter(|name| !name.is_empty())?;
                (name.to_owned(), &rest[end..])
            };
            steps.push(Step::Name(name));
            rest = after.trim_start();
            while let Some(inside) = rest.strip_prefix('[') {
                let (index, after) = inside.split_once(']')?;
                steps.push(Step::Index(index.trim().parse().ok()?));
                rest = after.trim_start();
            }
            match rest.chars().next() {
                Some('.') => rest = &rest[1..],
                None | Some('|' | '}') => return Some((Self(steps), rest)),
                Some(_) => return None,
            }
        }
    }

    /// The names before the first index.
    pub(crate) fn names(&self) -> Vec<String> {
        let name =
            |step: &Step| if let Step::Name(name) = step { Some(name.clone()) } else { None };
        self.0.iter().map_while(name).collect()
    }

    /// Takes this member out of a value, or all of the array that it is in.
    pub fn remove_from(&self, value: &mut serde_json::Value) {
        let names = self.names();
        let Some((last, above)) = names.split_last() else { return };
        let parent = above.iter().try_fold(value, |value, name| value.get_mut(name));
        if let Some(object) = parent.and_then(|parent| parent.as_object_mut()) {
            object.remove(last);
        }
    }

    /// Why the context has nothing here. A near miss is an error.
    pub(crate) fn absence<H: Host>(&self, context: &impl Context<H>) -> Result<Absence> {
        match context.absence(&self.0) {
            Absence::NearMiss { depth, name } => {
                let wanted = Self(self.0[..=depth].to_vec());
                let found = Self([&self.0[..depth], &[Step::Name(name)]].concat());
                Err(Error::invalid(format!("the context has no {wanted}, but has {found}"))
                    .hint("Spell the name alike in the rule and in the context."))
            }
            other => Ok(other),
        }
    }
}

impl fmt::Display for MemberPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_word = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_alphanumeric() || c == '_')
        };
        self.0.iter().enumerate().try_for_each(|(position, step)| {
            let dot = if position == 0 { "" } else { "." };
            match step {
                Step::Name(name) if is_word(name) => write!(f, "{dot}{name}"),
                Step::Name(name) => write!(f, "{dot}{}", Value::from(name.as_str())),
                Step::Index(index) => write!(f, "[{index}]"),
            }
        })
    }
}

/// The JSON string that `text` starts with, and what follows it.
pub(crate) fn string(text: &str) -> Option<(String, &str)> {
    let mut strings = Deserializer::from_str(text).into_iter();
    let string = strings.next()?.ok()?;
    Some((string, &text[strings.byte_offset()..]))
}
