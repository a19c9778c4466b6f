//! Finding and reading a key's account. It is a logged counter, whatever the rule's storage.
//!
//! Most quotas have no accounts, and knowing that spares each of their calls a second counter. So a
//! rule has an account under [`ANY_KEY`], which lasts as long as any other may have a running period.

use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use rate_limit_core::account::{CreditRow, PeriodRow, Statement};
use rate_limit_core::counter::{Cells, CounterMut, Owner, PlainUsage, Reading, Situation};
use rate_limit_core::host::Context;
use rate_limit_core::overrides::Overrides;
use rate_limit_core::quota::{Account, PastPeriod, Periods, Scaling};
use rate_limit_core::rule::{Counts, Storage};
use rate_limit_core::terms::BillingPeriod;
use rate_limit_core::time::{Instant, NEVER};
use rate_limit_core::{Amount, Counters, Policy, Result, Shape};

use crate::engine::clock::Clock;
use crate::engine::counters::{Intent, PinnedCounters};
use crate::engine::member::{ANY_KEY, ApplyingRule, Member};
use crate::flush;
use crate::ledger::{Database, Fate, Reader, Remarks, TRANSACTION, Target};
use crate::pg::{Postgres, session};

impl Member {
    /// Whether any of the rule's keys may have an account.
    pub fn may_have_accounts(&self, database: &Rc<Database>, clock: Clock) -> Result<bool> {
        // A standby's `memory` counters are its own, and it can neither spend credit nor add history.
        if self.identity.storages.current.usage == Storage::Memory && session::in_recovery() {
            return Ok(false);
        }
        if self.needs_accounts {
            return Ok(true);
        }
        let until = self.accounts_until(database)?;
        Ok(until > 0 && until > clock.now())
    }

    fn accounts_until(&self, database: &Rc<Database>) -> Result<Instant> {
        let version = database.announcements.load(SeqCst);
        if let Some((seen, until)) = self.accounts.get()
            && seen == version
        {
            return Ok(until);
        }
        let until = self.account_target(ANY_KEY).copy(database)?.expires_at();
        // What a standby or an open edit by hand shows can change with no new version.
        if !session::in_recovery() && TRANSACTION.with(|open| open.edits.is_empty()) {
            self.accounts.set(Some((version, until)));
        }
        Ok(until)
    }

    /// Has calls go on using the rule's accounts for as long as a period is kept, even if an edit takes
    /// away what they are needed for. It adds time to spare, so that this seldom has to be extended.
    pub fn announce_accounts(&self, period: BillingPeriod, clock: Clock) -> Result<()> {
        let needed_until = period.end.max(period.kept_until);
        if self.accounts_until(&flush::database()?)? >= needed_until {
            return Ok(());
        }
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        let mark = pinned.add(self.account_target(ANY_KEY), Counts::Attempts)?;
        let (database, until) = (pinned.database.clone(), 2 * needed_until - period.start);
        pinned.with_locked(|locked| {
            locked.with(mark, |counter| counter.mark_in_use(until.min(NEVER), clock.now()))?;
            // Only now, since news has the caller start again, and it would fail here once more.
            database.announcements.fetch_add(1, SeqCst);
            Ok(())
        })
    }

    /// Comes before a change to an account, so that the rest of the period's calls see it.
    pub fn keep_accounts(&self, period: BillingPeriod, counts: Counts, clock: Clock) -> Result<()> {
        self.announce_accounts(period, clock)?;
        match self.account_fate(counts) {
            Fate::Final => Ok(()),
            fate => self.confirm_accounts(period, fate, clock),
        }
    }

    /// An announcement is saved a moment later. Had a crash lost it and kept an account, calls would
    /// pass that account by. So it is journaled with each charge, until one of them has committed.
    fn confirm_accounts(&self, period: BillingPeriod, fate: Fate, clock: Clock) -> Result<()> {
        if session::is_read_only() {
            return Ok(());
        }
        let database = flush::database()?;
        let version = database.announcements.load(SeqCst);
        if self.confirmed_accounts.get().is_some_and(|it| it.0 == version && it.1 >= period.end) {
            return Ok(());
        }
        let until = self.accounts_until(&database)?;
        let mut pinned = PinnedCounters::new(Intent::Change)?;
        let mark = pinned.add(self.account_target(ANY_KEY), fate)?;
        let has_committed = pinned.with_locked(|locked| {
            locked.with(mark, |counter| counter.confirm_in_use(until, clock.now()))
        })?;
        self.confirmed_accounts.set(has_committed.then_some((version, until)));
        Ok(())
    }

    pub fn account_target<'a>(&'a self, key: &'a str) -> Target<'a> {
        self.target(key, Shape::Account)
    }

    /// How a call that `counts` so changes a key's account. After this transaction has cleared the
    /// rule, the account is told of that, and a rollback has to take the news back.
    pub fn account_fate(&self, counts: Counts) -> Fate {
        match counts {
            Counts::Commits => Fate::Held,
            Counts::Attempts => self.clearer().map_or(Fate::Final, Fate::WithClearer),
        }
    }

    /// The open subtransaction that has cleared the rule.
    pub fn clearer(&self) -> Option<Owner> {
        if self.identity.clearings.is_none() || !TRANSACTION.with(|open| open.cleared_rules) {
            return None;
        }
        let counter = self.identity.counter(ANY_KEY, Shape::Block);
        TRANSACTION.with(|open| open.undo_log.maker(&counter))
    }

    /// Fills in what a rule whose keys may have accounts knows of any of them. One that starts in
    /// mid-period knows earlier charges only as a sum. So every key gets one from its first charge,
    /// unless that would log what the rule does not.
    pub fn describe_account(&self, account: &mut Account) {
        let is_logged = self.identity.storages.current.usage == Storage::Logged;
        account.is_required |= self.needs_accounts || is_logged;
        account.may_start &= !account.is_required;
        account.clearings.clone_from(&self.identity.clearings);
    }

    /// The periods for a change whose context may be partial, and whether the key's counter of usage
    /// has a sum to carry over. Where the context lacks the anchor, they follow from that sum.
    pub fn periods_of(
        &self,
        key: &str,
        shape: Shape,
        context: &impl Context<Postgres>,
        now: Instant,
    ) -> Result<(Option<Rc<Periods>>, bool)> {
        let Shape::Quota { period: cycle } = shape else { return Ok((None, false)) };
        let (until, at) = self.target(key, shape).look(&flush::database()?, UsedUntil(now))?;
        let used = until.map(|until| BillingPeriod::new(cycle, at, until));
        let calendar = self.rule.calendar_of(shape, context, used);
        Ok((calendar.map(|it| self.rule.periods_at(it, at)), used.is_some()))
    }

    /// A period that is over, for a charge or a correction there.
    pub fn past_period(
        &self,
        key: &str,
        period: BillingPeriod,
        now: Instant,
    ) -> Result<PastPeriod> {
        let former = self.needs_accounts.then(|| self.former_history(key, now)).transpose()?;
        Ok(PastPeriod { period, former: former.and_then(|it| it.former_usage(period.end)) })
    }

    fn former_history(&self, key: &str, now: Instant) -> Result<Statement> {
        self.target(key, Shape::FormerHistory).look(&flush::database()?, SureStatement(now))
    }

    /// A key's periods, oldest first.
    pub fn history(&self, key: &str, now: Instant) -> Result<Vec<PeriodRow>> {
        let (database, account) = (flush::database()?, self.account_target(key));
        let mut statement = account.look(&database, SureStatement(now))?;
        let mut usages = Vec::new();
        for period in statement.provisional_cycles() {
            let usage = self.target(key, Shape::Quota { period }).look(&database, UsageAt(now))?;
            usages.push((period, usage));
        }
        // A counter of usage lets go of its sum once the account has it, so that is read last.
        if !usages.is_empty() {
            statement = account.look(&database, SureStatement(now))?;
        }
        for (cycle, usage) in usages {
            statement.complete(cycle, &usage);
        }
        Ok(statement.history(&self.former_history(key, now)?))
    }

    /// The period of a key's latest charge, if its account has one.
    pub fn latest_period(&self, key: &str) -> Result<Option<BillingPeriod>> {
        Ok(self.account_target(key).look(&flush::database()?, LatestPeriod(0))?.0)
    }

    /// Whether any key has had a top-up that has committed, or is this transaction's.
    pub fn has_had_top_up(&self) -> Result<bool> {
        let mark = self.account_target(ANY_KEY).look(&flush::database()?, SureStatement(0))?;
        Ok(!mark.credits().is_empty())
    }
}

/// Has a call charge the key's account, even if the rule needs none.
pub fn require_account(rule: &mut ApplyingRule<'_>, clock: Clock) -> Result<()> {
    rule.set_period(|| clock.now());
    rule.account.is_required = true;
    rule.resolved.member.announce_accounts(rule.account.period(&rule.claim.policy), clock)
}

/// Reads one key's account under a policy, without taking shared memory.
pub struct AccountReport<'a> {
    member: &'a Member,
    target: Target<'a>,
    policy: Policy,
    account: Account,
    usage: PlainUsage,
    now: Instant,
}

impl<'a> AccountReport<'a> {
    /// `None` if the key can have no account. The context may be partial.
    pub fn new(
        member: &'a Member,
        key: &'a str,
        policy: Policy,
        context: &impl Context<Postgres>,
        now: Instant,
    ) -> Result<Option<Self>> {
        let database = flush::database()?;
        if !member.may_have_accounts(&database, Clock::current()?)? {
            return Ok(None);
        }
        let (target, mut account) = (member.account_target(key), Account::default());
        let (latest, now) = target.look(&database, LatestPeriod(now))?;
        member.describe_account(&mut account);
        let calendar = member.rule.calendar_of(policy.shape, context, latest);
        account.periods = calendar.map(|calendar| member.rule.periods_at(calendar, now));
        let mut usage = PlainUsage::default();
        if policy.shape.is_quota() {
            usage = member.target(key, policy.shape).look(&database, UsageAt(now))?;
        }
        Ok(Some(Self { member, target, policy, account, usage, now }))
    }

    /// What idle periods have left depends on whether the key still has an override.
    pub fn note_overrides(&mut self, overrides: &Overrides) {
        let scaling = overrides.scaling(&self.member.rule, self.policy);
        self.account.scaling = scaling.map(|(by, _)| Scaling {
            plan_limit: None,
            until: by.until,
            follows_from_key: true,
        });
    }

    /// The reading, and the credit that is left. `None` if the key has no account.
    pub fn read(&self) -> Result<Option<(Reading, Amount)>> {
        self.target.look(&flush::database()?, ReadingOf(self))
    }

    pub fn credits(&self) -> Result<Vec<CreditRow>> {
        Ok(self.target.look(&flush::database()?, StatementOf(self))?.credits())
    }

    fn situation(&self) -> Situation<'_> {
        self.account.situation(&self.policy, self.usage.clone())
    }
}

struct SureStatement(Instant);

impl Reader for SureStatement {
    type Output = Statement;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Statement {
        counter.sure_statement(self.0)
    }
}

/// Also gives the time at which a call would be judged.
struct LatestPeriod(Instant);

impl Reader for LatestPeriod {
    type Output = (Option<BillingPeriod>, Instant);

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Self::Output {
        (counter.latest_period(), counter.time(self.0))
    }
}

struct UsageAt(Instant);

impl Reader for UsageAt {
    type Output = PlainUsage;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> PlainUsage {
        counter.usage(self.0)
    }
}

/// When the last running period with usage ends, and the time at which a call would be judged.
struct UsedUntil(Instant);

impl Reader for UsedUntil {
    type Output = (Option<Instant>, Instant);

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Self::Output {
        let at = counter.time(self.0);
        (counter.usage(at).until(at), at)
    }
}

struct ReadingOf<'a>(&'a AccountReport<'a>);

impl Reader for ReadingOf<'_> {
    type Output = Option<(Reading, Amount)>;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Self::Output {
        counter.read_account(&self.0.situation(), &self.0.policy, self.0.now)
    }
}

struct StatementOf<'a>(&'a AccountReport<'a>);

impl Reader for StatementOf<'_> {
    type Output = Statement;

    fn read(self, counter: &mut CounterMut<'_, impl Cells>, _: Remarks) -> Statement {
        counter.statement(&self.0.situation(), self.0.now)
    }
}
