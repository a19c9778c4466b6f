//! Replaying what a logical subscriber has charged to a key's sum. Amounts are in millionths.
//!
//! A publisher starts an account from its own sum, so the subscriber notes each of its charges in the
//! account too. Such a line does not start the account: it waits for a charge or a top-up.

use super::books::Books;
use super::facts::Fact;
use crate::line::{Carried, Item, Seen, SurplusTerms};
use crate::terms::{BillingPeriod, PeriodKey, Terms};
use crate::time::{NEVER, Span};

impl Books {
    /// The publisher does not know of the line, so its opening can be past it. Then it counts as of
    /// the opening, or of its period's end.
    pub(super) fn add_surplus(&mut self, terms: SurplusTerms, fact: &Fact) {
        let SurplusTerms { limit, clearing, .. } = terms;
        let period = terms.period.around(fact.position.at);
        if clearing > self.clearing {
            self.free_allowance(clearing);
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

    /// Comes after a top-up, which may be what has started the account.
    pub(super) fn list_running(&mut self) {
        let with_surplus = self.running().filter(|book| book.running.surplus > 0);
        for key in Vec::from_iter(with_surplus.map(|book| book.running.period.key())) {
            self.list(key);
        }
    }

    /// Has the history keep a period that only the subscriber has charged.
    fn list(&mut self, key: PeriodKey) {
        let Some(keep) = self.keep_before(key).filter(|&keep| keep > 0) else { return };
        let mut earlier_ends = self.periods.range(..key).rev().map(|(&earlier, _)| earlier);
        let previous = earlier_ends.find(|&earlier| key.follows(earlier));
        let Some(book) = self.periods.get_mut(&key) else { return };
        let period = &mut book.running.period;
        if !book.running.is_charged && period.kept_until == 0 {
            period.kept_until = NEVER.min(period.end + keep);
            period.start = previous.map_or(period.start, |previous| previous.end);
        }
    }

    /// The rule's `keep` as the account knew it by a period's end. `None` if it had not started.
    fn keep_before(&self, key: PeriodKey) -> Option<Span> {
        let mut earlier = self.periods.range(..key).rev().map(|(_, book)| book.running);
        let of_charge = earlier.find(|it| it.is_charged).map(|it| it.period);
        let credits = self.wallet.live().chain(self.wallet.ended());
        let of_credits = credits.filter(|it| it.granted.at < key.end).map(|it| it.grant.keep);
        of_credits.chain(of_charge.map(|period| period.kept_until - period.end)).max()
    }

    /// Comes before a segment. If that is a late event from before the account's start, the period's
    /// sum has expired. The surplus goes as the rest of it has, since it knows of no refund.
    pub(super) fn drop_expired_surplus(&mut self, period: BillingPeriod) {
        let is_first_and_late = self.latest.is_none() && self.at == period.end - 1;
        if is_first_and_late && self.keep_before(period.key()).is_none() {
            self.periods.retain(|&key, book| key != period.key() || book.running.is_charged);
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
