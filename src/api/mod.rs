//! The SQL functions that `sql/` declares, one file for each group.

mod arguments;
mod batch;
mod budgets;
mod correct;
mod customer;
mod decide;
mod explain;
mod guard;
mod headers;
mod json;
mod llm;
mod manage;
mod observe;
mod overrides;
mod quotas;
mod relayed;
mod report;
mod request;
mod retired;
mod simulate;
mod tables;
mod tracking;
