//! The slots of a concurrency limit.

use super::access::{CounterMut, Fit, Reading};
use super::cells::Cells;
use super::estimates::Reserving;
use super::tally::{Heading, Item, Line};
use crate::amount::Amount;
use crate::error::Result;
use crate::policy::{HeldBy, Policy};
use crate::time::{Instant, NEVER, SECOND};

/// The line of a reservation's slots. Its `limit` is their number, which a renewal to the same
/// instant would otherwise seem to double.
fn reserved(nonce: u64, slots: i128, until: Instant) -> Heading {
    Heading {
        limit: Some(Amount(slots)),
        ..Heading::new(Item::Reserved, nonce.cast_signed(), until, until)
    }
}

impl<C: Cells> CounterMut<'_, C> {
    /// [`Self::judge`] for a tally. A slot may come free at any time, so no wait is above a second.
    pub(super) fn judge_slots(
        &self,
        policy: &Policy,
        now: Instant,
        target: Option<Amount>,
    ) -> (Reading, Fit) {
        let mut lines = self.lines(now);
        // While a renewal is open its reservation has two lines, of which only one will stay.
        let holder = |line: &Line| line.heading.label.subject;
        lines.sort_unstable_by_key(holder);
        let holders = lines.chunk_by(|a, b| holder(a) == holder(b));
        let taken = |line: &Line| line.heading.limit.map_or(line.most, |all| line.most.min(all.0));
        let used = Amount(holders.filter_map(|own| own.iter().map(taken).max()).sum());
        let ends = || lines.iter().map(|line| line.heading.expires_at).filter(|&end| end < NEVER);
        let wait_until =
            target.filter(|&target| used > target).map(|_| ends().fold(now + SECOND, Instant::min));
        let reset_at = ends().max().or(wait_until).unwrap_or(now);
        let reading = Reading { used, remaining: policy.remaining(used), reset_at };
        (reading, Fit { wait_until, slot: None })
    }

    /// The line that a call's slots go on. Without a reservation there may be none.
    pub(crate) fn slot_line(
        &self,
        by: HeldBy,
        slots: i128,
        reserving: Option<Reserving>,
    ) -> Option<Heading> {
        match by {
            HeldBy::Transaction => Some(Heading::new(Item::Held, 0, NEVER, NEVER)),
            HeldBy::Reservation => {
                reserving.map(|it| reserved(it.nonce, slots, NEVER.min(self.counter.at + it.ttl)))
            }
        }
    }

    /// Frees a reservation's slots.
    pub fn release_slots(&mut self, nonce: u64) {
        self.clear_lines(|label| {
            label.item == Item::Reserved && label.subject == nonce.cast_signed()
        });
    }

    fn slots_of(&self, nonce: u64) -> i128 {
        let lines = self.lines(0).into_iter();
        let own = lines.filter(|line| line.heading.label.subject == nonce.cast_signed());
        own.map(|line| line.sure).max().unwrap_or(0)
    }

    /// Does all that can fail of [`Self::renew_slots`]. Returns whether the reservation still has
    /// its slots: once they have expired or been wiped, they may be another's.
    pub fn prepare_slot_renewal(&mut self, reserving: Reserving) -> Result<bool> {
        let slots = self.slots_of(reserving.nonce);
        let line = self.slot_line(HeldBy::Reservation, slots, Some(reserving));
        self.make_room(line.map(|line| (line, slots)).as_slice())?;
        Ok(slots > 0)
    }

    /// Has a reservation's slots last for its new `ttl` from now.
    pub fn renew_slots(&mut self, reserving: Reserving) {
        let slots = self.slots_of(reserving.nonce);
        self.release_slots(reserving.nonce);
        let line = self.slot_line(HeldBy::Reservation, slots, Some(reserving));
        line.inspect(|&line| self.post(line, slots));
    }
}
