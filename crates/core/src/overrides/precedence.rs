//! Which of the overrides that match a call decides.

use std::rc::Rc;

use smallvec::SmallVec;

use super::effect::Effect;
use crate::host::{Context, Host};
use crate::member_path::MemberPath;
use crate::policy::Policy;
use crate::rule::Rule;
use crate::time::{Instant, MAX_SPAN, NEVER};

/// A rule set, and a path at which its overrides look.
#[derive(Debug)]
pub struct Scope {
    pub rule_set: String,
    /// False for the rule set that is called.
    pub is_included: bool,
    /// Empty for a pause.
    pub path: MemberPath,
}

#[derive(Debug, Clone)]
pub struct Override {
    /// Where its row is.
    pub id: SmallVec<[u8; 64]>,
    pub scope: Rc<Scope>,
    /// A range's prefix length, or else 0.
    pub prefix: u8,
    pub rule: Option<String>,
    pub effect: Effect,
    pub until: Instant,
}

impl Override {
    fn reaches<H: Host>(&self, rule: &Rule<H>) -> bool {
        (!self.scope.is_included || rule.comes_from(&self.scope.rule_set))
            && match &self.rule {
                Some(name) => *name == rule.name,
                None => !self.effect.scales() || rule.key_paths().any(|it| *it == self.scope.path),
            }
    }

    fn is_narrower_than(&self, other: &Self) -> bool {
        self.prefix > other.prefix && self.scope.path == other.scope.path
    }

    /// Only a narrower exemption from the whole set does, and only if it was made on the ban's set
    /// or on one that includes that. Whoever manages an included set has no say in the outer one.
    fn lifts<H: Host>(&self, ban: &Self, members: &[impl AsRef<Rule<H>>]) -> bool {
        let (own, banning) = (&self.scope.rule_set, &ban.scope.rule_set);
        self.effect == Effect::Exempt
            && self.rule.is_none()
            && self.is_narrower_than(ban)
            && (!self.scope.is_included
                || members.iter().any(|member| member.as_ref().comes_through(banning, own)))
    }
}

/// The overrides that match one call, and have not ended. Most calls have none.
#[derive(Debug, Clone, Default)]
pub struct Overrides(pub Vec<Override>);

impl Overrides {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// When each one ends that does.
    pub fn ends(&self) -> impl Iterator<Item = Instant> {
        self.0.iter().map(|it| it.until).filter(|&until| until < NEVER)
    }

    /// Those that have not ended by then.
    pub fn after(&self, instant: Instant) -> Self {
        Self(self.0.iter().filter(|it| it.until > instant).cloned().collect())
    }

    /// The ban that denies the call, and when none will any more.
    pub fn ban<H: Host, M: AsRef<Rule<H>>>(
        &self,
        members: &[M],
        context: &impl Context<H>,
    ) -> Option<(&Override, Instant)> {
        // An included set has a say only in calls that it is enforced on.
        let is_in_force = |ban: &Override| {
            let brings =
                |member: &M| member.as_ref().is_enforced_from(&ban.scope.rule_set, context);
            !ban.scope.is_included || members.iter().any(brings)
        };
        let bans = self.0.iter().filter(|it| it.effect == Effect::Ban && is_in_force(it));
        let bans: SmallVec<[_; 2]> = bans.collect();
        let longest_after = |instant: Instant| {
            let is_lifted = |ban: &Override| {
                H::check_for_interrupts();
                self.0.iter().any(|it| it.until > instant && it.lifts(ban, members))
            };
            let standing =
                bans.iter().copied().filter(|ban| ban.until > instant && !is_lifted(ban));
            standing.max_by_key(|ban| ban.until)
        };
        let ban = longest_after(Instant::MIN)?;
        let mut end = ban.until;
        while let Some(next) = longest_after(end) {
            end = next.until;
        }
        Some((ban, end.min(NEVER)))
    }

    /// The exemptions and scalings of a rule, without those that a narrower range overrules.
    fn deciding<H: Host>(&self, rule: &Rule<H>) -> impl Iterator<Item = &Override> {
        let reaching = || {
            let is_on_terms = |it: &&Override| it.effect == Effect::Exempt || it.effect.scales();
            self.0.iter().filter(is_on_terms).filter(|it| it.reaches(rule))
        };
        reaching().filter(move |it| {
            H::check_for_interrupts();
            !reaching().any(|other| other.is_narrower_than(it))
        })
    }

    pub fn exemption<H: Host>(&self, rule: &Rule<H>) -> Option<&Override> {
        let exemptions = self.deciding(rule).filter(|it| it.effect == Effect::Exempt);
        exemptions.max_by_key(|it| (it.rule.is_some(), it.until))
    }

    /// For a rule that is not exempt: the scaling that wins, and what it makes of the policy.
    pub fn scaling<H: Host>(&self, rule: &Rule<H>, policy: Policy) -> Option<(&Override, Policy)> {
        let scaled = self.deciding(rule).filter_map(|it| Some((it, it.effect.scale(policy)?)));
        let rank = |(it, policy): &(&Override, Policy)| {
            let pace = policy.rate.map(|rate| rate.amount_in(MAX_SPAN));
            (it.rule.is_none(), policy.limit.is_none(), policy.limit, pace)
        };
        scaled.min_by(|a, b| rank(a).cmp(&rank(b)))
    }

    pub fn pause<H: Host>(&self, rule: &Rule<H>) -> Option<&Override> {
        let pauses = self.0.iter().filter(|it| it.effect == Effect::Pause && it.reaches(rule));
        pauses.max_by_key(|it| it.until)
    }
}
