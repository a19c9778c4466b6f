//! A key's credits in the course of a replay. Amounts are in millionths.

use std::collections::{BTreeMap, BTreeSet};

use crate::line::Position;
use crate::terms::{CreditKey, CreditTerms};
use crate::time::Instant;

#[derive(Debug, Clone, Copy)]
pub(crate) struct Credit {
    pub grant: CreditTerms,
    pub granted: Position,
    /// It is 0 while another transaction has yet to commit it.
    pub amount: i128,
    pub left: i128,
}

impl Credit {
    pub fn key(&self) -> CreditKey {
        let Position { at: granted_at, number } = self.granted;
        CreditKey { expires_at: self.grant.expires_at, granted_at, number }
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Wallet {
    /// Those that have not expired.
    live: BTreeMap<CreditKey, Credit>,
    /// Those of them that are not used up.
    spendable: BTreeSet<CreditKey>,
    total: i128,
    /// Those that have expired or been revoked.
    ended: Vec<Credit>,
    /// The first grant and the last expiry of all that it has ever had.
    pub span: Option<(Instant, Instant)>,
}

impl Wallet {
    pub fn total(&self) -> i128 {
        self.total
    }

    pub fn live(&self) -> impl DoubleEndedIterator<Item = &Credit> {
        self.live.values()
    }

    pub fn ended(&self) -> &[Credit] {
        &self.ended
    }

    /// A credit that is used up counts too, since a cancellation may bring some of it back.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.live.keys().next().map(|key| key.expires_at)
    }

    pub fn add(&mut self, credit: Credit) {
        self.take(credit.key());
        self.live.insert(credit.key(), credit);
        self.total += credit.left;
        self.widen_span((credit.granted.at, credit.grant.expires_at));
        if credit.left > 0 {
            self.spendable.insert(credit.key());
        }
    }

    pub fn widen_span(&mut self, (from, until): (Instant, Instant)) {
        let (first, last) = self.span.unwrap_or((from, until));
        self.span = Some((first.min(from), last.max(until)));
    }

    /// Whether it may have had credit just before or at an instant.
    pub fn spans(&self, at: Instant) -> bool {
        self.span.is_some_and(|(from, until)| (from..=until).contains(&at))
    }

    fn take(&mut self, key: CreditKey) -> Option<Credit> {
        let credit = self.live.remove(&key)?;
        self.spendable.remove(&key);
        self.total -= credit.left;
        Some(credit)
    }

    /// Makes a credit expire at `now`, unless it has by then.
    pub fn end(&mut self, key: CreditKey, now: Instant) {
        if let Some(credit) = self.take(key) {
            let grant = CreditTerms { expires_at: now.min(key.expires_at), ..credit.grant };
            self.ended.push(Credit { grant, left: 0, ..credit });
        }
    }

    /// Leaves nothing of a credit to spend or to restore, but keeps its expiry.
    pub fn freeze(&mut self, key: CreditKey) {
        if let Some(credit) = self.take(key) {
            self.ended.push(Credit { left: 0, ..credit });
            self.add(Credit { amount: 0, left: 0, ..credit });
        }
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some(&key) = self.live.keys().next()
            && key.expires_at <= now
        {
            self.end(key, now);
        }
    }

    /// Spends up to `amount`, the soonest to expire first, and returns how much.
    pub fn spend(&mut self, amount: i128) -> i128 {
        let mut spent = 0;
        while spent < amount
            && let Some(credit) = self.spendable.first().and_then(|key| self.live.get_mut(key))
        {
            let taken = credit.left.min(amount - spent);
            credit.left -= taken;
            spent += taken;
            if credit.left == 0 {
                self.spendable.pop_first();
            }
        }
        self.total -= spent;
        spent
    }

    /// Undoes spending of which only the amount is known: the last to expire gets it back first.
    pub fn restore(&mut self, mut amount: i128) {
        for (key, credit) in self.live.iter_mut().rev() {
            let restored = amount.min(credit.amount - credit.left);
            if restored > 0 {
                credit.left += restored;
                self.total += restored;
                self.spendable.insert(*key);
                amount -= restored;
            }
        }
    }
}
