//! A rule set, compiled, with its includes followed.

use std::cell::Cell;

use rate_limit_core::host::Context;
use rate_limit_core::reads::Reads;
use rate_limit_core::rule::{self, Counts, Line, Outline, Resolved, Rule, expand};
use rate_limit_core::{Amount, Error, ErrorKind, Identity, Result};
use serde_json::Value as Json;

use super::access::Grants;
use super::rows::{self, DefaultStorage, LineRow, consistently};
use crate::ledger::{Answers, Batch, Request, Shortcut, Source};
use crate::pg::Postgres;
use crate::pg::relation::Access;
use crate::store::{Schema, TableName, generations};

pub struct Member {
    pub rule: Rule<Postgres>,
    pub source: Source,
}

pub struct RuleSet {
    pub name: String,
    pub generation: i64,
    pub members: Vec<Member>,
    /// All that its rules read of a context.
    pub reads: Reads,
    pub(super) grants: Grants,
    /// Set if there is only one rule, and that is plain.
    shortcut: Option<Shortcut>,
    /// Kept for its memory, from one use of the shortcut to the next.
    key: Cell<String>,
}

impl RuleSet {
    /// `None` if it has no rules.
    pub(super) fn load(schema: &Schema, name: &str) -> Result<Option<Self>> {
        let rules = schema.open(TableName::Rules, Access::Read)?;
        let (lines, generation, grants) = consistently(|| {
            let load = &mut |rule_set: &str| rows::outlined(&rules, rule_set);
            let with_generation =
                |(owner, line): (String, _)| Ok((generations::of(schema, &owner)?, owner, line));
            let lines: Result<Vec<_>> =
                expand(name, load(name)?, load)?.into_iter().map(with_generation).collect();
            Ok((lines?, generations::of(schema, name)?, Grants::read(schema, name)?))
        })?;
        let (mut members, mut reads) = (Vec::new(), Reads::default());
        for (generation, owner, line) in lines {
            let rule = compile(&line)?;
            let default = || DefaultStorage::after(line.default_storage, &rule).storages();
            let storages = rule.storage.map_or_else(default, |storage| [storage; 3]);
            reads.extend(&rule.reads);
            members.push(Member {
                source: Source::new(owner, generation, rule.name.clone(), storages),
                rule,
            });
        }
        let (name, grants) = (name.to_owned(), Grants::new(grants));
        let shortcut = match &members[..] {
            [Member { rule, source }] => rule.plain().map(|plain| Shortcut::new(source, plain)),
            _ => None,
        };
        let key = Cell::default();
        let rule_set = Self { name, generation, members, reads, grants, shortcut, key };
        Ok((!rule_set.members.is_empty()).then_some(rule_set))
    }

    pub fn member(&self, name: &str) -> Result<&Member> {
        self.members.iter().find(|member| member.rule.name == name).ok_or_else(|| {
            ErrorKind::NotFound.error(format!("rule set \"{}\" has no rule \"{name}\"", self.name))
        })
    }

    /// Decides a call that goes ahead now or not at all, if the [`Shortcut`] can.
    #[inline(always)]
    pub fn try_shortcut(
        &self,
        context: &impl Context<Postgres>,
        cost: Amount,
        answers: Answers,
    ) -> Result<Option<bool>> {
        let (Some(shortcut), [Member { rule, source }]) = (&self.shortcut, &self.members[..])
        else {
            return Ok(None);
        };
        let mut key = self.key.take();
        rule.write_key(context, &mut key)?;
        let answer = shortcut.decide((&self.name, source), &key, cost, answers);
        self.key.set(key);
        answer
    }

    /// What the applying rules make of a call. `for_request` is for [`Rule::counts`].
    pub fn resolve(
        &self,
        context: &impl Context<Postgres>,
        cost: Amount,
        for_request: bool,
    ) -> Result<Batch<'_>> {
        let mut batch = Batch::new(&self.name);
        for member in &self.members {
            if member.rule.skips(context)?.is_none() {
                member.add_to(&mut batch, context, cost, for_request)?;
            }
        }
        Ok(batch)
    }
}

impl Member {
    /// Whether the rule, as it is now, could use this counter.
    pub fn owns(&self, counter: &Identity<'_>) -> bool {
        let own = self.source.target(counter.key, counter.shape, Counts::Commits).identity;
        own == *counter && self.rule.can_have(counter.shape)
    }

    /// Returns which case of the policy holds.
    pub fn add_to<'a>(
        &'a self,
        batch: &mut Batch<'a>,
        context: &impl Context<Postgres>,
        cost: Amount,
        for_request: bool,
    ) -> Result<usize> {
        let Resolved { key, case, claim, calendar } = self.rule.resolve(context, cost)?;
        let counts = self.rule.counts(claim.policy.shape, for_request);
        batch.requests.push(Request { source: &self.source, key, counts, calendar });
        batch.claims.push(claim);
        Ok(case)
    }
}

fn compile(line: &LineRow) -> Result<Rule<Postgres>> {
    match Line::parse(&line.fields.clone().into(), line.position)? {
        Line::Rule(rule) => Ok(*rule),
        Line::Include(_) => Err(Error::invalid("an include is not a rule")),
    }
}

/// The rules of a document that is not saved, with those that it includes.
pub fn compile_document(document: &Json) -> Result<Vec<Rule<Postgres>>> {
    let rules = Schema::current()?.open(TableName::Rules, Access::Read)?;
    let outline = |line: Line<Postgres>| match line {
        Line::Include(rule_set) => (Outline::Include(rule_set), None),
        Line::Rule(rule) => (Outline::Rule(rule.name.clone()), Some(*rule)),
    };
    let load = &mut |rule_set: &str| {
        let lines = consistently(|| rows::read(&rules, rule_set))?.into_iter();
        lines.map(|line| Line::parse(&line.fields.into(), line.position).map(outline)).collect()
    };
    let own = rule::lines(document)?.into_iter().map(|(line, _)| outline(line)).collect();
    Ok(expand("", own, load)?.into_iter().filter_map(|(_, rule)| rule).collect())
}
