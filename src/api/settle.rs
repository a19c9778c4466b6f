//! Budgets: settling a reservation once its cost is known.

use rate_limit_core::counter::Reading;
use rate_limit_core::reservation::{Charge, Reservation, Status, Token};
use rate_limit_core::rule::Counts;
use rate_limit_core::{Amount, Claim, Error, ErrorKind, Policy, Result, Shape};

use super::{arguments, report};
use crate::catalog::{self, Right, RuleSet};
use crate::ledger::{self, Clock, Intent, Target};
use crate::pg::function::{Args, Output};
use crate::pg::{JsonbBuf, Writer, acl};
use crate::store::{Schema, reservations};

crate::sql_functions!(rl_settle, rl_cancel);

fn rl_settle(args: &mut Args<'_>) -> Result<Output> {
    let token = args.text("reservation")?;
    let (context, cost) = (arguments::context(args)?, args.nullable(arguments::cost)?);
    close("rl_settle", &token, |reservation| {
        let members = context.members();
        let names: Vec<&str> = members.iter().map(|(name, _)| name.as_ref()).collect();
        reservation.check_arguments(&names, cost)?;
        let reserved = JsonbBuf::parse(&reservation.context).map_err(Error::invalid)?;
        reservation.price(&reserved.get().merge(context).get(), cost).map(Some)
    })
}

fn rl_cancel(args: &mut Args<'_>) -> Result<Output> {
    close("rl_cancel", &args.text("reservation")?, |_| Ok(None))
}

fn close(
    function: &str,
    token: &str,
    prices: impl FnOnce(&Reservation) -> Result<Option<Vec<Amount>>>,
) -> Result<Output> {
    let unknown = || ErrorKind::NotFound.error("reservation does not exist");
    arguments::require_writable(function)?;
    let (token, clock) = (Token::parse(token).ok_or_else(unknown)?, Clock::current()?);
    reservations::with(&Schema::current()?, token.id, |row, seat| {
        let mut row = row.filter(|row| token.opens(&row.reservation)).ok_or_else(unknown)?;
        let rule_set = catalog::get(&row.rule_set, acl::current_user(), Right::Use)?;
        if rule_set.generation != row.generation {
            return Err(unknown());
        }
        if row.reservation.closed {
            return amend(&rule_set, &row.reservation.charges, Status::Repeat, &[], clock);
        }
        let prices = prices(&row.reservation)?;
        let (status, changes) = row.reservation.close(prices.as_deref(), clock.now());
        seat.put(&row);
        amend(&rule_set, &row.reservation.charges, status, &changes, clock)
    })
}

/// Changes each charge by as much as is given for it. That always follows the transaction, like
/// the reservation's row: a settlement that is rolled back can be made again.
fn amend(
    rule_set: &RuleSet,
    charges: &[Charge],
    status: Status,
    changes: &[Amount],
    clock: Clock,
) -> Result<Output> {
    let (targets, claims): (Vec<_>, Vec<_>) =
        charges.iter().map(|charge| as_of_today(rule_set, charge)).unzip();
    let readings = ledger::operate(&targets, Intent::Change, |session| {
        let now = clock.now();
        for (position, (charge, &by)) in charges.iter().zip(changes).enumerate() {
            session
                .counter(position, |tally| {
                    tally.prepare_amendment(&charge.policy, now, charge.until, by)
                })
                .transpose()?;
        }
        for (position, (charge, &by)) in charges.iter().zip(changes).enumerate() {
            session.counter(position, |tally| tally.amend(&charge.policy, charge.until, by));
        }
        let readings = claims.iter().enumerate().map(|(position, claim)| {
            let policy = Policy { rate: None, ..claim.policy };
            session
                .counter(position, |tally| tally.read(&policy, now))
                .unwrap_or(Reading::unlimited(now))
        });
        Ok(readings.collect::<Vec<_>>())
    })?;
    Ok(Output::Jsonb(Writer::object(|object| {
        object.key("status").text(status.name());
        object.key("rules").array(
            charges.iter().zip(&claims).zip(&readings),
            |rule, ((charge, claim), reading)| {
                report::write_rule(rule, (&charge.rule, &charge.key), claim, reading);
            },
        );
    })))
}

/// A charge's counter and claim. An edit since may have moved the counter to the logged table, or
/// changed its limit.
fn as_of_today<'a>(rule_set: &RuleSet, charge: &'a Charge) -> (Option<Target<'a>>, Claim) {
    let identity = charge.identity();
    let today = rule_set.member(&charge.rule).ok().filter(|today| today.owns(&identity));
    let storage = today.map_or(charge.storage, |today| today.source.storage);
    let limit = today.and_then(|today| today.rule.fixed_limit(identity.shape));
    let policy = Policy { limit: limit.or(charge.policy.limit), ..charge.policy };
    let target = Target { identity, storage, counts: Counts::Commits };
    let claim = Claim { policy, cost: charge.cost, block_for: None, shadow: charge.shadow };
    ((identity.shape != Shape::Unlimited).then_some(target), claim)
}
