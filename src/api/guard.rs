//! `rl_guard`, the trigger that limits writes to a table.

use std::cell::OnceCell;

use rate_limit_core::host::{Context, Found, Host};
use rate_limit_core::{Amount, Call, ErrorKind, Result};

use super::{report, request};
use crate::catalog::{self, Right};
use crate::ledger::Clock;
use crate::pg::function::{Args, Output};
use crate::pg::trigger::Column;
use crate::pg::{Jsonb, JsonbBuf, Postgres, Writer};

crate::sql_functions!(rl_guard);

/// The member of the context that no column overrides.
const RL: &str = "rl";

fn rl_guard(args: &mut Args<'_>) -> Result<Output> {
    let trigger = args.trigger()?;
    let misuse = |message: &str| ErrorKind::BadTrigger.error(message);
    let name = trigger
        .argument()
        .ok_or_else(|| misuse("rl_guard takes one argument, the rule set's name"))?;
    if trigger.row().is_some() && !trigger.is_after() {
        return Err(misuse("rl_guard must be an AFTER trigger when it is FOR EACH ROW")
            .hint("A BEFORE trigger would also charge for rows that ON CONFLICT skips."));
    }
    let rule_set = catalog::get(&name, trigger.table_owner(), Right::Use)?;
    let rl = rule_set.reads.touches(&[RL]).then(|| {
        request::request(|rl| {
            rl.key("op").text(trigger.operation());
            rl.key("table").text(trigger.table_name().as_str());
        })
    });
    let is_read = |column: &str| column != RL && rule_set.reads.touches(&[column]);
    let columns = trigger.row().map(|row| row.columns(is_read)).transpose()?.unwrap_or_default();
    let context = RowContext { columns, rl: rl.transpose()?, whole: OnceCell::new() };
    let mut batch = rule_set.resolve(&context, Amount::ONE, false)?;
    let decision = batch.decide(Call::immediate(), Clock::current()?)?;
    report::enforce(&batch, &decision)?;
    Ok(trigger.proceed(&[]))
}

/// The columns that the rules read. They are made into jsonb only if a path needs that.
struct RowContext<'a> {
    columns: Vec<(String, Column<'a>)>,
    rl: Option<JsonbBuf>,
    whole: OnceCell<JsonbBuf>,
}

impl RowContext<'_> {
    fn whole(&self) -> Jsonb<'_> {
        let build = |context: &mut Writer| {
            for (name, column) in &self.columns {
                match column.to_jsonb() {
                    Some(value) => context.key(name).jsonb(value.get()),
                    None => context.key(name).null(),
                }
            }
            self.rl.iter().for_each(|rl| context.key(RL).jsonb(rl.get()));
        };
        self.whole.get_or_init(|| Writer::object(build)).get()
    }
}

type Path = <Postgres as Host>::Path;

impl Context<Postgres> for RowContext<'_> {
    fn member(&self, names: &[String]) -> Found<'_> {
        let column = self.columns.iter().find(|(name, _)| names == std::slice::from_ref(name));
        column.and_then(|(_, column)| column.simple()).unwrap_or_else(|| self.whole().find(names))
    }

    fn matches(&self, predicate: &Path) -> std::result::Result<Option<bool>, String> {
        self.whole().matches(predicate)
    }

    fn query(&self, path: &Path) -> std::result::Result<Found<'_>, String> {
        self.whole().select(path)
    }
}
