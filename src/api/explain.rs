//! `rl_explain`: what each rule makes of a call.

use rate_limit_core::overrides::Overrides;
use rate_limit_core::rule::{Mode, Rule};
use rate_limit_core::time::SECOND;
use rate_limit_core::{Act, Amount, Call, Error, Reason, Result, Shape, Verdict};
use serde_json::{Value as Json, json};

use super::json::{number, time};
use super::report::seconds;
use super::{arguments, overrides};
use crate::catalog::{Right, require_observer};
use crate::engine::{ApplyingRule, Clock, Evaluation, Limiter, Member};
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::Encoder;
use crate::pg::{Jsonb, JsonbBuf, Postgres};

crate::sql_functions!(rl_explain);

/// A call that has been tried without charging it.
struct Trial<'a> {
    rule_set: &'a Limiter,
    context: Jsonb<'a>,
    overrides: Overrides,
    evaluation: Evaluation<'a>,
    /// The rules that could not be worked out, by name.
    failures: Vec<(&'a str, Error)>,
}

fn rl_explain(args: &mut Args<'_>) -> Result<Output> {
    let rule_set = if require_observer().is_ok() {
        Limiter::find(&args.text("rule_set")?)?
    } else {
        arguments::rule_set(args, Right::Use)?
    };
    let context = arguments::context(args)?;
    let trial = Trial::run(&rule_set, &context, arguments::cost(args)?)?;
    let rules = rule_set.members.iter().map(|member| JsonbBuf::from_value(&trial.explain(member)?));
    Encoder::build_array(rules).map(Output::Jsonb)
}

impl<'a> Trial<'a> {
    fn run(rule_set: &'a Limiter, context: &'a Jsonb<'a>, cost: Amount) -> Result<Self> {
        let mut failures = Vec::new();
        let overrides = rule_set.overrides(context)?;
        let mut evaluation =
            rule_set.resolve_with_endings(&overrides, context, cost, |member, error| {
                failures.push((member.rule.name.as_str(), error.clone()));
            })?;
        // The rules of a banned call are shown too.
        let banned_until = evaluation.ban.take().map(|ban| ban.until);
        evaluation.decide(Call::booking(Act::Peek), Clock::current()?)?;
        if let Some(until) = banned_until {
            for rule in &mut evaluation.rules {
                rule.verdict.reason = Some(Reason::Banned);
                rule.verdict.available_at = rule.verdict.available_at.max(until);
            }
        }
        Ok(Self { rule_set, context: *context, overrides, evaluation, failures })
    }

    fn explain(&self, member: &Member) -> Result<Json> {
        let rule = &member.rule;
        let applying =
            self.evaluation.rules.iter().find(|it| it.resolved.member.rule.name == rule.name);
        let mut object = json!({
            "name": rule.name,
            "rule_set": member.rule_set,
            "mode": rule.mode.name(),
            "applies": applying.is_some(),
            "why": self.why(rule),
        });
        if rule.mode != Mode::Off
            && let Some(pause) = self.overrides.pause(rule)
        {
            object["mode"] = Mode::Shadow.name().into();
            object["paused_until"] = time(pause.until);
        }
        if let Some(applied) =
            self.rule_set.applied_override(member, &self.context, &self.overrides)
        {
            object["override"] = overrides::to_json(applied)?;
        }
        if let Some(applying) = applying {
            object["key"] = applying.resolved.key.as_str().into();
            object["case"] = (applying.resolved.case + 1).into();
            object["cost"] = number(applying.claim.cost);
            object["counts"] = self.evaluation.counts(applying).name().into();
            object["storage"] = member.storage(applying.claim.policy.shape).name().into();
            object["parameters"] = parameters(applying);
            object["state"] = state(&applying.verdict);
        }
        Ok(object)
    }

    /// Why the rule applies, or does not.
    fn why(&self, rule: &Rule<Postgres>) -> String {
        let when: Vec<_> = rule.when().collect();
        if let Some((_, error)) = self.failures.iter().find(|(name, _)| *name == rule.name) {
            format!("it cannot be worked out: {error}")
        } else if rule.mode == Mode::Off {
            "mode is off".to_owned()
        } else if self.overrides.exemption(rule).is_some() {
            "the call is exempt".to_owned()
        } else if when.is_empty() {
            "it has no \"when\"".to_owned()
        } else if let Ok(Some(unmet)) = rule.unmet_condition(&self.context) {
            format!("\"when\" is false: {}", unmet.text())
        } else {
            format!("\"when\" is true: {}", when.join(", and "))
        }
    }
}

/// The policy in a rule document's words, with every path worked out.
fn parameters(rule: &ApplyingRule<'_>) -> Json {
    let (claim, policy) = (&rule.claim, &rule.claim.policy);
    let (algorithm, limit_name, rate_name) = match policy.shape {
        Shape::Concurrency { .. } => ("concurrency", "limit", ""),
        Shape::FixedWindow { .. } | Shape::FirstCallWindow { .. } => ("fixed_window", "limit", ""),
        Shape::SlidingLog { .. } => ("sliding_window", "limit", ""),
        Shape::SlidingCounter { .. } => ("sliding_window_counter", "limit", ""),
        Shape::Quota { .. } => ("quota", "limit", ""),
        Shape::Allocation => ("allocation", "limit", ""),
        Shape::TokenBucket => ("token_bucket", "capacity", "refill_rate"),
        Shape::LeakyBucket => ("leaky_bucket", "capacity", "leak_rate"),
        Shape::Shaper => ("shaping_leaky_bucket", "capacity", "leak_rate"),
        Shape::Gcra => ("gcra", "burst", ""),
        Shape::Block | Shape::Account | Shape::FormerHistory | Shape::Unlimited => {
            ("unlimited", "", "")
        }
    };
    let mut object = json!({"algorithm": algorithm});
    if let Some(limit) = policy.limit {
        object[limit_name] = number(limit);
    }
    if let Some(span) = claim.block_for {
        object["block_for"] = number(seconds(span));
    }
    match (policy.shape, policy.rate) {
        (Shape::Gcra, Some(rate)) => {
            object["interval"] = number(seconds(rate.time_for(Amount::ONE)))
        }
        (_, Some(rate)) => {
            let (units, per) = rate.in_units(SECOND);
            object[rate_name] = number(units);
            object["per"] = number(seconds(per));
        }
        (Shape::Quota { period: Some(period) }, _) => {
            object["period"] = period.to_string().into();
            object["time_zone"] = rule.resolved.calendar.map(|it| it.zone.name()).into();
            object["period_start"] = time(policy.period.map(|(start, _)| start));
            object["period_end"] = time(policy.period.map(|(_, end)| end));
        }
        _ => {
            if let Some(window) = policy.window() {
                object["window"] = number(seconds(window));
            }
        }
    }
    match policy.shape {
        Shape::SlidingCounter { slices, .. } => object["slices"] = slices.into(),
        Shape::FirstCallWindow { .. } => object["start"] = "first_call".into(),
        Shape::Concurrency { held_by } => object["held_by"] = held_by.name().into(),
        Shape::Shaper if policy.burst > Amount::ZERO => object["burst"] = number(policy.burst),
        Shape::Quota { .. } | Shape::Allocation if policy.limit.is_none() => {
            object["limit"] = "unlimited".into()
        }
        _ => {}
    }
    if let Some(periods) = rule.account.periods.as_ref().filter(|it| it.current.kept_until > 0) {
        object["kept_until"] = time(periods.current.kept_until);
    }
    if let Some(calendar) = rule.resolved.calendar.filter(|it| it.rollover > 0) {
        object["rollover"] = calendar.rollover.into();
    }
    if policy.overage > Amount::MAX {
        object["overage"] = "unlimited".into();
    } else if policy.overage > Amount::ZERO {
        object["overage"] = number(policy.overage);
    }
    object
}

fn state(verdict: &Verdict) -> Json {
    let mut object = json!({
        "allowed": verdict.reason.is_none(),
        "reason": verdict.reason.map(Reason::name),
        "used": number(verdict.reading.used),
        "remaining": number(verdict.reading.remaining),
        "reset_at": time(verdict.reading.reset_at),
        "available_at": time(verdict.available_at),
        "blocked_until": time(verdict.blocked_until),
    });
    if verdict.credit() > Some(Amount::ZERO) {
        object["credit"] = number(verdict.credit());
    }
    object
}
