//! What one row's trigger leaves for a later one of the same statement.

use std::collections::{BTreeMap, HashMap};

use rate_limit_core::{Amount, Id};

use super::holding::Holding;
use crate::pg::Backend;
use crate::pg::transaction::Writer;
use crate::pg::trigger::{self, CommandId, Trigger};

/// Postgres reports an UPDATE that moves a row to another partition as a DELETE and then an INSERT.
/// This is what the DELETE has given back.
#[derive(Clone)]
pub(super) struct Move {
    writer: Writer,
    amounts: Vec<(Id, Amount)>,
}

/// The depth of triggers tells moves apart, since a trigger between the halves of one can make another.
pub type Depth = i32;

/// By rule set and depth.
static MOVES: Backend<BTreeMap<(String, Depth), Move>> = Backend::new(BTreeMap::new());

/// The command that has begun the latest move at each depth.
static MOVED_BY: Backend<BTreeMap<Depth, CommandId>> = Backend::new(BTreeMap::new());

/// `None` unless a trigger's row is one half of a move. Another trigger can drop the row after the
/// first, and a later command's INSERT must not pass for the second.
pub fn move_depth(trigger: &Trigger<'_>) -> Option<Depth> {
    if let Some(command) = trigger.moved_by() {
        let depth = trigger::depth() as Depth;
        MOVED_BY.with(|commands| commands.insert(depth, command));
        return Some(depth);
    }
    if trigger.old_row().is_some() || MOVED_BY.with(|commands| commands.is_empty()) {
        return None;
    }
    let depth = trigger::depth() as Depth;
    let begun = MOVED_BY.with(|commands| commands.get(&depth).copied())?;
    (trigger.written_by() == Some(begun)).then_some(depth)
}

impl Move {
    pub fn begin(rule_set: &str, depth: Depth, given_back: &[Holding<'_>]) {
        let amounts = given_back.iter().map(|holding| (holding.id(), holding.amount)).collect();
        let begun = Self { writer: Writer::current(), amounts };
        MOVES.with(|moves| moves.insert((rule_set.to_owned(), depth), begun));
    }

    /// The move that an INSERT would complete, if any.
    pub fn begun(rule_set: &str, depth: Depth) -> Option<Self> {
        let begun = MOVES.with(|moves| moves.get(&(rule_set.to_owned(), depth)).cloned());
        begun.filter(|begun| begun.writer.is_live())
    }

    /// The move that an INSERT completes, if any.
    pub fn end(rule_set: &str, depth: Depth) -> Option<Self> {
        let begun = MOVES.with(|moves| moves.remove(&(rule_set.to_owned(), depth)));
        begun.filter(|begun| begun.writer.is_live())
    }

    /// Whether the row held at least this much before it moved.
    pub fn covers(&self, holding: &Holding<'_>) -> bool {
        let id = holding.id();
        self.amounts.iter().any(|&(own, amount)| own == id && amount >= holding.amount)
    }
}

/// A statement's triggers fire once all its rows are written. So a trigger on its first row can
/// delete its second, which then gives back what it has yet to take. A counter cannot go below 0,
/// so the difference waits here.
struct EarlyReturns {
    /// Any part of the transaction that they are of.
    transaction: Writer,
    by_counter: HashMap<Id, Vec<(Writer, Amount)>>,
}

static EARLY_RETURNS: Backend<Option<EarlyReturns>> = Backend::new(None);

fn forget_earlier_transactions() {
    EARLY_RETURNS.with(|early| early.take_if(|early| !early.transaction.is_of_this_transaction()));
}

pub(super) fn note_early_return(counter: Id, amount: Amount) {
    forget_earlier_transactions();
    let writer = Writer::current();
    EARLY_RETURNS.with(|early| {
        let none = || EarlyReturns { transaction: writer, by_counter: HashMap::new() };
        early
            .get_or_insert_with(none)
            .by_counter
            .entry(counter)
            .or_default()
            .push((writer, amount));
    });
}

/// Lowers what a row is about to take by what has been given back too early.
pub(super) fn deduct_early_returns(holding: &mut Holding<'_>) {
    forget_earlier_transactions();
    EARLY_RETURNS.with(|early| {
        let returns = early.as_mut().and_then(|early| early.by_counter.get_mut(&holding.id()));
        let Some(returns) = returns else { return };
        while holding.amount > Amount::ZERO
            && let Some((writer, amount)) = returns.pop()
        {
            if writer.is_live() {
                let deducted = amount.min(holding.amount);
                holding.amount.0 -= deducted.0;
                returns
                    .extend((amount > deducted).then_some((writer, Amount(amount.0 - deducted.0))));
            }
        }
    });
}
