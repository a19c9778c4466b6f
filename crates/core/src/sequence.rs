//! The order of what is written to the journal.

/// The number of a commit that writes to the journal, or of an attempt that a commit repeats. Later
/// ones have higher numbers.
pub type Sequence = i64;

/// A logical subscriber takes the odd numbers, and so none that its publisher's records have.
pub fn is_subscribers(sequence: Sequence) -> bool {
    sequence % 2 == 1
}
