//! `rl_guard`, the trigger that limits writes to a table.

use rate_limit_core::host::Found;
use rate_limit_core::{Amount, Call, ErrorKind, Result};

use super::lazy::{Lazy, Members};
use super::{report, request};
use crate::catalog::{self, Right};
use crate::ledger::{Answers, Clock};
use crate::pg::function::{Args, Output};
use crate::pg::trigger::Column;
use crate::pg::{JsonbBuf, Writer};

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
    let context = Lazy::new(Row { columns, rl: rl.transpose()? });
    if rule_set.try_shortcut(&context, Amount::ONE, Answers::Yes)?.is_none() {
        let mut batch = rule_set.resolve(&context, Amount::ONE, false)?;
        let decision = batch.decide(Call::immediate(), Clock::current()?)?;
        report::enforce(&batch, &decision)?;
    }
    Ok(trigger.proceed(&[]))
}

/// The columns that the rules read.
struct Row<'a> {
    columns: Vec<(String, Column<'a>)>,
    rl: Option<JsonbBuf>,
}

impl Members for Row<'_> {
    fn simple(&self, name: &str) -> Option<Found<'_>> {
        self.columns.iter().find(|(column, _)| column == name)?.1.simple()
    }

    fn build(&self) -> JsonbBuf {
        Writer::object(|context| {
            for (name, column) in &self.columns {
                match column.to_jsonb() {
                    Some(value) => context.key(name).jsonb(value.get()),
                    None => context.key(name).null(),
                }
            }
            self.rl.iter().for_each(|rl| context.key(RL).jsonb(rl.get()));
        })
    }
}
