//! A reservation: what was charged on an estimate, and what settling it comes to.
//!
//! These types are stored by position: see [`crate::encoding`].

use serde::{Deserialize, Serialize};

use crate::amount::Amount;
use crate::counter::{Booking, GRACE, Receipt};
use crate::encoding::{Versioned, decode, unknown_version};
use crate::error::{Error, Result};
use crate::host::{Context, Host};
use crate::identity::{Id, Identity};
use crate::policy::{Policy, Shape};
use crate::reads::Reads;
use crate::rule::{Cost, Storage};
use crate::terms::BillingPeriod;
use crate::time::{Instant, NEVER};

/// What a caller holds. The id finds the row and can be derived, so the secret is what counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Token {
    pub id: Id,
    pub secret: [u8; 16],
}

impl Token {
    pub fn parse(text: &str) -> Option<Self> {
        let mut halves = [[0; 16]; 2];
        hex::decode_to_slice(text.trim(), halves.as_flattened_mut()).ok()?;
        Some(Self { id: Id(halves[0]), secret: halves[1] })
    }

    pub fn to_text(self) -> String {
        hex::encode([self.id.0, self.secret].as_flattened())
    }

    /// Where its row is once a later reservation has taken its id.
    pub fn id_once_replaced(&self) -> Id {
        Id::of([self.id.0, self.secret].as_flattened())
    }

    /// Compares digests, so that the time taken says nothing of the secret.
    pub fn opens(&self, reservation: &Reservation) -> bool {
        Id::of(&self.secret) == Id::of(&reservation.secret)
    }
}

/// One rule's part. It has all that settling needs, so an edit of the rule does not change it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Charge {
    pub rule_set: String,
    pub generation: i64,
    pub rule: String,
    pub key: String,
    pub first_storage: Storage,
    pub storage: Storage,
    pub policy: Policy,
    pub shadow: bool,
    pub cost: Amount,
    /// Until when the charge counts.
    pub until: Instant,
    /// The rule's own `cost` field, as JSON.
    pub pricing: Option<String>,
}

impl Charge {
    /// What is kept of a top-up with its id.
    pub fn of_top_up(account: Identity<'_>, amount: Amount, expires_at: Instant) -> Self {
        Self {
            rule_set: account.rule_set.to_owned(),
            generation: account.generation,
            rule: account.rule.to_owned(),
            key: account.key.to_owned(),
            first_storage: Storage::Logged,
            storage: Storage::Logged,
            policy: Policy::ACCOUNT,
            shadow: false,
            cost: amount,
            until: expires_at,
            pricing: None,
        }
    }

    pub fn identity(&self) -> Identity<'_> {
        let Self { rule_set, rule, key, .. } = self;
        let (generation, shape, first_storage) =
            (self.generation, self.policy.shape, self.first_storage);
        Identity { rule_set, generation, rule, key, shape, first_storage }
    }
}

/// What the caller has said of a top-up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Payment {
    pub id: String,
    pub note: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Reservation {
    pub secret: [u8; 16],
    pub expires_at: Instant,
    /// It has been settled or cancelled.
    pub closed: bool,
    /// A digest of the call's cost and of each rule's, to tell a retry from another call.
    pub request: [u8; 16],
    /// The decision that a retry gets, as JSON; none if there can be no retry.
    pub answer: Option<String>,
    /// Some rule of the set takes the call's cost.
    pub reads_cost: bool,
    /// What the costs of the set's rules read of a context.
    pub reads: Reads,
    /// Only that much of the context, as JSON, since the rest may be secret.
    pub context: String,
    pub charges: Vec<Charge>,
    /// One for each charge. Version 1 has none.
    pub receipts: Vec<Option<Receipt>>,
    /// One for each charge too: until when the history keeps the charge's period.
    pub kept_until: Vec<Option<Instant>>,
    /// Likewise, where in its account the charge is. From here on, all is new in version 3.
    pub bookings: Vec<Option<Booking>>,
    /// It was closed before its `ttl` ended, and not cancelled.
    pub is_settled: bool,
    /// Set if this keeps the id of a top-up.
    pub payment: Option<Payment>,
    /// Set if a logical subscriber has made it.
    pub subscriber: Option<Subscriber>,
}

/// Tells a subscription from those of other servers, whose OIDs may be the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subscriber {
    pub system: u64,
    pub subscription: u32,
}

impl Versioned for Reservation {
    const VERSION: u8 = 3;

    fn read_other(version: u8, bytes: &[u8]) -> Result<Self> {
        // An earlier version ends sooner, and a zero stands for each field that it lacks.
        let lacking = match version {
            1 => 6,
            2 => 4,
            _ => return Err(unknown_version(version)),
        };
        let mut reservation: Self = decode(&[bytes, &vec![0; lacking]].concat())?;
        let has_cost = reservation.charges.iter().any(|charge| charge.cost > Amount::ZERO);
        reservation.is_settled = reservation.closed && has_cost;
        Ok(reservation)
    }

    fn is_sound(&self) -> bool {
        let is_sound = |Charge { policy, cost, until, .. }: &Charge| {
            policy.is_sound() && cost.is_sound() && (0..=NEVER).contains(until)
        };
        (0..=NEVER).contains(&self.expires_at)
            && self.charges.iter().all(is_sound)
            && self.receipts.iter().flatten().all(Receipt::is_sound)
            && self.bookings.iter().flatten().all(Booking::is_sound)
            && self.kept_until.iter().flatten().all(|at| (0..=NEVER).contains(at))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Settled,
    Cancelled,
    Expired,
    Repeat,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Settled => "settled",
            Self::Cancelled => "cancelled",
            Self::Expired => "expired",
            Self::Repeat => "repeat",
        }
    }
}

impl Reservation {
    /// One that only keeps an id taken until `expires_at`.
    pub fn closed(secret: [u8; 16], expires_at: Instant) -> Self {
        Self {
            secret,
            expires_at,
            closed: true,
            request: [0; 16],
            answer: None,
            reads_cost: false,
            reads: Reads::default(),
            context: "{}".to_owned(),
            charges: Vec::new(),
            receipts: Vec::new(),
            kept_until: Vec::new(),
            bookings: Vec::new(),
            is_settled: false,
            payment: None,
            subscriber: None,
        }
    }

    /// One that is never forgotten.
    pub fn for_top_up(secret: [u8; 16], charge: Charge, payment: Payment) -> Self {
        Self { charges: vec![charge], payment: Some(payment), ..Self::closed(secret, NEVER) }
    }

    pub fn receipt(&self, charge: usize) -> Option<Receipt> {
        *self.receipts.get(charge)?
    }

    pub fn booking(&self, charge: usize) -> Option<&Booking> {
        self.bookings.get(charge)?.as_ref()
    }

    /// The period of a quota's charge.
    pub fn period(&self, charge: usize) -> BillingPeriod {
        let Policy { shape, period, .. } = self.charges[charge].policy;
        let cycle = if let Shape::Quota { period } = shape { period } else { None };
        let (start, end) = period.unwrap_or((0, NEVER));
        let kept_until = self.kept_until.get(charge).copied().flatten().unwrap_or(0);
        BillingPeriod { kept_until, ..BillingPeriod::new(cycle, start, end.max(0)) }
    }

    /// Whether a call with the same id is a retry of this one. If not, it is decided afresh.
    pub fn holds_id(&self, now: Instant) -> bool {
        if self.closed {
            self.is_settled && now < self.forgotten_at()
        } else {
            now < self.expires_at
        }
    }

    /// A random number that its counters know it by.
    pub fn nonce(&self) -> u64 {
        u128::from_be_bytes(Id::of(&self.secret).0) as u64
    }

    /// When the row can go.
    pub fn forgotten_at(&self) -> Instant {
        NEVER.min(self.expires_at + GRACE)
    }

    /// The first answer, for a call that has come with the same id.
    pub fn answer_for(&self, retry: &Self) -> Result<&str> {
        match &self.answer {
            None => Err(Error::invalid("id: the reservation has been settled")),
            Some(_) if self.request != retry.request => {
                Err(Error::invalid("id: was reserved with another cost"))
            }
            Some(answer) => Ok(answer),
        }
    }

    /// Refuses what would be ignored, since the caller would take the estimate for settled.
    pub fn check_arguments(&self, members: &[&str], cost: Option<Amount>) -> Result<()> {
        if cost.is_some() && !self.reads_cost {
            return Err(Error::invalid("cost: no rule reads it, as each has a cost of its own")
                .hint("Pass what those costs read in the context."));
        }
        if let Some((read, given)) = self.reads.near_miss(members) {
            return Err(Error::invalid(format!("context: has no {read}, but has {given}")));
        }
        if !members.is_empty() && !members.iter().any(|&name| self.reads.touches(&[name])) {
            return Err(Error::invalid(format!(
                "context: no rule's cost reads \"{}\"",
                members.join("\" or \"")
            )));
        }
        Ok(())
    }

    /// What each charge costs in the end.
    pub fn price<H: Host>(
        &self,
        context: &impl Context<H>,
        cost: Option<Amount>,
    ) -> Result<Vec<Amount>> {
        let price = |charge: &Charge| match &charge.pricing {
            _ if charge.policy.shape.held_by().is_some() => Ok(charge.cost),
            None => Ok(cost.unwrap_or(charge.cost)),
            Some(pricing) => {
                let pricing =
                    serde_json::from_str(pricing).map_err(|why| Error::invalid(why.to_string()))?;
                Cost::<H>::parse(&pricing)?.of(context)
            }
        };
        self.charges
            .iter()
            .map(|charge| match price(charge) {
                // A shadow rule never fails a call. Its estimate stands.
                Err(_) if charge.shadow => Ok(charge.cost),
                price => price.map_err(|error| error.in_rule(&charge.rule)),
            })
            .collect()
    }

    /// Closes an open reservation at the given prices, or cancels it if there are none. Returns
    /// by how much each charge changes.
    pub fn close(&mut self, prices: Option<&[Amount]>, now: Instant) -> (Status, Vec<Amount>) {
        let status = match prices {
            _ if now >= self.expires_at => Status::Expired,
            Some(_) => Status::Settled,
            None => Status::Cancelled,
        };
        let forgotten = now >= self.forgotten_at();
        let changes = self.charges.iter_mut().enumerate().map(|(index, charge)| {
            let price = prices.map_or(Amount::ZERO, |prices| prices[index]);
            let cost = match status {
                _ if forgotten => charge.cost,
                Status::Expired => price.max(charge.cost),
                _ => price,
            };
            Amount(cost.0 - std::mem::replace(&mut charge.cost, cost).0)
        });
        let changes = changes.collect();
        (self.closed, self.is_settled, self.answer) = (true, status == Status::Settled, None);
        (status, changes)
    }
}
