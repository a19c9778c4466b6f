//! What a trigger function is told, and the columns of an arbitrary table as JSON.

use std::borrow::Cow;
use std::ffi::CStr;
use std::ptr;

pub use pgrx::pg_sys::CommandId;
use pgrx::pg_sys::{self, Datum, Oid};
use rate_limit_core::host::Found;
use rate_limit_core::{ErrorKind, Result};
use smallvec::SmallVec;

use super::builtin::call;
use super::context_function::{ContextFunction, Prepared};
use super::function::{Args, Output, TriggerResult};
use super::jsonb::JsonbBuf;
use super::row::Row;
use super::text::from_server;
use super::user_table::UserTable;
use super::value::{Value, borrow_columns};
use super::varlena::Varlena;
use super::{scalar, session};

/// How many triggers are running, one within another.
pub fn depth() -> usize {
    // SAFETY: reads the backend's state, and takes no argument.
    unsafe { call(pg_sys::pg_trigger_depth, []).value() }
}

pub struct Trigger<'a> {
    data: &'a pg_sys::TriggerData,
    function: *mut pg_sys::FmgrInfo,
}

impl<'a> Args<'a> {
    pub fn trigger(&self) -> Result<Trigger<'a>> {
        // SAFETY: the context is null or a node, and a `TriggerData` lasts for the call.
        unsafe {
            if pgrx::called_as_trigger(self.fcinfo) {
                let call = &*self.fcinfo;
                return Ok(Trigger { data: &*call.context.cast(), function: call.flinfo });
            }
        }
        Err(ErrorKind::BadTrigger.error("this function can only be called as a trigger"))
    }
}

impl<'a> Trigger<'a> {
    pub fn operation(&self) -> &'static str {
        match self.data.tg_event & pg_sys::TRIGGER_EVENT_OPMASK {
            pg_sys::TRIGGER_EVENT_INSERT => "INSERT",
            pg_sys::TRIGGER_EVENT_UPDATE => "UPDATE",
            pg_sys::TRIGGER_EVENT_DELETE => "DELETE",
            _ => "TRUNCATE",
        }
    }

    pub fn is_after(&self) -> bool {
        self.data.tg_event & pg_sys::TRIGGER_EVENT_TIMINGMASK == pg_sys::TRIGGER_EVENT_AFTER
    }

    pub fn table(&self) -> Oid {
        // SAFETY: the relation is open.
        unsafe { (*self.data.tg_relation).rd_id }
    }

    pub fn table_owner(&self) -> Oid {
        // SAFETY: the relation is open.
        unsafe { (*(*self.data.tg_relation).rd_rel).relowner }
    }

    pub fn user_table(&self) -> UserTable {
        UserTable::find(self.table()).expect("an open table exists")
    }

    /// For a trigger that a partition has inherited, the name of the partitioned table.
    pub fn table_name(&self) -> String {
        let table = self.user_table();
        // SAFETY: the trigger lasts for the call.
        let is_inherited = unsafe { (*self.data.tg_trigger).tgisclone };
        let root = if is_inherited { table.with_ancestors().pop() } else { None };
        root.unwrap_or(table).name()
    }

    /// The arguments in CREATE TRIGGER.
    pub fn arguments(&self) -> SmallVec<[Cow<'a, str>; 2]> {
        // SAFETY: there are `tgnargs` C strings, which last for the call.
        unsafe {
            let trigger = &*self.data.tg_trigger;
            let texts =
                (0..trigger.tgnargs as usize).map(|n| CStr::from_ptr(*trigger.tgargs.add(n)));
            texts.map(|text| from_server(text.to_bytes())).collect()
        }
    }

    /// What the [`ContextFunction`] of this name, which is the same in each call of one trigger,
    /// returns for [`Self::row`]. The caller must raise an `Err`.
    pub fn context(&self, function: &str) -> Result<Option<JsonbBuf>> {
        let Some(row) = self.row() else {
            return Err(ErrorKind::BadTrigger.error("a context function needs FOR EACH ROW"));
        };
        // SAFETY: a statement has one `FmgrInfo` for each trigger of each table, and keeps the table
        // open for as long. Nothing else uses its `fn_extra`.
        unsafe {
            let info = self.function;
            if (*info).fn_extra.is_null() {
                let function = ContextFunction::find(function, self.user_table())?;
                (*info).fn_extra = Prepared::new(function, row, (*info).fn_mcxt).cast();
            }
            (*(*info).fn_extra.cast::<Prepared>()).call(row)
        }
    }

    /// The command that has moved [`Self::old_row`] to another partition, if this DELETE is the first
    /// half of such an UPDATE.
    pub fn moved_by(&self) -> Option<CommandId> {
        /// What such a row has in place of a pointer to its next version. From itemptr.h.
        const MOVED_PARTITIONS_OFFSET: u16 = 0xfffd;
        let row = self.old_row()?;
        // SAFETY: a row trigger's tuple lasts for the call. It is this transaction that has moved it.
        unsafe {
            let header = (*row.tuple).t_data;
            let has_moved = (*header).t_ctid.ip_posid == MOVED_PARTITIONS_OFFSET;
            (has_moved && self.is_after()).then(|| pg_sys::HeapTupleHeaderGetCmax(header))
        }
    }

    /// The command that has written [`Self::new_row`], unless that is frozen or in a foreign table.
    pub fn written_by(&self) -> Option<CommandId> {
        let row = self.new_row()?;
        // SAFETY: a row trigger's tuple lasts for the call. Only this transaction's has a command.
        unsafe {
            let header = (*row.tuple).t_data;
            pg_sys::TransactionIdIsCurrentTransactionId(pg_sys::HeapTupleHeaderGetXmin(header))
                .then(|| pg_sys::HeapTupleHeaderGetCmin(header))
        }
    }

    /// Whether this transaction wrote [`Self::old_row`].
    pub fn is_old_row_own(&self) -> bool {
        // SAFETY: a row trigger's tuple lasts for the call.
        self.old_row().is_some_and(|row| unsafe {
            let inserter = (*(*row.tuple).t_data).t_choice.t_heap.t_xmin;
            pg_sys::TransactionIdIsCurrentTransactionId(inserter)
        })
    }

    fn row_of(&self, tuple: pg_sys::HeapTuple) -> Option<Row<'a>> {
        let for_row = self.data.tg_event & pg_sys::TRIGGER_EVENT_ROW != 0;
        // SAFETY: a row trigger's tuples are the relation's, and last for the call.
        for_row.then(|| unsafe { Row::new(tuple, (*self.data.tg_relation).rd_att) })
    }

    /// The new row, or the old one for DELETE. A statement trigger has none.
    pub fn row(&self) -> Option<Row<'a>> {
        self.row_of(if self.operation() == "UPDATE" {
            self.data.tg_newtuple
        } else {
            self.data.tg_trigtuple
        })
    }

    /// The row that an UPDATE or a DELETE takes away.
    pub fn old_row(&self) -> Option<Row<'a>> {
        if self.operation() == "INSERT" { None } else { self.row_of(self.data.tg_trigtuple) }
    }

    /// The row that an INSERT or an UPDATE writes.
    pub fn new_row(&self) -> Option<Row<'a>> {
        if self.operation() == "DELETE" { None } else { self.row() }
    }

    /// The row as it was before an UPDATE.
    pub fn updated_row(&self) -> Option<Row<'a>> {
        if self.operation() == "UPDATE" { self.row_of(self.data.tg_trigtuple) } else { None }
    }

    /// Deletes the row that has the primary key of the one that is about to be inserted. Waits for
    /// whoever is writing it.
    pub fn delete_row_with_same_key(&self) {
        assert!(self.operation() == "INSERT" && !self.is_after() && self.row().is_some());
        let (table, mode) = (self.data.tg_relation, pg_sys::LockTupleMode::LockTupleExclusive);
        // SAFETY: such a trigger's slot has the new row, and the statement has locked the table
        // for writing. The search is the one that logical replication makes, and locks its find.
        unsafe {
            let index = pg_sys::RelationGetReplicaIndex(table);
            if index == Oid::INVALID {
                return;
            }
            let (new, old) =
                (self.data.tg_trigslot, pg_sys::table_slot_create(table, ptr::null_mut()));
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
