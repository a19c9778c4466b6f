//! The trigger on the extension's own tables.

use rate_limit_core::Result;

use crate::engine::editing::edits;
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_follow_edit);

fn rl_follow_edit(args: &mut Args<'_>) -> Result<Output> {
    edits::follow(&args.trigger()?)
}
