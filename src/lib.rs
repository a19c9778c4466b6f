//! Rate limiting in SQL. docs/design.md says how the parts fit together.
//!
//! Each folder imports only those after it: `api`, `engine`, `catalog`, `flush`, `ledger`, `store`,
//! `shmem`, `pg`, and the core.

#![deny(unsafe_code)]

mod api;
mod catalog;
mod engine;
mod flush;
mod ledger;
#[allow(unsafe_code)]
mod pg;
#[allow(unsafe_code)]
mod shmem;
mod store;

pgrx::pg_module_magic!(name, version);

pgrx::extension_sql_file!("../sql/functions.sql", name = "functions", bootstrap);
pgrx::extension_sql_file!("../sql/quotas.sql", name = "quotas");
pgrx::extension_sql_file!("../sql/llm.sql", name = "llm");
pgrx::extension_sql_file!("../sql/customer.sql", name = "customer");
pgrx::extension_sql_file!("../sql/override_functions.sql", name = "override_functions");
pgrx::extension_sql_file!(
    "../sql/tables.sql",
    name = "tables",
    requires = ["llm", "quotas", "customer", "override_functions"]
);
pgrx::extension_sql_file!("../sql/overrides.sql", name = "overrides", requires = ["tables"]);
pgrx::extension_sql_file!("../sql/allocations.sql", name = "allocations", requires = ["tables"]);
pgrx::extension_sql_file!("../sql/views.sql", name = "views", requires = ["tables"]);
pgrx::extension_sql_file!("../sql/privileges.sql", name = "privileges", finalize);

#[cfg(test)]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
