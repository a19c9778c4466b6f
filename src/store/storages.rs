//! Where a rule keeps its counters, and where it has kept them before.
//!
//! The storage that a rule started out with is part of its counters' identity. So an edit of the
//! storage keeps usage, and each counter moves when it is next used.

use rate_limit_core::names;
use rate_limit_core::rule::{Rule, Storage};
use serde::{Deserialize, Serialize};

use crate::pg::Postgres;

/// What `default_storage` has once an edit has made a rule remember for longer.
const MOVED_TO_LOGGED: &str = "moved to logged";

/// The storage of a rule's usage, and that of its blocks.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoragePair {
    pub usage: Storage,
    pub blocks: Storage,
}

impl StoragePair {
    /// That of a rule which names no storage and forgets soon. Its blocks are logged, since
    /// `rl_block` can make one of any length.
    const SHORT_LIVED: Self = Self { usage: Storage::Unlogged, blocks: Storage::Logged };
    const LOGGED: Self = Self::named(Storage::Logged);

    /// As the column `first_storage` has them.
    const NAMES: [(&str, Self); 4] = [
        ("default", Self::SHORT_LIVED),
        ("unlogged", Self::named(Storage::Unlogged)),
        ("logged", Self::LOGGED),
        ("memory", Self::named(Storage::Memory)),
    ];

    const fn named(storage: Storage) -> Self {
        Self { usage: storage, blocks: storage }
    }

    fn parse(text: &str) -> Option<Self> {
        Self::NAMES.iter().find(|(name, _)| names::same(name, text)).map(|&(_, pair)| pair)
    }

    fn name(self) -> Option<&'static str> {
        Self::NAMES.iter().find(|&&(_, pair)| pair == self).map(|&(name, _)| name)
    }
}

/// A rule's row has this. Once the rule is removed, [`super::generations`] keeps it as JSON.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Storages {
    pub first: StoragePair,
    pub current: StoragePair,
    /// Some counters may still be in another storage.
    pub has_moved: bool,
    /// The rule names no storage.
    pub is_default: bool,
}

/// The columns of `rate_limit.rules` that [`Storages`] are kept in.
pub struct StorageColumns<'a> {
    pub default_storage: Option<&'a str>,
    pub first_storage: Option<&'a str>,
}

impl Storages {
    /// Those of a rule, given those of the one that it replaces. What the default has once logged
    /// stays logged.
    pub fn of(rule: &Rule<Postgres>, before: Option<Self>) -> Self {
        let was_logged =
            before.is_some_and(|it| it.is_default && it.current == StoragePair::LOGGED);
        let current = match rule.storage {
            Some(named) => StoragePair::named(named),
            None if rule.forgets_soon() && !was_logged => StoragePair::SHORT_LIVED,
            None => StoragePair::LOGGED,
        };
        Self {
            first: before.map_or(current, |before| before.first),
            current,
            has_moved: before.is_some_and(|before| before.has_moved || before.current != current),
            is_default: rule.storage.is_none(),
        }
    }

    /// `named` is the rule's own `storage`. `None` for a row that the extension has yet to fill in.
    pub fn from_columns(named: Option<&str>, columns: StorageColumns<'_>) -> Option<Self> {
        let mut moved_from = columns.first_storage.and_then(StoragePair::parse);
        let current = match (named, columns.default_storage) {
            (Some(named), _) => StoragePair::parse(named)?,
            (None, Some("unlogged")) => StoragePair::SHORT_LIVED,
            (None, Some("logged")) => StoragePair::LOGGED,
            (None, Some(MOVED_TO_LOGGED)) => {
                moved_from.get_or_insert(StoragePair::SHORT_LIVED);
                StoragePair::LOGGED
            }
            (None, _) => return None,
        };
        let (first, has_moved) = (moved_from.unwrap_or(current), moved_from.is_some());
        Some(Self { first, current, has_moved, is_default: named.is_none() })
    }

    pub fn columns(self) -> StorageColumns<'static> {
        if self.is_default
            && (self.first, self.current) == (StoragePair::SHORT_LIVED, StoragePair::LOGGED)
        {
            return StorageColumns { default_storage: Some(MOVED_TO_LOGGED), first_storage: None };
        }
        StorageColumns {
            default_storage: self.is_default.then(|| self.current.usage.name()),
            first_storage: if self.has_moved { self.first.name() } else { None },
        }
    }
}
