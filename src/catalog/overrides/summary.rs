//! What a backend keeps of a rule set's overrides: where they look, but not for which values.

use std::collections::BTreeSet;
use std::ops::ControlFlow::{Break, Continue};
use std::rc::Rc;

use rate_limit_core::Result;
use rate_limit_core::member_path::MemberPath;
use rate_limit_core::overrides::{Match, MatchValue, Override, Scope};

use crate::pg::index_scan::IndexScan;
use crate::pg::relation::Access;
use crate::store::Schema;
use crate::store::override_ids::{Family, OverrideId, Shared};
use crate::store::overrides::{self, OverrideRow, Terms};

/// A path at which some overrides of one rule set look.
pub(super) struct Watched {
    pub scope: Rc<Scope>,
    /// What all their ids start with.
    pub first: OverrideId,
    /// Some key puts the value in lower case.
    pub ignores_case: bool,
    pub has_texts: bool,
    /// The prefix lengths in use for IPv4 and for IPv6, longest first.
    pub prefixes: [Vec<u8>; 2],
}

impl Watched {
    /// The prefix lengths in use in an address's family.
    pub fn prefixes_for(&self, value: &MatchValue<'_>) -> &[u8] {
        match value {
            MatchValue::Network(range) => &self.prefixes[usize::from(range.is_v6)],
            MatchValue::Text(_) => &[],
        }
    }
}

#[derive(Default)]
pub(super) struct Summary {
    pub paths: Vec<Watched>,
    /// At most one for each rule and rule set.
    pub pauses: Vec<Override>,
}

pub(super) fn in_scope(scope: &Rc<Scope>, Terms { id, rule, effect, until }: Terms) -> Override {
    let prefix = id.prefix().unwrap_or(0);
    Override { id: id.bytes().into(), scope: scope.clone(), prefix, rule, effect, until }
}

impl Summary {
    /// Adds a rule set. It reads one row of each class, and skips the rest. `lowered` are the
    /// paths whose values some key puts in lower case.
    pub fn add(
        &mut self,
        schema: &Schema,
        rule_set: &str,
        is_included: bool,
        lowered: &BTreeSet<MemberPath>,
    ) -> Result<()> {
        let scope = |path| Rc::new(Scope { rule_set: rule_set.to_owned(), is_included, path });
        let (table, first) = (overrides::open_by_class(schema)?, OverrideId::first(rule_set));
        let (mut scan, end) = (IndexScan::begin(&table), first.end(Shared::RuleSet));
        let mut from = first.start(Shared::RuleSet).to_vec();
        loop {
            let mut next = None;
            scan.between(&from, end.bytes(), |row| {
                next = Some(OverrideRow::read(row)?);
                Ok(Break(()))
            })?;
            let Some(OverrideRow { terms: Terms { id, .. }, matches, .. }) = next else {
                return Ok(());
            };
            let after = [&id.class()[..], &[0]].concat();
            // Only a row that was written with its trigger off can be out of place.
            if after <= from {
                return Ok(());
            }
            from = after;
            let matches = match matches {
                Some(matches) if id.family() != Family::Pause => matches,
                _ => {
                    self.add_pauses(schema, &scope(MemberPath(Vec::new())))?;
                    continue;
                }
            };
            if !self.paths.last().is_some_and(|last| last.first.shares(Shared::Path, &id)) {
                let path = Match::parse(&matches.get().to_value()?)?.path;
                self.paths.push(Watched {
                    first: first.at(&path),
                    ignores_case: lowered.contains(&path),
                    scope: scope(path),
                    has_texts: false,
                    prefixes: Default::default(),
                });
            }
            if let Some(watched) = self.paths.last_mut() {
                match id.prefix() {
                    Some(prefix) => {
                        watched.prefixes[usize::from(id.family() == Family::V6)].push(prefix)
                    }
                    None => watched.has_texts = true,
                }
            }
        }
    }

    fn add_pauses(&mut self, schema: &Schema, scope: &Rc<Scope>) -> Result<()> {
        let (table, first) =
            (overrides::open(schema, Access::Read)?, OverrideId::first(&scope.rule_set));
        IndexScan::begin(&table).between(first.bytes(), first.end(Shared::Path).bytes(), |row| {
            self.pauses.push(in_scope(scope, Terms::read(row)?));
            Ok(Continue(()))
        })
    }
}
