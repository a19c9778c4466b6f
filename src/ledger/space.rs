//! A space: one installation's share of shared memory.
//!
//! It is known by its database and the OID of its table of rules, so another database, a copy from
//! a template and a reinstalled extension each have their own.

use std::ops::Deref;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64, AtomicUsize};

use rate_limit_core::rule::Storage;
use rate_limit_core::{Error, Id, Result};

use super::callbacks::Callbacks;
use super::room;
use crate::pg::shared::{self, Apart, Pin, Table};
use crate::pg::{Backend, Oid, hooks, session};
use crate::store::worker::Worker;
use crate::store::{Schema, TableName, cleanup};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct SpaceKey {
    pub database: Oid,
    pub rules: Oid,
}

impl SpaceKey {
    /// An id for the space's `number`th entry in some table.
    pub fn id(self, number: u64) -> Id {
        let key = u64::from(self.database.to_u32()) << 32 | u64::from(self.rules.to_u32());
        Id((u128::from(key) << 64 | u128::from(number)).to_ne_bytes())
    }
}

#[derive(Default)]
pub struct Shared {
    pub key: SpaceKey,
    pub worker: Worker,
    /// For each storage, how often its table has been truncated. Older entries are void.
    pub epochs: [AtomicU32; 3],
    /// How often a table has been written by hand. Older entries that are clean are read again.
    pub revision: AtomicU32,
    /// Rises when a rule's keys may have become blocked: see `Source::blocks_until`.
    pub block_version: AtomicU32,
    /// Some entry may be dirty.
    pub unsaved: AtomicBool,
    /// Memory is short, so everything is to be saved now.
    pub pressed: AtomicBool,
    /// A rule set has been dropped since the worker last looked.
    pub dropped: AtomicBool,
    /// The rows that backends have written since one of them last cleaned up, and when that was.
    pub written: AtomicUsize,
    pub cleaned_at: AtomicI64,
    /// How many events have been logged.
    pub events: Apart<AtomicU64>,
}

impl Shared {
    pub fn epoch(&self, storage: Storage) -> u32 {
        self.epochs[storage as usize].load(SeqCst)
    }

    pub fn note_unsaved(&self) {
        if !self.unsaved.load(SeqCst) {
            self.unsaved.store(true, SeqCst);
        }
    }

    /// Keeps the worker running or starts it. Returns whether it is running.
    #[inline(always)]
    pub fn summon_worker(&self) -> bool {
        self.worker.summon(self.key.rules)
    }
}

pub struct Spaces;

impl Table for Spaces {
    const NUMBER: usize = 0;
    type Fixed = Shared;
    /// Where cleanup goes on, in each of [`cleanup::TABLES`].
    type Value = [Id; cleanup::TABLES.len()];
}

pub struct Space {
    pub pin: Pin<Spaces>,
    pub schema: Schema,
}

impl Deref for Space {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        self.pin.fixed()
    }
}

static CURRENT: Backend<Option<Rc<Space>>> = Backend::new(None);

impl Space {
    /// The space that this process used last.
    #[inline(always)]
    pub fn latest() -> Option<Rc<Self>> {
        CURRENT.with(|current| current.clone())
    }

    #[inline(always)]
    pub fn current() -> Result<Rc<Self>> {
        let schema = Schema::current()?;
        Self::latest().filter(|space| space.schema == schema).map_or_else(|| Self::open(schema), Ok)
    }

    #[cold]
    fn open(schema: Schema) -> Result<Rc<Self>> {
        attach()?;
        let key = SpaceKey { database: session::database(), rules: schema.oid(TableName::Rules) };
        let previous = CURRENT.with(Option::take);
        if previous.is_some() {
            drop(previous);
            room::drop_dead_spaces();
        }
        let id = key.id(0);
        let pin = room::retrying(|| {
            let mut spaces = Spaces::lock_for(id);
            if let Some(entry) = spaces.find(id, |_| true) {
                return Ok(entry.pin());
            }
            let shared = Shared { key, dropped: true.into(), ..Shared::default() };
            let entry = spaces.insert(id, shared, [cleanup::START; _], &[]);
            entry.map(|entry| entry.pin()).ok_or_else(Error::full)
        })?;
        let space = Rc::new(Self { pin, schema });
        CURRENT.with(|current| *current = Some(space.clone()));
        Ok(space)
    }

    pub fn revision(&self) -> u32 {
        self.revision.load(Relaxed)
    }
}

pub fn attach() -> Result<()> {
    if shared::attach()? {
        hooks::register::<Callbacks>();
    }
    Ok(())
}
