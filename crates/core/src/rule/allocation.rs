//! Rules that limit what a key has, rather than what it does.

use serde_json::{Value, json};

use super::compiled::Rule;
use super::options::{Counts, Mode, Storage};
use super::predicate::{Known, Remainder};
use super::spec::Spec;
use crate::amount::Amount;
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::member_path::MemberPath;

impl<H: Host> Rule<H> {
    pub fn is_allocation(&self) -> bool {
        self.policy.values().next().is_some_and(Spec::is_allocation)
    }

    /// Refuses whatever would let an allocation's usage differ from its rows.
    pub(super) fn check_allocation(&self) -> Result<()> {
        if !self.policy.values().any(Spec::is_allocation) {
            return Ok(());
        }
        if !self.policy.values().all(Spec::is_allocation) {
            return Err(Error::invalid("policy: if one case is an allocation, all must be")
                .hint("For a plan with no limit, give its allocation \"limit\": \"unlimited\"."));
        }
        if self.counts == Some(Counts::Attempts) {
            return Err(Error::invalid("counts: an allocation always counts commits"));
        }
        if self.storage.is_some_and(|storage| storage != Storage::Logged) {
            return Err(Error::invalid("storage: an allocation is always logged"));
        }
        if self.blocks() {
            return Err(Error::invalid("block_for: an allocation blocks no key"));
        }
        Ok(())
    }

    /// For the functions that would charge, refund or block the rule.
    pub fn refuse_allocation(&self) -> Result<()> {
        if !self.is_allocation() {
            return Ok(());
        }
        Err(Error::invalid("an allocation changes only with the rows of its table")
            .in_rule(&self.name)
            .hint("Have rl_track follow the table, and ask with rl_peek or rl_usage."))
    }

    /// The key of which a row holds something, and how much. The policy has no say in it.
    pub fn holding(&self, row: &impl Context<H>) -> Result<Option<(String, Amount)>> {
        if !self.applies(row)? {
            return Ok(None);
        }
        let key = self.key(row)?;
        let cost = self.named(|| self.cost.as_ref().map_or(Ok(Amount::ONE), |own| own.of(row)))?;
        Ok((cost > Amount::ZERO).then_some((key, cost)))
    }

    /// All that [`Self::holding`] reads.
    pub fn holding_paths(&self) -> impl Iterator<Item = MemberPath> {
        let of_when = self.when.iter().flat_map(|when| &when.path.members);
        let of_cost = self.cost.iter().flat_map(|cost| cost.reads.members());
        self.key.paths().chain(of_when).cloned().chain(of_cost)
    }

    /// All that [`Self::holding`] depends on.
    pub fn holding_definition(&self) -> Value {
        let cost = self.cost.as_ref().map(|cost| &cost.source);
        json!([self.key.definition(), cost, Vec::from_iter(self.when()), self.mode == Mode::Off])
    }

    /// What the conditions in [`Self::holding`] still test once some members are known.
    /// `None` if the rule then applies to nothing.
    pub fn tested_given(&self, known: Known<'_>) -> Option<Vec<&MemberPath>> {
        let mut tested = Vec::new();
        for when in &self.when {
            match when.given(known) {
                Remainder::Decided(false) => return None,
                Remainder::Decided(true) => {}
                Remainder::Tests(paths) => tested.extend(paths),
            }
        }
        for when in self.cost.iter().flat_map(|cost| cost.cases.conditions()) {
            match when.given(known) {
                Remainder::Decided(false) => {}
                Remainder::Decided(true) => break,
                Remainder::Tests(paths) => tested.extend(paths),
            }
        }
        Some(tested)
    }

    /// Whether every row holds the same under both rules.
    pub fn holds_alike(&self, other: &Self) -> bool {
        self.holding_definition() == other.holding_definition()
    }
}
