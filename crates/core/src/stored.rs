//! A counter on disk: its row, and the journal records that the row lacks.

use serde::{Deserialize, Serialize};

use crate::counter::{Delta, Delta2, Replay, State, State1, State2, Surplus, TwoServers};
use crate::encoding::{Versioned, corrupt, decode, unknown_version};
use crate::error::Result;
use crate::identity::Identity;
use crate::policy::{LatestLimit, Shape};
use crate::rule::Storage;
pub use crate::sequence::{Sequence, is_subscribers};
use crate::time::Instant;

/// Far above any that is given out, and far below an overflow.
const MAX_SEQUENCE: Sequence = 1 << 62;

/// The `state` column of a counter's row.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredCounter {
    pub shape: Shape,
    pub first_storage: Storage,
    pub storage: Storage,
    pub limit: Option<LatestLimit>,
    pub state: State,
    /// The first number that had not been given out when this was saved.
    pub horizon: Sequence,
    /// This includes every record with a lower number. They are deleted, but an old snapshot can
    /// keep them in the index, and a load then need not pass them.
    pub first_record: Sequence,
    /// On a subscriber, the part of `state` that a publisher's row will lack.
    pub surplus: Option<Surplus>,
    /// A subscription has brought it.
    pub is_replicated: bool,
}

impl StoredCounter {
    /// A row that includes no journal record.
    pub fn new(
        (shape, first_storage): (Shape, Storage),
        storage: Storage,
        limit: Option<LatestLimit>,
        state: State,
    ) -> Self {
        Self {
            shape,
            first_storage,
            storage,
            limit,
            state,
            horizon: 0,
            first_record: 0,
            surplus: None,
            is_replicated: false,
        }
    }

    /// A counter with one more record, which was made with no knowledge of it.
    pub fn with_record(counter: Option<Self>, record: JournalRecord) -> Result<Option<Self>> {
        let mut recovery = Recovery::new(counter.map(|it| Self { is_replicated: true, ..it }));
        recovery.apply(recovery.next, record)?;
        recovery.finish()
    }

    /// From when on the row is not needed; `None` if it is not now.
    pub fn expires_at(&self) -> Option<Instant> {
        let surplus =
            self.surplus.as_ref().and_then(|surplus| surplus.state.expires_at(self.shape));
        self.state.expires_at(self.shape).max(surplus).filter(|&at| at > 0)
    }
}

impl Versioned for StoredCounter {
    const VERSION: u8 = 3;

    fn read_other(version: u8, bytes: &[u8]) -> Result<Self> {
        let (shape, first_storage, storage, limit, state, horizon): (_, _, _, _, State2, _) =
            match version {
                1 => {
                    let (shape, first, storage, limit, state): (_, _, _, _, State1) =
                        decode(bytes)?;
                    (shape, first, storage, limit, state.into(), 0)
                }
                2 => decode(bytes)?,
                _ => return Err(unknown_version(version)),
            };
        let (state, limit) = (state.upgrade(shape, limit), LatestLimit::upgrade(limit));
        Ok(Self { horizon, ..Self::new((shape, first_storage), storage, limit, state) })
    }

    fn is_sound(&self) -> bool {
        self.shape.is_sound()
            && self.limit.is_none_or(|limit| limit.amount.is_sound())
            && self.state.is_sound(self.shape)
            && self.surplus.as_ref().is_none_or(|surplus| surplus.state.is_sound(self.shape))
            && (0..MAX_SEQUENCE).contains(&self.horizon)
            && (0..=self.horizon).contains(&self.first_record)
    }
}

/// The `change` column of the journal.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JournalRecord {
    pub shape: Shape,
    pub first_storage: Storage,
    pub limit: Option<LatestLimit>,
    pub delta: Delta,
    /// A subscription has brought it.
    pub is_replicated: bool,
}

impl JournalRecord {
    pub fn new(counter: &Identity<'_>, limit: Option<LatestLimit>, delta: Delta) -> Self {
        let Identity { shape, first_storage, .. } = *counter;
        Self { shape, first_storage, limit, delta, is_replicated: false }
    }

    /// Whether it is of a commit on this server, which no surplus includes yet.
    pub fn is_new_here(&self) -> bool {
        !self.is_replicated && self.delta.surplus().is_none()
    }
}

impl Versioned for JournalRecord {
    const VERSION: u8 = 3;

    fn read_other(version: u8, bytes: &[u8]) -> Result<Self> {
        if version != 2 {
            return Err(unknown_version(version));
        }
        let (shape, first_storage, limit, delta): (_, _, _, Delta2) = decode(bytes)?;
        let (delta, limit) = (delta.upgrade(shape, limit), LatestLimit::upgrade(limit));
        Ok(Self { shape, first_storage, limit, delta, is_replicated: false })
    }

    fn is_sound(&self) -> bool {
        self.shape.is_sound()
            && self.limit.is_none_or(|limit| limit.amount.is_sound())
            && self.delta.is_sound(self.shape)
    }
}

/// Puts a counter together from its row and its records, which come in order.
pub struct Recovery {
    row: Option<StoredCounter>,
    /// With the latest record. The first one begins it.
    replay: Option<(Replay, JournalRecord)>,
    next: Sequence,
    /// The row's, and those that records have carried over from earlier rows.
    surplus: Option<Surplus>,
    servers: TwoServers,
}

impl Recovery {
    pub fn new(row: Option<StoredCounter>) -> Self {
        let next = row.as_ref().map_or(0, |row| row.horizon);
        let surplus = row.as_ref().and_then(|row| row.surplus.clone());
        let mut servers = TwoServers::default();
        if let Some(row) = &row {
            servers.note_row(&row.state, row.is_replicated, surplus.is_some());
        }
        Self { row, replay: None, next, surplus, servers }
    }

    /// The lowest number that a record can have which the row lacks.
    pub fn first_record(&self) -> Sequence {
        self.row.as_ref().map_or(0, |row| row.first_record)
    }

    pub fn apply(&mut self, sequence: Sequence, mut record: JournalRecord) -> Result<()> {
        let row = self.row.as_ref();
        let shape = row.map(|row| row.shape).or(self.replay.as_ref().map(|(_, last)| last.shape));
        if shape.is_some_and(|shape| shape != record.shape)
            || !(0..MAX_SEQUENCE).contains(&sequence)
        {
            return Err(corrupt());
        }
        if let Some(surplus) = record.delta.surplus().filter(|_| !record.is_replicated) {
            self.surplus = surplus.after(record.shape, self.surplus.take());
        }
        let start = || Replay::new(record.shape, row.map(|row| &row.state));
        let mut replay = self.replay.take().map_or_else(start, |(replay, _)| replay);
        let horizon = row.map_or(0, |row| row.horizon);
        record.delta.drop_attempts_before(horizon);
        let late = sequence < horizon;
        replay.apply(&record.delta, late);
        if record.shape.is_window() {
            let is_rows_server = row.is_some_and(|row| row.is_replicated == record.is_replicated);
            self.servers.note_record(&record.delta, record.is_replicated, late && is_rows_server);
        }
        self.replay = Some((replay, record));
        self.next = self.next.max(sequence + 1);
        Ok(())
    }

    /// The counter, with a horizon that is past all of its records.
    pub fn finish(self) -> Result<Option<StoredCounter>> {
        let first_record = self.first_record();
        let Some((replay, last)) = self.replay else { return Ok(self.row) };
        let JournalRecord { shape, first_storage, limit, .. } = last;
        let mut state = replay.finish().filter(|it| it.is_sound(shape)).ok_or_else(corrupt)?;
        self.servers.put_into(&mut state);
        let counter = StoredCounter::new((shape, first_storage), Storage::Logged, limit, state);
        Ok(Some(StoredCounter {
            horizon: self.next,
            first_record,
            surplus: self.surplus,
            ..counter
        }))
    }
}
