//! This backend's compiled rule sets.
//!
//! Every edit invalidates the table of rules, and Postgres delivers that as the edit commits or
//! rolls back. The whole cache then goes, as it does when a role changes.

use std::ops::Deref;
use std::rc::Rc;

use rate_limit_core::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::access::{Grants, Right, is_administrator, refusal};
use super::rows::no_such_rule_set;
use super::rule_set::RuleSet;
use crate::pg::{Backend, Oid, hooks};
use crate::store::Schema;

/// A compiled rule set in the form `T` that its user wants, and its grants.
pub struct Cached<T> {
    rule_set: T,
    grants: Grants,
}

impl<T> Deref for Cached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.rule_set
    }
}

struct Contents<T> {
    /// [`hooks::changes`] before anything here was loaded.
    changes: u64,
    rule_sets: FxHashMap<String, Rc<Cached<T>>>,
}

pub struct Cache<T>(Backend<Contents<T>>);

impl<T: From<RuleSet>> Cache<T> {
    pub const fn new() -> Self {
        Self(Backend::new(Contents {
            changes: 0,
            rule_sets: FxHashMap::with_hasher(FxBuildHasher),
        }))
    }

    /// A rule set, with no check of privileges.
    pub fn find(&self, name: &str) -> Result<Rc<Cached<T>>> {
        self.lookup(name)?.ok_or_else(|| no_such_rule_set(name))
    }

    /// A rule set on which `role` has `right`. Others do not learn whether it exists.
    pub fn get(&self, name: &str, role: Oid, right: Right) -> Result<Rc<Cached<T>>> {
        match self.lookup(name)? {
            Some(cached) if cached.grants.right_of(role)? >= Some(right) => Ok(cached),
            None if is_administrator(role)? => Err(no_such_rule_set(name)),
            _ => Err(refusal(name, right)),
        }
    }

    pub fn clear(&self) {
        self.0.with(|cache| cache.rule_sets.clear());
    }

    fn lookup(&self, name: &str) -> Result<Option<Rc<Cached<T>>>> {
        // A ban must not wait for the caller's transaction to end.
        hooks::catch_up();
        let cached = self.0.with(|cache| {
            if std::mem::replace(&mut cache.changes, hooks::changes()) != cache.changes {
                cache.rule_sets.clear();
            }
            cache.rule_sets.get(name).cloned()
        });
        if cached.is_some() { Ok(cached) } else { self.load(name) }
    }

    fn load(&self, name: &str) -> Result<Option<Rc<Cached<T>>>> {
        let Some((rule_set, grants)) = RuleSet::load(&Schema::current()?, name)? else {
            return Ok(None);
        };
        let cached = Rc::new(Cached { rule_set: T::from(rule_set), grants });
        self.0.with(|cache| cache.rule_sets.insert(name.to_owned(), cached.clone()));
        Ok(Some(cached))
    }
}
