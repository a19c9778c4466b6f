//! `rl_guard`, the trigger that limits writes to a table.

use std::borrow::Cow;

use rate_limit_core::host::Step;
use rate_limit_core::{Amount, Call, Error, ErrorKind, Result};

use super::{report, request};
use crate::catalog::Right;
use crate::engine::{Clock, Limiter, RL, RowContext};
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::Field;
use crate::pg::trigger::Trigger;

crate::sql_functions!(rl_guard);

fn rl_guard(args: &mut Args<'_>) -> Result<Output> {
    let trigger = args.trigger()?;
    let arguments = Arguments::of(&trigger, "rl_guard")?;
    if trigger.row().is_some() && !trigger.is_after() {
        return Err(ErrorKind::BadTrigger
            .error("rl_guard must be an AFTER trigger when it is FOR EACH ROW")
            .hint("A BEFORE trigger would also charge for rows that ON CONFLICT skips."));
    }
    let rule_set = Limiter::get(&arguments.rule_set, trigger.table_owner(), Right::Use)?;
    let context = context(&trigger, &rule_set, &arguments)?;
    let mut evaluation = rule_set.resolve(&context, Amount::ONE)?;
    let decision = evaluation.decide(Call::immediate(), Clock::current()?)?;
    report::enforce(&evaluation, &decision)?;
    Ok(trigger.proceed(&[]))
}

/// Those in CREATE TRIGGER.
pub(super) struct Arguments<'a> {
    pub rule_set: Cow<'a, str>,
    context_function: Option<Cow<'a, str>>,
}

impl<'a> Arguments<'a> {
    pub fn of(trigger: &Trigger<'a>, function: &str) -> Result<Self> {
        let mut given = trigger.arguments().into_iter();
        match (given.next(), given.next(), given.next()) {
            (Some(rule_set), context_function, None) => Ok(Self { rule_set, context_function }),
            _ => Err(ErrorKind::BadTrigger.error(format!(
                "{function} takes the rule set's name, and optionally a context function's"
            ))),
        }
    }
}

/// All that the rules and their overrides may read of a write.
pub(super) fn context<'a>(
    trigger: &Trigger<'a>,
    rule_set: &Limiter,
    arguments: &Arguments<'_>,
) -> Result<RowContext<'a>> {
    let matched = rule_set.finder.paths()?;
    let reads = |name: &str| {
        rule_set.reads.touches(&[name])
            || matched
                .iter()
                .any(|path| matches!(&path.0[..], [Step::Name(first), ..] if first == name))
    };
    let mut context = RowContext::new(trigger.row(), reads)?;
    if reads(RL) {
        context.rl = Some(request::request(&[
            ("op", Field::Text(Some(trigger.operation()))),
            ("table", Field::Text(Some(&trigger.table_name()))),
        ])?);
    }
    if let Some(function) = &arguments.context_function {
        context.under = trigger.context(function)?;
        if context.under.as_ref().is_some_and(|found| !found.get().is_object()) {
            let message = format!("context: function {function} must return a JSON object or NULL");
            return Err(Error::invalid(message));
        }
    }
    Ok(context)
}
