//! `rl_simulate`: replaying calls against rules, with counters of its own.

use rate_limit_core::simulate::{Answer, Simulation};
use rate_limit_core::time::plausible;
use rate_limit_core::{Error, ErrorKind, Result};

use super::arguments;
use crate::catalog::overrides::OverrideFinder;
use crate::catalog::{self, require_observer};
use crate::pg::function::{Args, Output};
use crate::pg::{Value, cursor, settings};

crate::sql_functions!(rl_simulate);

fn rl_simulate(args: &mut Args<'_>) -> Result<Output> {
    require_observer()?;
    let rules = catalog::compile_document(&args.jsonb("rules")?.to_value()?)?;
    let finder = OverrideFinder::new(None, &rules);
    let mut simulation = Simulation::new(rules, settings::max_memory());
    let (query, mut rows, mut number) = (args.text("query")?, args.rows(), 0u64);
    cursor::each_timed_row(&query, |at, context| {
        number += 1;
        let mut replay = || {
            let (at, context) = at
                .zip(context)
                .ok_or_else(|| ErrorKind::Null.error("at and context must not be null"))?;
            let (at, context) = (plausible(at)?, arguments::object(context)?);
            let answer = simulation.call(at, &context, &finder.find(&context, at)?)?;
            let failed = if let Answer::Denied(rule) = answer { Some(rule) } else { None };
            rows.push(&[
                Value::Time(at),
                Value::Jsonb(context),
                Value::Bool(answer == Answer::Allowed),
                Value::maybe(failed, Value::Text),
            ]);
            Ok(())
        };
        replay().map_err(|error: Error| error.within(format_args!("row {number}")))
    })?;
    Ok(Output::Void)
}
