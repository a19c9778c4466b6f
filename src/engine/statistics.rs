//! Counting the calls of a rule set, at a cost that does not grow with the rules that they skip.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::Result;
use rate_limit_core::host::{Absence, Context, Found};
use rate_limit_core::member_path::MemberPath;
use rate_limit_core::overrides::Overrides;

use super::member::Member;
use crate::flush;
use crate::ledger::stats::{self, Outcome, Stats, StatsKey};
use crate::pg::Postgres;
use crate::shmem::Pin;
use crate::store::SetName;

pub struct Statistics {
    calls: Pin<Stats>,
    /// For the rules that can be skipped, if there are any.
    group: Option<Pin<Stats>>,
    /// What conditions read and this backend has yet to see, with the positions of their rules.
    unseen: RefCell<BTreeMap<MemberPath, Vec<usize>>>,
}

impl Statistics {
    /// Finds or makes the statistics of a rule set and its rules. It can fail, so it comes before a
    /// decision.
    pub fn new(set: SetName<'_>, members: &[Member]) -> Result<Self> {
        let database = flush::database()?;
        database.activity.is_in_use.store(true, SeqCst);
        let pin = |key| flush::retrying(Some(&database), || stats::pin(database.key, &key));
        let mut unseen: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (position, member) in members.iter().enumerate() {
            _ = member.stats.set(pin(StatsKey::Rule(member.stored_name()))?);
            for path in member.rule.tested_members() {
                unseen.entry(path.clone()).or_default().push(position);
            }
        }
        let skippable = members.iter().filter(|member| member.rule.can_be_skipped());
        let group: Vec<_> = skippable.map(Member::stored_name).collect();
        Ok(Self {
            calls: pin(StatsKey::RuleSet(set))?,
            group: (!group.is_empty()).then(|| pin(StatsKey::Group(group))).transpose()?,
            unseen: unseen.into(),
        })
    }

    pub fn count(&self, outcome: Outcome) {
        self.calls.fixed().count(outcome);
    }

    /// Counts a call as skipped by every rule but these.
    pub fn count_skipped<'a>(&self, except: impl Iterator<Item = &'a Member>) {
        if let Some(group) = &self.group {
            let taken = except.filter(|member| member.rule.can_be_skipped());
            taken.for_each(|member| member.count(Outcome::Taken));
            group.fixed().count(Outcome::Offered);
        }
    }

    /// Counts a call as skipped by each rule that is in no group, if the call is exempt from it.
    pub fn count_exempt(&self, members: &[Member], overrides: &Overrides) {
        for member in members {
            if !member.rule.can_be_skipped() && overrides.exemption(&member.rule).is_some() {
                member.count(Outcome::Offered);
            }
        }
    }

    pub fn note_supplied(&self, members: &[Member], context: &impl Context<Postgres>) {
        // Reading a trigger's row can run a cast, and that can call this rule set.
        let Ok(mut unseen) = self.unseen.try_borrow_mut() else { return };
        unseen.retain(|path, positions| {
            let is_supplied = context.member(&path.0) != Found::Nothing
                || (path.0.len() > 1 && context.absence(&path.0) == Absence::InArray);
            if is_supplied {
                let stats = positions.iter().filter_map(|&position| members[position].stats.get());
                stats.for_each(|stats| stats.fixed().note_supplied(path));
            }
            !is_supplied
        });
    }
}
