//! Finding where a key stands in its [account](crate::account), without a replay for each call.
//!
//! Most calls only add to the last segment. So a replay stops before that one, and its result is
//! kept on a line of the account until something else changes. A transaction that has changed
//! something else sees another account than the rest, and keeps a replay of its own.

use super::access::CounterMut;
use super::cells::Cells;
use super::held_lines::PartialReplay;
use super::level::Level;
use super::lines::Lines;
use super::window::Cover;
use crate::account::{Books, Fact, Facts, Statement};
use crate::line::{Carried, Item, Label, Line, Memo, Part, Position, Posting, Section, Seen};
use crate::policy::Policy;
use crate::terms::{BillingPeriod, Standing, Terms};
use crate::time::Instant;

/// What a call knows that the account may not.
#[derive(Debug, Clone, Copy)]
pub struct Situation<'a> {
    pub(crate) period: BillingPeriod,
    /// The periods before it whose allowance may have rolled over, oldest first.
    pub(crate) earlier: &'a [BillingPeriod],
    pub(crate) has_override: bool,
    /// When the rule was cleared, oldest first.
    pub(crate) clearings: &'a [Instant],
    pub(crate) usage: PlainUsage,
}

impl Situation<'_> {
    /// See [`Item::Reset`].
    fn clearing(&self) -> i64 {
        self.clearings.last().copied().unwrap_or(0)
    }
}

/// The key's counter of usage, which is charged along with the account, and was before it.
#[derive(Debug, Clone, Copy, Default)]
pub struct PlainUsage {
    /// As all transactions see it, and what this one has given back of that.
    pub(super) used: i128,
    pub(super) given_back: i128,
    pub(super) until: Instant,
    pub(super) cover: Cover,
    pub(super) is_held: bool,
}

pub(crate) struct Survey {
    pub standing: Standing,
    /// The last segment, if it can take another charge.
    pub open_segment: Option<Fact>,
    /// What the standing includes, though the account has no such line for sure.
    pub lacking: Vec<Posting>,
}

impl<C: Cells> CounterMut<'_, C> {
    /// Reads a quota's counter of usage.
    pub fn usage(&mut self, policy: &Policy, now: Instant) -> PlainUsage {
        let (at, is_held) = (self.time(now), self.counter.is_held());
        let own = self.hold.refunds.then(|| self.read(policy, now).used.0);
        let Level::Window(window) = &mut self.counter.level else { return PlainUsage::default() };
        let (cover, mut view) = (window.cover, window.view(self.cells, None));
        let (used, until) = (view.used(policy.shape, at), view.empty_at().unwrap_or(now));
        PlainUsage { used, given_back: own.map_or(0, |own| used - own), until, cover, is_held }
    }

    pub(super) fn survey(&mut self, situation: &Situation<'_>, now: Instant) -> Survey {
        let at = self.time(now);
        if let Some(survey) = self.recall(situation, at) {
            return survey;
        }
        let mut replay = self.resume(at);
        let open_segment = self.replay_to_open_segment(&mut replay, situation, at);
        let lacking = self.lacking(&replay.books, open_segment.as_ref(), situation, at);
        if !lacking.is_empty() {
            let standing =
                self.statement_with(&lacking, at).books().standing(situation.period.cycle);
            return Survey { standing, open_segment, lacking };
        }
        let before = replay.books.standing(situation.period.cycle);
        self.remember(replay, open_segment.map(|fact| fact.position), situation);
        Survey { standing: with_segment(before, open_segment.as_ref()), open_segment, lacking }
    }

    /// The account's lines, with these in place of any with the same labels.
    pub(super) fn statement_with(&self, added: &[Posting], now: Instant) -> Statement {
        let is_replaced = |line: &Seen| added.iter().any(|added| added.label == line.label);
        let first = Label::first_at(Section::Opening, Instant::MIN);
        let mut lines: Vec<_> = self.seen_from(first).filter(|line| !is_replaced(line)).collect();
        for &posting in added {
            lines.insert(lines.partition_point(|line| line.label < posting.label), posting.into());
        }
        Statement { lines, now }
    }

    /// Whether this transaction has changed nothing but the sums of the open segment.
    fn sees_shared_account(&self) -> bool {
        let Some(held) = &self.hold.lines else { return true };
        let tally = self.tally();
        let mut ends = held.lines.keys().next().into_iter().chain(held.lines.keys().next_back());
        ends.all(|&label| tally.is_in_open_segment(label))
    }

    /// The latest memo, if nothing that it found lacking can be lacking now. It may be out of date.
    pub(super) fn memo(&self, situation: &Situation<'_>) -> Option<Memo> {
        let Item::Memo(memo) = self.cells.lines().line(Label::only(Part::Memo))?.item else {
            return None;
        };
        let is_for_situation = memo.period == situation.period.key()
            && memo.clearing >= situation.clearing()
            && usize::from(memo.idle_periods) >= situation.earlier.len()
            && (memo.is_charged || situation.usage.used == 0);
        is_for_situation.then_some(memo)
    }

    fn recall(&self, situation: &Situation<'_>, at: Instant) -> Option<Survey> {
        let (memo, tally) = (self.memo(situation)?, self.tally());
        let is_current = memo.version == tally.version && (memo.from..memo.until).contains(&at);
        if !is_current || !self.sees_shared_account() {
            return None;
        }
        let open_segment = tally.open_segment.and_then(|position| self.fact(position));
        let standing = with_segment(memo.standing, open_segment.as_ref());
        Some(Survey { standing, open_segment, lacking: Vec::new() })
    }

    fn remember(
        &mut self,
        mut replay: PartialReplay,
        open_segment: Option<Position>,
        situation: &Situation<'_>,
    ) {
        let version = self.with_tally(|tally, _| {
            let known = tally.open_segment;
            if known != open_segment {
                tally.open_segment = open_segment;
                tally.note_change();
            }
            tally.version
        });
        if !self.sees_shared_account() {
            replay.version = version;
            self.hold.lines.get_or_insert_default().replay = Some(replay);
            return;
        }
        let standing = replay.books.standing(situation.period.cycle);
        let memo = Memo {
            standing,
            version,
            from: replay.books.at,
            until: replay.books.next_change().min(situation.period.end),
            period: situation.period.key(),
            clearing: situation.clearing(),
            idle_periods: situation.earlier.len() as u16,
            is_charged: standing.until > 0 || open_segment.is_some(),
        };
        // If memory is full, the next call makes a replay too.
        _ = self.cells.lines_mut().put_line(Line::new(
            Label::only(Part::Memo),
            Item::Memo(memo),
            0,
        ));
    }

    /// This transaction's own replay if that is still right, and otherwise a new one.
    fn resume(&mut self, at: Instant) -> PartialReplay {
        let version = self.tally().version;
        let own = self.hold.lines.as_mut().and_then(|held| held.replay.take());
        own.filter(|own| own.version == version && own.books.at <= at).unwrap_or_else(|| {
            PartialReplay { books: self.opening(), next: Label::FIRST_FACT, version }
        })
    }

    pub(super) fn opening(&self) -> Books {
        let lines = self.seen_from(Label::first_at(Section::Opening, Instant::MIN));
        Books::open(lines.take_while(|line| line.label.section == Section::Opening))
    }

    /// Applies every fact but a last segment that can take another charge, and returns that one.
    fn replay_to_open_segment(
        &self,
        replay: &mut PartialReplay,
        situation: &Situation<'_>,
        at: Instant,
    ) -> Option<Fact> {
        let mut facts = Facts::new(self.seen_from(replay.next)).peekable();
        while let Some(fact) = facts.next() {
            replay.books.advance(fact.position.at);
            let is_open = facts.peek().is_none()
                && fact.refunded == 0
                && terms_of(&fact)
                    .is_some_and(|terms| terms.period.key() == situation.period.key())
                && at < replay.books.next_change().min(situation.period.end);
            if is_open {
                replay.next = Label::fact(fact.position, Part::Main);
                return Some(fact);
            }
            replay.books.apply(&fact);
            replay.next = Label::fact(fact.position, Part::Memo);
        }
        replay.books.advance(at);
        None
    }

    pub(super) fn fact(&self, position: Position) -> Option<Fact> {
        let lines = self.seen_from(Label::fact(position, Part::Main));
        Facts::new(lines.take_while(|line| line.label.position == position)).next()
    }

    /// The position of a new fact, after all others at the same instant.
    pub(super) fn new_position(&self, at: Instant) -> Position {
        let last = self.cells.lines().lines_back_from(Label::last_at(Section::Facts, at)).next();
        let last = last.filter(|line| line.label.section == Section::Facts);
        let taken = last.map(|line| line.label.position).into_iter().chain(self.horizon());
        let number = taken.filter(|taken| taken.at == at).map(|taken| taken.number).max();
        Position { at, number: number.unwrap_or(0).saturating_add(1) }
    }

    /// The latest fact that the opening includes.
    pub(super) fn horizon(&self) -> Option<Position> {
        match self.seen(Label::only(Part::Horizon))?.item {
            Item::Horizon { position, .. } => Some(position),
            _ => None,
        }
    }

    /// The lines that say what the situation knows. Several transactions may each add the same one.
    fn lacking(
        &self,
        books: &Books,
        open_segment: Option<&Fact>,
        situation: &Situation<'_>,
        at: Instant,
    ) -> Vec<Posting> {
        let mut lacking = self.lacking_periods(books, open_segment, situation, at);
        let mut add = |position, item| {
            lacking.push(Posting { label: Label::fact(position, Part::Main), item, amount: 1 });
        };
        let (reset, is_cleared) =
            (Item::Reset { clearing: situation.clearing() }, situation.clearing() > books.clearing);
        let mut next = self.new_position(at);
        if is_cleared {
            let is_same = |fact: &&Fact| fact.main.is_some_and(|main| main.item == reset);
            let known = books.shared.iter().find(is_same).map(|fact| fact.position);
            add(known.unwrap_or_else(|| self.clearing_position(books, situation, at)), reset);
            next.number = next.number.saturating_add(1);
        }
        for fact in &books.shared {
            let Some(Item::Carried(carried)) = fact.main.map(|main| main.item) else { continue };
            let is_known = books.periods.get(&carried.period.key());
            let can_tell = carried.may_fall
                && !is_cleared
                && situation.usage.given_back == 0
                && carried.period.cycle == situation.period.cycle
                && carried.period.end > at
                && is_known.is_some_and(|book| !book.running.was_reset);
            if can_tell {
                let lowered = lowered(carried, books, open_segment, situation.usage);
                add(fact.position, Item::Carried(lowered));
            } else if !fact.is_sure() {
                add(fact.position, Item::Carried(carried));
            }
        }
        let is_charged = open_segment.is_some() || books.standing(situation.period.cycle).until > 0;
        if !is_charged && let Some(carried) = to_carry(books, situation) {
            add(next, Item::Carried(carried));
            let (label, item) =
                (Label::fact(next, Part::Returned), Item::Return(carried.period.key()));
            let amount = situation.usage.given_back;
            lacking.extend((amount > 0).then_some(Posting { label, item, amount }));
        }
        lacking
    }

    /// The clearings that the books lack count from the first, since what that frees may roll over
    /// before the next call. It has the real time. Under a clock that is set far from that, they count
    /// from `at`.
    fn clearing_position(&self, books: &Books, situation: &Situation<'_>, at: Instant) -> Position {
        let start = self.latest_period().map_or(Instant::MAX, |period| period.start);
        let is_due = |&&clearing: &&Instant| clearing > books.clearing && clearing >= start;
        let Some(&clearing) = situation.clearings.iter().find(is_due) else {
            return self.new_position(at);
        };
        // It comes after what calls did before they knew of it. That leaves out what has been rolled
        // back, and a key's own reset, which does not tell the account of a clearing.
        let mut lines = self.seen_back_from(Label::LAST);
        let last = lines.find(|line| line.item != Item::Reset { clearing: 0 });
        let last = last.filter(|line| line.label.section == Section::Facts);
        let earlier = last.map(|line| line.label.position).max(self.horizon());
        self.new_position(earlier.map_or(0, |it| it.at).max(clearing).min(at))
    }

    /// The idle periods since the latest charge.
    fn lacking_periods(
        &self,
        books: &Books,
        open_segment: Option<&Fact>,
        situation: &Situation<'_>,
        at: Instant,
    ) -> Vec<Posting> {
        let has_charges = books.latest.is_some() || books.unsure_limit.is_some();
        if !has_charges || open_segment.is_some_and(Fact::is_sure) {
            return Vec::new();
        }
        let idle_from = books.latest.map_or(0, |latest| latest.period.end);
        let lifted = !situation.has_override
            && books.latest.is_some_and(|latest| latest.override_until > at);
        let idle = situation.earlier.iter().filter(|period| period.start >= idle_from);
        let postings = idle.map(|&period| Posting {
            label: Label::new(Section::Facts, period.start, 0, Part::Main),
            item: Item::Idle { period, lifted },
            amount: 1,
        });
        postings.filter(|it| self.seen(it.label).is_none_or(|line| line.sure == 0)).collect()
    }
}

pub(super) fn terms_of(fact: &Fact) -> Option<Terms> {
    match fact.main?.item {
        Item::Charges { terms, .. } => Some(terms),
        _ => None,
    }
}

fn with_segment(standing: Standing, segment: Option<&Fact>) -> Standing {
    match segment.and_then(|fact| Some((fact, terms_of(fact)?))) {
        Some((fact, terms)) => standing.after_charge(fact.net(), &terms, fact.is_sure()),
        None => standing,
    }
}

/// What the key has used in a running period of which the account has no charge.
fn to_carry(books: &Books, situation: &Situation<'_>) -> Option<Carried> {
    let PlainUsage { used, until, cover, is_held, .. } = situation.usage;
    let mut period = situation.period;
    if used > 0 && until != period.end {
        period = BillingPeriod::new(period.cycle, period.start.min(until), until);
    }
    let has_spent = period.end > books.at && books.has_spent_before(period);
    let Cover { within, limit } = cover;
    (used > 0 || has_spent).then_some(Carried {
        period,
        limit,
        amount: used,
        within: (within != Cover::UNKNOWN).then_some(within),
        may_fall: is_held,
    })
}

/// What was carried over, less what has been rolled back of it since. The counter of usage has all
/// that the account has, so what that lacks is gone.
fn lowered(
    carried: Carried,
    books: &Books,
    open_segment: Option<&Fact>,
    usage: PlainUsage,
) -> Carried {
    let running = books.running_in(carried.period.cycle);
    let used: i128 =
        running.map(|book| book.used).sum::<i128>() + open_segment.map_or(0, Fact::net);
    // What version 0.2.0 had credit pay for is not in the counter of usage.
    let book = books.periods.get(&carried.period.key());
    let spent_before = book.map_or(0, |book| book.totals.carried - carried.amount);
    let gone = (used - spent_before - usage.used).clamp(0, carried.amount);
    Carried { amount: carried.amount - gone, may_fall: usage.is_held, ..carried }
}
