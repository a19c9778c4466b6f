//! What a quota's answers must be: a replay of one key's facts, in the order of their times. It is
//! slow, and never forgets anything.

use std::collections::BTreeMap;

use rate_limit_core::time::{DAY, Instant};

pub const PERIOD: Instant = 2 * DAY;

#[derive(Debug, Clone, Copy)]
pub struct Plan {
    pub limit: i128,
    /// What an override has made of the limit, and until when.
    pub scaled: Option<(i128, Instant)>,
}

impl Plan {
    pub fn limit(&self) -> i128 {
        self.scaled.map_or(self.limit, |(limit, _)| limit)
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Charge {
        amount: i128,
        plan: Plan,
    },
    /// Lowers the amount of the charge with this number, where that stands.
    Lower {
        charge: u32,
        by: i128,
    },
    Credit {
        amount: i128,
        expires_at: Instant,
    },
    Revoke {
        credit: u32,
    },
    Reset,
}

#[derive(Debug, Clone, Copy)]
pub struct Fact {
    pub at: Instant,
    /// Later facts have higher ones.
    pub number: u32,
    pub kind: Kind,
}

/// A period's row of the history.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Bill {
    pub used: i128,
    pub credit_used: i128,
    pub overage: i128,
}

#[derive(Clone, Copy)]
struct Credit {
    number: Option<u32>,
    left: i128,
    expires_at: Instant,
}

#[derive(Default)]
pub struct QuotaReplay {
    /// By the start of each period.
    pub bills: BTreeMap<Instant, Bill>,
    /// These two are of the running period, since its latest reset.
    allowance: i128,
    debt: i128,
    credits: Vec<Credit>,
    /// The latest charge's plan, and the start of its period.
    latest: Option<(Plan, Instant)>,
    start: Instant,
    rollover: i64,
}

impl QuotaReplay {
    pub fn new<'a>(facts: impl Iterator<Item = &'a Fact>, now: Instant, rollover: i64) -> Self {
        let mut facts: Vec<_> = facts.copied().collect();
        facts.sort_by_key(|fact| (fact.at, fact.number));
        let mut replay = Self { rollover, ..Self::default() };
        for fact in &facts {
            replay.advance(fact.at);
            match fact.kind {
                Kind::Charge { amount, plan } => {
                    replay.charge(amount - lowered(facts.iter(), fact.number), plan);
                }
                Kind::Credit { amount, expires_at } => {
                    replay.credits.push(Credit {
                        number: Some(fact.number),
                        left: amount,
                        expires_at,
                    });
                }
                Kind::Revoke { credit } => replay.credits.retain(|it| it.number != Some(credit)),
                Kind::Reset => (replay.allowance, replay.debt) = (0, 0),
                Kind::Lower { .. } => {}
            }
            replay.spend_credit();
        }
        replay.advance(now);
        replay.bills.retain(|_, bill| bill.used > 0);
        replay
    }

    pub fn used(&self) -> i128 {
        self.allowance + self.debt
    }

    pub fn credit(&self) -> i128 {
        self.credits.iter().map(|credit| credit.left).sum()
    }

    pub fn left_of(&self, credit: u32) -> Option<i128> {
        self.credits.iter().find(|it| it.number == Some(credit)).map(|credit| credit.left)
    }

    pub fn balance(&self, limit: i128) -> i128 {
        (limit - self.allowance).max(0) + self.credit() - self.debt
    }

    fn charge(&mut self, amount: i128, plan: Plan) {
        self.latest = Some((plan, self.start));
        let covered = (self.debt + amount).min((plan.limit() - self.allowance).max(0));
        self.allowance += covered;
        self.debt += amount - covered;
        let bill = self.bills.entry(self.start).or_default();
        bill.used += amount;
        bill.overage += amount - covered;
    }

    fn advance(&mut self, to: Instant) {
        while self.start + PERIOD <= to {
            let end = self.start + PERIOD;
            if let Some((plan, charged_in)) = self.latest
                && self.rollover > 0
            {
                let has_ended = plan.scaled.is_some_and(|(_, until)| until < end);
                let limit =
                    if charged_in < self.start && has_ended { plan.limit } else { plan.limit() };
                let (left, expires_at) =
                    ((limit - self.allowance).max(0), end + self.rollover * PERIOD);
                self.credits.push(Credit { number: None, left, expires_at });
            }
            (self.start, self.allowance, self.debt) = (end, 0, 0);
        }
        self.credits.retain(|credit| credit.expires_at > to);
    }

    fn spend_credit(&mut self) {
        self.credits.sort_by_key(|credit| credit.expires_at);
        let bill = self.bills.entry(self.start).or_default();
        for credit in &mut self.credits {
            let spent = credit.left.min(self.debt);
            credit.left -= spent;
            self.debt -= spent;
            bill.credit_used += spent;
            bill.overage -= spent;
        }
    }
}

/// By how much these facts lower a charge.
pub fn lowered<'a>(facts: impl Iterator<Item = &'a Fact>, number: u32) -> i128 {
    let by = |fact: &Fact| match fact.kind {
        Kind::Lower { charge, by } if charge == number => by,
        _ => 0,
    };
    facts.map(by).sum()
}
