//! A quota's credit and history. Both are logged counters, whatever the rule's storage.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::accounts::{Accounts, PeriodTotal};
use rate_limit_core::counter::{Cells, CounterMut};
use rate_limit_core::reservation::{Charge, Reservation};
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::time::{Instant, NEVER};
use rate_limit_core::{
    Amount, Counters, Error, Handle, Id, Identity, Policy, Result, Shape, encoding,
};

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::member::{ANY_KEY, Member};
use crate::flush;
use crate::ledger::{Database, Reader, Remarks, TRANSACTION, Target};
use crate::pg::session;
use crate::store::Schema;
use crate::store::reservations::{self, ReservationRow};

/// The arguments of `rl_credit`.
pub struct TopUp<'a> {
    pub amount: Amount,
    /// Another with the same one adds nothing.
    pub id: Option<&'a str>,
    pub expires_at: Instant,
}

impl Member {
    /// Whether any of the rule's keys may have credit. The first top-up leaves a mark under
    /// [`ANY_KEY`], and until then no call looks for credit.
    pub fn may_have_credit(&self, database: &Rc<Database>) -> Result<bool> {
        let version = database.block_version.load(SeqCst);
        if let Some((_, known)) = self.has_credit.get().filter(|(seen, _)| *seen == version) {
            return Ok(known);
        }
        self.look_for_credit(database, version)
    }

    fn look_for_credit(&self, database: &Rc<Database>, version: u32) -> Result<bool> {
        if self.counts_alone() {
            return Ok(false);
        }
        let found = self.target(ANY_KEY, Shape::Credit).copy(database)?.expires_at() > 0;
        // What a standby or an open edit by hand shows can change with no new version.
        if !session::in_recovery() && TRANSACTION.with(|open| open.edits.is_empty()) {
            self.has_credit.set(Some((version, found)));
        }
        Ok(found)
    }

    /// A standby's `memory` counters are its own, and it can neither spend credit nor add history.
    fn counts_alone(&self) -> bool {
        self.identity.storages.current.usage == Storage::Memory && session::in_recovery()
    }

    /// Fills in the accounts that a call on a quota has. `find` pins or copies a counter, or says
    /// that it can be left out.
    pub fn find_accounts(
        &self,
        database: &Rc<Database>,
        key: &str,
        accounts: &mut Accounts,
        mut find: impl FnMut(Target<'_>) -> Result<Option<Handle>>,
    ) -> Result<()> {
        let mut find = |shape| find(self.target(key, shape));
        let has_history = accounts.kept_until.is_some() && !self.counts_alone();
        accounts.credit = if self.may_have_credit(database)? { find(Shape::Credit)? } else { None };
        accounts.history = if has_history { find(Shape::History)? } else { None };
        Ok(())
    }

    /// The credit that a key has left.
    pub fn credit(&self, key: &str, now: Instant) -> Result<Amount> {
        if !self.rule.can_have(Shape::Credit) || !self.may_have_credit(&flush::database()?)? {
            return Ok(Amount::ZERO);
        }
        self.target(key, Shape::Credit).look(&flush::database()?, CreditAt(now))
    }

    /// A key's periods, oldest first.
    pub fn history(&self, key: &str, now: Instant) -> Result<Vec<PeriodTotal>> {
        self.target(key, Shape::History).look(&flush::database()?, HistoryAt(now))
    }

    /// Gives a key credit, and returns whether it did.
    ///
    /// An id is kept as a closed reservation. So a second delivery waits for the first, as on any
    /// unique key, and goes ahead if that rolls back.
    pub fn top_up(&self, key: &str, top_up: &TopUp<'_>) -> Result<bool> {
        if !self.rule.can_have(Shape::Credit) {
            return Err(Error::invalid("only a quota takes credit").in_rule(&self.rule.name));
        }
        let Some(id) = top_up.id else { return self.grant(key, top_up).map(|()| true) };
        let identity = self.target(key, Shape::Credit).identity;
        let id = Id::of(&encoding::encode(&(identity, id), Vec::new()));
        reservations::with(&Schema::current()?, id, |earlier, slot| {
            if earlier.is_some() {
                return Ok(false);
            }
            self.grant(key, top_up)?;
            slot.put(&ReservationRow {
                rule_set: identity.rule_set.to_owned(),
                generation: identity.generation,
                reservation: Reservation::for_top_up(session::random(), record(identity, top_up)),
            });
            Ok(true)
        })
    }

    fn grant(&self, key: &str, top_up: &TopUp<'_>) -> Result<()> {
        let clock = Clock::current()?;
        if top_up.expires_at <= clock.now() {
            return Err(Error::invalid("expires_at: must be in the future"));
        }
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        let mark = pinned.add(self.target(ANY_KEY, Shape::Credit), Counts::Commits)?;
        let credit = pinned.add(self.target(key, Shape::Credit), Counts::Commits)?;
        let database = pinned.database.clone();
        pinned.operate(|locked| {
            let now = clock.now();
            if locked.with(mark, |counter| counter.credit(now)) == Amount::ZERO {
                // Under the lock, so that whoever finds the mark knows that all others will.
                database.block_version.fetch_add(1, SeqCst);
                locked.with(mark, |counter| counter.top_up(Amount(1), NEVER, now))?;
            }
            locked.with(credit, |counter| counter.top_up(top_up.amount, top_up.expires_at, now))
        })
    }
}

/// What is kept of a top-up with its id.
fn record(identity: Identity<'_>, top_up: &TopUp<'_>) -> Charge {
    Charge {
        rule_set: identity.rule_set.to_owned(),
        generation: identity.generation,
        rule: identity.rule.to_owned(),
        key: identity.key.to_owned(),
        first_storage: Storage::Logged,
        storage: Storage::Logged,
        policy: Policy::CREDIT,
        shadow: false,
        cost: top_up.amount,
        until: top_up.expires_at,
        pricing: None,
    }
}

struct CreditAt(Instant);

impl Reader for CreditAt {
    type Output = Amount;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Amount {
        counter.credit(self.0)
    }
}

struct HistoryAt(Instant);

impl Reader for HistoryAt {
    type Output = Vec<PeriodTotal>;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Vec<PeriodTotal> {
        counter.history(self.0)
    }
}
