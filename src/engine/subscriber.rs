//! What a logical subscriber leaves to its publisher.
//!
//! The publisher never learns what is done here, so only changes that add up in any order can be made
//! on both sides. A bill depends on the order of all that has happened, and so has one writer. Any
//! rule set may be the publisher's, or become so.

use std::rc::Rc;

use rate_limit_core::reservation::{Reservation, Subscriber};
use rate_limit_core::rule::Storage;
use rate_limit_core::{Error, ErrorKind, Identity, Result, Shape};

use super::clock::Clock;
use super::member::{ApplyingRule, Member};
use crate::ledger::{Database, TRANSACTION};
use crate::pg::replication;
use crate::store::{Schema, Series};

/// `None` unless this database subscribes to the extension's tables.
pub fn current(schema: &Schema) -> Option<Subscriber> {
    let subscription = schema.subscription()?;
    Some(Subscriber { system: replication::system_identifier(), subscription })
}

/// Comes before a counter is changed, and notes a charge that will need a surplus line.
pub fn check_change(schema: &Schema, counter: &Identity<'_>) -> Result<()> {
    if counter.shape.is_quota() && schema.is_subscriber() {
        TRANSACTION.with(|open| open.has_surplus = true);
    }
    if counter.shape != Shape::Account || !schema.is_subscriber() {
        return Ok(());
    }
    Err(refusal("a quota that keeps accounts cannot be changed")
        .detail(
            "Accounts are needed for history, credit, overage, rollover, ids, and some changes of \
             limit or calendar."
                .to_owned(),
        )
        .in_rule(Series::parse(counter.rule).rule))
}

/// Comes before a quota is reset, refunded or cleared, which the publisher's next row would undo.
pub fn check_lowering(database: &Rc<Database>, quota: &Member, clock: Clock) -> Result<()> {
    let is_logged = quota.identity.storages.current.usage == Storage::Logged;
    if database.schema.is_subscriber() && (is_logged || quota.may_have_accounts(database, clock)?) {
        return Err(
            refusal("a quota cannot be reset, refunded or cleared").in_rule(&quota.rule.name)
        );
    }
    Ok(())
}

/// Comes before a rule takes an estimate. If the publisher then started the key's account, a
/// cancellation would come off the publisher's charges.
pub fn check_estimate(schema: &Schema, rule: &ApplyingRule<'_>) -> Result<()> {
    if rule.claim.policy.shape.is_quota() && schema.is_subscriber() {
        return Err(
            refusal("a quota takes no reservation").in_rule(&rule.resolved.member.rule.name)
        );
    }
    Ok(())
}

/// Comes before a reservation's charges are changed. The publisher may change those of its own too.
pub fn check_correction(schema: &Schema, reservation: &Reservation) -> Result<()> {
    let is_logged = reservation.charges.iter().any(|charge| charge.storage == Storage::Logged);
    if is_logged && current(schema).is_some_and(|this| reservation.subscriber != Some(this)) {
        return Err(refusal("a charge that may be the publisher's cannot be corrected"));
    }
    Ok(())
}

fn refusal(what: &str) -> Error {
    ErrorKind::ReadOnly
        .error(format!("{what} on a logical subscriber"))
        .hint("Make the call on the publisher, or drop the subscription to take over from it.")
}
