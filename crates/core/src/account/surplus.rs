//! Replaying what a logical subscriber has charged to a key's sum. Amounts are in millionths.
//!
//! A publisher starts an account from its own sum, so the subscriber notes each of its charges in the
//! account too. Such a line starts no history: only a charge of the account does, as on one server.

use super::books::Books;
use super::facts::Fact;
use crate::line::{Carried, Item, Seen, SurplusTerms};
use crate::terms::BillingPeriod;

impl Books {
    pub(super) fn add_surplus(&mut self, terms: SurplusTerms, fact: &Fact) {
        let SurplusTerms { limit, clearing, .. } = terms;
        let (period, amount) = (terms.period.around(fact.position.at), fact.net());
        if clearing > self.clearing {
            self.free_allowance(clearing);
        }
        let is_in_sum = clearing == self.clearing;
        // The publisher does not know of the line, and so its opening can be past it.
        let is_overtaken = fact.position.at < self.at || !is_in_sum;
        let book = self.period(period);
        if !book.running.is_charged {
            book.totals.limit = limit;
        }
        if is_in_sum {
            book.running.surplus += fact.main.map_or(0, |main| main.most);
        }
        if is_overtaken && book.running.was_reset {
            book.used += amount;
            book.totals.overage += (amount - limit).max(0);
        } else {
            self.charge(period, amount, limit, true);
        }
    }

    /// How much of the allowance a sum that is carried over can bring into use. One with no debt that
    /// lacks the surplus has only seen a part of what the plan covers.
    pub(super) fn within_beside_surplus(&self, carried: Carried) -> Option<i128> {
        let Carried { period, limit, amount, within, surplus, .. } = carried;
        match (within, self.periods.get(&period.key())) {
            (Some(within), Some(book)) if surplus < book.running.surplus && amount <= within => {
                Some(within.max(limit).max(book.totals.limit))
            }
            _ => within,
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
