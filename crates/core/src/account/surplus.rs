//! Replaying what a logical subscriber has charged to a key's sum. Amounts are in millionths.
//!
//! A publisher starts an account from its own sum, so the subscriber notes each of its charges in the
//! account too. Such a line does not start the account: it waits for a charge or a top-up.

use super::books::Books;
use super::facts::Fact;
use crate::line::{Carried, Item, Kept, Seen, SurplusTerms};
use crate::terms::{BillingPeriod, PeriodKey, Terms};
use crate::time::{Instant, NEVER, Span};

impl Books {
    /// The publisher does not know of the line, so its opening can be past it. Then it counts as of
    /// the opening, or of its period's end.
    pub(super) fn add_surplus(&mut self, terms: SurplusTerms, fact: &Fact) {
        let SurplusTerms { limit, clearing, .. } = terms;
        let period = terms.period.around(fact.position.at);
        if clearing > self.clearing {
            self.free_allowance(clearing);
        }
        if fact.is_withdrawn() {
            return;
        }
        let (is_in_sum, is_latest) = (clearing == self.clearing, fact.position.at == self.at);
        let book = self.period(period);
        if is_in_sum {
            book.running.surplus += fact.main.map_or(0, |main| main.most);
        }
        if is_latest || !book.running.is_charged {
            book.totals.limit = limit;
        }
        let is_changed = |it: &&mut Terms| it.period.cycle == period.cycle && { it.limit } != limit;
        if is_latest && let Some(latest) = self.latest.as_mut().filter(is_changed) {
            (latest.limit, latest.plan_limit) = (limit, limit);
        }
        self.charge(period, fact.net(), limit, true);
        self.list(period.key());
    }

    /// Notes the rule's `keep` as of a charge or a top-up.
    pub(super) fn note_keep(&mut self, keep: Span, at: Instant) {
        if let Some(kept) = &mut self.kept {
            kept.keep = keep;
        } else if keep > 0 {
            self.kept = Some(Kept { since: at, keep });
            let with_surplus = self.running().filter(|book| book.running.surplus > 0);
            for key in Vec::from_iter(with_surplus.map(|book| book.running.period.key())) {
                self.list(key);
            }
        }
    }

    /// Has the history keep a period that only the subscriber has charged.
    fn list(&mut self, key: PeriodKey) {
        let Some(kept) = self.kept.filter(|it| it.since < key.end && it.keep > 0) else { return };
        let mut earlier = self.periods.range(..key).rev().map(|(&earlier, _)| earlier);
        let previous = earlier.find(|&earlier| key.follows(earlier));
        let Some(book) = self.periods.get_mut(&key) else { return };
        let period = &mut book.running.period;
        if !book.running.is_charged && period.kept_until == 0 {
            period.kept_until = NEVER.min(period.end + kept.keep);
            period.start = previous.map_or(period.start, |previous| previous.end);
        }
    }

    /// A publisher's sum lacks the surplus, and the order of their charges is not stored. So the one
    /// with the higher limit counts as the later, and covers both.
    pub(super) fn beside_surplus(&self, carried: Carried) -> Carried {
        let Carried { period, limit, within, surplus, .. } = carried;
        match self.periods.get(&period.key()) {
            Some(book) if surplus < book.running.surplus => {
                let limit = limit.max(book.totals.limit);
                Carried { limit, within: within.map(|within| within.max(limit)), ..carried }
            }
            _ => carried,
        }
    }

    /// What this server's sum of a period has as surplus, if its series came after `clearing`.
    pub fn surplus(&self, period: BillingPeriod, clearing: i64) -> i128 {
        let book = self.periods.get(&period.key()).filter(|_| clearing == self.clearing);
        book.map_or(0, |book| book.running.surplus)
    }

    /// Has surplus add to the periods of which only a line of the history is left. Like a late event, it
    /// can no longer take their credit, so this changes nothing but the history.
    pub fn reopen(&mut self, history: impl Iterator<Item = Seen>) {
        for line in history {
            let Item::Totals { period, totals } = line.item else { continue };
            let book = self.period(period);
            let allowance = (line.sure - 1 - totals.credit_used - totals.overage).max(0);
            book.running.allowance += allowance;
            (book.running.is_charged, book.totals.limit) = (true, totals.limit);
        }
    }
}
