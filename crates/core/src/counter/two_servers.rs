//! What a window keeps beside its sums, when both a publisher and its subscriber have changed it.
//!
//! A row or record has the estimates and the cover as its own server knew them. So the latest of each
//! server counts, where a replay would have the very latest replace all others.

use super::attempts::Charged;
use super::cover::Cover;
use super::delta::{Delta, LevelChange};
use super::estimates::Estimates;
use super::state::State;
use crate::time::Instant;

#[derive(Clone, Copy, Default)]
struct Latest {
    estimates: Estimates,
    cover: Option<Cover>,
    has_debt: bool,
    /// When the server's last cell expires. Its cover says nothing of a later period.
    until: Instant,
}

impl Latest {
    /// The cover, and whether it leaves a debt.
    fn cover_at(&self, now: Instant) -> (Cover, bool) {
        let cover =
            self.cover.filter(|cover| self.until > cover.time(now) || cover.listed_until > now);
        cover.map(|cover| (cover, self.has_debt)).unwrap_or_default()
    }
}

/// Each is set once a replay has had anything of that server.
#[derive(Default)]
pub(crate) struct TwoServers {
    own: Option<Latest>,
    publishers: Option<Latest>,
}

impl TwoServers {
    fn of(&mut self, is_replicated: bool) -> &mut Latest {
        if is_replicated { &mut self.publishers } else { &mut self.own }.get_or_insert_default()
    }

    /// A row with a surplus was folded on a subscriber. It may have more of the publisher's charges than
    /// a later record knew of.
    pub fn note_row(&mut self, state: &State, is_replicated: bool, has_surplus: bool) {
        if has_surplus {
            self.publishers.get_or_insert_default();
        }
        let (estimates, cover) = (state.estimates.unwrap_or_default(), state.cover);
        *self.of(is_replicated) =
            Latest { estimates, cover, has_debt: state.has_debt(), until: state.last_expiry() };
    }

    /// `late` is as in a replay, if the row is from the same server.
    pub fn note_record(&mut self, delta: &Delta, is_replicated: bool, late: bool) {
        let (known, estimates) = (self.of(is_replicated), delta.estimates.unwrap_or_default());
        known.until = known.until.max(delta.last_expiry());
        // A surplus is from a row, which may be older than the records before it.
        let is_surplus = delta.surplus().is_some();
        if known.cover.is_none() || !(late || is_surplus) {
            (known.cover, known.has_debt) = (delta.cover, delta.has_debt);
        } else if !is_surplus {
            known.has_debt |= delta.has_debt;
        }
        if is_surplus {
            known.estimates = known.estimates.joined(estimates, delta.at);
            // That row has been replaced or deleted by the publisher.
            self.publishers.get_or_insert_default();
        } else {
            known.estimates.merge(&estimates, delta.wiped, late);
        }
    }

    /// Corrects the result of the replay.
    pub fn put_into(self, state: &mut State) {
        let (Some(own), Some(publishers)) = (self.own, self.publishers) else { return };
        state.estimates = own.estimates.joined(publishers.estimates, state.at).stored();
        let [(ours, we_owe), (theirs, they_owe)] =
            [own, publishers].map(|it| it.cover_at(state.at));
        state.cover = ours.joined(theirs, [we_owe, they_owe], state.total()).stored();
    }
}

impl Delta {
    /// That of the last cell which it changes.
    fn last_expiry(&self) -> Instant {
        let attempted = self.attempts.iter().map(|attempt| match attempt.charge {
            Charged::Usage { until, .. } => until,
            Charged::Line(_) => 0,
        });
        let changed = match &self.change {
            LevelChange::Window(steps) => steps.iter().map(|step| step.0).max().unwrap_or(0),
            LevelChange::Surplus(surplus) => surplus.state.last_expiry(),
            _ => 0,
        };
        attempted.fold(changed, Instant::max)
    }
}
