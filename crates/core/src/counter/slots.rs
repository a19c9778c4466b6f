//! The slots of a concurrency limit. Each reservation has a line, which expires with it.

use super::access::{CounterMut, Fit, Reading};
use super::cells::Cells;
use super::estimates::Reserving;
use super::held_lines::LineChange;
use super::lines::Lines;
use super::tally::slots_on;
use crate::amount::Amount;
use crate::error::Result;
use crate::line::{Item, Label, Line, Part, Posting, Section, Seen};
use crate::policy::{HeldBy, Policy};
use crate::time::{Instant, NEVER, SECOND};

/// How many freed lines a call looks past only to report when slots come free.
const MOST_SKIPPED: usize = 32;

/// How a reservation finds its slots.
#[derive(Debug, Clone, Copy)]
pub struct Lease {
    pub nonce: u64,
    /// When they expire. A reservation from version 0.2.0 does not know, and has `NEVER`.
    pub until: Instant,
}

impl Lease {
    fn label(self) -> Label {
        Label::new(Section::Expiring, self.until, self.nonce, Part::Main)
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// [`Self::judge`] for a tally. A slot may come free at any time, so no wait is above a second.
    pub(super) fn judge_slots(
        &mut self,
        policy: &Policy,
        now: Instant,
        target: Option<Amount>,
    ) -> (Reading, Fit) {
        let (at, lines) = (self.time(now), self.cells.lines());
        let freed = self.hold.lines.as_mut().map_or(0, |held| held.freed_at(at));
        let used = Amount((self.tally().slots_at(lines, at) - freed).max(0));
        let is_live = |line: &Line| (at + 1..NEVER).contains(&line.label.position.at);
        let soonest = || {
            let first = Label::first_at(Section::Expiring, at + 1);
            self.first_taken(lines.lines_from(first).take_while(is_live))
        };
        let wait_until = target
            .filter(|&target| used > target)
            .map(|_| soonest().map_or(now + SECOND, |soonest| soonest.min(now + SECOND)));
        let last = Label::last_at(Section::Expiring, NEVER - 1);
        let latest = self.first_taken(lines.lines_back_from(last).take_while(is_live));
        let reset_at = match latest {
            Some(latest) if used > Amount::ZERO => latest,
            _ => wait_until.unwrap_or(now),
        };
        let reading = Reading { used, remaining: policy.remaining(used), reset_at };
        (reading, Fit { wait_until, slot: None })
    }

    /// When the first of these lines expires that is not free for this transaction.
    fn first_taken(&self, lines: impl Iterator<Item = Line>) -> Option<Instant> {
        let is_taken = |line: &Line| line.kept + line.held > self.own_change(line.label).taken;
        let mut lines = lines.enumerate();
        let (_, line) = lines.find(|(skipped, line)| is_taken(line) || *skipped == MOST_SKIPPED)?;
        Some(line.label.position.at)
    }

    /// The line that a call's slots go on. Without a reservation there may be none.
    pub(crate) fn slot_posting(
        &self,
        held_by: HeldBy,
        slots: Amount,
        reserving: Option<Reserving>,
    ) -> Option<Posting> {
        let (lease, item) = match held_by {
            HeldBy::Transaction => (Lease { nonce: 0, until: NEVER }, Item::TransactionSlots),
            HeldBy::Reservation => (self.lease(reserving?), Item::Slots),
        };
        Some(Posting { label: lease.label(), item, amount: slots.0 })
    }

    fn lease(&self, Reserving { ttl, nonce }: Reserving) -> Lease {
        Lease { nonce, until: (NEVER - 1).min(self.counter.at + ttl) }
    }

    /// A reservation's line, unless its slots have expired or been wiped.
    fn slots_of(&self, lease: Lease) -> Option<Seen> {
        let is_live = |line: &Seen| line.sure > 0 && !line.label.has_expired(self.counter.at);
        if lease.until < NEVER {
            return self.seen(lease.label()).filter(is_live);
        }
        self.seen_from(Label::FIRST)
            .filter(is_live)
            .find(|it| it.label.position.number == lease.nonce)
    }

    /// Frees a reservation's slots.
    pub fn release_slots(&mut self, lease: Lease) {
        if let Some(line) = self.slots_of(lease) {
            let change = LineChange { taken: line.sure, ..LineChange::default() };
            self.change_line(line.label, Item::Slots, change);
        }
    }

    /// Does all that can fail of [`Self::renew_slots`]. Returns whether the reservation still has
    /// its slots: once they have expired or been wiped, they may be another's.
    pub fn prepare_slot_renewal(&mut self, lease: Lease, reserving: Reserving) -> Result<bool> {
        let Some(line) = self.slots_of(lease) else { return Ok(false) };
        let label = self.lease(reserving).label();
        self.make_room(&Posting { label, item: Item::Slots, amount: line.sure })?;
        Ok(true)
    }

    /// Has a reservation's slots last for its new `ttl` from now. Until that has committed, they
    /// are on two lines, and count for others on the one that lasts longer.
    pub fn renew_slots(&mut self, lease: Lease, reserving: Reserving) -> Lease {
        let renewed = self.lease(reserving);
        let Some(old) = self.slots_of(lease).filter(|old| old.label != renewed.label()) else {
            return lease;
        };
        let (slots, none) = (old.sure, LineChange::default());
        let counted = self.counted_line(old.label);
        self.change_line(old.label, Item::Slots, LineChange { taken: slots, ..none });
        self.change_line(renewed.label(), Item::Slots, LineChange { added: slots, ..none });
        let sooner = counted.min(renewed.label());
        self.change_line(sooner, Item::Slots, LineChange { doubled: slots, ..none });
        renewed
    }

    /// The line on which a reservation's slots count for others. It is another than their own
    /// only after this transaction has shortened the reservation.
    fn counted_line(&self, own: Label) -> Label {
        let counts = |label: &Label| {
            label.position.number == own.position.number
                && self.cells.lines().line(*label).is_some_and(|line| slots_on(&line) > 0)
        };
        let held = self.hold.lines.iter().flat_map(|held| held.lines.range(own..));
        [own].into_iter().chain(held.map(|(&label, _)| label)).find(counts).unwrap_or(own)
    }
}
