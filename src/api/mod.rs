//! The SQL functions that `sql/` declares, one file for each group.

mod arguments;
mod budget;
mod correct;
mod decide;
mod guard;
mod headers;
mod manage;
mod observe;
mod report;
mod request;
mod tables;
mod trial;
