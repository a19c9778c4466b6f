//! Sorting strings of bytes, on disk once they take more than `work_mem`.

use std::ptr;

use pgrx::pg_sys::{self, Oid};
use rate_limit_core::Result;

use super::context::MemoryContext;
use super::varlena::{palloc, payload};

/// `<` on bytea, from pg_operator.dat.
const BYTEA_LESS: Oid = Oid::from_u32(1957);

/// Sorts all that `fill` passes to its argument, and has `visit` see that in order.
pub fn sorted(
    fill: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>,
    mut visit: impl FnMut(&[u8]) -> Result<()>,
) -> Result<()> {
    // SAFETY: the sort is of rows with one bytea, and copies what it is given. Each value that it
    // gives back is used before the next is asked for. After an error the abort frees its memory
    // and files.
    unsafe {
        let mut scratch = MemoryContext::new(pg_sys::CurrentMemoryContext);
        // From version 17 on, a sort of bare values takes many times `work_mem`.
        let columns = pg_sys::CreateTemplateTupleDesc(1);
        pg_sys::TupleDescInitEntry(columns, 1, ptr::null(), pg_sys::BYTEAOID, -1, 0);
        let sort = pg_sys::tuplesort_begin_heap(
            columns,
            1,
            &mut 1,
            &mut { BYTEA_LESS },
            &mut { Oid::INVALID },
            &mut false,
            pg_sys::work_mem,
            ptr::null_mut(),
            0,
        );
        let input = pg_sys::MakeSingleTupleTableSlot(columns, &raw const pg_sys::TTSOpsVirtual);
        let output =
            pg_sys::MakeSingleTupleTableSlot(columns, &raw const pg_sys::TTSOpsMinimalTuple);
        pg_sys::ExecStoreAllNullTuple(input);
        let mut result = fill(&mut |bytes| {
            scratch.run(|| {
                (*(*input).tts_values, *(*input).tts_isnull) = (palloc(bytes), false);
                pg_sys::tuplesort_puttupleslot(sort, input);
            });
            scratch.reset();
        });
        pg_sys::tuplesort_performsort(sort);
        let next = || {
            pg_sys::tuplesort_gettupleslot(sort, true, false, output, ptr::null_mut()).then(|| {
                pg_sys::slot_getsomeattrs_int(output, 1);
                payload(*(*output).tts_values)
            })
        };
        while result.is_ok()
            && let Some(bytes) = scratch.run(next)
        {
            result = visit(bytes);
            scratch.reset();
        }
        pg_sys::ExecDropSingleTupleTableSlot(input);
        pg_sys::ExecDropSingleTupleTableSlot(output);
        pg_sys::tuplesort_end(sort);
        result
    }
}
