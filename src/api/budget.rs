//! Budgets: reserving on an estimate, and settling once the cost is known.

use rate_limit_core::counter::Reading;
use rate_limit_core::reads::Reads;
use rate_limit_core::reservation::{Charge, Reservation, Status, Token};
use rate_limit_core::rule::Counts;
use rate_limit_core::{
    Act, Amount, Call, Claim, Decision, Error, ErrorKind, Id, Identity, Policy, Result, Shape,
    stored,
};
use serde_json::Value as Json;

use super::{arguments, report};
use crate::catalog::{self, Right, RuleSet};
use crate::ledger::{self, Batch, Clock, Intent, Target};
use crate::pg::function::{Args, Output};
use crate::pg::{Jsonb, JsonbBuf, Writer, acl, session};
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow};

crate::sql_functions!(rl_reserve, rl_settle, rl_cancel);

fn rl_reserve(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = arguments::rule_set(args, Right::Use)?;
    let (context, cost) = (arguments::context(args)?, arguments::cost(args)?);
    let name = args.nullable(|args| args.text("id"))?;
    let ttl = args.interval("ttl")?.span().map_err(|error| error.within("ttl"))?;
    if name.as_ref().is_some_and(|name| name.trim().is_empty()) {
        return Err(Error::invalid("id: must not be empty").hint("Pass NULL for no id."));
    }
    arguments::require_writable("rl_reserve")?;
    let mut batch = rule_set.resolve(&context, cost, false)?;
    let mut reservation = draft(&rule_set, &batch, context, cost)?;
    let keys: Vec<_> =
        batch.requests.iter().map(|request| (&request.source.rule, &request.key)).collect();
    let id = match &name {
        Some(name) => {
            Id::of(&stored::encode(&(&rule_set.name, rule_set.generation, keys, name), Vec::new()))
        }
        None => Id(session::random()),
    };
    let clock = Clock::current()?;
    reservations::with(&Schema::current()?, id, |earlier, seat| {
        if let Some(earlier) = earlier.filter(|row| clock.now() < row.reservation.forgotten_at()) {
            let answer = earlier.reservation.answer_for(&reservation)?;
            return JsonbBuf::parse(answer).map_err(Error::invalid);
        }
        let decision = batch.decide(Call::booking(Act::Consume), clock)?;
        if !decision.allowed() {
            return Ok(report::decision(&batch, &decision, None));
        }
        let token = Token { id, secret: reservation.secret }.to_text();
        let answer = report::decision(&batch, &decision, Some(&token));
        reservation.expires_at = decision.now + ttl;
        reservation.answer = name.is_some().then(|| answer.get().to_text());
        reservation.charges = charges(&rule_set, &batch, &decision)?;
        seat.put(&ReservationRow {
            rule_set: rule_set.name.clone(),
            generation: rule_set.generation,
            reservation,
        });
        Ok(answer)
    })
    .map(Output::Jsonb)
}

/// All of a reservation that can be known, or can fail, before anything is charged.
fn draft(
    rule_set: &RuleSet,
    batch: &Batch<'_>,
    context: Jsonb<'_>,
    cost: Amount,
) -> Result<Reservation> {
    let own_costs = || rule_set.members.iter().map(|member| member.rule.cost.as_ref());
    let mut reads = Reads::default();
    own_costs().flatten().for_each(|cost| reads.extend(&cost.reads));
    let read = context.filter(|name| reads.touches(&[name])).get().to_value()?;
    let costs: Vec<_> = batch.claims.iter().map(|claim| claim.cost).collect();
    Ok(Reservation {
        secret: session::random(),
        expires_at: 0,
        closed: false,
        request: Id::of(&stored::encode(&(cost, costs), Vec::new())).0,
        answer: None,
        reads_cost: own_costs().any(|cost| cost.is_none()),
        context: Json::from(read.as_object().map(|read| reads.select(read))).to_string(),
        reads,
        charges: Vec::new(),
    })
}

fn charges(rule_set: &RuleSet, batch: &Batch<'_>, decision: &Decision) -> Result<Vec<Charge>> {
    let rules = batch.requests.iter().zip(&batch.claims).zip(&decision.verdicts);
    let charged = rules.filter(|(_, verdict)| verdict.reason.is_none());
    let charges = charged.map(|((request, claim), verdict)| {
        let source = request.source;
        let own_cost = rule_set.member(&source.rule)?.rule.cost.as_ref();
        Ok(Charge {
            rule_set: source.rule_set.clone(),
            generation: source.generation,
            rule: source.rule.clone(),
            key: request.key.clone(),
            home: source.home,
            storage: source.storage,
            policy: claim.policy,
            shadow: claim.shadow,
            cost: claim.cost,
            until: verdict.charged_until,
            pricing: own_cost.map(|cost| cost.source.to_string()),
        })
    });
    charges.collect()
}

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
    let (mut targets, mut claims) = (Vec::new(), Vec::new());
    for Charge {
        rule_set: owner,
        generation,
        rule,
        key,
        home,
        storage,
        policy,
        shadow,
        cost,
        ..
    } in charges
    {
        let identity = Identity {
            rule_set: owner,
            generation: *generation,
            rule,
            key,
            shape: policy.shape,
            home: *home,
        };
        // An edit since may have moved the counter to the logged table, or changed its limit.
        let today = rule_set
            .member(rule)
            .ok()
            .filter(|today| (&today.source.rule_set, today.source.home) == (owner, *home));
        let storage = today.map_or(*storage, |today| today.source.storage);
        let limit = today.and_then(|today| today.rule.fixed_limit(policy.shape)).or(policy.limit);
        targets.push((policy.shape != Shape::Unlimited).then_some(Target {
            identity,
            storage,
            counts: Counts::Commits,
        }));
        claims.push(Claim {
            policy: Policy { limit, ..*policy },
            cost: *cost,
            block_for: None,
            shadow: *shadow,
        });
    }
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
