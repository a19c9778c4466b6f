//! Rule documents: a list whose lines are rules and includes.

use serde_json::{Map, Value};

use super::cases::{Cases, Cost};
use super::compiled::{Include, Rule};
use super::condition::Condition;
use super::include::check_count;
use super::limits;
use super::options::{Counts, Mode, Storage};
use super::param::Param;
use super::periods::LastPeriod;
use super::pitfalls;
use super::spec::Spec;
use super::value;
use crate::error::{Error, Result};
use crate::host::Host;
use crate::key::Template;
use crate::names::{self, Fields, text};
use crate::reads::Reads;

/// The fields of a line. All but the last are columns of its row.
const FIELDS: [&str; 12] = [
    "name",
    "key",
    "policy",
    "cost",
    "when",
    "counts",
    "storage",
    "block_for",
    "mode",
    "include",
    "description",
    "renamed_from",
];

const INCLUDE_FIELDS: [&str; 4] = ["include", "when", "mode", "description"];

pub enum Definition<H: Host> {
    Rule(Box<Rule<H>>),
    Include(Include<H>),
}

/// A line's fields under their proper names, without those that are null.
type Tidied = Map<String, Value>;

/// Checks a document, and returns each of its lines.
pub fn lines<H: Host>(document: &Value) -> Result<Vec<(Definition<H>, Tidied)>> {
    let lines = match document {
        Value::Array(lines) => lines.as_slice(),
        Value::Object(_) => std::slice::from_ref(document),
        _ => return Err(Error::invalid("rules must be a JSON array of objects")),
    };
    if lines.is_empty() {
        return Err(Error::invalid("a rule set needs at least one rule"));
    }
    check_count(lines.len())?;
    limits::check_rule_set(lines.iter().map(limits::size).sum())?;
    let mut checked = Vec::new();
    for (line, position) in lines.iter().zip(1..) {
        let compiled = Definition::parse(line, position)?;
        let fields = Fields::new(line, &FIELDS)?;
        let mut fields: Tidied =
            fields.iter().map(|(name, value)| (name.to_owned(), value.clone())).collect();
        if let Some(pitfall) = compiled.repair(&mut fields).into_iter().next() {
            return Err(pitfall);
        }
        checked.push((compiled, fields));
    }
    Ok(checked)
}

impl<H: Host> Definition<H> {
    /// `position` names the line in an error, if it has no name.
    pub fn parse(line: &Value, position: i32) -> Result<Self> {
        Self::read(line).map_err(|error| {
            let name = line.as_object().and_then(|line| names::find(line, "name"));
            match name.and_then(|name| text(name).ok()) {
                Some(name) => error.in_rule(name),
                None => error.within(format_args!("rule {position}")),
            }
        })
    }

    /// Takes the [`pitfalls`] out of the fields that this was compiled from, and returns them.
    pub fn repair(&self, fields: &mut Tidied) -> Vec<Error> {
        pitfalls::repair(fields).into_iter().map(|error| self.locate(error)).collect()
    }

    /// Says that an error is about this line.
    pub fn locate(&self, error: Error) -> Error {
        match self {
            Self::Rule(rule) => error.in_rule(&rule.name),
            Self::Include(include) => {
                error.within(format_args!("include \"{}\"", include.rule_set))
            }
        }
    }

    fn read(line: &Value) -> Result<Self> {
        let fields = Fields::new(line, &FIELDS)?;
        let mut reads = Reads::default();
        let when = fields.optional("when", |when| Condition::parse(when, &mut reads))?;
        let mode = fields.optional("mode", Mode::parse)?.unwrap_or(Mode::Enforce);
        fields.optional("description", |description| {
            description.as_str().ok_or_else(|| Error::invalid("must be text"))
        })?;
        if let Some(rule_set) = fields.optional("include", text)? {
            return match fields.iter().find(|(name, _)| !INCLUDE_FIELDS.contains(name)) {
                Some((name, _)) => {
                    Err(Error::invalid(format!("an include cannot have \"{name}\"")))
                }
                None => {
                    Ok(Self::Include(Include { rule_set: rule_set.to_owned(), when, mode, reads }))
                }
            };
        }
        fields.optional("renamed_from", text)?;
        let mut rule = Rule {
            name: fields.required("name", text)?.to_owned(),
            key: fields.required("key", |key| Template::parse(text(key)?))?,
            policy: fields
                .required("policy", |cases| Cases::parse(cases, &mut reads, Spec::parse))?,
            cost: fields.optional("cost", Cost::parse)?,
            when: when.into_iter().collect(),
            counts: fields.optional("counts", Counts::parse)?,
            storage: fields.optional("storage", Storage::parse)?,
            mode,
            sources: Vec::new(),
            last_period: LastPeriod::new(),
            block_for: fields.optional("block_for", |span| {
                Param::parse("block_for", span, value::duration::<H>, &mut reads)
            })?,
            reads,
        };
        if rule.counts == Some(Counts::Attempts) && rule.policy.values().any(Spec::is_concurrency) {
            return Err(Error::invalid("counts: a rollback always frees a concurrency slot"));
        }
        rule.check_allocation()?;
        for path in rule.key.paths().chain(&rule.key.lookalike) {
            rule.reads.add(&path.names());
        }
        if let Some(cost) = &rule.cost {
            rule.reads.extend(&cost.reads);
        }
        Ok(Self::Rule(Box::new(rule)))
    }
}
