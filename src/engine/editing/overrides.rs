//! The overrides of a rule set in use: checking new ones against its rules, and finding those of a call.

use rate_limit_core::host::Context;
use rate_limit_core::overrides::{Effect, Match, Override, Overrides};
use rate_limit_core::rule::{Rule, resolve_one};
use rate_limit_core::time::Instant;
use rate_limit_core::{Amount, Error, Filters, Result, Shape};

use crate::catalog::overrides::edit::{self, Choice, Draft};
use crate::engine::limiter::Limiter;
use crate::engine::member::Member;
use crate::flush;
use crate::pg::Postgres;

impl Limiter {
    fn rules(&self) -> impl Iterator<Item = &Rule<Postgres>> + Clone {
        self.members.iter().map(|member| &member.rule)
    }

    /// The ban, exemption or scaling that applies to a rule, whatever its `when`. `overrides` are
    /// those of the context, which may be partial. A scaling needs all that the policy reads.
    pub fn applied_override<'a>(
        &self,
        member: &Member,
        context: &impl Context<Postgres>,
        overrides: &'a Overrides,
    ) -> Option<&'a Override> {
        let ban = overrides.ban(&self.members, context).map(|(ban, _)| ban);
        ban.or_else(|| overrides.exemption(&member.rule)).or_else(|| {
            let own = resolve_one(member, context, Amount::ONE, &Overrides::default()).ok()?;
            overrides.scaling(&member.rule, own.claim.policy).map(|(scaling, _)| scaling)
        })
    }

    /// The limit that every key's counter of this shape is under, if nothing can change it.
    pub fn fixed_limit(&self, member: &Member, shape: Shape) -> Result<Option<Amount>> {
        Ok(if self.finder.paths()?.is_empty() { member.rule.fixed_limit(shape) } else { None })
    }

    pub fn save_override(&self, matches: &Match, draft: &Draft<'_>) -> Result<()> {
        matches.check(self.rules()).map_err(|error| error.within("match"))?;
        let named = draft.rule.map(|rule| self.member(rule)).transpose()?;
        if draft.effect.scales() {
            self.check_scaling(matches, named, draft.effect)?;
        }
        edit::save(&self.name, matches, Filters::on(self.rules(), &matches.path), draft)?;
        flush::request_worker(&*flush::database()?);
        Ok(())
    }

    fn check_scaling(&self, matches: &Match, named: Option<&Member>, effect: Effect) -> Result<()> {
        let (path, name) = (&matches.path, &self.name);
        let rules: Vec<_> = match named {
            Some(member) => vec![&member.rule],
            None => self.rules().filter(|rule| rule.key_paths().any(|it| it == path)).collect(),
        };
        if rules.is_empty() {
            return Err(Error::invalid(format!("match: no key of \"{name}\" reads {path}"))
                .hint("To scale a rule whose key does not read it, name the rule."));
        }
        match rules.iter().filter(|rule| rule.can_count()).count() {
            0 => Err(Error::invalid("it is unlimited, so there is nothing to scale")
                .in_rule(&rules[0].name)),
            2.. if matches!(effect, Effect::ToLimit(_)) => Err(Error::invalid(format!(
                "to_limit: the keys of several rules read {path}, so it needs a rule"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns how many rows it has removed. A rule that is gone can still be named.
    pub fn lift(&self, matches: &Match, choice: Choice<'_>) -> Result<usize> {
        let filters = Filters::on(self.rules(), &matches.path);
        self.unless_unknown(choice.rule, edit::lift(&self.name, matches, filters, choice)?)
    }

    pub fn pause(&self, rule: Option<&str>, until: Instant) -> Result<()> {
        if let Some(rule) = rule {
            self.member(rule)?;
        }
        edit::pause(&self.name, rule, until)
    }

    pub fn resume(&self, rule: Option<&str>) -> Result<usize> {
        self.unless_unknown(rule, edit::resume(&self.name, rule)?)
    }

    fn unless_unknown(&self, rule: Option<&str>, removed: usize) -> Result<usize> {
        if removed == 0
            && let Some(rule) = rule
        {
            self.member(rule)?;
        }
        Ok(removed)
    }

    /// Erases the overrides on a context's values, in included sets too. Returns how many.
    pub fn erase_overrides(&self, context: &impl Context<Postgres>) -> Result<usize> {
        edit::erase(&self.finder, context)
    }
}
