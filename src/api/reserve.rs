//! Budgets: reserving on an estimate.

use rate_limit_core::reads::Reads;
use rate_limit_core::reservation::{Charge, Reservation, Token};
use rate_limit_core::{Act, Amount, Call, Decision, Error, Id, Result, stored};
use serde_json::Value as Json;

use super::{arguments, report};
use crate::catalog::{Right, RuleSet};
use crate::ledger::{Batch, Clock};
use crate::pg::function::{Args, Output};
use crate::pg::{Jsonb, JsonbBuf, session};
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow};

crate::sql_functions!(rl_reserve);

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
