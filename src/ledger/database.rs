//! What shared memory has of each database that uses the extension.

use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64, AtomicUsize};

use rate_limit_core::rule::Storage;
use rate_limit_core::{Id, Result};

use super::state::Entries;
use crate::shmem::commits::Sequencer;
use crate::shmem::{Locking, Padded, Pin, Queue, Share};
use crate::store::{DatabaseKey, FIRST_ID, Schema};
use crate::{shareable, shared_table};

pub struct Databases;

shared_table!(Databases, number: 0, fixed: SharedDatabase, value: Housekeeping);

/// The queues of entries whose rows are behind, most pressing first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backlog {
    /// Logged counters with changes that a crash would lose, or with many journal records.
    Urgent,
    /// Urgent ones of a rule set that has more than its part of those.
    Flood,
    /// Logged counters whose changes are safe in the journal.
    Journaled,
    /// Unlogged counters. Only a crash could lose their changes, and that erases their table.
    Unlogged,
}

impl Backlog {
    pub const ALL: [Self; 4] = [Self::Urgent, Self::Flood, Self::Journaled, Self::Unlogged];
}

shareable! {
    /// When one kind of background work was last done. Races only make some of it happen twice.
    #[derive(Default)]
    pub struct Job {
        /// When the last pass ended, or the last attempt was given up.
        pub ended_at: AtomicI64,
        /// A pass has begun and not ended.
        pub is_in_pass: AtomicBool,
        /// The partition with which that pass goes on.
        pub next_partition: AtomicU32,
        /// The next batch is to start at once.
        pub hurried: AtomicBool,
        /// The pass has been hurried, and so leaves no long log for later.
        pub folds_all: AtomicBool,
        /// The last attempt failed, or found a table locked.
        pub stalled: AtomicBool,
        /// After an error, how many more passes give each partition a batch of its own.
        pub careful_passes: AtomicU32,
    }
}

shareable! {
    /// What the database's backends and its worker know of each other.
    #[derive(Default)]
    pub struct Activity {
        /// How many processes have the database open. The last to leave saves everything.
        pub processes: AtomicU32,
        /// Zero unless a worker is running here.
        pub worker: AtomicI32,
        /// The worker is in the middle of a batch.
        pub is_saving: AtomicBool,
        /// There has been a call since `called_at` was last brought up to date.
        pub called: AtomicBool,
        pub called_at: AtomicI64,
        /// There has been a call since the server started.
        pub is_in_use: AtomicBool,
        /// When a backend last asked for a worker, and when one was last started.
        pub requested_at: AtomicI64,
        pub served_at: AtomicI64,
        /// The last attempt to start a worker failed.
        pub refused: AtomicBool,
        /// The database or the extension seems to be gone, so no worker comes until the next call.
        pub abandoned: AtomicBool,
        /// How many entries have changed, with no worker, since a backend last saved some.
        pub changes: AtomicUsize,
    }
}

shareable! {
    pub struct SharedDatabase {
        pub key: DatabaseKey,
        pub activity: Activity,
        /// For each storage, how often its table has been truncated. Older entries do not count.
        pub truncations: [AtomicU32; 3],
        /// How often a table of counters or the journal has been written by hand. Older entries are
        /// read again, if they can be.
        pub revision: AtomicU32,
        /// Rises when a rule's keys may have become blocked, or may have got their first
        /// accounts.
        pub announcements: AtomicU32,
        /// Shared memory may have counters or statistics that no rule owns any more.
        pub has_leftovers: AtomicBool,
        /// A fingerprint of the drops, clearings and edits by hand, as of the last time that their
        /// entries were removed.
        pub purged: AtomicI64,
        /// The journal may have records that no entry knows of, as after a crash or a restore.
        pub has_orphans: AtomicBool,
        /// When a publisher's change to a counter last arrived; zero if none has.
        pub arrived_at: AtomicI64,
        /// Set before a surplus line is first written. From then on any account may be getting a record
        /// that no hold tells of.
        pub has_surplus_lines: AtomicBool,
        /// How many journal records open transactions are folding.
        pub folding: AtomicU64,
        /// How many counters open transactions are saving changes of.
        pub saving: AtomicU64,
        /// One for each [`Backlog`], and one for cleanup.
        pub jobs: [Job; Backlog::ALL.len() + 1],
        /// How many events have been logged.
        pub events: Padded<AtomicU64>,
        pub sequencer: Padded<Sequencer>,
        queues: [Queue<Entries>; Backlog::ALL.len()],
    }
}

impl SharedDatabase {
    /// Whether replication has changed a counter's tables past its entry since the server started.
    pub fn has_publisher(&self) -> bool {
        self.arrived_at.load(SeqCst) != 0 || self.has_surplus_lines.load(SeqCst)
    }

    pub fn truncations(&self, storage: Storage) -> u32 {
        self.truncations[storage as usize].load(SeqCst)
    }

    pub fn revision(&self) -> u32 {
        self.revision.load(Relaxed)
    }

    pub fn queue(&self, backlog: Backlog) -> &Queue<Entries> {
        &self.queues[backlog as usize]
    }

    pub fn has_backlog(&self) -> bool {
        self.queues.iter().any(|queue| !queue.occupied().is_empty())
    }
}

shareable! {
    #[derive(Clone, Copy)]
    pub struct LastError {
        /// Its position in [`SharedDatabase::jobs`].
        pub job: usize,
        length: usize,
        text: [u8; 256],
    }
}

impl LastError {
    pub fn new(job: usize, message: &str) -> Self {
        let mut error = Self { job, length: 0, text: [0; _] };
        error.length = message.floor_char_boundary(error.text.len());
        error.text[..error.length].copy_from_slice(&message.as_bytes()[..error.length]);
        error
    }

    pub fn message(&self) -> &str {
        str::from_utf8(&self.text[..self.length]).unwrap_or_default()
    }
}

shareable! {
    #[derive(Clone, Copy)]
    pub struct Housekeeping {
        /// Where cleanup goes on, in each of the tables that it walks.
        pub cleanup: [Id; 3],
        /// Where the search for orphaned journal records goes on, if one has begun.
        pub orphans: Option<Id>,
        pub last_error: Option<LastError>,
    }
}

/// This process's handle on its database.
pub struct Database {
    pin: Pin<Databases>,
    pub schema: Schema,
}

impl Deref for Database {
    type Target = SharedDatabase;

    fn deref(&self) -> &SharedDatabase {
        self.pin.fixed()
    }
}

impl Database {
    pub fn open(schema: Schema) -> Result<Self> {
        let key = DatabaseKey::of(&schema);
        let mut databases = Databases::lock_for(key.id(0));
        if let Some(entry) = databases.find(key.id(0), |_| true) {
            return Ok(Self { pin: entry.pin(), schema });
        }
        let shared = SharedDatabase {
            key,
            activity: Activity::default(),
            truncations: Default::default(),
            revision: 0.into(),
            announcements: 0.into(),
            has_leftovers: false.into(),
            purged: 0.into(),
            has_orphans: true.into(),
            arrived_at: 0.into(),
            has_surplus_lines: false.into(),
            folding: 0.into(),
            saving: 0.into(),
            jobs: Default::default(),
            events: Padded::default(),
            sequencer: Padded::new(Sequencer::new(key.to_bits())),
            // An entry can be urgent while it is in one of the last two.
            queues: [0, 0, 1, 1].map(Queue::new),
        };
        let housekeeping = Housekeeping { cleanup: [FIRST_ID; _], orphans: None, last_error: None };
        let entry = databases.insert(key.id(0), shared, housekeeping, &[], Share::NONE)?;
        Ok(Self { pin: entry.pin(), schema })
    }

    /// Whether the journal may have records that no entry knows of.
    pub fn may_have_orphans(&self) -> bool {
        self.with_housekeeping(|it| it.orphans.is_some() || self.has_orphans.load(SeqCst))
    }

    /// `body` runs under a lock.
    pub fn with_housekeeping<T>(&self, body: impl FnOnce(&mut Housekeeping) -> T) -> T {
        body(Databases::lock_one(self.pin.partition()).get(&self.pin).value)
    }
}

impl Databases {
    pub fn all() -> Vec<Pin<Self>> {
        let mut pins = Vec::new();
        Self::for_each(|database| pins.push(database.pin()));
        pins
    }
}
