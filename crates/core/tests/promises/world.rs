//! One counter and several open transactions, with a record of what each has done.

use std::collections::BTreeMap;
use std::fmt;

use rate_limit_core::counter::{
    Amendment, CellQueue, Cells, CounterMut, Hold, Owner, Reserving, State,
};
use rate_limit_core::local::LocalCounter;
use rate_limit_core::rule::Storage;
use rate_limit_core::stored::{JournalRecord, Recovery, Sequence, StoredCounter};
use rate_limit_core::time::{Instant, SECOND};
use rate_limit_core::{
    Act, Amount, Applying, Call, Claim, Counters, Decision, Handle, Policy, Shape, Verdict, decide,
    encoding,
};

use crate::oracle::{Event, Kind, Oracle, follows};

#[derive(Default)]
struct Transaction {
    hold: Hold<usize>,
    /// Each open savepoint, and how many events came before it.
    savepoints: Vec<(Owner, usize)>,
    events: Vec<Event>,
    /// Set once the transaction has begun to commit.
    record: Option<(Sequence, Vec<u8>)>,
}

pub struct World {
    pub now: Instant,
    pub policy: Policy,
    pub rolled_back: Vec<Event>,
    seed: u64,
    counter: LocalCounter,
    transactions: Vec<Transaction>,
    committed: Vec<Event>,
    /// Each call's time, and the policy at whose rate a bucket drains from then on.
    calls: Vec<(Instant, Policy)>,
    owners: Owner,
    row: Option<Vec<u8>>,
    journal: BTreeMap<Sequence, Vec<u8>>,
    next_sequence: Sequence,
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}", self.seed)
    }
}

struct Only<'a>(CounterMut<'a, CellQueue>);

impl Counters for Only<'_> {
    type Ref = usize;
    type Cells<'c> = CellQueue;

    fn with<T>(&mut self, _: Handle, run: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T) -> T {
        run(&mut self.0)
    }

    fn with_final<T>(
        &mut self,
        _: Handle,
        _: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T,
    ) -> T {
        unreachable!("no rule here blocks")
    }
}

impl World {
    /// One more transaction is kept for attempts, which commit at once.
    pub fn new(policy: Policy, transactions: usize, seed: u64) -> Self {
        Self {
            now: 1000 * SECOND,
            policy,
            rolled_back: Vec::new(),
            seed,
            counter: LocalCounter::new(policy.shape),
            transactions: (0..=transactions).map(|_| Transaction::default()).collect(),
            committed: Vec::new(),
            calls: Vec::new(),
            owners: 1,
            row: None,
            journal: BTreeMap::new(),
            next_sequence: 0,
        }
    }

    fn counter(&mut self, transaction: usize) -> CounterMut<'_, CellQueue> {
        let Transaction { hold, savepoints, .. } = &mut self.transactions[transaction];
        let owner = savepoints.last().map_or(1, |savepoint| savepoint.0);
        CounterMut::new(&mut self.counter.counter, &mut self.counter.cells, hold, owner)
    }

    /// Whether a bucket's level is above `amount`, counting open charges but no open refunds.
    fn is_above(&mut self, amount: Amount) -> bool {
        let (policy, now) = (Policy { rate: None, ..self.policy }, self.now);
        if self.policy.rate.is_none() {
            return false;
        }
        let state = self.counter(0).live_state();
        let mut copy = LocalCounter::restore(policy.shape, Some(&state)).unwrap();
        copy.with(|counter| counter.read(&policy, now).used) > amount
    }

    /// Any call may speed a bucket up. `slows` says that this one may slow it too.
    fn event(&mut self, kind: Kind, start: Instant, slows: bool) -> Event {
        let time = |policy: &Policy| policy.rate.map(|rate| rate.time_for(Amount::MAX));
        let earlier = self.calls.last().map(|call| call.1);
        let kept = earlier.filter(|earlier| !slows && time(earlier) < time(&self.policy));
        self.calls.push((self.now, kept.unwrap_or(self.policy)));
        Event { number: self.calls.len(), at: self.now, kind, policy: self.policy, start }
    }

    fn ask(
        &mut self,
        transaction: usize,
        call: Call,
        cost: Amount,
        now: Instant,
    ) -> (Decision, Verdict) {
        let claim = Claim::new(self.policy, cost);
        let mut rules = [Applying { usage: Some(Handle(0)), ..Applying::new((), claim) }];
        let counters = &mut Only(self.counter(transaction));
        (decide(&mut rules, counters, call, now).unwrap(), rules[0].verdict)
    }

    pub fn peek(&mut self, transaction: usize, cost: Amount, now: Instant) -> Decision {
        self.ask(transaction, Call::booking(Act::Peek), cost, now).0
    }

    pub fn call(
        &mut self,
        transaction: usize,
        act: Act,
        cost: Amount,
        attempt: bool,
    ) -> (Event, bool) {
        let transaction = if attempt { self.transactions.len() - 1 } else { transaction };
        let (event, verdict) = self.decide(transaction, Call::booking(act), cost);
        if attempt {
            self.commit(transaction);
        }
        (event, verdict.reason.is_none())
    }

    /// Returns the number of the event and what cancels it, if the call is allowed.
    pub fn reserve(
        &mut self,
        transaction: usize,
        cost: Amount,
        ttl: i64,
    ) -> Option<(usize, Amendment)> {
        let reserving = Some(Reserving { ttl, nonce: self.calls.len() as u64 });
        let call = Call { reserving, ..Call::booking(Act::Consume) };
        let (event, Verdict { reason, charged_until: until, receipt, .. }) =
            self.decide(transaction, call, cost);
        reason
            .is_none()
            .then_some((event.number, Amendment { until, receipt, by: Amount(-cost.0) }))
    }

    /// Corrects the charge of an earlier event.
    pub fn settle(&mut self, transaction: usize, number: usize, amendment: &Amendment) {
        let (policy, now) = (self.calls.last().map_or(self.policy, |call| call.1), self.now);
        let mut counter = self.counter(transaction);
        counter.prepare_amendment(&policy, now, amendment).unwrap();
        counter.amend(&policy, amendment);
        self.calls.push((now, policy));
        let kind = Kind::Settle(number, amendment.by);
        let event = Event { number: self.calls.len(), at: now, kind, policy, start: now };
        self.transactions[transaction].events.push(event);
    }

    /// Whether `transaction` sees an event.
    pub fn sees(&self, transaction: usize, is_it: impl Fn(&Event) -> bool) -> bool {
        self.committed.iter().chain(&self.transactions[transaction].events).any(is_it)
    }

    /// Whether any transaction has made such an event and not rolled it back.
    pub fn has(&self, is_it: impl Fn(&Event) -> bool) -> bool {
        (0..self.transactions.len()).any(|transaction| self.sees(transaction, &is_it))
    }

    pub fn has_open_charges(&self) -> bool {
        let mut open = self.transactions.iter().flat_map(|open| &open.events);
        open.any(|event| !matches!(event.kind, Kind::Settle(_, by) if by <= Amount::ZERO))
    }

    fn decide(&mut self, transaction: usize, call: Call, cost: Amount) -> (Event, Verdict) {
        let act = call.act;
        let (is_empty, is_within) =
            (!self.is_above(Amount::ZERO), !self.is_above(self.policy.limit.unwrap()));
        let now = self.now;
        let mut ask = |act| self.ask(transaction, Call { act, ..call }, cost, now);
        let (peeked, _) = ask(Act::Peek);
        let (decision, last) = ask(act);
        if act == Act::Consume {
            assert_eq!(
                (peeked.failed, peeked.available_at),
                (decision.failed, decision.available_at)
            );
        }
        let kind = if act == Act::Charge { Kind::Debt(cost) } else { Kind::Call(cost) };
        let event =
            self.event(kind, decision.available_at, is_empty || (is_within && decision.allowed()));
        self.transactions[transaction].events.extend(decision.allowed().then_some(event));
        (event, last)
    }

    pub fn correct(&mut self, transaction: usize, kind: Kind) {
        let is_empty = !self.is_above(Amount::ZERO);
        let event = self.event(kind, self.now, is_empty);
        let mut counter = self.counter(transaction);
        counter.advance(&event.policy, event.at);
        match kind {
            Kind::Refund(amount) => counter.refund(amount),
            _ => counter.reset(),
        }
        self.transactions[transaction].events.push(event);
    }

    pub fn savepoint(&mut self, transaction: usize) {
        self.owners += 1;
        let open = &mut self.transactions[transaction];
        open.savepoints.push((self.owners, open.events.len()));
    }

    pub fn release(&mut self, transaction: usize) {
        let open = &mut self.transactions[transaction];
        if let Some((child, _)) = open.savepoints.pop() {
            open.hold.adopt(child, open.savepoints.last().map_or(1, |parent| parent.0));
        }
    }

    pub fn roll_back_to_savepoint(&mut self, transaction: usize) {
        if let Some((owner, events)) = self.transactions[transaction].savepoints.pop() {
            self.counter(transaction).roll_back(owner);
            self.rolled_back.extend(self.transactions[transaction].events.drain(events..));
        }
    }

    pub fn roll_back(&mut self, transaction: usize) {
        self.transactions[transaction].savepoints = vec![(0, 0)];
        self.transactions[transaction].record = None;
        self.roll_back_to_savepoint(transaction);
    }

    /// Writes the transaction's journal record. It can then only commit or roll back.
    pub fn begin_commit(&mut self, transaction: usize) {
        if self.is_committing(transaction) || self.transactions[transaction].hold.is_empty() {
            return;
        }
        let (shape, delta) = (self.policy.shape, self.counter(transaction).delta());
        let record = JournalRecord {
            shape,
            first_storage: Storage::Logged,
            limit: None,
            delta,
            is_replicated: false,
        };
        self.transactions[transaction].record =
            Some((self.next_sequence, encoding::seal(&record).into_vec()));
        self.next_sequence += 1;
    }

    pub fn is_committing(&self, transaction: usize) -> bool {
        self.transactions[transaction].record.is_some()
    }

    pub fn commit(&mut self, transaction: usize) {
        self.begin_commit(transaction);
        self.counter(transaction).commit();
        let Transaction { events, record, .. } =
            std::mem::take(&mut self.transactions[transaction]);
        self.committed.extend(events);
        self.journal.extend(record);
    }

    /// Writes the row, and deletes the records that it includes.
    pub fn fold(&mut self) {
        let (shape, state, horizon) =
            (self.policy.shape, self.counter(0).state(), self.next_sequence);
        let row = StoredCounter::new((shape, Storage::Logged), Storage::Logged, None, state);
        let row = StoredCounter { horizon, ..row };
        self.row = Some(encoding::seal(&row).into_vec());
        self.journal.clear();
    }

    /// A new rate is final at once, so it is saved without waiting for a commit.
    pub fn save_new_rate(&mut self) {
        if matches!(self.calls[..], [.., (_, before), (_, last)] if before.rate != last.rate) {
            self.fold();
        }
    }

    /// What the row and the journal come to.
    fn recovered(&self) -> Option<State> {
        let mut recovery = Recovery::new(self.row.as_ref().map(|row| encoding::open(row).unwrap()));
        for (&sequence, record) in &self.journal {
            recovery.apply(sequence, encoding::open(record).unwrap()).unwrap();
        }
        recovery.finish().unwrap().map(|counter| counter.state)
    }

    /// Ends every transaction, and keeps of the counter what is on disk, or nothing.
    pub fn crash(&mut self, is_logged: bool) {
        (0..self.transactions.len()).for_each(|transaction| self.roll_back(transaction));
        if !is_logged {
            self.correct(0, Kind::Reset);
            self.commit(0);
            (self.row, self.journal) = (None, BTreeMap::new());
        }
        self.counter = LocalCounter::restore(self.policy.shape, self.recovered().as_ref()).unwrap();
    }

    /// What is used of what is final: as the row and the journal have it, and as memory has it.
    pub fn recovered_and_final(&mut self) -> [Amount; 2] {
        [self.recovered(), Some(self.counter(0).state())].map(|state| {
            let mut counter = LocalCounter::restore(self.policy.shape, state.as_ref()).unwrap();
            counter.with(|counter| counter.read(&self.policy, self.now).used)
        })
    }

    /// What the committed events alone come to.
    pub fn committed_usage(&self) -> Amount {
        self.oracle(self.committed.clone()).used(&self.policy, self.now)
    }

    /// Replaces the counter by what its row would give.
    pub fn restart_if_idle(&mut self) {
        if self.transactions.iter().all(|open| open.hold.is_empty()) {
            let state = self.counter(0).state();
            assert!(state.is_sound(self.policy.shape));
            self.counter = LocalCounter::restore(self.policy.shape, Some(&state)).unwrap();
        }
    }

    pub fn used(&mut self, transaction: usize) -> Amount {
        let (policy, now) = (self.policy, self.now);
        self.counter(transaction).read(&policy, now).used
    }

    pub fn cell_count(&self) -> usize {
        self.counter.cells.count()
    }

    /// All that came before `event` and has not been rolled back.
    pub fn committed_and_open(&self, event: &Event) -> Vec<Event> {
        let open = self.transactions.iter().flat_map(|open| &open.events);
        self.committed
            .iter()
            .chain(open)
            .filter(|other| other.number < event.number)
            .copied()
            .collect()
    }

    pub fn oracle(&self, mut events: Vec<Event>) -> Oracle<'_> {
        events.sort_by_key(|event| event.number);
        for settlement in events.clone() {
            if let Kind::Settle(number, by) = settlement.kind
                && let Ok(at) = events.binary_search_by_key(&number, |event| event.number)
                && let Kind::Call(cost) = &mut events[at].kind
            {
                cost.0 += by.0;
            }
        }
        let mut oracle = Oracle::new(self.policy.shape, &self.calls);
        events.iter().for_each(|event| oracle.apply(event));
        oracle
    }

    pub fn assert_usage_is_exact(&mut self) {
        self.correct(0, Kind::Refund(Amount::ZERO));
        assert_eq!(self.used(0), self.committed_usage(), "{self}");
    }

    /// Replays the committed charges alone. A refund lets that much more through, and a reset at
    /// most all that was charged before it committed.
    pub fn assert_never_too_many(&mut self) {
        let mut charged = Amount::ZERO;
        let mut given_back = Vec::new();
        for event in &self.committed {
            match event.kind {
                Kind::Call(cost) | Kind::Debt(cost) => charged.0 += cost.0,
                Kind::Refund(amount) => given_back.push((event.number, amount)),
                Kind::Reset => given_back.push((event.number, charged)),
                Kind::Settle(..) => {}
            }
        }
        self.committed.sort_by_key(|event| event.number);
        let mut oracle = Oracle::new(self.policy.shape, &self.calls);
        let (mut slots, mut was_reset) = (Vec::<(Event, Amount)>::new(), false);
        for event in &self.committed {
            was_reset |= event.kind == Kind::Reset;
            if self.policy.shape == Shape::Shaper && was_reset {
                break;
            }
            match given_back.iter().find(|(number, _)| *number == event.number) {
                Some(_) if self.policy.shape == Shape::Shaper => {}
                Some(&(_, amount)) => oracle.forgive(amount),
                None => {
                    assert!(oracle.fits(event), "{self}: {event:?}");
                    oracle.apply(event);
                }
            }
            if let (Shape::Shaper, Kind::Call(cost)) = (self.policy.shape, event.kind) {
                let apart =
                    |(earlier, cost): &(Event, Amount)| follows(earlier, *cost, event.start);
                assert!(slots.iter().all(apart), "{self}: {event:?} shares a slot");
                slots.push((*event, cost));
            }
        }
    }
}
