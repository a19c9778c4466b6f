//! This backend's compiled rule sets.
//!
//! Every edit invalidates the table of rules, and Postgres delivers that as the edit commits or
//! rolls back. The whole cache then goes, as it does when a role changes.

use std::rc::Rc;

use rate_limit_core::Result;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::access::{Right, is_administrator, refusal};
use super::rows::no_such_rule_set;
use super::rule_set::RuleSet;
use crate::pg::{Backend, Oid, hooks};
use crate::store::Schema;

struct Cache {
    /// [`hooks::changes`] before anything here was loaded.
    changes: u64,
    rule_sets: FxHashMap<String, Rc<RuleSet>>,
}

static CACHE: Backend<Cache> =
    Backend::new(Cache { changes: 0, rule_sets: FxHashMap::with_hasher(FxBuildHasher) });

/// A rule set, with no check of privileges.
pub fn find(name: &str) -> Result<Rc<RuleSet>> {
    lookup(name)?.ok_or_else(|| no_such_rule_set(name))
}

/// A rule set on which `role` has `right`. Others do not learn whether it exists.
#[inline(always)]
pub fn get(name: &str, role: Oid, right: Right) -> Result<Rc<RuleSet>> {
    match lookup(name)? {
        Some(rule_set) if rule_set.grants.right_of(role)? >= Some(right) => Ok(rule_set),
        None if is_administrator(role)? => Err(no_such_rule_set(name)),
        _ => Err(refusal(name, right)),
    }
}

#[inline(always)]
fn lookup(name: &str) -> Result<Option<Rc<RuleSet>>> {
    let cached = CACHE.with(|cache| {
        if std::mem::replace(&mut cache.changes, hooks::changes()) != cache.changes {
            cache.rule_sets.clear();
        }
        cache.rule_sets.get(name).cloned()
    });
    if cached.is_some() { Ok(cached) } else { load(name) }
}

#[cold]
fn load(name: &str) -> Result<Option<Rc<RuleSet>>> {
    let loaded = RuleSet::load(&Schema::current()?, name)?.map(Rc::new);
    CACHE.with(|cache| {
        cache.rule_sets.extend(loaded.clone().map(|loaded| (name.to_owned(), loaded)))
    });
    Ok(loaded)
}
