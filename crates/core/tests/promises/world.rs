//! One counter and several open transactions, with a record of what each has done.

use std::fmt;

use rate_limit_core::counter::{Admission, Cells, Hold, Owner, Tally};
use rate_limit_core::memory::LocalCounter;
use rate_limit_core::time::{Instant, SECOND};
use rate_limit_core::{Act, Amount, Call, Claim, Counters, Part, Policy, Shape, decide};

use crate::oracle::{Event, Kind, Oracle, follows};

#[derive(Default)]
struct Transaction {
    hold: Hold<usize>,
    /// Each open savepoint, and how many events came before it.
    savepoints: Vec<(Owner, usize)>,
    events: Vec<Event>,
}

pub struct World {
    pub now: Instant,
    pub policy: Policy,
    pub rolled_back: Vec<Event>,
    seed: u64,
    counter: LocalCounter,
    transactions: Vec<Transaction>,
    committed: Vec<Event>,
    calls: Vec<(Instant, Policy)>,
    owners: Owner,
}

impl fmt::Display for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}", self.seed)
    }
}

struct Only<'a>(Tally<'a, usize>);

impl Counters for Only<'_> {
    type Ref = usize;

    fn with<T>(
        &mut self,
        _: usize,
        part: Part,
        run: impl FnOnce(&mut Tally<'_, usize>) -> T,
    ) -> Option<T> {
        (part == Part::Usage).then(|| run(&mut self.0))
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
        }
    }

    fn tally(&mut self, transaction: usize) -> Tally<'_, usize> {
        let Transaction { hold, savepoints, .. } = &mut self.transactions[transaction];
        let owner = savepoints.last().map_or(1, |savepoint| savepoint.0);
        Tally::new(&mut self.counter.counter, &mut self.counter.cells, hold, owner)
    }

    fn event(&mut self, kind: Kind, start: Instant) -> Event {
        self.calls.push((self.now, self.policy));
        Event { number: self.calls.len(), at: self.now, kind, policy: self.policy, start }
    }

    /// Every other call that could is made by [`Tally::admit`], which has to agree with a peek.
    pub fn call(
        &mut self,
        transaction: usize,
        act: Act,
        cost: Amount,
        attempt: bool,
    ) -> (Event, bool) {
        let transaction = if attempt { self.transactions.len() - 1 } else { transaction };
        let (claim, now) =
            (Claim { policy: self.policy, cost, block_for: None, shadow: false }, self.now);
        let short = act == Act::Consume
            && claim.policy.shape != Shape::Shaper
            && (self.calls.len() as u64 + self.seed).is_multiple_of(2);
        let mut ask = |act| {
            decide(&[claim], &mut Only(self.tally(transaction)), Call::booking(act), now).unwrap()
        };
        let (peeked, decision) = (ask(Act::Peek), ask(if short { Act::Peek } else { act }));
        if short {
            let expected = match peeked.allowed() {
                true => Admission::Allowed,
                false => Admission::Denied { remaining: peeked.verdicts[0].reading.remaining },
            };
            assert_eq!(self.tally(transaction).admit(&claim.policy, cost, now), Ok(expected));
        }
        if act == Act::Consume {
            assert_eq!(
                (peeked.failed, peeked.available_at),
                (decision.failed, decision.available_at)
            );
        }
        let kind = if act == Act::Charge { Kind::Debt(cost) } else { Kind::Call(cost) };
        let event = self.event(kind, decision.available_at);
        self.transactions[transaction].events.extend(decision.allowed().then_some(event));
        if attempt {
            self.commit(transaction);
        }
        (event, decision.allowed())
    }

    pub fn correct(&mut self, transaction: usize, kind: Kind) {
        let event = self.event(kind, self.now);
        let mut tally = self.tally(transaction);
        tally.advance(&event.policy, event.at);
        match kind {
            Kind::Refund(amount) => tally.refund(amount),
            _ => tally.reset(),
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
            self.tally(transaction).roll_back(owner);
            self.rolled_back.extend(self.transactions[transaction].events.drain(events..));
        }
    }

    pub fn roll_back(&mut self, transaction: usize) {
        self.transactions[transaction].savepoints = vec![(0, 0)];
        self.roll_back_to_savepoint(transaction);
    }

    pub fn commit(&mut self, transaction: usize) {
        let mut tally = self.tally(transaction);
        let row = tally.state();
        tally.commit();
        assert_eq!(tally.state(), row, "a commit makes final what it has written");
        self.committed.extend(std::mem::take(&mut self.transactions[transaction]).events);
    }

    /// Replaces the counter by what its row would give.
    pub fn restart_if_idle(&mut self) {
        if self.transactions.iter().all(|open| open.hold.is_empty()) {
            let state = self.tally(0).state();
            assert!(state.is_sound(self.policy.shape));
            self.counter = LocalCounter::restore(self.policy.shape, Some(&state)).unwrap();
        }
    }

    pub fn used(&mut self, transaction: usize) -> Amount {
        let (policy, now) = (self.policy, self.now);
        self.tally(transaction).read(&policy, now).used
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
        let mut oracle = Oracle::new(self.policy.shape, &self.calls);
        events.iter().for_each(|event| oracle.apply(event));
        oracle
    }

    pub fn assert_usage_is_exact(&mut self) {
        self.correct(0, Kind::Refund(Amount::ZERO));
        let expected = self.oracle(self.committed.clone()).used(&self.policy, self.now);
        assert_eq!(self.used(0), expected, "{self}");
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
