//! A quota's answers are those of a replay, whatever happens to one key.
//!
//! While other transactions are open, a call may be given less than the replay would, but never
//! more than any outcome of theirs allows.

use std::collections::BTreeMap;
use std::rc::Rc;

use fastrand::Rng;
use rate_limit_core::account::Statement;
use rate_limit_core::counter::{Amendment, Booking, Lines, Receipt, Reserving};
use rate_limit_core::quota::{
    self, Account, Correction, KeyQuotas, PastPeriod, Periods, Quota, Scaling,
};
use rate_limit_core::terms::{BillingPeriod, CreditSource, CreditTerms};
use rate_limit_core::time::{DAY, Instant, NEVER};
use rate_limit_core::{
    Act, Amount, Applying, Call, Claim, Counters, Handle, Policy, Shape, Verdict, decide,
    needs_account,
};

use crate::bank::{Bank, TRANSACTIONS};
use crate::quota_replay::{Bill, Fact, Kind, PERIOD, Plan, QuotaReplay, lowered};

const USAGE: Handle = Handle(0);
const ACCOUNT: Handle = Handle(1);
const SHAPE: Shape = Shape::Quota { period: None };
const TTL: Instant = 3 * DAY;

/// What a reservation keeps of its charge.
#[derive(Clone, Copy)]
struct Estimate {
    policy: Policy,
    until: Instant,
    receipt: Option<Receipt>,
    booking: Option<Booking>,
    expires_at: Instant,
}

/// One key's life.
struct Life {
    bank: Bank<Fact>,
    rng: Rng,
    plan: Plan,
    rollover: i64,
    overage: i128,
    starts_plain: bool,
    /// Since when the rule has had accounts, and the number of the last fact before that.
    accounts_since: Option<(Instant, u32)>,
    numbers: u32,
    estimates: BTreeMap<u32, Estimate>,
}

impl Life {
    fn new(seed: u64, starts_plain: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            bank: Bank::new(&[SHAPE, Shape::Account]),
            plan: Plan { limit: 10, scaled: None },
            rollover: if starts_plain { 0 } else { [0, 0, 1, 3][rng.usize(..4)] },
            overage: if starts_plain { 0 } else { [0, 0, 7][rng.usize(..3)] },
            starts_plain,
            accounts_since: (!starts_plain).then_some((0, 0)),
            numbers: 0,
            estimates: BTreeMap::new(),
            rng,
        }
    }

    fn period(&self, at: Instant) -> BillingPeriod {
        let (start, end) = (at / PERIOD * PERIOD, at / PERIOD * PERIOD + PERIOD);
        let rolls_until = if self.rollover > 0 { end + self.rollover * PERIOD } else { 0 };
        BillingPeriod { kept_until: NEVER, rolls_until, ..BillingPeriod::new(None, start, end) }
    }

    fn rule(&self, cost: i128) -> Applying<()> {
        let current = self.period(self.bank.now);
        let earlier = (1..=self.rollover + 1).rev().map(|back| current.start - back * PERIOD);
        let earlier = earlier.filter(|&at| at >= 0 && self.rollover > 0).map(|at| self.period(at));
        let plan_limit = Some(Amount(self.plan.limit));
        let account = Account {
            handle: self.accounts_since.map(|_| ACCOUNT),
            is_required: true,
            may_start: self.accounts_since.is_none(),
            periods: Some(Rc::new(Periods { current, earlier: earlier.collect() })),
            scaling: self.plan.scaled.map(|(_, until)| Scaling {
                plan_limit,
                until,
                follows_from_key: true,
            }),
            ..Account::default()
        };
        let policy = Policy {
            period: Some((current.start, current.end)),
            overage: Amount(self.overage),
            ..Policy::new(SHAPE, Some(Amount(self.plan.limit())), None)
        };
        Applying {
            usage: Some(USAGE),
            account,
            ..Applying::new((), Claim::new(policy, Amount(cost)))
        }
    }

    fn has_account(&mut self) -> bool {
        let now = self.bank.now;
        self.accounts_since.is_some_and(|(since, _)| since / PERIOD < now / PERIOD)
            || self.bank.with(ACCOUNT, |counter| counter.is_open(now))
    }

    fn start_accounts(&mut self) {
        self.accounts_since.get_or_insert((self.bank.now, self.numbers));
    }

    fn note(&mut self, at: Instant, kind: Kind) -> u32 {
        self.numbers += 1;
        self.bank.note(Fact { at, number: self.numbers, kind });
        self.numbers
    }

    fn replay(&self) -> QuotaReplay {
        QuotaReplay::new(self.bank.seen(), self.bank.now, self.rollover)
    }

    fn is_alone(&self) -> bool {
        self.bank.pending().next().is_none()
    }

    /// The least that the key has, whichever of the other transactions commit.
    fn least_balance(&self) -> i128 {
        let balance = |committing: usize| {
            let others = (0..TRANSACTIONS)
                .filter(|&it| it != self.bank.current && committing >> it & 1 == 1);
            let facts = self.bank.seen().chain(others.flat_map(|other| self.bank.events_of(other)));
            QuotaReplay::new(facts, self.bank.now, self.rollover).balance(self.plan.limit())
        };
        let outcomes = if self.is_alone() { 1 } else { 1 << TRANSACTIONS };
        (0..outcomes).map(balance).min().unwrap()
    }

    fn check(&self, verdict: &Verdict) {
        let (remaining, least) = (verdict.reading.remaining.unwrap().0, self.least_balance());
        assert!(remaining <= least.max(0), "{remaining} > {least}");
        if self.is_alone() {
            let replay = self.replay();
            let found = (remaining, verdict.reading.used.0, verdict.credit().unwrap_or_default().0);
            assert_eq!(found, (least.max(0), replay.used(), replay.credit()));
        }
    }

    fn call(&mut self, act: Act, is_reserved: bool, is_late: bool) {
        let (now, cost) = (self.bank.now, self.rng.i128(1..9));
        if needs_account(&self.rule(cost), &mut self.bank, act, now) {
            self.start_accounts();
        }
        let mut rules = [self.rule(cost)];
        let at = if is_late { now / PERIOD * PERIOD - 1 } else { now };
        if is_late {
            rules[0].account.late =
                Some(Box::new(PastPeriod { period: self.period(at), former: None }));
        }
        let fits = cost <= self.least_balance() + self.overage;
        let reserving = is_reserved.then(|| Reserving { ttl: TTL, nonce: self.rng.u64(..) });
        let call = Call { reserving, ..Call::booking(act) };
        let is_allowed = decide(&mut rules, &mut self.bank, call, now).unwrap().allowed();
        let [Applying { claim, account, verdict, .. }] = rules;
        if act != Act::Charge {
            assert!(if self.is_alone() { is_allowed == fits } else { fits || !is_allowed });
        }
        if is_allowed && act != Act::Peek {
            let plan = match self.charges_around(at).first() {
                Some(&(_, _, latest)) if is_late => latest,
                _ => self.plan,
            };
            let number = self.note(at, Kind::Charge { amount: cost, plan });
            if is_reserved {
                let estimate = Estimate {
                    policy: claim.policy,
                    until: if is_late { at + 1 } else { verdict.charged_until },
                    receipt: verdict.receipt,
                    booking: account.booking.as_deref().copied(),
                    expires_at: now + TTL,
                };
                self.estimates.insert(number, estimate);
            }
        }
        self.check(&verdict);
    }

    /// The charges that this transaction sees in the period of `at`, newest first.
    fn charges_around(&self, at: Instant) -> Vec<(Fact, i128, Plan)> {
        let charge = |fact: &Fact| match fact.kind {
            Kind::Charge { amount, plan } if fact.at / PERIOD == at / PERIOD => {
                Some((*fact, amount, plan))
            }
            _ => None,
        };
        let mut charges: Vec<_> = self.bank.seen().filter_map(charge).collect();
        charges.sort_by_key(|(fact, ..)| std::cmp::Reverse((fact.at, fact.number)));
        charges
    }

    fn settle(&mut self) {
        let now = self.bank.now;
        let is_open =
            |fact: &&Fact| self.estimates.get(&fact.number).is_some_and(|it| now < it.expires_at);
        let open: Vec<_> = self.bank.seen().filter(is_open).copied().collect();
        let Some(Fact { at, number, kind: Kind::Charge { amount, .. } }) = self.rng.choice(open)
        else {
            return;
        };
        let Estimate { policy, until, receipt, booking, .. } =
            self.estimates.remove(&number).unwrap();
        let by = [-amount, -self.rng.i128(0..=amount), self.rng.i128(1..12)][self.rng.usize(..3)];
        let amendment = Amendment { until, receipt, by: Amount(by) };
        let period = PastPeriod { period: self.period(at), former: None };
        let correction = Correction {
            amendment: &amendment,
            cost: Amount(amount),
            booking: booking.as_ref(),
            period,
        };
        let account = |life: &Self| {
            let account = life.rule(0).account;
            let periods = account.periods.clone().filter(|_| booking.is_none());
            Account { periods, scaling: None, ..account }
        };
        let quota = Quota { policy: &policy, usage: Some(USAGE), account: &account(self) };
        if quota.needs_account_to_amend(&mut self.bank, &amendment, now) {
            self.start_accounts();
        }
        let quota = Quota { account: &account(self), ..quota };
        match quota.prepare_correction(&mut self.bank, &correction, now).unwrap() {
            Some(transfer) => transfer.apply(&mut self.bank),
            None => self.bank.with(USAGE, |counter| {
                counter.prepare_amendment(&policy, now, &amendment).unwrap();
                counter.amend(&policy, &amendment);
            }),
        }
        if by > 0 {
            let (_, _, plan) = self.charges_around(at)[0];
            self.note(now.min(period.period.end - 1), Kind::Charge { amount: by, plan });
        } else {
            self.note(at, Kind::Lower { charge: number, by: -by });
        }
    }

    fn refund(&mut self) {
        // Which charges it takes would depend on whether that commits.
        if self.bank.pending().any(|fact| matches!(fact.kind, Kind::Lower { .. })) {
            return;
        }
        let (now, amount) = (self.bank.now, self.rng.i128(1..15));
        let rule = self.rule(amount);
        match rule.quota().prepare_refund(&mut self.bank, Amount(amount), now).unwrap() {
            Some(transfer) => transfer.apply(&mut self.bank),
            None => self.bank.with(USAGE, |counter| {
                counter.advance(&rule.claim.policy, now);
                counter.refund(Amount(amount));
            }),
        }
        let mut rest = amount;
        for (Fact { at, number, .. }, amount, _) in self.charges_around(now) {
            let by = rest.min(amount - lowered(self.bank.seen(), number));
            rest -= by;
            self.note(at, Kind::Lower { charge: number, by });
        }
        // Sums cannot always tell which of a segment's estimates a refund has taken.
        self.estimates.retain(|_, estimate| estimate.until <= now);
    }

    fn reset(&mut self) {
        let (now, rule) = (self.bank.now, self.rule(0));
        if rule.quota().prepare_reset(&mut self.bank, now).unwrap().is_none() {
            self.bank.with(USAGE, |counter| {
                counter.advance(&rule.claim.policy, now);
                counter.reset();
            });
        }
        quota::prepare_reset(&mut self.bank, ACCOUNT, now).unwrap().apply(&mut self.bank);
        self.note(now, Kind::Reset);
    }

    fn with_wallet<T>(&mut self, change: impl FnOnce(&KeyQuotas<'_>, &mut Bank<Fact>) -> T) -> T {
        let rule = self.rule(0);
        change(&KeyQuotas { account: ACCOUNT, quotas: &[rule.quota()] }, &mut self.bank)
    }

    fn top_up(&mut self) {
        let (now, amount) = (self.bank.now, self.rng.i128(1..20));
        let expires_at = if self.rng.bool() { NEVER } else { now + self.rng.i64(1..12) * DAY / 4 };
        self.start_accounts();
        let number = self.note(now, Kind::Credit { amount, expires_at });
        let grant = CreditTerms { source: source(number), expires_at, keep: 0 };
        self.with_wallet(|wallet, bank| wallet.top_up(bank, grant, Amount(amount), now)).unwrap();
    }

    fn revoke(&mut self) {
        let credit = |fact: &Fact| match fact.kind {
            Kind::Credit { expires_at, .. } => Some((fact.number, expires_at)),
            _ => None,
        };
        let credits: Vec<_> = self.bank.seen().filter_map(credit).collect();
        let Some((number, expires_at)) = self.rng.choice(credits) else { return };
        // Revocations of one credit wait for each other.
        if self
            .bank
            .pending()
            .any(|it| matches!(it.kind, Kind::Revoke { credit } if credit == number))
        {
            return;
        }
        let (now, expected) = (self.bank.now, self.replay().left_of(number));
        let left =
            self.with_wallet(|wallet, bank| wallet.revoke(bank, source(number), expires_at, now));
        if self.is_alone() {
            assert_eq!(left.unwrap().unwrap_or_default().0, expected.unwrap_or(0));
        }
        self.note(now, Kind::Revoke { credit: number });
    }

    fn pass_time(&mut self) {
        self.bank.now += [1, DAY / 4, DAY / 2, DAY, 7 * DAY][self.rng.usize(..5)];
        self.plan.scaled = self.plan.scaled.filter(|&(_, until)| until > self.bank.now);
    }

    fn change_plan(&mut self) {
        if self.plan.scaled.is_none() && self.rng.u32(..3) == 0 {
            let until = self.bank.now + self.rng.i64(1..20) * DAY / 2;
            self.plan.scaled = Some((self.rng.i128(0..40), until));
        } else {
            self.plan.limit = [0, 5, 10, 30][self.rng.usize(..4)];
        }
    }

    /// On a counter of usage, as under any other algorithm, a refund or reset that overlaps another
    /// transaction may free less than in a replay. `settling.rs` has those.
    fn lower(&mut self, lower: fn(&mut Self)) {
        if !self.starts_plain || self.has_account() {
            lower(self);
        } else if self.is_alone() {
            lower(self);
            self.bank.commit();
        }
    }

    fn act(&mut self) {
        match self.rng.u32(..40) {
            0..7 => self.call(Act::Consume, false, false),
            7..13 => self.call(Act::Consume, true, false),
            13..16 => self.call(Act::Peek, false, false),
            16..18 => self.call(Act::Charge, false, false),
            18..24 => self.settle(),
            24..27 if self.accounts_since.is_some() || self.rng.u32(..8) == 0 => self.top_up(),
            27..28 => self.revoke(),
            28..33 => self.pass_time(),
            33..36 => self.change_plan(),
            36..37 => self.lower(Self::refund),
            37..38 => self.lower(Self::reset),
            38..40 if !self.starts_plain && self.bank.now > PERIOD => {
                self.call(Act::Charge, true, true)
            }
            _ => {}
        }
    }

    fn live(&mut self, transactions: usize) {
        for _ in 0..200 {
            self.bank.current = self.rng.usize(..transactions);
            match self.rng.u32(..110) {
                choice @ 0..40 => self.bank.step(choice),
                _ => self.act(),
            }
        }
        self.bank.crash();
        self.call(Act::Peek, false, false);
    }

    /// It starts with what the key had used, since its latest reset, at the account's first change.
    fn check_history(&mut self) {
        let (mut history, mut bills) = (self.history(), self.replay().bills);
        if self.starts_plain {
            let (since, number) = self.accounts_since.unwrap_or((NEVER, 0));
            let first = since / PERIOD * PERIOD;
            // What is noted at the period's last instant has come after its end.
            let facts =
                || self.bank.seen().filter(|it| (first..first + PERIOD - 1).contains(&it.at));
            let is_change =
                |it: &Fact| matches!(it.kind, Kind::Charge { .. } | Kind::Credit { .. });
            let is_whole = facts().any(|it| it.number > number && is_change(it))
                && !facts().any(|it| it.number <= number && matches!(it.kind, Kind::Reset));
            let from = first + i64::from(!is_whole);
            (history, bills) = (history.split_off(&from), bills.split_off(&from));
        }
        assert_eq!(history, bills);
    }

    fn history(&mut self) -> BTreeMap<Instant, Bill> {
        let now = self.bank.now;
        let mut statement = self.bank.with(ACCOUNT, |counter| counter.sure_statement(now));
        statement.complete(None, &self.bank.with(USAGE, |counter| counter.usage(now)));
        let rows = statement.history(&Statement::default()).into_iter();
        let bills = rows.map(|it| {
            (
                it.start,
                Bill { used: it.used.0, credit_used: it.credit_used.0, overage: it.overage.0 },
            )
        });
        bills.collect()
    }
}

fn source(number: u32) -> CreditSource {
    CreditSource::TopUp(u128::from(number).to_be_bytes())
}

/// Names the seed if a life fails.
fn lives(starts_plain: bool, transactions: usize) {
    let seeds = std::env::var("SEEDS").map_or(150, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let result = std::panic::catch_unwind(|| {
            let mut life = Life::new(seed, starts_plain);
            life.live(transactions);
            life.check_history();
        });
        assert!(result.is_ok(), "seed {seed}");
    }
}

#[test]
fn one_transaction_at_a_time_gets_the_answers_of_the_replay() {
    lives(false, 1);
}

#[test]
fn overlapping_transactions_get_no_more_and_are_billed_the_same() {
    lives(false, 2);
    lives(false, TRANSACTIONS);
}

#[test]
fn an_account_takes_over_what_the_key_has_used() {
    lives(true, 1);
    lives(true, 2);
    lives(true, TRANSACTIONS);
}

#[test]
fn an_account_stays_small_however_often_its_limit_changes() {
    let mut life = Life { rollover: 0, ..Life::new(0, false) };
    for call in 0..3000 {
        life.plan.limit = 100_000 + call % 2;
        let (mut rules, now) = ([life.rule(1)], life.bank.now);
        decide(&mut rules, &mut life.bank, Call::booking(Act::Consume), now).unwrap();
        assert_eq!(rules[0].verdict.reading.used.0, call + 1);
        life.bank.commit();
    }
    assert!(life.bank.lines(ACCOUNT).line_count() < 150);
    let (rule, now) = (life.rule(0), life.bank.now);
    let refund = rule.quota().prepare_refund(&mut life.bank, Amount(2990), now).unwrap();
    refund.unwrap().apply(&mut life.bank);
    assert_eq!(life.history()[&0], Bill { used: 10, credit_used: 0, overage: 0 });
}
