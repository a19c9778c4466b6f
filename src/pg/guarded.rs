//! Functions that calls and commits use and that can raise an error, all behind one guard.
//!
//! pgrx inlines its guard, with 2 kB of error handling, at each use. That spreads a call's code over
//! so many pages that fetching it takes longer than running it.

use std::ffi::{c_char, c_int, c_void};
use std::ptr;

use pgrx::pg_sys::{
    self, Buffer, CatalogIndexState, Datum, HeapTuple, ItemPointer, JsonbContainer, JsonbValue,
    MemoryContext, Oid, Relation, ScanKey, Snapshot, SysScanDesc, TupleDesc, dsa_area, dsa_pointer,
};

/// # Safety
/// `call` must own nothing, since an error jumps over it.
#[inline(always)]
unsafe fn guard<F: FnMut()>(call: &mut F) {
    unsafe fn run<F: FnMut()>(call: *mut ()) {
        // SAFETY: it is the closure below.
        unsafe { (*call.cast::<F>())() }
    }
    // SAFETY: as the caller promises.
    unsafe { guard_any(run::<F>, ptr::from_mut(call).cast()) }
}

/// Takes no `dyn`, since each process has its own copy of the vtables, and reading one is a cache miss.
///
/// # Safety
/// As for [`guard`], and `run` must take `call`.
#[inline(never)]
unsafe fn guard_any(run: unsafe fn(*mut ()), call: *mut ()) {
    // SAFETY: as the caller promises.
    unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| run(call)) }
}

macro_rules! guarded {
    ($(fn $name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)+) => {$(
        /// # Safety
        /// As for the function of this name in `pg_sys`.
        #[allow(non_snake_case)]
        #[inline(always)]
        pub unsafe fn $name($($argument: $kind),*) $(-> $result)? {
            // Does not compile unless the server's headers declare it so.
            const _: unsafe fn($($kind),*) $(-> $result)? = pg_sys::$name;
            unsafe extern "C-unwind" {
                fn $name($($argument: $kind),*) $(-> $result)?;
            }
            let mut result = None;
            // SAFETY: as the caller promises, and the closure only borrows.
            unsafe { guard(&mut || result = Some($name($($argument),*))) };
            result.expect("an error does not return")
        }
    )+};
}

guarded! {
    fn AcceptInvalidationMessages();
    fn AllocSetContextCreateInternal(
        parent: MemoryContext, name: *const c_char, least: usize, first: usize, most: usize
    ) -> MemoryContext;
    fn CatalogCloseIndexes(indexes: CatalogIndexState);
    fn CatalogOpenIndexes(table: Relation) -> CatalogIndexState;
    fn CatalogTupleInsertWithInfo(table: Relation, tuple: HeapTuple, indexes: CatalogIndexState);
    fn CatalogTupleUpdateWithInfo(
        table: Relation, old: ItemPointer, tuple: HeapTuple, indexes: CatalogIndexState
    );
    fn CatalogTupleDelete(table: Relation, place: ItemPointer);
    fn CommandCounterIncrement();
    fn ConditionalLockRelationOid(table: Oid, mode: c_int) -> bool;
    fn GetTransactionSnapshot() -> Snapshot;
    fn IndexGetRelation(index: Oid, missing_ok: bool) -> Oid;
    fn JsonbValueToJsonb(value: *mut JsonbValue) -> *mut pg_sys::Jsonb;
    fn LockBuffer(buffer: Buffer, mode: c_int);
    fn LockRelationOid(table: Oid, mode: c_int);
    fn MemoryContextDelete(context: MemoryContext);
    fn MemoryContextReset(context: MemoryContext);
    fn PopActiveSnapshot();
    fn ProcessInterrupts();
    fn PushActiveSnapshot(snapshot: Snapshot);
    fn ReleaseAndReadBuffer(old: Buffer, table: Relation, block: u32) -> Buffer;
    fn ReleaseBuffer(buffer: Buffer);
    fn ScanKeyInit(key: ScanKey, column: i16, strategy: u16, function: Oid, argument: Datum);
    fn dsa_allocate_extended(area: *mut dsa_area, size: usize, flags: c_int) -> dsa_pointer;
    fn dsa_free(area: *mut dsa_area, pointer: dsa_pointer);
    fn dsa_get_address(area: *mut dsa_area, pointer: dsa_pointer) -> *mut c_void;
    fn getIthJsonbValueFromContainer(array: *mut JsonbContainer, index: u32) -> *mut JsonbValue;
    fn get_relname_relid(name: *const c_char, schema: Oid) -> Oid;
    fn heap_hot_search_buffer(
        place: ItemPointer, table: Relation, buffer: Buffer, snapshot: Snapshot, found: HeapTuple,
        all_dead: *mut bool, is_first: bool
    ) -> bool;
    fn index_close(index: Relation, mode: c_int);
    fn index_getnext_tid(scan: pg_sys::IndexScanDesc, direction: c_int) -> ItemPointer;
    fn index_open(index: Oid, mode: c_int) -> Relation;
    fn palloc(size: usize) -> *mut c_void;
    fn relation_close(table: Relation, mode: c_int);
    fn systable_beginscan_ordered(
        table: Relation, index: Relation, snapshot: Snapshot, count: c_int, keys: ScanKey
    ) -> SysScanDesc;
    fn systable_endscan_ordered(scan: SysScanDesc);
    fn systable_getnext_ordered(scan: SysScanDesc, direction: c_int) -> HeapTuple;
    fn try_relation_open(table: Oid, mode: c_int) -> Relation;
}

#[cfg(any(feature = "pg15", feature = "pg16"))]
guarded! {
    fn heap_form_tuple(columns: TupleDesc, values: *mut Datum, nulls: *mut bool) -> HeapTuple;
}
#[cfg(not(any(feature = "pg15", feature = "pg16")))]
guarded! {
    fn heap_form_tuple(columns: TupleDesc, values: *const Datum, nulls: *const bool) -> HeapTuple;
}
