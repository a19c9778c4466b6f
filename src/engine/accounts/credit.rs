//! Top-ups: giving them, listing them and taking them back.
//!
//! A top-up's id is kept as a closed reservation, with its note. So a second delivery waits for the
//! first, as on any unique key, and goes ahead if that rolls back.

use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::account::CreditRow;
use rate_limit_core::host::Context;
use rate_limit_core::overrides::Overrides;
use rate_limit_core::quota::{Account, KeyQuotas, Quota};
use rate_limit_core::reservation::{Charge, Payment, Reservation};
use rate_limit_core::rule::Counts;
use rate_limit_core::terms::{CreditSource, CreditTerms};
use rate_limit_core::time::{Instant, NEVER, Span};
use rate_limit_core::{Amount, Counters, Error, ErrorKind, Id, Policy, Result, Shape, encoding};

use crate::engine::account_lookup::AccountReport;
use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, LockedCounters, PinnedCounters};
use crate::engine::member::{ANY_KEY, Member};
use crate::engine::scan;
use crate::flush;
use crate::pg::{Postgres, session};
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow};

/// What the id of a credit from version 0.2.0 starts with. Its expiry follows.
const FORMER_ID: &str = "0.2.0:";

/// The arguments of `rl_credit`.
pub struct TopUp<'a> {
    pub amount: Amount,
    /// Another with the same one adds nothing.
    pub id: Option<&'a str>,
    pub expires_at: Instant,
    pub note: Option<&'a str>,
}

/// The credit of the key that a context gives. The context may be partial.
pub struct Credits<'a, C> {
    member: &'a Member,
    pub key: String,
    context: &'a C,
    clock: Clock,
}

impl<'a, C: Context<Postgres>> Credits<'a, C> {
    pub fn of(member: &'a Member, context: &'a C) -> Result<Self> {
        if !member.rule.can_have(Shape::Account) {
            return Err(Error::invalid("only a quota takes credit").in_rule(&member.rule.name));
        }
        Ok(Self { member, key: member.rule.key(context)?, context, clock: Clock::current()? })
    }

    /// Returns whether the credit is new.
    pub fn top_up(&self, top_up: &TopUp<'_>) -> Result<bool> {
        let id = top_up.id.map_or_else(
            || format!("{:032x}", u128::from_be_bytes(session::random())),
            str::to_owned,
        );
        if id.starts_with(FORMER_ID) {
            return Err(Error::invalid(format!("id: cannot start with \"{FORMER_ID}\"")));
        }
        let row_id = self.row_id(&id);
        reservations::with(&Schema::current()?, row_id, |earlier, slot| {
            if let Some(earlier) = earlier {
                let amounts = earlier.reservation.charges.iter().map(|charge| charge.cost);
                return match amounts.into_iter().find(|&amount| amount != top_up.amount) {
                    Some(amount) => Err(Error::invalid(format!("id: was credited with {amount}"))),
                    None => Ok(false),
                };
            }
            if top_up.expires_at <= self.clock.now() {
                return Err(Error::invalid("expires_at: must be in the future"));
            }
            let (source, expires_at) = (CreditSource::TopUp(row_id.0), top_up.expires_at);
            let grant = CreditTerms { source, expires_at, keep: self.keep()? };
            self.change(|wallet, locked, now| wallet.top_up(locked, grant, top_up.amount, now))?;
            let payment = Payment { id: id.clone(), note: top_up.note.map(str::to_owned) };
            slot.put(&self.row(payment, top_up.amount, expires_at));
            Ok(true)
        })
    }

    /// Makes a credit expire now, and returns what was left of it.
    pub fn revoke(&self, id: &str) -> Result<Amount> {
        let unknown = || {
            ErrorKind::NotFound
                .error(format!("id: the key has no credit \"{id}\""))
                .hint("rl_credits shows the ids. Credit from version 0.2.0 has new ones.")
        };
        let row_id = self.row_id(id);
        reservations::with(&Schema::current()?, row_id, |row, slot| {
            let (source, expires_at) = match (former_expiry(id), &row) {
                (Some(expires_at), _) => (CreditSource::Format2, expires_at),
                (None, Some(ReservationRow { reservation, .. }))
                    if reservation.payment.is_some() =>
                {
                    let charge = reservation.charges.first().ok_or_else(encoding::corrupt)?;
                    (CreditSource::TopUp(row_id.0), charge.until)
                }
                _ => return Err(unknown()),
            };
            let left =
                self.change(|wallet, locked, now| wallet.revoke(locked, source, expires_at, now))?;
            if left.is_none() && row.is_none() {
                return Err(unknown());
            }
            // Writing the row has another revocation wait for this one.
            let payment = Payment { id: id.to_owned(), note: None };
            slot.put(&row.unwrap_or_else(|| self.row(payment, Amount::ZERO, expires_at)));
            Ok(left.unwrap_or_default())
        })
    }

    /// Each credit, with its id and note unless it has rolled over.
    pub fn list(&self, overrides: &Overrides) -> Result<Vec<(CreditRow, Option<Payment>)>> {
        let shapes = self.shapes()?;
        let given = self.member.rule.stated_policy(self.context).map(|policy| policy.shape);
        let shape = given.filter(|shape| shape.is_quota()).or(shapes.first().copied());
        let policy = Policy::new(shape.unwrap_or(Shape::Unlimited), None, None);
        let now = self.clock.now();
        let Some(mut report) =
            AccountReport::new(self.member, &self.key, policy, self.context, now)?
        else {
            return Ok(Vec::new());
        };
        report.note_overrides(overrides);
        let (schema, mut credits) = (Schema::current()?, Vec::new());
        for credit in report.credits()? {
            session::check_for_interrupts();
            let payment = match credit.source {
                CreditSource::TopUp(row_id) => {
                    reservations::get(&schema, Id(row_id))?.and_then(|row| row.reservation.payment)
                }
                CreditSource::Format2 => {
                    Some(Payment { id: former_id(credit.granted_until), note: None })
                }
                CreditSource::Rollover => None,
            };
            credits.push((credit, payment));
        }
        Ok(credits)
    }

    /// The shapes of the key's counters of usage that its account may have yet to learn of.
    fn shapes(&self) -> Result<Vec<Shape>> {
        let (member, database) = (self.member, flush::database()?);
        let mut shapes = match member.rule.known_shapes(self.context) {
            Some(shapes) => shapes,
            None => match member.latest_period(&self.key)? {
                Some(latest) => vec![Shape::Quota { period: latest.cycle }],
                None => scan::shapes(&database, member, &self.key)?,
            },
        };
        shapes.retain(|shape| shape.is_quota());
        Ok(shapes)
    }

    /// For how long the rule keeps history.
    fn keep(&self) -> Result<Span> {
        let (now, latest) = (self.clock.now(), self.member.latest_period(&self.key)?);
        let shapes = self.member.rule.known_shapes(self.context).unwrap_or_default();
        let calendars = shapes
            .into_iter()
            .filter_map(|it| self.member.rule.calendar_of(it, self.context, latest));
        let spans = calendars.filter_map(|calendar| Some(calendar.kept_until(now)? - now));
        Ok(spans.chain(latest.map(|latest| latest.kept_until - latest.end)).fold(0, Span::max))
    }

    /// Runs `change` with the key's account and its counters of usage locked.
    fn change<T>(
        &self,
        change: impl Fn(&KeyQuotas<'_>, &mut LockedCounters<'_>, Instant) -> Result<T>,
    ) -> Result<T> {
        let (member, mut pinned) = (self.member, PinnedCounters::new(Intent::Change)?);
        let account = pinned.add(member.account_target(&self.key), Counts::Commits)?;
        let mark = pinned.add(member.account_target(ANY_KEY), Counts::Commits)?;
        let mut counters = Vec::new();
        for shape in self.shapes()? {
            let mut of_shape = Account { handle: Some(account), ..Account::default() };
            member.describe_account(&mut of_shape);
            of_shape.is_required = true;
            (of_shape.periods, _) =
                member.periods_of(&self.key, shape, self.context, self.clock.now())?;
            let usage = pinned.add_to_lower(member.target(&self.key, shape), Counts::Commits)?;
            counters.push((Policy::new(shape, None, None), usage, of_shape));
        }
        let quotas = counters.iter().map(|(policy, usage, account)| Quota {
            policy,
            usage: *usage,
            account,
        });
        let (quotas, database) = (quotas.collect::<Vec<_>>(), pinned.database.clone());
        pinned.with_locked(|locked| {
            let now = self.clock.now();
            if locked.with(mark, |counter| counter.sure_statement(now).credits().is_empty()) {
                // Under the locks, so that no call charges the key's usage and not its account.
                database.announcements.fetch_add(1, SeqCst);
                // Others may charge the account before this commits, and even if it does not.
                locked.with_final(mark, |counter| counter.mark_in_use(NEVER, now))?;
                let grant =
                    CreditTerms { source: CreditSource::TopUp([0; _]), expires_at: NEVER, keep: 0 };
                locked.with(mark, |counter| counter.top_up(grant, Amount(1), now))?;
            }
            change(&KeyQuotas { account, quotas: &quotas }, locked, now)
        })
    }

    fn row_id(&self, id: &str) -> Id {
        let identity = self.member.account_target(&self.key).identity;
        Id::of(&encoding::encode(&(identity, id), Vec::new()))
    }

    fn row(&self, payment: Payment, amount: Amount, expires_at: Instant) -> ReservationRow {
        let identity = self.member.account_target(&self.key).identity;
        let charge = Charge::of_top_up(identity, amount, expires_at);
        let reservation = Reservation::for_top_up(session::random(), charge, payment);
        ReservationRow::new(self.member.identity.set(), reservation)
    }
}

fn former_id(expires_at: Instant) -> String {
    if expires_at == NEVER {
        format!("{FORMER_ID}never")
    } else {
        format!("{FORMER_ID}{expires_at}")
    }
}

fn former_expiry(id: &str) -> Option<Instant> {
    match id.strip_prefix(FORMER_ID)? {
        "never" => Some(NEVER),
        micros => micros.parse().ok().filter(|at| (0..NEVER).contains(at)),
    }
}
