//! Several counters and open transactions, with a journal. Each transaction keeps a list of its
//! events, from which a test works out what should be.

use std::mem::take;

use rate_limit_core::counter::{CellQueue, Cells, CounterMut, Hold, LineMap, Owner, Replay, State};
use rate_limit_core::local::LocalCounter;
use rate_limit_core::time::{Instant, SECOND};
use rate_limit_core::{Counters, Handle, Shape, encoding};

pub const TRANSACTIONS: usize = 4;

struct Transaction<E> {
    holds: Vec<Hold<usize>>,
    /// Each open savepoint, and how many events came before it.
    savepoints: Vec<(Owner, usize)>,
    events: Vec<E>,
}

struct Account {
    shape: Shape,
    counter: LocalCounter,
    /// The row and the journal.
    disk: Replay,
}

pub struct Bank<E> {
    pub now: Instant,
    /// The transaction that is at work.
    pub current: usize,
    pub committed: Vec<E>,
    accounts: Vec<Account>,
    transactions: Vec<Transaction<E>>,
    owners: Owner,
}

impl<E> Counters for Bank<E> {
    type Ref = usize;
    type Cells<'c> = CellQueue;

    fn with<T>(&mut self, at: Handle, run: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T) -> T {
        let Transaction { holds, savepoints, .. } = &mut self.transactions[self.current];
        let owner = savepoints.last().map_or(1, |savepoint| savepoint.0);
        let LocalCounter { counter, cells } = &mut self.accounts[at.0].counter;
        run(&mut CounterMut::new(counter, cells, &mut holds[at.0], owner))
    }

    fn with_final<T>(
        &mut self,
        _: Handle,
        _: impl FnOnce(&mut CounterMut<'_, CellQueue>) -> T,
    ) -> T {
        unreachable!("no rule here blocks")
    }
}

impl<E> Bank<E> {
    pub fn new(shapes: &[Shape]) -> Self {
        let account = |&shape| Account {
            shape,
            counter: LocalCounter::new(shape),
            disk: Replay::new(shape, None),
        };
        let transaction = |_| Transaction {
            holds: shapes.iter().map(|_| Hold::default()).collect(),
            savepoints: Vec::new(),
            events: Vec::new(),
        };
        Self {
            now: 1000 * SECOND,
            current: 0,
            committed: Vec::new(),
            accounts: shapes.iter().map(account).collect(),
            transactions: (0..TRANSACTIONS).map(transaction).collect(),
            owners: 1,
        }
    }

    pub fn note(&mut self, event: E) {
        self.transactions[self.current].events.push(event);
    }

    /// What has committed, and the current transaction's own.
    pub fn seen(&self) -> impl Iterator<Item = &E> {
        self.committed.iter().chain(&self.transactions[self.current].events)
    }

    pub fn events_of(&self, transaction: usize) -> &[E] {
        &self.transactions[transaction].events
    }

    pub fn lines(&self, of: Handle) -> &LineMap {
        self.accounts[of.0].counter.cells.lines()
    }

    /// What the other open transactions have done.
    pub fn pending(&self) -> impl Iterator<Item = &E> {
        let others = self.transactions.iter().enumerate().filter(|(at, _)| *at != self.current);
        others.flat_map(|(_, transaction)| &transaction.events)
    }

    /// One of the things that a server does around calls, chosen by a number below 40.
    pub fn step(&mut self, choice: u32) {
        let open = &mut self.transactions[self.current];
        match choice {
            0..16 => self.commit(),
            16..22 => {
                self.owners += 1;
                open.savepoints.push((self.owners, open.events.len()));
            }
            22..26 => {
                let Some((child, _)) = open.savepoints.pop() else { return };
                let parent = open.savepoints.last().map_or(1, |parent| parent.0);
                open.holds.iter_mut().for_each(|hold| _ = hold.adopt(child, parent));
            }
            26..31 => _ = open.savepoints.pop().map(|savepoint| self.roll_back(savepoint)),
            31..35 => self.abort(),
            35..39 => self.fold(),
            _ => self.crash(),
        }
    }

    pub fn commit(&mut self) {
        for at in 0..self.accounts.len() {
            if !self.transactions[self.current].holds[at].is_empty() {
                let delta = self.with(Handle(at), |counter| counter.delta());
                assert!(delta.is_sound(self.accounts[at].shape));
                self.accounts[at].disk.apply(&delta, false);
                self.with(Handle(at), |counter| counter.commit());
            }
        }
        let open = &mut self.transactions[self.current];
        open.savepoints.clear();
        self.committed.extend(take(&mut open.events));
    }

    fn roll_back(&mut self, (owner, events): (Owner, usize)) {
        (0..self.accounts.len()).for_each(|at| self.with(Handle(at), |it| it.roll_back(owner)));
        self.transactions[self.current].events.truncate(events);
    }

    fn abort(&mut self) {
        self.transactions[self.current].savepoints.clear();
        self.roll_back((0, 0));
    }

    fn fold(&mut self) {
        for Account { shape, counter, disk } in &mut self.accounts {
            let row = encoding::encode(&counter.with(|counter| counter.state()), Vec::new());
            let state: State = encoding::decode(&row).unwrap();
            assert!(state.is_sound(*shape));
            *disk = Replay::new(*shape, Some(&state));
        }
    }

    /// Ends every transaction, and keeps of the counters what is on disk.
    pub fn crash(&mut self) {
        for transaction in 0..TRANSACTIONS {
            self.current = transaction;
            self.abort();
        }
        for Account { shape, counter, disk } in &mut self.accounts {
            let state = std::mem::replace(disk, Replay::new(*shape, None)).finish();
            *disk = Replay::new(*shape, state.as_ref());
            *counter = LocalCounter::restore(*shape, state.as_ref()).unwrap();
        }
    }
}
