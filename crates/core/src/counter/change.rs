//! What charges and refunds do to a counter, in a form that composes.

/// Charges and refunds, folded into the function `m ↦ max(m + add, mark)` on a counter's mark.
///
/// A plain sum will not do: a bucket that has drained since a charge must not get that charge
/// back a second time when it is rolled back.
#[derive(Debug, Clone, Copy)]
pub(super) struct Change {
    /// In millionths.
    pub add: i128,
    /// In millionths, times `scale`.
    pub mark: i128,
    /// The charges alone: this change's share of what the counter has as held.
    pub gross: i128,
    pub scale: i128,
    pub refunds: bool,
}

impl Change {
    pub const NONE: Self = Self { add: 0, mark: 0, gross: 0, scale: 1, refunds: false };

    pub fn none(scale: i128) -> Self {
        Self { scale, ..Self::NONE }
    }

    /// This with up to `amount` less refunded.
    pub fn refunding_less(self, amount: i128) -> Self {
        if !self.refunds {
            return self;
        }
        Self { add: self.add.saturating_add(amount).min(self.gross), ..self }
    }

    /// `zero` is the mark of an empty counter.
    pub fn refund(amount: i128, zero: i128, scale: i128) -> Self {
        Self { add: -amount, mark: zero, gross: 0, scale, refunds: true }
    }

    /// Applies this to a mark of the given scale.
    pub fn apply(&self, mark: i128, scale: i128) -> i128 {
        let floor = rescale(self.mark, self.scale, scale, true);
        mark.saturating_add(self.add.saturating_mul(scale)).max(floor)
    }

    pub fn then(self, next: Self) -> Self {
        Self {
            add: self.add.saturating_add(next.add),
            mark: next.apply(rescale(self.mark, self.scale, next.scale, true), next.scale),
            gross: self.gross + next.gross,
            scale: next.scale,
            refunds: self.refunds || next.refunds,
        }
    }
}

/// `value * to / from`, for a value that is not negative.
pub(super) fn rescale(value: i128, from: i128, to: i128, round_up: bool) -> i128 {
    if from == to || value == 0 {
        return value;
    }
    let part = (value % from * to + if round_up { from - 1 } else { 0 }) / from;
    (value / from).saturating_mul(to).saturating_add(part)
}
