//! Adding facts to a quota's [account](crate::account), and reading it.

use serde::{Deserialize, Serialize};

use super::access::{CounterMut, Reading};
use super::attempts::Charged;
use super::cells::Cells;
use super::horizon::beyond_horizon;
use super::plain_usage::PlainUsage;
use super::survey::{Situation, Survey, terms_of};
use crate::account::{Fact, Facts, Statement};
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Item, Label, Part, Position, Posting, Section, Seen};
use crate::policy::Policy;
use crate::sequence::Sequence;
use crate::terms::{BillingPeriod, CreditSource, CreditTerms, Standing, Terms, is_instant, is_sum};
use crate::time::Instant;

/// The number in the position of [`Item::Awaited`]. No other fact at that instant has it.
const AWAITED: u64 = 1 << 32;

/// Where in an account a charge is, so that it can be taken back there. Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Booking {
    pub(super) position: Position,
    pub(crate) terms: Terms,
    /// The sum of its segment's charges, up to and with this one. Those that others might yet roll
    /// back are left out, so that a refund of later charges is never put down to this one.
    pub(super) through: i128,
}

impl Booking {
    pub(crate) fn is_sound(&self) -> bool {
        is_instant(self.position.at) && self.terms.is_sound() && is_sum(self.through)
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// Whether the account has anything that makes a difference at `now`.
    pub fn is_open(&self, now: Instant) -> bool {
        self.tally().expires_at().is_some_and(|at| at > self.time(now))
    }

    pub(crate) fn standing(&mut self, situation: &Situation<'_>, now: Instant) -> Standing {
        self.survey(situation, now).standing
    }

    /// The reading of an account, and the credit that is left. `None` if it is not open.
    pub fn read_account(
        &mut self,
        situation: &Situation<'_>,
        policy: &Policy,
        now: Instant,
    ) -> Option<(Reading, Amount)> {
        let standing = self.is_open(now).then(|| self.standing(situation, now))?;
        Some((Reading::of_account(standing, policy, now), Amount(standing.credit)))
    }

    /// The period of the account's latest charge.
    pub fn latest_period(&self) -> Option<BillingPeriod> {
        let lines = self.seen_back_from(Label::fact(self.tally().last_segment, Part::Main));
        let facts = lines.take_while(|line| line.label.section == Section::Facts);
        facts.chain(self.seen(Label::only(Part::Latest))).find_map(|line| match line.item {
            Item::Charges { terms, .. } | Item::Latest(terms) => Some(terms.period),
            _ => None,
        })
    }

    /// All of the account, with what other transactions have charged.
    pub fn statement(&mut self, situation: &Situation<'_>, now: Instant) -> Statement {
        let survey = self.survey(situation, now);
        let mut statement = self.statement_with(survey.added(), self.time(now));
        statement.lines.extend(self.seen_expiring());
        statement
    }

    /// All of the account, without what other transactions hold.
    pub fn sure_statement(&self, now: Instant) -> Statement {
        let lines = self.seen_from(Label::FIRST).filter(|line| line.sure > 0);
        let lines = lines.map(|line| Seen { most: line.sure, ..line }).collect();
        Statement { lines, now: self.time(now) }
    }

    /// Adds what a survey has found lacking. Every change comes after this.
    pub(crate) fn add_lacking(&mut self, survey: &mut Survey) -> Result<()> {
        for posting in &survey.lacking {
            self.post_now(posting)?;
        }
        let is_last =
            |segment: &Fact| survey.lacking.iter().all(|it| it.label.position < segment.position);
        survey.open_segment = survey.open_segment.filter(is_last);
        Ok(())
    }

    /// Does all that can fail of a charge, given the open segment. If its period is over, the
    /// charge is made at that period's end.
    pub(crate) fn prepare_charge(
        &mut self,
        open_segment: Option<Fact>,
        terms: Terms,
        amount: Amount,
        open_until: Instant,
    ) -> Result<(Posting, Booking)> {
        let at = self.counter.at.min(terms.period.end - 1).max(0);
        let last = if at < self.counter.at { self.last_fact_at(at) } else { open_segment };
        let segment = last.filter(|fact| fact.refunded == 0 && terms_of(fact) == Some(terms));
        if segment.is_none() {
            self.move_horizon()?;
        }
        if at < self.counter.at && !self.opening().can_charge(terms.period) {
            return Err(beyond_horizon());
        }
        let position = segment.map_or_else(|| self.new_position(at), |fact| fact.position);
        let before = segment.and_then(|fact| fact.main).map_or(0, |main| main.sure);
        let (label, item) =
            (Label::fact(position, Part::Main), Item::Charges { terms, open_until });
        let posting = Posting { label, item, amount: amount.0 };
        self.make_room(&posting)?;
        Ok((posting, Booking { position, terms, through: before + amount.0 }))
    }

    /// The same for a reservation of nothing. Its line comes before its period's charges, which are
    /// then kept apart as long as it is open.
    pub(crate) fn prepare_empty_charge(
        &mut self,
        terms: Terms,
        open_until: Instant,
    ) -> Result<(Posting, Booking)> {
        let position = Position { at: terms.period.start.max(0), number: AWAITED };
        let (label, item) = (Label::fact(position, Part::Main), Item::Awaited { open_until });
        let posting = Posting { label, item, amount: 1 };
        self.make_room(&posting)?;
        Ok((posting, Booking { position, terms, through: 0 }))
    }

    pub(super) fn last_fact_at(&self, at: Instant) -> Option<Fact> {
        self.facts_back_from(at).next().filter(|fact| fact.position.at == at)
    }

    pub(super) fn facts_back_from(&self, at: Instant) -> impl Iterator<Item = Fact> {
        let lines = self.seen_back_from(Label::last_at(Section::Facts, at));
        Facts::new(lines.take_while(|line| line.label.section == Section::Facts))
    }

    /// A period's charges, and what was carried over into it, newest first.
    pub(super) fn segments_of(&self, period: BillingPeriod) -> impl Iterator<Item = (Fact, Terms)> {
        let facts = self.facts_back_from(period.end - 1);
        let facts = facts.take_while(move |fact| fact.position.at >= period.start);
        let segments = facts.filter_map(|fact| Some((fact, terms_or_carried(&fact)?)));
        segments.filter(move |(_, terms)| terms.period.key() == period.key())
    }

    /// The terms of a period's latest charge.
    pub(crate) fn latest_terms(&self, period: BillingPeriod, usage: &PlainUsage) -> Option<Terms> {
        match self.segments_of(period).find(|(fact, _)| fact.is_sure()) {
            Some((fact, terms)) => Some(usage.complete(&fact).map_or(terms, |it| it.terms())),
            None => self.opening().latest_terms(period),
        }
    }

    /// Keeps a charge's segment apart until `open_until`, so that it can still be taken back there.
    pub fn keep_open(&mut self, booking: &Booking, open_until: Instant) {
        let label = Label::fact(booking.position, Part::Main);
        let item = match self.seen(label).map(|line| line.item) {
            Some(Item::Charges { terms, .. }) => Item::Charges { terms, open_until },
            Some(Item::Awaited { .. }) => Item::Awaited { open_until },
            _ => return,
        };
        self.post(&Posting { label, item, amount: 0 });
    }

    /// [`Self::restate`] for a charge of `cost` in an account.
    pub fn restate_booking(&mut self, number: Sequence, booking: &Booking, cost: Amount) {
        let label = Label::fact(booking.position, Part::Main);
        let Some(Seen { item, .. }) = self.seen(label) else { return };
        let amount = if matches!(item, Item::Awaited { .. }) { 1 } else { cost.0 };
        self.restate_charge(number, Charged::Line(Posting { label, item, amount }));
    }

    /// Has this transaction's [`Self::delta`] include what calls have added on the way to a booking's
    /// segment. An attempt may have left that unsaved, and no call adds it once the segment is there.
    pub fn restate_lead_up(&mut self, booking: &Booking) {
        let (own, period) = (Label::fact(booking.position, Part::Main), booking.terms.period);
        let mut labels = Vec::new();
        for Seen { label, item, .. } in self.seen_back_from(own) {
            match item {
                _ if label.section != Section::Facts => break,
                Item::Charges { terms, .. } if terms.period.end <= period.start => break,
                Item::Idle { .. } | Item::Carried(_) | Item::Reset { .. } => labels.push(label),
                _ => {}
            }
        }
        for label in labels {
            self.restate_line(label);
        }
    }

    fn prepare_fact(&mut self, item: Item, amount: i128, now: Instant) -> Result<Posting> {
        self.advance(&Policy::ACCOUNT, now);
        let label = Label::fact(self.new_position(self.counter.at), Part::Main);
        let posting = Posting { label, item, amount };
        self.make_room(&posting)?;
        Ok(posting)
    }

    /// Does all that can fail of a reset. `None` if it would change nothing.
    pub(crate) fn prepare_reset(&mut self, now: Instant) -> Result<Option<Posting>> {
        let item = Item::Reset { clearing: 0 };
        let last = self.seen_back_from(Label::LAST).next();
        if !self.is_open(now) || last.is_some_and(|line| line.item == item && line.sure > 0) {
            return Ok(None);
        }
        self.prepare_fact(item, 1, now).map(Some)
    }

    /// Whether the account is sure to lack nothing that the situation knows, without a replay.
    pub(crate) fn knows(&self, situation: &Situation<'_>, now: Instant) -> bool {
        self.is_open(now) && self.memo(situation, self.time(now)).is_some()
    }

    /// Has the account of a rule's own key last until `until`.
    pub fn mark_in_use(&mut self, until: Instant, now: Instant) -> Result<()> {
        self.advance(&Policy::ACCOUNT, now);
        let label = Label::first_at(Section::Expiring, until);
        self.post_now(&Posting { label, item: Item::InUse, amount: 1 })
    }

    /// Has this transaction's record say so too, unless another's has. Returns whether one has.
    pub fn confirm_in_use(&mut self, until: Instant, now: Instant) -> Result<bool> {
        let label = Label::new(Section::Expiring, until, 1, Part::Main);
        if self.is_committed(label) {
            return Ok(true);
        }
        self.advance(&Policy::ACCOUNT, now);
        self.post_now(&Posting { label, item: Item::InUse, amount: 1 })?;
        Ok(false)
    }

    pub fn top_up(&mut self, grant: CreditTerms, amount: Amount, now: Instant) -> Result<()> {
        let posting = self.prepare_fact(Item::TopUp(grant), amount.0, now)?;
        self.post(&posting);
        Ok(())
    }

    /// Makes a credit expire now, and returns what was left of it. For credit that version 0.2.0
    /// stored, `expires_at` says which. `None` if the key has no such credit that is still live.
    pub(crate) fn revoke(
        &mut self,
        source: CreditSource,
        expires_at: Instant,
        assumed: &[Posting],
        now: Instant,
    ) -> Result<Option<Amount>> {
        let books = self.statement_with(assumed, self.time(now)).books();
        let is_meant =
            |grant: CreditTerms| grant.source == source && grant.expires_at == expires_at;
        let Some(credit) = books.wallet.live().find(|it| is_meant(it.grant) && it.amount > 0)
        else {
            return Ok(None);
        };
        let posting = self.prepare_fact(Item::Revocation(credit.key()), 1, now)?;
        self.post(&posting);
        Ok(Some(Amount(credit.left)))
    }
}

pub(super) fn terms_or_carried(fact: &Fact) -> Option<Terms> {
    fact.carried().map(|carried| carried.terms()).or_else(|| terms_of(fact))
}
