//! Finding where a key stands in its [account](crate::account), without a replay for each call.
//!
//! Most calls only add to the last segment. So a replay stops before that one, and its result is
//! kept on a line of the account until something else changes. A transaction that has changed
//! something else sees another account than the rest, and keeps a replay of its own.

use super::access::CounterMut;
use super::cells::Cells;
use super::held_lines::PartialReplay;
use super::lines::Lines;
use super::plain_usage::PlainUsage;
use crate::account::{Books, Fact, Facts, Statement};
use crate::line::{Item, Label, Line, Memo, Part, Position, Posting, Section};
use crate::terms::{BillingPeriod, Standing, Terms};
use crate::time::Instant;

/// How many positions are left free before a clearing. See [`CounterMut::room_before_clearing`].
const ROOM: u64 = 1 << 10;

/// What a call knows that the account may not.
#[derive(Debug)]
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
    pub(crate) fn clearing(&self) -> i64 {
        self.clearings.last().copied().unwrap_or(0)
    }
}

#[derive(Default)]
pub(crate) struct Survey {
    pub standing: Standing,
    /// The last segment, if it can take another charge.
    pub open_segment: Option<Fact>,
    /// What the standing includes, though the account has no such line for sure.
    pub lacking: Vec<Posting>,
    /// Likewise, and no transaction can add them yet.
    pub assumed: Vec<Posting>,
    /// One of those lines depends on how the holds on the counter of usage end.
    pub reads_usage: bool,
    /// `lacking` withdraws the account's surplus lines.
    pub(super) withdraws_surplus: bool,
}

impl Survey {
    pub(super) fn added(&self) -> impl Iterator<Item = &Posting> {
        self.lacking.iter().chain(&self.assumed)
    }
}

impl<C: Cells> CounterMut<'_, C> {
    pub(crate) fn survey(&mut self, situation: &Situation<'_>, now: Instant) -> Survey {
        let at = self.time(now);
        if let Some(survey) = self.recall(situation, at) {
            return survey;
        }
        let own = self.hold.lines.as_mut().and_then(|held| held.replay.take());
        let mut replay = self.resume(own, at);
        let open_segment = self.replay_to_open_segment(&mut replay, situation, at);
        let mut survey = Survey { open_segment, ..Survey::default() };
        self.find_lacking(&mut survey, &replay.books, situation, at);
        if !survey.lacking.is_empty() || !survey.assumed.is_empty() {
            let books = self.statement_with(survey.added(), at).books();
            return Survey { standing: books.standing(situation.period.cycle), ..survey };
        }
        let before = replay.books.standing(situation.period.cycle);
        self.remember(replay, open_segment.map(|fact| fact.position), situation);
        Survey { standing: with_segment(before, open_segment.as_ref()), ..survey }
    }

    /// A whole replay, of all that a survey's standing includes.
    pub(crate) fn books(&mut self, situation: &Situation<'_>, now: Instant) -> Books {
        let (survey, at) = (self.survey(situation, now), self.time(now));
        if survey.added().next().is_some() {
            // A sum that no change has carried over yet rolls nothing over.
            let latest = self.statement_with([], at).books().latest;
            return Books { latest, ..self.statement_with(survey.added(), at).books() };
        }
        let own = self.hold.lines.as_ref().and_then(|held| held.replay.clone());
        let PartialReplay { mut books, next, .. } = self.resume(own, at);
        for fact in Facts::new(self.seen_from(next)) {
            books.apply(&fact);
        }
        books.advance(at);
        books
    }

    /// The account's lines, with these in place of any with the same labels.
    pub(super) fn statement_with<'p>(
        &self,
        added: impl IntoIterator<Item = &'p Posting>,
        now: Instant,
    ) -> Statement {
        let first = Label::first_at(Section::Opening, Instant::MIN);
        let mut statement = Statement { lines: self.seen_from(first).collect(), now };
        for &posting in added {
            statement.put(posting);
        }
        statement
    }

    /// Whether this transaction has changed nothing but the sums of the open segment.
    fn sees_shared_account(&self) -> bool {
        let Some(held) = &self.hold.lines else { return true };
        let tally = self.tally();
        let mut ends = held.lines.keys().next().into_iter().chain(held.lines.keys().next_back());
        ends.all(|&label| tally.is_in_open_segment(label))
    }

    /// The latest memo, if nothing that it found lacking can be lacking now. It may be out of date.
    pub(super) fn memo(&self, situation: &Situation<'_>, at: Instant) -> Option<Memo> {
        let Item::Memo(memo) = self.cells.lines().line(Label::only(Part::Memo))?.item else {
            return None;
        };
        let is_for_situation = memo.period == situation.period.key()
            && memo.clearing >= situation.clearing()
            && usize::from(memo.idle_periods) >= situation.earlier.len()
            && (memo.is_charged || !situation.usage.is_running(at));
        is_for_situation.then_some(memo)
    }

    fn recall(&self, situation: &Situation<'_>, at: Instant) -> Option<Survey> {
        let (memo, tally) = (self.memo(situation, at)?, self.tally());
        let is_current = memo.version == tally.version && (memo.from..memo.until).contains(&at);
        if !is_current || !self.sees_shared_account() {
            return None;
        }
        let open_segment = tally.open_segment.and_then(|position| self.fact(position));
        let standing = with_segment(memo.standing, open_segment.as_ref());
        Some(Survey { standing, open_segment, ..Survey::default() })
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
        let cycle = situation.period.cycle;
        let memo = Memo {
            standing: replay.books.standing(cycle),
            version,
            from: replay.books.at,
            until: replay.books.next_change().min(situation.period.end),
            period: situation.period.key(),
            clearing: situation.clearing(),
            idle_periods: situation.earlier.len() as u16,
            is_charged: replay.books.is_charged(cycle) || open_segment.is_some(),
        };
        // If memory is full, the next call makes a replay too.
        _ = self.cells.lines_mut().put_line(Line::new(
            Label::only(Part::Memo),
            Item::Memo(memo),
            0,
        ));
    }

    /// This transaction's own replay if that is still right, and otherwise a new one.
    fn resume(&self, own: Option<PartialReplay>, at: Instant) -> PartialReplay {
        let (version, is_for_attempts) = (self.tally().version, self.clearer.is_some());
        let is_right = |own: &PartialReplay| {
            own.version == version && own.is_for_attempts == is_for_attempts && own.books.at <= at
        };
        own.filter(is_right).unwrap_or_else(|| PartialReplay {
            books: self.opening(),
            next: Label::FIRST_FACT,
            version,
            is_for_attempts,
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
                replay.books.follow_clearing(&fact);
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

    /// Finds the lines that say what the situation knows. Several transactions may each add the same.
    fn find_lacking(
        &self,
        survey: &mut Survey,
        books: &Books,
        situation: &Situation<'_>,
        at: Instant,
    ) {
        survey.lacking = self.lacking_periods(books, survey.open_segment.as_ref(), situation, at);
        let withdrawals = self.surplus_withdrawals();
        survey.withdraws_surplus = !withdrawals.is_empty();
        survey.lacking.extend(withdrawals);
        let room = self.room_before_clearing(books, situation, at);
        let is_charged = survey.open_segment.is_some() || books.is_charged(situation.period.cycle);
        let mut carries = room.is_some() || !is_charged;
        let mut next = room.unwrap_or_else(|| self.new_position(at));
        if situation.clearing() > books.clearing {
            let item = Item::Reset { clearing: situation.clearing() };
            let is_same = |fact: &&Fact| fact.main.is_some_and(|main| main.item == item);
            let known = books.shared.iter().find(is_same).map(|fact| fact.position);
            // The sum is a new one, whatever the account has taken of the last.
            carries |= known.is_none();
            let position = known.or(room).unwrap_or_else(|| {
                let first_free = self.clearing_position(books, situation, at);
                Position { number: first_free.number.saturating_add(ROOM), ..first_free }
            });
            let label = Label::fact(position, Part::Main);
            survey.lacking.push(Posting { label, item, amount: 1 });
            next = next.max(position);
            next.number = next.number.saturating_add(1);
        }
        for fact in &books.shared {
            survey.follow_up(fact, books, situation);
        }
        // A call that began before a clearing has committed still has the old sum.
        if carries && books.clearing <= situation.clearing() {
            survey.carry(next, books, situation, at);
        }
    }

    /// Where to carry a sum over if another open transaction has cleared the rule, and has started the
    /// account without it. There it counts if that transaction rolls back, and otherwise is cleared too.
    fn room_before_clearing(
        &self,
        books: &Books,
        situation: &Situation<'_>,
        at: Instant,
    ) -> Option<Position> {
        let is_newer =
            |item| matches!(item, Item::Reset { clearing } if clearing > situation.clearing());
        let clearing =
            books.shared.iter().find(|it| it.main.is_some_and(|it| is_newer(it.item)))?.position;
        let mut before = self.opening();
        for fact in self.facts().take_while(|fact| fact.position < clearing) {
            before.apply(&fact);
        }
        before.advance(at);
        let is_due = situation.usage.is_running(at) && !before.is_charged(situation.period.cycle);
        is_due.then_some(Position { number: clearing.number.saturating_sub(ROOM), ..clearing })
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
