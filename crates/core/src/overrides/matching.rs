//! The `match` of an override: one value, and where a context has it.

use std::borrow::Cow;

use serde_json::{Value as Json, json};

use crate::error::{Error, Result, quoted};
use crate::host::{Found, Host, Step};
use crate::key::{self, Filters};
use crate::member_path::MemberPath;
use crate::names::same;
use crate::network::Network;
use crate::rule::{Rule, limits};

/// A value in the form in which it is compared.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MatchValue<'a> {
    /// As a key would have it, before its filters.
    Text(Cow<'a, str>),
    Network(Network),
}

impl<'a> MatchValue<'a> {
    /// `None` for what no key could be made of.
    pub fn of(found: Found<'a>) -> Option<Self> {
        let text = match found {
            Found::Text(text) => match Network::range(&text) {
                Ok(Some(network)) => return Some(Self::Network(network)),
                _ => text,
            },
            Found::Integer(number) => itoa::Buffer::new().format(number).to_owned().into(),
            Found::Number(number) => key::without_trailing_zeros(number),
            Found::Bool(flag) => if flag { "true" } else { "false" }.into(),
            _ => return None,
        };
        (!text.is_empty()).then_some(Self::Text(text))
    }
}

#[derive(Debug)]
pub struct Match {
    pub path: MemberPath,
    leaf: Json,
}

impl Match {
    /// In an array, nulls stand for the elements before the one that is meant.
    pub fn parse(document: &Json) -> Result<Self> {
        let not_one = || {
            Error::invalid("must be an object with exactly one value in it")
                .hint("For example {\"user\": {\"id\": 7}}.")
        };
        let (mut steps, mut rest) = (Vec::new(), document);
        loop {
            let (step, inner) = match rest {
                Json::Object(object) if object.len() == 1 => {
                    object.iter().next().map(|(name, inner)| (Step::Name(name.clone()), inner))
                }
                Json::Object(_) => None,
                _ if steps.is_empty() => None,
                Json::Array(array) => {
                    let only = array.split_last().filter(|(_, all)| all.iter().all(Json::is_null));
                    only.map(|(inner, before)| (Step::Index(before.len() as u32), inner))
                }
                leaf => return Ok(Self { path: MemberPath(steps), leaf: leaf.clone() }),
            }
            .ok_or_else(not_one)?;
            steps.push(step);
            rest = inner;
        }
    }

    pub fn value(&self) -> Result<MatchValue<'_>> {
        let found = match &self.leaf {
            Json::String(text) => {
                Network::range(text)?;
                Found::Text(text.into())
            }
            Json::Number(number) => Found::Number(number.as_str().into()),
            &Json::Bool(flag) => Found::Bool(flag),
            _ => Found::Null,
        };
        MatchValue::of(found).ok_or_else(|| {
            Error::invalid(format!("{} is null or empty, which matches no call", self.path))
        })
    }

    /// Refuses what the calls of these rules would not have. A path that no rule reads is allowed.
    pub fn check<'a, H: Host>(
        &self,
        rules: impl Iterator<Item = &'a Rule<H>> + Clone,
    ) -> Result<()> {
        let (path, filters) = (&self.path, Filters::on(rules.clone(), &self.path));
        if let Json::Number(number) = &self.leaf {
            limits::check_digits(number.as_str().bytes().filter(u8::is_ascii_digit).count())?;
        }
        if filters.ip
            && let MatchValue::Text(text) = self.value()?
        {
            let shown = if filters.hash { "the value".to_owned() } else { quoted(&text) };
            return Err(Error::invalid(format!("{shown} is not an IP address or a CIDR range")));
        }
        let read = || rules.clone().flat_map(Rule::paths);
        if read().any(|read| read == path) {
            return Ok(());
        }
        let alike = |(a, b): (&Step, &Step)| match (a, b) {
            (Step::Name(a), Step::Name(b)) => same(a, b),
            _ => a == b,
        };
        if let Some(near) =
            read().find(|it| it.0.len() == path.0.len() && it.0.iter().zip(&path.0).all(alike))
        {
            return Err(Error::invalid(format!("no rule reads {path}, but one reads {near}")));
        }
        if let Some(key) = rules
            .flat_map(Rule::key_paths)
            .find(|key| key.0.starts_with(&path.0) || path.0.starts_with(&key.0))
        {
            return Err(Error::invalid(format!(
                "a key reads {key}, so a call has no value at {path}"
            )));
        }
        if path.0.iter().any(|step| matches!(step, Step::Index(_))) {
            return Err(Error::invalid(format!("no rule reads {path}"))
                .hint("An array in a match stands for a position, not for a list of values."));
        }
        Ok(())
    }

    /// As it is stored and shown: a value that a key hashes is hashed here too.
    pub fn shown(&self, filters: Filters) -> Result<Json> {
        let leaf = match self.value()? {
            MatchValue::Network(network) => network.to_string().into(),
            MatchValue::Text(text) if filters.hash && filters.lower => {
                key::hash(&text.trim().to_lowercase()).into()
            }
            MatchValue::Text(text) if filters.hash => key::hash(&text).into(),
            MatchValue::Text(_) => self.leaf.clone(),
        };
        Ok(self.path.0.iter().rev().fold(leaf, |inner, step| match step {
            Step::Name(name) => json!({name: inner}),
            Step::Index(index) => (0..*index).map(|_| Json::Null).chain([inner]).collect(),
        }))
    }
}
