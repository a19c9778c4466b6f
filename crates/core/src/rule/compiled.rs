//! A rule, compiled from its document.

use std::collections::BTreeSet;

use super::cases::{Cases, Cost};
use super::condition::Condition;
use super::options::{Counts, Mode, Storage};
use super::param::Param;
use super::periods::LastPeriod;
use super::spec::{self, Spec};
use crate::amount::Amount;
use crate::error::Result;
use crate::host::{Context, Found, Host};
use crate::key::{Filters, Template};
use crate::member_path::MemberPath;
use crate::policy::Shape;
use crate::reads::Reads;
use crate::time::{SECOND, Span};

/// A rule that forgets within this time is not worth logging.
pub const SHORT_MEMORY: Span = 600 * SECOND;

pub struct Rule<H: Host> {
    pub name: String,
    pub mode: Mode,
    pub storage: Option<Storage>,
    pub cost: Option<Cost<H>>,
    /// All that the rule reads of a context.
    pub reads: Reads,
    pub(super) key: Template,
    pub(super) policy: Cases<H, Spec<H>>,
    /// The conditions of the includes that bring the rule, outermost first, and then its own.
    pub(super) when: Vec<Condition<H>>,
    pub(super) counts: Option<Counts>,
    pub(super) block_for: Option<Param<H, Span>>,
    pub(super) sources: Vec<Inclusion>,
    pub(super) last_period: LastPeriod<H>,
}

/// An included rule set that a rule comes from, directly or through others.
pub(super) struct Inclusion {
    rule_set: String,
    /// How many of the rule's conditions are those of the includes that lead to that set.
    conditions: usize,
    /// None of those includes is a shadow or off.
    is_enforced: bool,
}

impl Filters {
    pub fn on<'a, H: Host>(rules: impl Iterator<Item = &'a Rule<H>>, path: &MemberPath) -> Self {
        let mut filters = Self::default();
        for rule in rules {
            rule.key.note_filters(path, &mut filters);
        }
        filters
    }
}

/// A line that stands for the rules of another set.
pub struct Include<H: Host> {
    pub rule_set: String,
    pub(super) when: Option<Condition<H>>,
    pub(super) mode: Mode,
    pub(super) reads: Reads,
}

impl<H: Host> Rule<H> {
    /// Puts the rule under an include, whose mode can only make it deny less.
    pub fn bring_in(&mut self, include: Include<H>) {
        if self.mode == Mode::Enforce || include.mode == Mode::Off {
            self.mode = include.mode;
        }
        self.sources.push(Inclusion {
            rule_set: include.rule_set,
            conditions: 0,
            is_enforced: true,
        });
        for source in &mut self.sources {
            source.conditions += usize::from(include.when.is_some());
            source.is_enforced &= include.mode == Mode::Enforce;
        }
        self.when.splice(..0, include.when);
        self.reads.extend(&include.reads);
    }

    /// The included rule sets that it comes from, innermost first.
    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(|source| source.rule_set.as_str())
    }

    pub(crate) fn comes_from(&self, rule_set: &str) -> bool {
        self.sources().any(|source| source == rule_set)
    }

    /// Whether it comes from `inner` by way of `outer`.
    pub(crate) fn comes_through(&self, inner: &str, outer: &str) -> bool {
        self.sources().skip_while(|&source| source != inner).any(|source| source == outer)
    }

    /// Whether it comes from a rule set by includes that are all enforced on a call.
    pub(crate) fn is_enforced_from(&self, rule_set: &str, context: &impl Context<H>) -> bool {
        self.sources.iter().any(|source| {
            source.rule_set == rule_set
                && source.is_enforced
                && self.when[..source.conditions]
                    .iter()
                    .all(|when| when.holds(context) != Ok(false))
        })
    }

    pub fn key_paths(&self) -> impl Iterator<Item = &MemberPath> {
        self.key.paths()
    }

    /// The paths whose values its key puts in lower case.
    pub fn lowered_paths(&self) -> impl Iterator<Item = &MemberPath> {
        self.key.lowered_paths()
    }

    /// The paths that its key and its conditions read.
    pub(crate) fn paths(&self) -> impl Iterator<Item = &MemberPath> {
        self.key.paths().chain(self.tested_members())
    }

    /// Whether some context could give the rule a counter of usage.
    pub fn can_count(&self) -> bool {
        self.policy
            .values()
            .any(|spec| spec.constant().is_none_or(|it| it.shape != Shape::Unlimited))
    }

    pub fn applies(&self, context: &impl Context<H>) -> Result<bool> {
        Ok(self.mode != Mode::Off && self.unmet_condition(context)?.is_none())
    }

    /// The first `when` that is false.
    pub fn unmet_condition(&self, context: &impl Context<H>) -> Result<Option<&Condition<H>>> {
        for when in &self.when {
            if !self.named(|| when.holds(context))? {
                return Ok(Some(when));
            }
        }
        Ok(None)
    }

    pub fn can_be_skipped(&self) -> bool {
        self.mode == Mode::Off || !self.when.is_empty()
    }

    /// Every `when`: the rule's, and those of its cases.
    pub(super) fn conditions(&self) -> impl Iterator<Item = &Condition<H>> {
        let of_cost = self.cost.iter().flat_map(|cost| cost.cases.conditions());
        self.when.iter().chain(self.policy.conditions()).chain(of_cost)
    }

    /// The members that its conditions read, each once.
    pub fn tested_members(&self) -> BTreeSet<&MemberPath> {
        self.conditions().flat_map(|when| &when.path.members).collect()
    }

    pub(super) fn policy(&self, context: &impl Context<H>) -> Result<(usize, spec::Built<H>)> {
        let chosen = self.policy.choose(context);
        chosen
            .and_then(|(case, spec)| Ok((case, spec.build(Some(context))?)))
            .map_err(|error| error.within("policy"))
    }

    pub fn key(&self, context: &impl Context<H>) -> Result<String> {
        self.named(|| self.key.render(context).map_err(|error| error.within("key")))
    }

    /// Whether the key has placeholders, and the context has something for each.
    pub fn key_is_supplied(&self, context: &impl Context<H>) -> bool {
        let mut paths = self.key.paths().peekable();
        paths.peek().is_some()
            && paths.all(|path| !matches!(context.member(&path.0), Found::Nothing | Found::Null))
    }

    /// The shapes of all counters that a key can have, whichever case it is in. A case that takes
    /// its shape from what the context lacks is left out, unless it is the one that applies.
    pub fn shapes(&self, context: &impl Context<H>) -> Result<Vec<Shape>> {
        let applying = self.policy.choose(context).ok().map(|(case, _)| case);
        let mut shapes = Vec::new();
        for (case, spec) in self.policy.values().enumerate() {
            H::check_for_interrupts();
            match spec.shape(Some(context)) {
                Ok(shape) if shape == Shape::Unlimited || shapes.contains(&shape) => {}
                Ok(shape) => shapes.push(shape),
                Err(error) if applying == Some(case) => {
                    return Err(error.within("policy").in_rule(&self.name));
                }
                Err(_) => {}
            }
        }
        Ok(shapes)
    }

    /// The limit that every key's counter of this shape is under, if no context can change it.
    pub fn fixed_limit(&self, shape: Shape) -> Option<Amount> {
        let mut cases = self.policy.values();
        match (cases.next(), cases.next()) {
            (Some(only), None) => only.fixed_limit(shape),
            _ => None,
        }
    }

    /// Whether some context could give the rule a counter of this shape.
    pub fn can_have(&self, shape: Shape) -> bool {
        shape == Shape::Block || self.policy.values().any(|spec| spec.can_have(shape))
    }

    pub fn when(&self) -> impl Iterator<Item = &str> {
        self.when.iter().map(Condition::text)
    }

    pub fn blocks(&self) -> bool {
        self.block_for.is_some()
    }

    /// `for_request` says that a denial raises an error which ends a whole HTTP request.
    pub fn counts(&self, for_request: bool) -> Counts {
        let attempts = self.blocks() || for_request;
        self.counts.unwrap_or(if attempts { Counts::Attempts } else { Counts::Commits })
    }

    /// Whether nothing that the rule counts can matter ten minutes later.
    pub fn forgets_soon(&self) -> bool {
        let soon = |span: Option<i128>| span.is_some_and(|span| span <= SHORT_MEMORY.into());
        self.policy.values().all(|spec| soon(spec.memory()))
            && self.block_for.as_ref().is_none_or(|span| soon(span.fixed().map(Into::into)))
    }

    pub(super) fn named<T>(&self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        body().map_err(|error| error.in_rule(&self.name))
    }
}
