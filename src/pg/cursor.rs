//! Streaming the rows of a user's query.

use std::{ptr, slice};

use pgrx::pg_sys::{self, Oid};
use rate_limit_core::time::Instant;
use rate_limit_core::{Error, Result};

use super::context::scoped;
use super::error::keeping_sqlstate;
use super::jsonb::Jsonb;
use super::row::Row;
use super::text::to_cstring;

const BATCH: i64 = 256;

/// Runs a read-only query for rows of `(timestamptz, jsonb)`, with the current user's rights.
pub fn each_timed_row(
    query: &str,
    mut visit: impl FnMut(Option<Instant>, Option<Jsonb<'_>>) -> Result<()>,
) -> Result<()> {
    let columns = Columns {
        types: &[pg_sys::TIMESTAMPTZOID, pg_sys::JSONBOID],
        description: "the columns (at timestamptz, context jsonb)",
    };
    // SAFETY: an `Err` from here is raised, as it must be with SPI still connected.
    unsafe { keeping_sqlstate(|| stream(query, columns, |row| visit(row.time(0), row.jsonb(1)))) }
}

/// The same for rows of one jsonb.
pub fn each_value(
    query: &str,
    mut visit: impl FnMut(Option<Jsonb<'_>>) -> Result<()>,
) -> Result<()> {
    let columns = Columns { types: &[pg_sys::JSONBOID], description: "one column of jsonb" };
    // SAFETY: as above.
    unsafe { keeping_sqlstate(|| stream(query, columns, |row| visit(row.jsonb(0)))) }
}

/// What a query must return.
struct Columns {
    types: &'static [Oid],
    description: &'static str,
}

fn stream(
    query: &str,
    wanted: Columns,
    mut visit: impl FnMut(Row<'_>) -> Result<()>,
) -> Result<()> {
    // SAFETY: the usual use of an SPI cursor. A batch is freed after its rows have been visited,
    // and an error leaves the rest to the abort.
    unsafe {
        pg_sys::SPI_connect();
        let (no_types, no_values, options) =
            (ptr::null_mut(), ptr::null_mut(), pg_sys::CURSOR_OPT_NO_SCROLL as i32);
        let portal = pg_sys::SPI_cursor_open_with_args(
            ptr::null(),
            to_cstring(query),
            0,
            no_types,
            no_values,
            ptr::null(),
            true,
            options,
        );
        let columns = (*portal).tupDesc;
        let types = (1..=(*columns).natts).map(|column| pg_sys::SPI_gettypeid(columns, column));
        if !types.eq(wanted.types.iter().copied()) {
            return Err(Error::invalid(format!("query: must return {}", wanted.description)));
        }
        loop {
            pg_sys::SPI_cursor_fetch(portal, true, BATCH);
            let (batch, count) = (pg_sys::SPI_tuptable, pg_sys::SPI_processed as usize);
            if count == 0 {
                break;
            }
            for &tuple in slice::from_raw_parts((*batch).vals, count) {
                let row = Row::new(tuple, (*batch).tupdesc);
                scoped(|| visit(row))?;
            }
            pg_sys::SPI_freetuptable(batch);
        }
        pg_sys::SPI_cursor_close(portal);
        pg_sys::SPI_finish();
    }
    Ok(())
}
