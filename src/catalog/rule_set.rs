//! A rule set, compiled, with its includes followed.

use std::collections::{BTreeMap, BTreeSet};

use rate_limit_core::Result;
use rate_limit_core::reads::Reads;
use rate_limit_core::rule::{self, Definition, Expanded, Rule, expand};
use serde_json::Value as Json;

use super::access::Grants;
use super::rows::{self, LineRow};
use crate::pg::Postgres;
use crate::pg::relation::Access;
use crate::store::generations::SetIdentity;
use crate::store::rules::consistently;
use crate::store::storages::Storages;
use crate::store::{RuleIdentity, Schema, TableName, generations};

/// A rule, with the rule set that defines it.
pub struct DefinedRule {
    pub rule: Rule<Postgres>,
    pub rule_set: String,
    pub identity: RuleIdentity,
}

pub struct RuleSet {
    pub name: String,
    pub identity: SetIdentity,
    pub rules: Vec<DefinedRule>,
    /// All that its rules read of a context.
    pub reads: Reads,
}

impl RuleSet {
    /// `None` if it has no rules.
    pub(super) fn load(schema: &Schema, name: &str) -> Result<Option<(Self, Grants)>> {
        let rules = schema.open(TableName::Rules, Access::Read)?;
        let (lines, sets, grants) = consistently(|| {
            let load = &mut |rule_set: &str| rows::outlined(&rules, rule_set);
            let lines = expand(name, load(name)?, load, LineRow::size)?;
            let mut sets = BTreeMap::new();
            for set in BTreeSet::from_iter(lines.iter().map(|it| &*it.rule_set).chain([name])) {
                sets.insert(set.to_owned(), generations::of(schema, set)?);
            }
            Ok((lines, sets, Grants::read(schema, name)?))
        })?;
        let (mut rules, mut reads) = (Vec::new(), Reads::default());
        for expanded in lines {
            let rule = compile(&expanded)?;
            let Expanded { rule_set, line, .. } = expanded;
            let identity = sets[&rule_set].rule(&rule.name, Storages::of(&rule, line.storages));
            reads.extend(&rule.reads);
            rules.push(DefinedRule { rule, rule_set, identity });
        }
        let rule_set = Self { name: name.to_owned(), identity: sets[name].clone(), rules, reads };
        Ok((!rule_set.rules.is_empty()).then(|| (rule_set, Grants::new(grants))))
    }
}

fn compile(expanded: &Expanded<LineRow>) -> Result<Rule<Postgres>> {
    let Definition::Rule(mut rule) = expanded.line.compile()? else {
        unreachable!("a line that includes nothing is a rule")
    };
    for include in &expanded.includes {
        if let Definition::Include(include) = include.compile()? {
            rule.bring_in(include);
        }
    }
    Ok(*rule)
}

/// The rules of a document that is not saved, with those that it includes.
pub fn compile_document(document: &Json) -> Result<Vec<Rule<Postgres>>> {
    let rules = Schema::current()?.open(TableName::Rules, Access::Read)?;
    let load = &mut |rule_set: &str| consistently(|| rows::outlined(&rules, rule_set));
    let own =
        rule::lines::<Postgres>(document)?.into_iter().zip(1..).map(|((_, fields), position)| {
            let row = LineRow::new(position, fields, None);
            (row.outline(), row)
        });
    expand("", own.collect(), load, LineRow::size)?.iter().map(compile).collect()
}
