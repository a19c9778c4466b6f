//! A rule set, ready for calls.

use std::cell::OnceCell;
use std::rc::Rc;

use rate_limit_core::reads::Reads;
use rate_limit_core::rule::RuleIndex;
use rate_limit_core::{ErrorKind, Result};

use super::member::Member;
use super::statistics::Statistics;
use crate::catalog::overrides::OverrideFinder;
use crate::catalog::{Cache, Cached, Right, RuleSet};
use crate::pg::Oid;
use crate::store::generations::{self, Generations, SetIdentity};
use crate::store::{Schema, SetName};

pub(super) static LIMITERS: Cache<Limiter> = Cache::new();

pub type LimiterRef = Rc<Cached<Limiter>>;

pub struct Limiter {
    pub name: String,
    pub identity: SetIdentity,
    pub members: Vec<Member>,
    /// All that its rules read of a context.
    pub reads: Reads,
    pub finder: OverrideFinder,
    pub(super) index: Option<RuleIndex>,
    /// Some rule has no cost of its own.
    pub(super) reads_cost: bool,
    pub(super) statistics: OnceCell<Statistics>,
}

impl From<RuleSet> for Limiter {
    fn from(RuleSet { name, identity, rules, reads }: RuleSet) -> Self {
        let members: Vec<_> = rules.into_iter().map(Member::from).collect();
        let reads_cost = members.iter().any(|member| member.rule.cost.is_none());
        let finder = OverrideFinder::new(Some(&name), &members);
        Self {
            name,
            identity,
            index: RuleIndex::new(&members),
            members,
            reads,
            finder,
            reads_cost,
            statistics: OnceCell::new(),
        }
    }
}

impl Limiter {
    /// A rule set on which `role` has `right`.
    pub fn get(name: &str, role: Oid, right: Right) -> Result<LimiterRef> {
        LIMITERS.get(name, role, right)
    }

    /// A rule set, with no check of privileges.
    pub fn find(name: &str) -> Result<LimiterRef> {
        LIMITERS.find(name)
    }

    /// Today's name of the rule set that is stored like this. `None` if it has been dropped.
    pub(super) fn name_of(stored: SetName<'_>) -> Result<Option<String>> {
        let schema = Schema::current()?;
        if generations::of(&schema, stored.name)?.set() == stored {
            return Ok(Some(stored.name.to_owned()));
        }
        Ok(Generations::load(&schema)?.name_of(stored).map(str::to_owned))
    }

    pub fn member(&self, name: &str) -> Result<&Member> {
        self.members.iter().find(|member| member.rule.name == name).ok_or_else(|| {
            ErrorKind::NotFound.error(format!("rule set \"{}\" has no rule \"{name}\"", self.name))
        })
    }
}
