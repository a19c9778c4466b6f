//! What a trigger function is told, and the columns of an arbitrary table as JSON.

use std::borrow::Cow;
use std::ffi::{CStr, c_void};
use std::ptr;

use pgrx::PgList;
use pgrx::pg_sys::ffi::pg_guard_ffi_boundary;
use pgrx::pg_sys::{self, Datum, Oid};
use rate_limit_core::host::Found;
use rate_limit_core::{ErrorKind, Result};
use smallvec::SmallVec;

use super::function::{Args, Output, TriggerResult};
use super::jsonb::JsonbBuf;
use super::row::Row;
use super::text::{from_cstring, from_server};
use super::value::{Value, borrow_columns};
use super::varlena::Varlena;
use super::{scalar, session};

pub struct Trigger<'a>(&'a pg_sys::TriggerData);

impl<'a> Args<'a> {
    pub fn trigger(&self) -> Result<Trigger<'a>> {
        // SAFETY: the context is null or a node, and a `TriggerData` lasts for the call.
        unsafe {
            if pgrx::called_as_trigger(self.fcinfo) {
                return Ok(Trigger(&*(*self.fcinfo).context.cast()));
            }
        }
        Err(ErrorKind::BadTrigger.error("this function can only be called as a trigger"))
    }
}

impl<'a> Trigger<'a> {
    pub fn operation(&self) -> &'static str {
        match self.0.tg_event & pg_sys::TRIGGER_EVENT_OPMASK {
            pg_sys::TRIGGER_EVENT_INSERT => "INSERT",
            pg_sys::TRIGGER_EVENT_UPDATE => "UPDATE",
            pg_sys::TRIGGER_EVENT_DELETE => "DELETE",
            _ => "TRUNCATE",
        }
    }

    pub fn is_after(&self) -> bool {
        self.0.tg_event & pg_sys::TRIGGER_EVENT_TIMINGMASK == pg_sys::TRIGGER_EVENT_AFTER
    }

    pub fn table(&self) -> Oid {
        // SAFETY: the relation is open.
        unsafe { (*self.0.tg_relation).rd_id }
    }

    pub fn table_owner(&self) -> Oid {
        // SAFETY: the relation is open.
        unsafe { (*(*self.0.tg_relation).rd_rel).relowner }
    }

    /// For a trigger that a partition has inherited, the name of the partitioned table.
    pub fn table_name(&self) -> String {
        unsafe extern "C-unwind" {
            fn get_partition_ancestors(table: Oid) -> *mut pg_sys::List;
        }
        // SAFETY: the ancestors are a list of OIDs, whose tables exist while a partition is open.
        unsafe {
            let ancestors = (*self.0.tg_trigger).tgisclone.then(|| {
                PgList::<c_void>::from_pg(pg_guard_ffi_boundary(|| {
                    get_partition_ancestors(self.table())
                }))
            });
            let root = ancestors.and_then(|ancestors| ancestors.iter_oid().last());
            let name = pg_sys::get_rel_name(root.unwrap_or(self.table()));
            if name.is_null() { String::new() } else { from_cstring(name) }
        }
    }

    /// The argument in CREATE TRIGGER, if there is exactly one.
    pub fn argument(&self) -> Option<Cow<'a, str>> {
        // SAFETY: there are `tgnargs` C strings, which last for the call.
        unsafe {
            let trigger = &*self.0.tg_trigger;
            (trigger.tgnargs == 1).then(|| from_server(CStr::from_ptr(*trigger.tgargs).to_bytes()))
        }
    }

    fn row_of(&self, tuple: pg_sys::HeapTuple) -> Option<Row<'a>> {
        let for_row = self.0.tg_event & pg_sys::TRIGGER_EVENT_ROW != 0;
        // SAFETY: a row trigger's tuples are the relation's, and last for the call.
        for_row.then(|| unsafe { Row::new(tuple, (*self.0.tg_relation).rd_att) })
    }

    /// The new row, or the old one for DELETE. A statement trigger has none.
    pub fn row(&self) -> Option<Row<'a>> {
        self.row_of(if self.operation() == "UPDATE" {
            self.0.tg_newtuple
        } else {
            self.0.tg_trigtuple
        })
    }

    /// The row as it was before an UPDATE.
    pub fn updated_row(&self) -> Option<Row<'a>> {
        if self.operation() == "UPDATE" { self.row_of(self.0.tg_trigtuple) } else { None }
    }

    /// Deletes the row that has the primary key of the one that is about to be inserted. Waits for
    /// whoever is writing it.
    pub fn delete_row_with_same_key(&self) {
        assert!(self.operation() == "INSERT" && !self.is_after() && self.row().is_some());
        let (table, mode) = (self.0.tg_relation, pg_sys::LockTupleMode::LockTupleExclusive);
        // SAFETY: such a trigger's slot has the new row, and the statement has locked the table
        // for writing. The search is the one that logical replication makes, and locks its find.
        unsafe {
            let index = pg_sys::RelationGetReplicaIndex(table);
            if index == Oid::INVALID {
                return;
            }
            let (new, old) =
                (self.0.tg_trigslot, pg_sys::table_slot_create(table, ptr::null_mut()));
            pg_sys::slot_getallattrs(new);
            if pg_sys::RelationFindReplTupleByIndex(table, index, mode, new, old) {
                pg_sys::simple_heap_delete(table, &raw mut (*old).tts_tid);
            }
            pg_sys::ExecDropSingleTupleTableSlot(old);
        }
    }

    /// Leaves the row out, with no error.
    pub fn skip(&self) -> Output {
        Output::Trigger(TriggerResult(ptr::null_mut()))
    }

    /// Lets the operation go ahead, with some columns of [`Self::row`] replaced.
    pub fn proceed(&self, changes: &[(usize, Value<'_>)]) -> Output {
        let Some(row) = self.row() else { return Output::Trigger(TriggerResult(ptr::null_mut())) };
        let mut tuple = row.tuple;
        for (column, value) in changes {
            // SAFETY: the datum has the column's type, and a column that is not there is an error.
            unsafe {
                let datum = value.for_column(row.columns, *column);
                let (number, null) = (&mut (*column as i32 + 1), &mut datum.is_none());
                let datum = &mut datum.unwrap_or(Datum::null());
                tuple =
                    pg_sys::heap_modify_tuple_by_cols(tuple, row.columns, 1, number, datum, null);
            }
        }
        Output::Trigger(TriggerResult(tuple))
    }
}

/// With their names.
pub type Columns<'a> = SmallVec<[(Cow<'a, str>, Column<'a>); 4]>;

/// A column of any type.
pub struct Column<'a> {
    row: Row<'a>,
    index: usize,
    kind: Oid,
}

impl<'a> Row<'a> {
    /// The columns whose names `wanted` chooses.
    pub fn columns(self, mut wanted: impl FnMut(&str) -> bool) -> Result<Columns<'a>> {
        // SAFETY: the descriptor outlives this function.
        let columns = unsafe { borrow_columns(self.columns) };
        let mut chosen = Columns::new();
        for (index, column) in columns.iter().enumerate().filter(|(_, column)| !column.attisdropped)
        {
            // SAFETY: a name ends with a zero byte within its array, which lasts as long as the row.
            let name =
                from_server(unsafe { CStr::from_ptr(column.attname.data.as_ptr()) }.to_bytes());
            if wanted(&name) {
                // A trigger's row has NULL there, so a `when` would silently never hold.
                if column.attgenerated as u8 == b'v' {
                    let message =
                        format!("a rule cannot read the virtual generated column \"{name}\"");
                    return Err(ErrorKind::Unsupported
                        .error(message)
                        .hint("Make the column STORED."));
                }
                chosen.push((name, Column { row: self, index, kind: column.atttypid }));
            }
        }
        Ok(chosen)
    }
}

impl<'a> Column<'a> {
    /// The value, if it is of a type that is common in keys and quick to read.
    pub fn simple(&self) -> Option<Found<'a>> {
        let Some(datum) = self.row.datum(self.index, self.kind) else { return Some(Found::Null) };
        // SAFETY: the datum has the column's type, and lasts as long as the row.
        unsafe { scalar::read(datum, self.kind) }
    }

    /// `to_jsonb` of the value, with no setting of the writer's having a say: another time zone
    /// must not make another key.
    pub fn to_jsonb(&self) -> Option<JsonbBuf> {
        const PLAIN: [Oid; 10] = [
            pg_sys::BOOLOID,
            pg_sys::INT2OID,
            pg_sys::INT4OID,
            pg_sys::INT8OID,
            pg_sys::NUMERICOID,
            pg_sys::TEXTOID,
            pg_sys::VARCHAROID,
            pg_sys::UUIDOID,
            pg_sys::INETOID,
            pg_sys::JSONBOID,
        ];
        const FIXED: [(&CStr, &str); 5] = [
            (c"timezone", "GMT"),
            (c"datestyle", "ISO, YMD"),
            (c"intervalstyle", "postgres"),
            (c"extra_float_digits", "1"),
            (c"bytea_output", "hex"),
        ];
        let datum = self.row.datum(self.index, self.kind)?;
        // SAFETY: `to_jsonb` learns its argument's type from the expression, which is made to say
        // the column's. Ending the nest level, here or by the abort, restores the settings.
        unsafe {
            let level = (!PLAIN.contains(&self.kind)).then(|| pg_sys::NewGUCNestLevel());
            if level.is_some() {
                for (name, value) in FIXED {
                    session::set(name, value, pg_sys::GucAction::GUC_ACTION_SAVE);
                }
            }
            let argument = pg_sys::makeVar(1, 1, self.kind, -1, Oid::INVALID, 0);
            let (function, none) = (Oid::from(pg_sys::F_TO_JSONB), Oid::INVALID);
            let arguments = pg_sys::lappend(ptr::null_mut(), argument.cast());
            let mut info = pg_sys::FmgrInfo::default();
            pg_sys::fmgr_info(function, &mut info);
            let form = pg_sys::CoercionForm::COERCE_EXPLICIT_CALL;
            info.fn_expr =
                pg_sys::makeFuncExpr(function, pg_sys::JSONBOID, arguments, none, none, form)
                    .cast();
            let jsonb = Varlena::copy_of(pg_sys::FunctionCall1Coll(&mut info, none, datum));
            if let Some(level) = level {
                pg_sys::AtEOXact_GUC(true, level);
            }
            Some(JsonbBuf(jsonb))
        }
    }
}
