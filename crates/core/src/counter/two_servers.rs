//! The estimates in a window that both a publisher and its subscriber have changed.
//!
//! A row or record has the estimates as its own server knew them. So the latest of each server counts,
//! where a replay would have the very latest replace all others.

use super::delta::Delta;
use super::estimates::Estimates;
use super::state::{KeptLevel, State};

/// Each server's, once a replay has had anything of that server.
#[derive(Default)]
pub(crate) struct EstimatesByServer {
    own: Option<Estimates>,
    publishers: Option<Estimates>,
}

impl EstimatesByServer {
    fn of(&mut self, is_replicated: bool) -> &mut Estimates {
        if is_replicated { &mut self.publishers } else { &mut self.own }.get_or_insert_default()
    }

    pub fn note_row(&mut self, state: &State, is_replicated: bool) {
        *self.of(is_replicated) = state.estimates.unwrap_or_default();
    }

    /// `late` is as in a replay, if the row is from the same server.
    pub fn note_record(&mut self, delta: &Delta, is_replicated: bool, late: bool) {
        let (known, new) = (self.of(is_replicated), delta.estimates.unwrap_or_default());
        if delta.surplus().is_some() {
            // It is from a row, which may be older than the records before it.
            *known = known.joined(new, delta.at);
            // That row has been replaced or deleted by the publisher.
            self.publishers.get_or_insert_default();
        } else {
            known.merge(&new, delta.wiped, late);
        }
    }

    /// Corrects the result of the replay, and with it a quota's cover.
    pub fn put_into(self, state: &mut State) {
        if let (Some(own), Some(publishers)) = (self.own, self.publishers) {
            state.estimates = own.joined(publishers, state.at).stored();
            if let (Some(cover), KeptLevel::Window(cells)) = (&mut state.cover, &state.level) {
                *cover = cover.of_both_servers(cells.iter().map(|(_, amount)| amount.0).sum());
            }
        }
    }
}
