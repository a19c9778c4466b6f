//! Contexts that are made into jsonb only if a path needs that. Most keys do not.

use std::cell::OnceCell;

use rate_limit_core::host::{Context, Found, Host};

use crate::pg::pairs::Pairs;
use crate::pg::{Jsonb, JsonbBuf, Postgres};

type Path = <Postgres as Host>::Path;

/// The makings of a JSON object.
pub trait Members {
    /// What [`Self::build`] would have under this name, if that is quick to tell.
    fn simple(&self, name: &str) -> Option<Found<'_>>;
    fn build(&self) -> JsonbBuf;
}

impl Members for Pairs<'_> {
    #[inline(always)]
    fn simple(&self, name: &str) -> Option<Found<'_>> {
        self.scalar(name)
    }

    fn build(&self) -> JsonbBuf {
        self.to_jsonb()
    }
}

pub struct Lazy<M> {
    members: M,
    whole: OnceCell<JsonbBuf>,
}

impl<M: Members> Lazy<M> {
    pub fn new(members: M) -> Self {
        Self { members, whole: OnceCell::new() }
    }

    fn whole(&self) -> Jsonb<'_> {
        self.whole.get_or_init(|| self.members.build()).get()
    }
}

impl<M: Members> Context<Postgres> for Lazy<M> {
    #[inline(always)]
    fn member(&self, names: &[String]) -> Found<'_> {
        let simple = if let [name] = names { self.members.simple(name) } else { None };
        simple.unwrap_or_else(|| self.whole().find(names))
    }

    fn matches(&self, predicate: &Path) -> Result<Option<bool>, String> {
        self.whole().matches(predicate)
    }

    fn query(&self, path: &Path) -> Result<Found<'_>, String> {
        self.whole().select(path)
    }
}
