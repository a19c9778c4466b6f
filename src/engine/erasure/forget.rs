//! Removing what a [`Subject`] is in.

use std::collections::BTreeSet;

use rate_limit_core::reservation::Reservation;
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::stored::Sequence;
use rate_limit_core::{
    Amount, Counters, Error, ErrorKind, Id, Identity, Policy, Result, Shape, encoding,
};
use serde_json::Value as Json;

use super::subject::Subject;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::limiter::Limiter;
use crate::engine::member::ANY_KEY;
use crate::engine::scan;
use crate::flush;
use crate::ledger::events::{self, LoggedEvent};
use crate::ledger::{Database, Placement, Target};
use crate::pg::relation::Access;
use crate::pg::{Jsonb, session};
use crate::shmem::partition_of;
use crate::store::counters::CounterRow;
use crate::store::generations::Generations;
use crate::store::give_backs::GiveBacks;
use crate::store::reservations::{self, ReservationRow};
use crate::store::{Series, SetName, TableName, counters, journal, stripe};

/// Returns how many things it removed. All but the events come back with a rollback.
pub fn forget(limiter: &Limiter, context: Jsonb<'_>) -> Result<i64> {
    let (database, subject) = (flush::database()?, Subject::new(limiter, context)?);
    // Counters come late: the others may have to be waited for, and stripes are held to the end.
    let removed = limiter.erase_overrides(&context)?
        + forget_reservations(&database, &subject)?
        + forget_give_backs(&subject)?
        + forget_counters(&database, &subject)?
        + forget_events(&database, &subject);
    if removed == 0 && !subject.is_read() {
        return Err(Error::invalid(format!(
            "context: has no value that a key of \"{}\" reads",
            limiter.name
        )));
    }
    Ok(removed as i64)
}

fn forget_reservations(database: &Database, subject: &Subject<'_>) -> Result<usize> {
    let own = subject.limiter.identity.set();
    let is_in_texts = |reservation: &Reservation| {
        let parse = |text: &str| serde_json::from_str::<Json>(text).unwrap_or_default();
        // A rule that has charged nothing still has its key in the answer.
        let answer = parse(reservation.answer.as_deref().unwrap_or_default());
        let is_in_rule = |rule: &Json| {
            let text = |name: &str| rule[name].as_str().unwrap_or_default();
            subject.is_in_named(text("name"), text("key"))
        };
        subject.is_in_context(&parse(&reservation.context))
            || answer["rules"].as_array().is_some_and(|rules| rules.iter().any(is_in_rule))
    };
    reservations::delete(&database.schema, |row: &ReservationRow| {
        let is_own = row.set() == own;
        row.reservation.charges.iter().any(|charge| subject.is_in_counter(&charge.identity()))
            || (is_own && is_in_texts(&row.reservation))
    })
}

/// Only their keys go. The amounts stay, since their commit may have failed, or may yet, which only
/// a hosted database can tell.
fn forget_give_backs(subject: &Subject<'_>) -> Result<usize> {
    let included = subject.limiter.members.iter().map(|member| &member.rule_set);
    let mut removed = 0;
    for rule_set in BTreeSet::from_iter(included.chain([&subject.limiter.name])) {
        removed +=
            GiveBacks::erase(rule_set, |rule, key| subject.is_in_stored(rule_set, rule, key))?;
    }
    Ok(removed)
}

fn forget_counters(database: &Database, subject: &Subject<'_>) -> Result<usize> {
    let (found, corrupt) =
        scan::find(database, |it| it.key != ANY_KEY && subject.is_in_counter(it))?;
    // A row that cannot be read may be the subject's.
    if corrupt > 0 {
        return Err(encoding::corrupt());
    }
    let mut found: Vec<_> = found.iter().map(|(label, at)| (Id::of(label), label, *at)).collect();
    // Stripes are waited for in order, so that two erasures at once do not deadlock.
    found.sort_by_key(|&(id, ..)| partition_of(id));
    let generations = Generations::load(&database.schema)?;
    let mut removed = 0;
    for (id, label, storage) in found {
        session::check_for_interrupts();
        let identity = encoding::decode(label)?;
        if may_have_rows(&identity, &generations)? {
            continue;
        }
        stripe(id).acquire();
        let had_usage = empty(identity, storage)?;
        removed += usize::from(delete_stored(database, id)? || had_usage);
    }
    Ok(removed)
}

/// Whether a counter is an allocation's that is in use, or will be once a count has committed. That
/// goes only with its rows. A rule that is put back starts a new series, so the answer `false` lasts.
fn may_have_rows(counter: &Identity<'_>, generations: &Generations) -> Result<bool> {
    let set = SetName::of(counter);
    if counter.shape != Shape::Allocation || generations.is_obsolete(set, counter.rule) {
        return Ok(false);
    }
    let Some(name) = generations.name_of(set) else { return Ok(false) };
    let is_coming = !generations.has_started(name, Series::parse(counter.rule));
    // The rules are read after the generations, and so are at least as new.
    Ok(is_coming || Limiter::find(name)?.allocations().any(|it| it.identity.is_rule_of(counter)))
}

/// Resets a counter's entry as of the commit. Until then the hold keeps the rows that are being
/// deleted from being loaded again. Returns whether there was anything to reset.
fn empty(identity: Identity<'_>, storage: Storage) -> Result<bool> {
    let mut pinned = PinnedCounters::new(Intent::Erase)?;
    let target = Target { identity, placement: Placement::wherever_found(storage) };
    let handle = pinned.add(target, Counts::Commits)?;
    pinned.with_locked(|locked| {
        let used = locked.with(handle, |counter| {
            let used = counter.read(&Policy::new(identity.shape, None, None), 0).used;
            counter.reset();
            counter.unlist();
            counter.erase_carried().map(|()| used)
        })?;
        locked.leave_no_record(handle);
        Ok(used > Amount::ZERO)
    })
}

/// Deletes a counter's rows and journal records. Returns whether there were any.
fn delete_stored(database: &Database, id: Id) -> Result<bool> {
    let locked = || ErrorKind::InUse.error("another transaction has locked a row of the counter");
    let mut had_any = false;
    for name in counters::TABLES {
        let table = database.schema.open(name, Access::Write)?;
        had_any |= CounterRow::find(&table, id)?.ok_or_else(locked)?.delete();
    }
    let table = database.schema.open(TableName::Journal, Access::Write)?;
    had_any |= journal::first(&table, id)?.is_some();
    if !journal::try_delete(&table, id, Sequence::MIN, |_| true)? {
        return Err(locked());
    }
    Ok(had_any)
}

/// An event has the names of its time, which may be cut short. If in doubt it goes.
fn forget_events(database: &Database, subject: &Subject<'_>) -> usize {
    let is_own = |rule_set: &str, rule: &str| {
        let Ok(called) = Limiter::find(rule_set) else { return true };
        let shares = |name| subject.limiter.members.iter().any(|own| own.stored_name() == name);
        rule_set == subject.limiter.name
            || called.member(rule).is_ok_and(|member| shares(member.stored_name()))
    };
    let mut chosen = events::read(database.key);
    chosen.retain(|slot: &LoggedEvent| {
        let [rule_set, rule, key] = slot.names().map(Option::unwrap_or_default);
        (slot.is_cut || subject.is_in_named(rule, key)) && is_own(rule_set, rule)
    });
    events::erase(database.key, &chosen);
    chosen.len()
}
