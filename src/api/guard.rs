//! `rl_guard`, the trigger that limits writes to a table.

use std::cell::OnceCell;

use rate_limit_core::host::{Absence, Context, Found, Host, Step};
use rate_limit_core::{Amount, Call, ErrorKind, Result, names};

use super::{report, request};
use crate::catalog::Right;
use crate::engine::{Clock, Limiter};
use crate::pg::function::{Args, Output};
use crate::pg::json_encoder::Field;
use crate::pg::trigger::{Column, Columns, Trigger};
use crate::pg::{Jsonb, JsonbBuf, Postgres, Row, session};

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
    let rule_set = Limiter::get(&name, trigger.table_owner(), Right::Use)?;
    let matched = rule_set.finder.paths()?;
    let reads = |name: &str| {
        rule_set.reads.touches(&[name])
            || matched
                .iter()
                .any(|path| matches!(&path.0[..], [Step::Name(first), ..] if first == name))
    };
    let rl = reads(RL).then(|| describe(&trigger));
    let is_read = |column: &str| column != RL && reads(column);
    let columns = trigger.row().map(|row| row.columns(is_read)).transpose()?.unwrap_or_default();
    let context =
        RowContext { row: trigger.row(), columns, rl: rl.transpose()?, whole: OnceCell::new() };
    let mut evaluation = rule_set.resolve(&context, Amount::ONE)?;
    let decision = evaluation.decide(Call::immediate(), Clock::current()?)?;
    report::enforce(&evaluation, &decision)?;
    Ok(trigger.proceed(&[]))
}

/// The value of [`RL`].
fn describe(trigger: &Trigger<'_>) -> Result<JsonbBuf> {
    request::request(&[
        ("op", Field::Text(Some(trigger.operation()))),
        ("table", Field::Text(Some(&trigger.table_name()))),
    ])
}

/// The columns that the rules read. They are made into jsonb only if a path needs that.
struct RowContext<'a> {
    row: Option<Row<'a>>,
    columns: Columns<'a>,
    rl: Option<JsonbBuf>,
    whole: OnceCell<JsonbBuf>,
}

type Path = <Postgres as Host>::Path;

impl Context<Postgres> for RowContext<'_> {
    fn member(&self, path: &[Step]) -> Found<'_> {
        session::check_for_interrupts();
        let simple = match path {
            [Step::Name(name)] if name != RL => match self.column(name) {
                Some(column) => column.simple(),
                None => Some(Found::Nothing),
            },
            _ => None,
        };
        simple.unwrap_or_else(|| self.whole().at(path))
    }

    fn absence(&self, path: &[Step]) -> Absence {
        match path {
            [Step::Name(wanted), ..] if wanted != RL && self.column(wanted).is_none() => {
                let near = self.row.map(|row| row.columns(|name| names::same(name, wanted)));
                let near = near.and_then(|columns| columns.ok()?.pop());
                near.map_or(Absence::Missing, |(name, _)| Absence::NearMiss {
                    depth: 0,
                    name: name.into(),
                })
            }
            _ => self.whole().absence(path),
        }
    }

    fn matches(&self, predicate: &Path) -> std::result::Result<Option<bool>, String> {
        self.whole().matches(predicate)
    }

    fn query(&self, path: &Path) -> std::result::Result<Found<'_>, String> {
        self.whole().select(path)
    }
}

impl<'a> RowContext<'a> {
    fn column(&self, name: &str) -> Option<&Column<'a>> {
        self.columns.iter().find(|(own, _)| own == name).map(|(_, column)| column)
    }

    fn whole(&self) -> Jsonb<'_> {
        self.whole.get_or_init(|| self.build()).get()
    }

    fn build(&self) -> JsonbBuf {
        let values: Vec<_> = self.columns.iter().map(|(_, column)| column.to_jsonb()).collect();
        let mut members = Vec::new();
        for ((name, _), value) in self.columns.iter().zip(&values) {
            let value = value.as_ref().map_or(Field::Text(None), |value| Field::Jsonb(value.get()));
            members.push((name.as_ref(), value));
        }
        if let Some(rl) = &self.rl {
            members.push((RL, Field::Jsonb(rl.get())));
        }
        JsonbBuf::object(&members)
    }
}
