//! The one error type, and the SQLSTATE of each kind.

use std::borrow::Cow;
use std::fmt::Display;
use std::ops::Deref;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    Denied,
    /// A denial in the form that PostgREST turns into a response with headers.
    DeniedRequest,
    Invalid,
    Null,
    NotFound,
    NotPermitted,
    Full,
    /// A `memory` rule has all the shared memory that one rule may have.
    OverShare,
    PastLimit,
    ReadOnly,
    Unsupported,
    StillIncluded,
    InUse,
    BadTrigger,
    Corrupt,
    /// The SQL objects are not those that this library was built for.
    Mismatch,
    /// An error that Postgres raised in background work.
    Internal,
    /// An error that a user's query raised, with its SQLSTATE.
    Raised([u8; 5]),
}

impl ErrorKind {
    pub fn sqlstate(&self) -> &[u8; 5] {
        match self {
            Self::Denied => b"PT429",
            Self::DeniedRequest => b"PGRST",
            Self::Invalid => b"22023",
            Self::Null => b"22004",
            Self::NotFound => b"42704",
            Self::NotPermitted => b"42501",
            Self::Full | Self::OverShare => b"53200",
            Self::PastLimit => b"54000",
            Self::ReadOnly => b"25006",
            Self::Unsupported => b"0A000",
            Self::StillIncluded => b"2BP01",
            Self::InUse => b"55006",
            Self::BadTrigger => b"39P01",
            Self::Corrupt => b"XX001",
            Self::Mismatch => b"55000",
            Self::Internal => b"XX000",
            Self::Raised(code) => code,
        }
    }

    pub fn error(self, message: impl Into<String>) -> Error {
        let message = message.into();
        Error(Box::new(Details {
            kind: self,
            message,
            detail: None,
            hint: None,
            placeholder: None,
        }))
    }
}

/// One pointer wide, so that a [`Result`] costs next to nothing where there is no error.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.message)]
pub struct Error(Box<Details>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Details {
    pub kind: ErrorKind,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<Cow<'static, str>>,
    /// The path of the key's placeholder that the context could not fill.
    pub placeholder: Option<String>,
}

impl Deref for Error {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.0
    }
}

impl Error {
    pub fn invalid(message: impl Into<String>) -> Self {
        ErrorKind::Invalid.error(message)
    }

    pub fn past_limit(message: impl Into<String>) -> Self {
        ErrorKind::PastLimit.error(message)
    }

    pub fn full() -> Self {
        ErrorKind::Full
            .error(
                "shared memory is full of counters that cannot be dropped (rate_limit.max_memory)",
            )
            .hint("Raise rate_limit.max_memory, or give the server more dynamic shared memory.")
    }

    pub fn over_share() -> Self {
        ErrorKind::OverShare
            .error("a memory rule has used up its share of shared memory (rate_limit.max_memory)")
            .hint("Shorten its window, store it in a table, or raise rate_limit.max_memory.")
    }

    pub fn mismatch() -> Self {
        ErrorKind::Mismatch
            .error("the SQL objects of extension \"rate_limit\" do not match its library")
            .hint("Run ALTER EXTENSION rate_limit UPDATE.")
    }

    /// Says where the error arose, outermost place last.
    pub fn within(mut self, place: impl Display) -> Self {
        self.0.message = format!("{place}: {}", self.message);
        self
    }

    pub fn in_rule(self, name: &str) -> Self {
        self.within(format_args!("rule \"{name}\""))
    }

    pub(crate) fn in_placeholder(self, path: String) -> Self {
        let mut error = self.within(format_args!("{{{path}}}"));
        error.0.placeholder = Some(path);
        error
    }

    pub fn detail(mut self, detail: String) -> Self {
        self.0.detail = Some(detail);
        self
    }

    pub fn hint(mut self, hint: impl Into<Cow<'static, str>>) -> Self {
        self.0.hint = Some(hint.into());
        self
    }
}

pub(crate) const MAX_QUOTED_CHARACTERS: usize = 80;

/// A user's text, quoted and cut to a length that suits a message.
pub(crate) fn quoted(text: &str) -> String {
    match text.char_indices().nth(MAX_QUOTED_CHARACTERS) {
        Some((end, _)) => format!("\"{}...\"", &text[..end]),
        None => format!("\"{text}\""),
    }
}
