//! The trigger on the extension's own tables.

use rate_limit_core::Result;

use crate::engine::allocations::rule_edits;
use crate::engine::editing::edits;
use crate::pg::function::{Args, Output};

crate::sql_functions!(rl_follow_edit);

fn rl_follow_edit(args: &mut Args<'_>) -> Result<Output> {
    let trigger = args.trigger()?;
    let output = edits::follow(&trigger)?;
    rule_edits::follow(&trigger)?;
    Ok(output)
}
