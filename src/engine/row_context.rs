//! A table's row as the context of a call.

use std::cell::OnceCell;

use rate_limit_core::host::{Absence, Context, Found, Host, Step};
use rate_limit_core::{Result, names};

use crate::pg::json_encoder::Field;
use crate::pg::trigger::{Column, Columns};
use crate::pg::{Jsonb, JsonbBuf, Postgres, Row, session};

/// The member of the context that no column overrides.
pub const RL: &str = "rl";

/// The columns that the rules read. They are made into jsonb only if a path needs that.
pub struct RowContext<'a> {
    row: Option<Row<'a>>,
    columns: Columns<'a>,
    /// The value of [`RL`].
    pub rl: Option<JsonbBuf>,
    /// An object with further members, which the columns override.
    pub under: Option<JsonbBuf>,
    whole: OnceCell<JsonbBuf>,
}

type Path = <Postgres as Host>::Path;

impl Context<Postgres> for RowContext<'_> {
    fn member(&self, path: &[Step]) -> Found<'_> {
        session::check_for_interrupts();
        let simple = match path {
            [Step::Name(name)] if name != RL => match self.column(name) {
                Some(column) => column.simple(),
                None => Some(self.under.as_ref().map_or(Found::Nothing, |it| it.get().at(path))),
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
                match (near, &self.under) {
                    (Some((name, _)), _) => Absence::NearMiss { depth: 0, name: name.into() },
                    (None, Some(under)) => under.get().absence(path),
                    (None, None) => Absence::Missing,
                }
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
    pub fn new(row: Option<Row<'a>>, is_read: impl Fn(&str) -> bool) -> Result<Self> {
        let columns = row.map(|row| row.columns(|name| name != RL && is_read(name)));
        let columns = columns.transpose()?.unwrap_or_default();
        Ok(Self { row, columns, rl: None, under: None, whole: OnceCell::new() })
    }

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
        let own = JsonbBuf::object(&members);
        match &self.under {
            Some(under) => under.get().merge(own.get()),
            None => own,
        }
    }
}
