//! What a rule set makes of a context. All of it happens under no lock.

use rate_limit_core::host::Context;
use rate_limit_core::overrides::{Override, Overrides};
use rate_limit_core::rule::resolve;
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Error, Result};

use super::ban::Ban;
use super::endings::{Endings, Later};
use super::evaluation::Evaluation;
use crate::engine::clock::Clock;
use crate::engine::counters::unless_full;
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::engine::statistics::Statistics;
use crate::flush;
use crate::ledger::stats::Outcome;
use crate::pg::{Postgres, hooks, session};

impl Limiter {
    /// The overrides that match a context, which may be partial.
    pub fn overrides(&self, context: &impl Context<Postgres>) -> Result<Overrides> {
        if self.finder.is_empty()? {
            return Ok(Overrides::default());
        }
        // The worker removes those that have ended, also if no rule needs it.
        if !session::in_recovery() && !session::in_parallel_query() {
            flush::request_worker(&*flush::database()?);
        }
        self.finder.find(context, Clock::current()?.now())
    }

    /// What the applying rules make of a call that is about to be decided, and that the statistics
    /// count.
    pub fn resolve<'a>(
        &'a self,
        context: &'a impl Context<Postgres>,
        cost: Amount,
    ) -> Result<Evaluation<'a>> {
        let Some(statistics) = self.statistics()? else {
            return self.resolve_uncounted(context, cost, |_, _| ());
        };
        let evaluation = self.resolve_counted(statistics, context, cost);
        if evaluation.is_err() {
            statistics.count(Outcome::Error);
        }
        evaluation
    }

    /// `None` while shared memory has no room for them.
    fn statistics(&self) -> Result<Option<&Statistics>> {
        if self.statistics.get().is_none()
            && let Some(statistics) =
                unless_full(Statistics::new(self.identity.set(), &self.members))?
        {
            self.statistics.get_or_init(|| statistics);
        }
        Ok(self.statistics.get())
    }

    fn resolve_counted<'a>(
        &'a self,
        statistics: &'a Statistics,
        context: &'a impl Context<Postgres>,
        cost: Amount,
    ) -> Result<Evaluation<'a>> {
        statistics.note_supplied(&self.members, context);
        let (overrides, mut failed) = (self.overrides(context)?, Vec::new());
        let mut evaluation =
            self.resolve_with_endings(&overrides, context, cost, |member, _| {
                member.count(Outcome::Error);
                failed.push(member);
            })?;
        let applying = evaluation.rules.iter().map(|rule| rule.resolved.member);
        statistics.count_skipped(applying.chain(failed));
        if !overrides.is_empty() {
            statistics.count_exempt(&self.members, &overrides);
        }
        evaluation.statistics = Some(statistics);
        Ok(evaluation)
    }

    /// As [`Self::resolve`], for what the statistics leave out. `failed` is told of each rule that cannot be
    /// worked out.
    pub fn resolve_uncounted<'a>(
        &'a self,
        context: &'a impl Context<Postgres>,
        cost: Amount,
        failed: impl FnMut(&'a Member, &Error),
    ) -> Result<Evaluation<'a>> {
        self.resolve_with_endings(&self.overrides(context)?, context, cost, failed)
    }

    /// Works a waiting call out again as of `now`, since overrides start and end meanwhile.
    pub fn resolve_again<'a>(
        &'a self,
        earlier: &Evaluation<'a>,
        context: &'a impl Context<Postgres>,
        cost: Amount,
        now: Instant,
    ) -> Result<Evaluation<'a>> {
        hooks::catch_up();
        let overrides = self.finder.find(context, now)?;
        let mut evaluation = self.resolve_with_endings(&overrides, context, cost, |_, _| ())?;
        evaluation.statistics = earlier.statistics;
        Ok(evaluation)
    }

    /// The same as [`Self::resolve_uncounted`], with the overrides already found.
    pub fn resolve_with_endings<'a>(
        &'a self,
        overrides: &Overrides,
        context: &'a impl Context<Postgres>,
        cost: Amount,
        failed: impl FnMut(&'a Member, &Error),
    ) -> Result<Evaluation<'a>> {
        let mut evaluation = self.resolve_under(overrides, context, cost, failed)?;
        if overrides.ends().next().is_some() {
            let (times, overrides) = (overrides.ends().collect(), overrides.clone());
            let resolve_after = Box::new(move |end| {
                let later = self.resolve_under(&overrides.after(end), context, cost, |_, _| ())?;
                Ok(match later.ban {
                    Some(ban) => Later::BannedUntil(ban.until),
                    None => Later::Rules(later.rules),
                })
            });
            evaluation.endings = Some(Endings { times, resolve_after });
        }
        Ok(evaluation)
    }

    /// The same, as if the overrides never ended.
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
        if !overrides.is_empty()
            && let Some((ban, until)) = overrides.ban(&self.members, context)
        {
            evaluation.ban = Some(Ban { until, caller: self.banned_caller(ban, context) });
        }
        Ok(evaluation)
    }

    /// The first rule whose key has the banned value, or else any value, and that key. A rule that
    /// is off, or whose `when` is false, must not put this caller's values in the log.
    fn banned_caller(
        &self,
        ban: &Override,
        context: &impl Context<Postgres>,
    ) -> Option<(&str, String)> {
        let rules = self.members.iter().map(|member| &member.rule);
        let applying =
            rules.filter(|rule| rule.key_is_supplied(context) && rule.applies(context) == Ok(true));
        let on_path =
            applying.clone().filter(|rule| rule.key_paths().any(|it| *it == ban.scope.path));
        on_path.chain(applying).find_map(|rule| Some((rule.name.as_str(), rule.key(context).ok()?)))
    }
}
