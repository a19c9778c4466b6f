//! Rate limiting in SQL. docs/design.md says how the parts fit together.
//!
//! Data flows one way: `api` → `catalog` → `ledger` → `store`, all leaning on `pg` and the core.

#![deny(unsafe_code)]

mod api;
mod catalog;
mod ledger;
#[allow(unsafe_code)]
mod pg;
mod store;

pgrx::pg_module_magic!(name, version);

pgrx::extension_sql_file!("../sql/functions.sql", name = "functions", bootstrap);
pgrx::extension_sql_file!("../sql/llm.sql", name = "llm");
pgrx::extension_sql_file!("../sql/tables.sql", name = "tables", requires = ["llm"]);
pgrx::extension_sql_file!("../sql/views.sql", name = "views", requires = ["tables"]);
pgrx::extension_sql_file!("../sql/planner.sql", name = "planner", requires = ["views"]);
pgrx::extension_sql_file!("../sql/privileges.sql", name = "privileges", finalize);

#[cfg(test)]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        Vec::new()
    }
}
