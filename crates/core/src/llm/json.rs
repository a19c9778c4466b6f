//! JSON that is read in place, since the counts are a tiny part of a response.

use crate::error::{MAX_QUOTED_CHARACTERS, quoted};
use crate::host::Found;

/// A value within a document.
pub trait Json: Copy {
    /// `None` if this is not an object, or has no such member.
    fn member(self, name: &str) -> Option<Self>;
    /// `None` if this is not an array.
    fn elements(self) -> Option<impl Iterator<Item = Self>>;
    fn is_object(self) -> bool;
    fn is_null(self) -> bool;
    fn found(&self) -> Found<'_>;
}

/// The value at member names joined by dots. SDKs write null for what is absent.
pub(super) fn at<J: Json>(json: J, path: &str) -> Option<J> {
    if path.is_empty() {
        return Some(json);
    }
    path.split('.').try_fold(json, J::member).filter(|value| !value.is_null())
}

pub(super) fn text_at(json: impl Json, path: &str) -> Option<String> {
    match at(json, path)?.found() {
        Found::Text(text) => Some(text.into_owned()),
        _ => None,
    }
}

/// A value as a message shows it.
pub(super) fn shown(found: &Found<'_>) -> String {
    match found {
        Found::Integer(integer) => integer.to_string(),
        Found::Number(digits) if digits.len() <= MAX_QUOTED_CHARACTERS => digits.to_string(),
        Found::Number(text) | Found::Text(text) => quoted(text),
        Found::Unreadable(error) => error.to_string(),
        other => other.describe().to_owned(),
    }
}
