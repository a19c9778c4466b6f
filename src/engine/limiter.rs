//! A rule set, ready for calls.

use std::cell::OnceCell;
use std::rc::Rc;

use rate_limit_core::host::Context;
use rate_limit_core::overrides::Overrides;
use rate_limit_core::reads::Reads;
use rate_limit_core::rule::{RuleIndex, resolve};
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Error, ErrorKind, Result};

use super::clock::Clock;
use super::deciding::evaluation::{Evaluation, unless_full};
use super::member::Member;
use super::statistics::Statistics;
use crate::catalog::overrides::OverrideFinder;
use crate::catalog::{Cache, Cached, Right, RuleSet};
use crate::flush;
use crate::ledger::stats::Outcome;
use crate::pg::{Oid, Postgres, hooks, session};
use crate::store::Schema;
use crate::store::generations::{self, Generations, StoredNames};

pub(super) static LIMITERS: Cache<Limiter> = Cache::new();

pub type LimiterRef = Rc<Cached<Limiter>>;

pub struct Limiter {
    pub name: String,
    pub stored: StoredNames,
    pub members: Vec<Member>,
    /// All that its rules read of a context.
    pub reads: Reads,
    pub finder: OverrideFinder,
    index: Option<RuleIndex>,
    /// Some rule has no cost of its own.
    reads_cost: bool,
    statistics: OnceCell<Statistics>,
}

impl From<RuleSet> for Limiter {
    fn from(RuleSet { name, stored, rules, reads }: RuleSet) -> Self {
        let members: Vec<_> = rules.into_iter().map(Member::from).collect();
        let reads_cost = members.iter().any(|member| member.rule.cost.is_none());
        let finder = OverrideFinder::new(Some(&name), &members);
        Self {
            name,
            stored,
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
    pub(super) fn name_of(stored: &str, generation: i64) -> Result<Option<String>> {
        let schema = Schema::current()?;
        let namesake = generations::of(&schema, stored)?;
        if (&*namesake.rule_set, namesake.generation) == (stored, generation) {
            return Ok(Some(stored.to_owned()));
        }
        Ok(Generations::load(&schema)?.name_of(stored, generation).map(str::to_owned))
    }

    pub fn member(&self, name: &str) -> Result<&Member> {
        self.members.iter().find(|member| member.rule.name == name).ok_or_else(|| {
            ErrorKind::NotFound.error(format!("rule set \"{}\" has no rule \"{name}\"", self.name))
        })
    }

    /// The overrides that match a context, which may be partial.
    pub fn overrides(&self, context: &impl Context<Postgres>) -> Result<Overrides> {
        if self.finder.is_empty()? {
            Ok(Overrides::default())
        } else {
            self.find_overrides(context)
        }
    }

    fn find_overrides(&self, context: &impl Context<Postgres>) -> Result<Overrides> {
        // The worker removes those that have ended, also if no rule needs it.
        if !session::in_recovery() && !session::in_parallel_query() {
            flush::request_worker(&*flush::database()?);
        }
        self.finder.find(context, Clock::current()?.now())
    }

    /// What the applying rules make of a call that is about to be decided.
    pub fn resolve(
        &self,
        context: &impl Context<Postgres>,
        cost: Amount,
    ) -> Result<Evaluation<'_>> {
        if self.statistics.get().is_none() {
            let statistics = Statistics::new(&self.stored, &self.members);
            unless_full(statistics.map(|statistics| _ = self.statistics.set(statistics)))?;
        }
        let Some(statistics) = self.statistics.get() else {
            return self.resolve_uncounted(context, cost, |_, _| ());
        };
        statistics.note_supplied(&self.members, context);
        let mut failed = Vec::new();
        let overrides =
            self.overrides(context).inspect_err(|_| statistics.count(Outcome::Error))?;
        let evaluation = self.resolve_under(&overrides, context, cost, |member, _| {
            member.count(Outcome::Error);
            failed.push(member);
        });
        let mut evaluation = evaluation.inspect_err(|_| statistics.count(Outcome::Error))?;
        let applying = evaluation.rules.iter().map(|rule| rule.resolved.member);
        statistics.count_skipped(applying.chain(failed));
        if !overrides.is_empty() {
            let always = self.members.iter().filter(|member| !member.rule.can_be_skipped());
            let exempt = always.filter(|member| overrides.exemption(&member.rule).is_some());
            exempt.for_each(|member| member.count(Outcome::Offered));
        }
        evaluation.statistics = Some(statistics);
        Ok(evaluation)
    }

    /// The same, for what the statistics leave out. `failed` is told of each rule that cannot be
    /// worked out.
    pub fn resolve_uncounted<'a>(
        &'a self,
        context: &impl Context<Postgres>,
        cost: Amount,
        failed: impl FnMut(&'a Member, &Error),
    ) -> Result<Evaluation<'a>> {
        self.resolve_under(&self.overrides(context)?, context, cost, failed)
    }

    /// Works a waiting call out again as of `now`, since overrides start and end meanwhile.
    pub fn resolve_again<'a>(
        &'a self,
        earlier: &Evaluation<'a>,
        (context, cost): (&impl Context<Postgres>, Amount),
        now: Instant,
    ) -> Result<Evaluation<'a>> {
        hooks::catch_up();
        let overrides = self.finder.find(context, now)?;
        let mut evaluation = self.resolve_under(&overrides, context, cost, |_, _| ())?;
        evaluation.statistics = earlier.statistics;
        Ok(evaluation)
    }

    /// The same as [`Self::resolve_uncounted`], with the overrides already found.
    pub fn resolve_under<'a>(
        &'a self,
        overrides: &Overrides,
        context: &impl Context<Postgres>,
        cost: Amount,
        failed: impl FnMut(&'a Member, &Error),
    ) -> Result<Evaluation<'a>> {
        if cost != Amount::ONE && !self.reads_cost {
            return Err(Error::invalid("cost: no rule reads it, as each has a cost of its own")
                .hint("Pass what those costs read in the context."));
        }
        let candidates = self.index.as_ref().and_then(|index| index.candidates(context));
        let count = candidates.as_ref().map_or(self.members.len(), |positions| positions.len());
        let members = (0..count).map(|n| &self.members[candidates.as_ref().map_or(n, |it| it[n])]);
        let rules = resolve(members, context, cost, overrides, failed)?;
        let mut evaluation = Evaluation::new(&self.name, rules);
        if !overrides.is_empty() {
            evaluation.banned_until = overrides.ban(&self.members, context).map(|(_, end)| end);
        }
        Ok(evaluation)
    }
}
