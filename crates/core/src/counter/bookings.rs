//! Adding facts to a quota's [account](crate::account), and reading it.

use serde::{Deserialize, Serialize};

use super::access::{CounterMut, Reading};
use super::attempts::Charged;
use super::carrying::PlainUsage;
use super::cells::Cells;
use super::horizon::beyond_horizon;
use super::survey::{Situation, Survey, terms_of};
use crate::account::{Fact, Facts, FormerUsage, Statement};
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Carried, Item, Label, Part, Position, Posting, Section, Seen};
use crate::policy::Policy;
use crate::sequence::Sequence;
use crate::terms::{BillingPeriod, CreditSource, CreditTerms, Standing, Terms, is_instant, is_sum};
use crate::time::Instant;

/// The number in the position of [`Item::Awaited`]. No other fact at that instant has it.
const AWAITED: u64 = 1 << 32;

/// Where in an account a charge is, so that it can be taken back there. Stored by position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Booking {
    position: Position,
    pub(crate) terms: Terms,
    /// The sum of its segment's charges, up to and with this one. Those that others might yet roll
    /// back are left out, so that a refund of later charges is never put down to this one.
    through: i128,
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
        let expiring = self.seen_from(Label::FIRST);
        statement.lines.extend(expiring.take_while(|line| line.label.section == Section::Expiring));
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

    fn last_fact_at(&self, at: Instant) -> Option<Fact> {
        self.facts_back_from(at).next().filter(|fact| fact.position.at == at)
    }

    fn facts_back_from(&self, at: Instant) -> impl Iterator<Item = Fact> {
        let lines = self.seen_back_from(Label::last_at(Section::Facts, at));
        Facts::new(lines.take_while(|line| line.label.section == Section::Facts))
    }

    /// A period's charges, and what was carried over into it, newest first.
    fn segments_of(&self, period: BillingPeriod) -> impl Iterator<Item = (Fact, Terms)> {
        let facts = self.facts_back_from(period.end - 1);
        let facts = facts.take_while(move |fact| fact.position.at >= period.start);
        let segments = facts.filter_map(|fact| Some((fact, terms_or_carried(&fact)?)));
        segments.filter(move |(_, terms)| terms.period.key() == period.key())
    }

    /// What was carried over into a period, unless that is in the opening.
    fn carried_in(&self, period: BillingPeriod) -> Option<Fact> {
        let (oldest, _) = self.segments_of(period).last()?;
        oldest.carried().map(|_| oldest)
    }

    /// Where a charge from before the account is, given until when it counted. After a change of
    /// anchor or time zone, it may have shared the sum of a period that ends later than its own.
    pub(crate) fn carried_into(&self, own: BillingPeriod, until: Instant) -> BillingPeriod {
        let later = own.ending_at(until);
        let is_there =
            until > own.end && self.carried_in(own).is_none() && self.carried_in(later).is_some();
        if is_there { later } else { own }
    }

    pub(crate) fn refunded_of_carried(&self, period: BillingPeriod) -> i128 {
        self.carried_in(period).map_or(0, |fact| fact.refunded)
    }

    /// Whether the key was reset after the first of a period's charges that the account has.
    pub(crate) fn was_reset_in(&self, period: BillingPeriod) -> bool {
        let Some((first, _)) = self.segments_of(period).last() else { return false };
        let mut later = self.seen_from(Label::fact(first.position, Part::Main));
        later.any(|line| line.sure > 0 && matches!(line.item, Item::Reset { .. }))
    }

    /// The terms of a period's latest charge.
    pub(crate) fn latest_terms(&self, period: BillingPeriod, usage: &PlainUsage) -> Option<Terms> {
        match self.segments_of(period).find(|(fact, _)| fact.is_sure()) {
            Some((fact, terms)) => Some(usage.complete(&fact).map_or(terms, |it| it.terms())),
            None => self.opening().latest_terms(period),
        }
    }

    /// Carries over a period that ended before the account knew of it.
    pub(crate) fn carry_ended(&mut self, terms: Terms, former: Option<FormerUsage>) -> Result<()> {
        let period = terms.period;
        if self.segments_of(period).next().is_some() {
            return Ok(());
        }
        let opening = self.opening();
        if opening.periods.contains_key(&period.key()) {
            return Ok(());
        }
        let (amount, limit) = match former {
            Some(FormerUsage { used, limit }) => {
                ((used - self.former_return(period)).max(0), limit)
            }
            // Credit was spent only once the allowance was gone.
            None if opening.spent_before(period) > 0 => (terms.limit, terms.limit),
            None => return Ok(()),
        };
        let label = Label::fact(self.new_position((period.end - 1).max(0)), Part::Main);
        let (within, is_provisional, open_until) = (None, false, 0);
        let carried = Carried { period, limit, amount, within, is_provisional, open_until };
        let item = Item::Carried(carried);
        self.post_now(&Posting { label, item, amount: 1 })
    }

    /// Does all that can fail of giving back up to `amount` of a charge of `cost`.
    pub(crate) fn prepare_return(
        &mut self,
        booking: &Booking,
        cost: Amount,
        amount: Amount,
    ) -> Result<Option<Posting>> {
        let left = match self.fact(booking.position).and_then(|it| Some((it, it.main?))) {
            Some((segment, main)) => {
                let newer = (main.most - booking.through).max(0);
                let refunded = (segment.refunded - newer).max(0);
                (cost.0 - refunded).min(segment.returnable())
            }
            None if self.horizon() < Some(booking.position) => 0,
            None if self.opening().can_return(booking.terms.period) => cost.0,
            None => return Err(beyond_horizon()),
        };
        let label = Label::fact(booking.position, Part::Returned);
        self.prepare_posting_back(label, booking.terms.period, amount.0.min(left))
    }

    /// The same for a charge that was made before the account knew its period.
    pub(crate) fn prepare_carried_return(
        &mut self,
        period: BillingPeriod,
        amount: Amount,
        usage: &PlainUsage,
    ) -> Result<Option<Posting>> {
        let carried = self.carried_in(period);
        let Some(position) = carried.map(|fact| fact.position).or(self.after_opening(period))
        else {
            return Ok(None);
        };
        let amount = match carried {
            Some(fact) => amount.0.min(self.returnable(&fact, usage)),
            None if self.opening().can_return(period) => amount.0,
            None => return Err(beyond_horizon()),
        };
        self.prepare_posting_back(Label::fact(position, Part::Returned), period, amount)
    }

    /// The same for what a reset or a clearing has left only in the history that version 0.2.0 kept.
    pub(crate) fn prepare_former_return(
        &mut self,
        period: BillingPeriod,
        amount: i128,
    ) -> Result<Option<Posting>> {
        let label = Label::new(
            Section::Expiring,
            period.kept_until,
            period.former_number(),
            Part::Returned,
        );
        self.prepare_posting_back(label, period, amount)
    }

    /// The sum of those. An edit of `keep` gives a period more than one label.
    fn former_return(&self, period: BillingPeriod) -> i128 {
        let lines = self.seen_from(Label::FIRST);
        let lines = lines.take_while(|line| line.label.section == Section::Expiring);
        let is_return = |Seen { label, .. }: &Seen| {
            label.part == Part::Returned && label.position.number == period.former_number()
        };
        lines.filter(is_return).map(|line| line.sure).sum()
    }

    /// Where what comes back of a period goes if its charges are in the opening. A stored row may
    /// still have those as facts, so this has to come after them.
    fn after_opening(&self, period: BillingPeriod) -> Option<Position> {
        let horizon = self.horizon()?;
        let is_such = |fact: &Fact| {
            fact.position > horizon && fact.main.is_none() && fact.period == Some(period.key())
        };
        let last = self.last_fact_at(horizon.at).filter(is_such);
        Some(last.map_or_else(|| self.new_position(horizon.at), |fact| fact.position))
    }

    /// Does all that can fail of a refund, which lowers the newest charges of the running period.
    /// After a change of anchor or time zone, several are running.
    pub(crate) fn prepare_refund(
        &mut self,
        situation: &Situation<'_>,
        amount: Amount,
    ) -> Result<Vec<Posting>> {
        let (current, at) = (situation.period, self.counter.at);
        let is_running = |period: BillingPeriod| {
            period.key() == current.key() || (period.cycle == current.cycle && period.end > at)
        };
        let segments = self.facts_back_from(current.end - 1);
        let segments = segments.filter_map(|fact| Some((fact, terms_or_carried(&fact)?.period)));
        let (mut rest, mut taken) = (amount.0, Vec::new());
        for (fact, period) in segments.filter(|&(_, period)| is_running(period)) {
            let amount = rest.min(self.returnable(&fact, &situation.usage));
            // Only a charge that can still be named has to know whether a refund has taken it.
            let is_closed = open_until(&fact).is_some_and(|until| until <= at);
            let part = if is_closed { Part::Returned } else { Part::Refunded };
            taken.push((Label::fact(fact.position, part), period, amount));
            rest -= amount;
            if rest == 0 {
                break;
            }
        }
        let mut postings = Vec::new();
        for (label, period, amount) in taken {
            postings.extend(self.prepare_posting_back(label, period, amount)?);
        }
        if rest > 0 {
            postings.extend(self.prepare_opening_refund(is_running, rest)?);
        }
        Ok(postings)
    }

    /// The same for the charges that are in the opening, starting with the latest one's period.
    fn prepare_opening_refund(
        &mut self,
        is_running: impl Fn(BillingPeriod) -> bool,
        mut rest: i128,
    ) -> Result<Vec<Posting>> {
        let (opening, mut postings) = (self.opening(), Vec::<Posting>::new());
        let latest = opening.latest.map(|terms| terms.period.key());
        let books = opening.periods.values().rev();
        let mut books = Vec::from_iter(books.filter(|book| is_running(book.running.period)));
        books.sort_by_key(|book| Some(book.running.period.key()) != latest);
        for (number, book) in (1..).zip(&books) {
            let period = book.running.period;
            if !opening.can_refund(period) {
                return Err(beyond_horizon());
            }
            let Some(mut position) = self.after_opening(period) else { break };
            if let Some(last) = postings.last().map(|posting| posting.label.position) {
                position.number = position.number.max(last.number.saturating_add(1));
            }
            let facts = Facts::new(self.seen_from(Label::FIRST_FACT));
            let returns = facts.filter(|it| it.main.is_none() && it.period == Some(period.key()));
            let left = (book.used - returns.map(|fact| fact.sure_back).sum::<i128>()).max(0);
            let amount = if number == books.len() { rest } else { rest.min(left) };
            let label = Label::fact(position, Part::Refunded);
            postings.extend(self.prepare_posting_back(label, period, amount)?);
            rest -= amount;
            if rest == 0 {
                break;
            }
        }
        Ok(postings)
    }

    fn prepare_posting_back(
        &mut self,
        label: Label,
        period: BillingPeriod,
        amount: i128,
    ) -> Result<Option<Posting>> {
        if amount <= 0 {
            return Ok(None);
        }
        let posting = Posting { label, item: Item::Return(period.key()), amount };
        self.make_room(&posting)?;
        Ok(Some(posting))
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

fn open_until(fact: &Fact) -> Option<Instant> {
    match fact.main?.item {
        Item::Charges { open_until, .. } => Some(open_until),
        _ => None,
    }
}

fn terms_or_carried(fact: &Fact) -> Option<Terms> {
    fact.carried().map(|carried| carried.terms()).or_else(|| terms_of(fact))
}
