//! What the extension does with stored state and rule documents, for any bytes at all. Each function
//! may fail, but must not panic. The property test and the fuzzers in `fuzz/` both run these.

use rate_limit_core::counter::{Amendment, Reserving};
use rate_limit_core::host::{Absence, Context, Found, Host, Step};
use rate_limit_core::local::{LocalCounter, LocalCounters};
use rate_limit_core::overrides::Overrides;
use rate_limit_core::reservation::Reservation;
use rate_limit_core::rule::{Definition, RuleIndex, lines, upgrade};
use rate_limit_core::simulate::Simulation;
use rate_limit_core::stored::{JournalRecord, Recovery, Sequence, StoredCounter};
use rate_limit_core::time::{DAY, HOUR, Instant, Interval, SECOND};
use rate_limit_core::{
    Act, Amount, Applying, Call, Claim, Decimal, Error, Policy, Rate, Shape, Verdict, decide,
    encoding,
};
use serde_json::json;

pub const NOW: Instant = 25_000 * DAY;
const LIMIT: Amount = Amount(100 * Amount::ONE.0);

/// A counter's row, if it has one, and its journal records.
pub type Journal<'a> = (Option<&'a [u8]>, Vec<(Sequence, &'a [u8])>);

pub fn row(bytes: &[u8]) -> Result<(), Error> {
    exercise(&encoding::open(bytes)?)
}

pub fn journal(bytes: &[u8]) -> Result<(), Error> {
    let (row, records): Journal<'_> = encoding::decode(bytes)?;
    let mut recovery = Recovery::new(row.map(encoding::open).transpose()?);
    for (sequence, record) in records {
        recovery.apply(sequence, encoding::open::<JournalRecord>(record)?)?;
    }
    recovery.finish()?.as_ref().map_or(Ok(()), exercise)
}

pub fn reservation(bytes: &[u8]) -> Result<(), Error> {
    let stored: Reservation = encoding::open(bytes)?;
    _ = (stored.answer_for(&stored), stored.check_arguments(&["tokens"], None));
    let prices = [Amount::ZERO, Amount::MAX].map(|cost| stored.price(&Echo("7"), Some(cost)).ok());
    for (prices, now) in prices.iter().chain([&None]).zip([NOW, NOW + HOUR, NOW + SECOND]) {
        let mut reservation = stored.clone();
        let (_, changes) = reservation.close(prices.as_deref(), now);
        encoding::open::<Reservation>(&encoding::seal(&reservation)).expect("it can be stored");
        for (index, (charge, by)) in reservation.charges.iter().zip(changes).enumerate() {
            let (policy, receipt) = (&charge.policy, stored.receipts.get(index).copied().flatten());
            _ = (charge.identity().id(), policy.window());
            let Some(shape) = policy.shape.counted() else { continue };
            let (mut counter, _) = call(LocalCounter::new(shape), policy_of(shape), NOW)?;
            let amendment = Amendment { until: charge.until, receipt, by };
            counter.with(|counter| {
                counter.prepare_amendment(policy, now, &amendment)?;
                counter.amend(policy, &amendment);
                counter.read(policy, now);
                assert!(counter.delta().is_sound(shape));
                Ok::<_, Error>(())
            })?;
        }
    }
    Ok(())
}

pub fn key_template(bytes: &[u8]) -> Result<(), Error> {
    let text = String::from_utf8_lossy(bytes);
    let line = json!({"name": "n", "key": text, "policy": {"algorithm": "quota", "limit": 1}});
    let Definition::<Bare>::Rule(rule) = Definition::parse(&line, 1)? else {
        panic!("it is no include")
    };
    for value in ["2001:db8::1", " İ\\|%", &text] {
        assert!(rule.key(&Echo(value)).map_or(0, |key| key.len()) <= 64 * 1024);
    }
    Ok(())
}

/// Reads a document as `rl_define` does, and then calls its rules.
pub fn rule_document(bytes: &[u8]) -> Result<(), Error> {
    let document = serde_json::from_slice(bytes).map_err(|why| Error::invalid(why.to_string()))?;
    let mut rules = Vec::new();
    for (line, fields) in lines::<Bare>(&document)? {
        assert!(lines::<Bare>(&fields.into()).is_ok(), "what is saved can be read again");
        if let Definition::Rule(rule) = line {
            upgrade::changes_of_meaning(&rule, "{id}", &upgrade::KnownMembers::default());
            _ = (rule.forgets_soon(), rule.context_of_key("7:7"), rule.shapes(&Echo("7")));
            rules.push(*rule);
        }
    }
    RuleIndex::new(&rules).and_then(|index| index.candidates(&Echo("7")));
    let mut simulation = Simulation::new(rules, usize::MAX);
    for (now, value) in [(NOW, "7"), (NOW, "7"), (NOW + HOUR, "0.000001"), (NOW + DAY, "1e15")] {
        _ = simulation.call(now, &Echo(value), &Overrides::default());
    }
    Ok(())
}

/// Shows, charges, settles and resets a counter, as a view and a rule would.
fn exercise(stored: &StoredCounter) -> Result<(), Error> {
    let (shape, state) = (stored.shape, &stored.state);
    state.expires_at(shape);
    for now in [0, NOW, NOW + HOUR] {
        let mut counter = LocalCounter::restore(shape, Some(state))?;
        counter.with(|counter| {
            counter.read(&Policy::new(shape, stored.limit.map(|it| it.amount), None), now)
        });
        if shape == Shape::Block {
            counter.with(|counter| (counter.blocked_until(now), counter.block(now + HOUR))).1?;
            continue;
        }
        let policy = policy_of(shape);
        let (mut counter, verdict) = call(counter, policy, now)?;
        let amendment =
            Amendment { until: verdict.charged_until, receipt: verdict.receipt, by: Amount(-5) };
        counter.with(|counter| {
            counter.prepare_amendment(&policy, now + SECOND, &amendment)?;
            counter.amend(&policy, &amendment);
            counter.refund(Amount::ONE);
            assert!(counter.state().is_sound(shape) && counter.delta().is_sound(shape));
            counter.reset();
            Ok::<_, Error>(())
        })?;
    }
    Ok(())
}

/// That of a rule with this shape.
pub fn policy_of(shape: Shape) -> Policy {
    let is_bucket =
        matches!(shape, Shape::TokenBucket | Shape::LeakyBucket | Shape::Gcra | Shape::Shaper);
    let rate = Rate::new(Decimal::from(LIMIT), 7 * HOUR).ok().filter(|_| is_bucket);
    Policy::new(shape, Some(LIMIT), rate)
}

/// Peeks, and then reserves one unit whether it fits or not.
pub fn call(
    counter: LocalCounter,
    policy: Policy,
    now: Instant,
) -> Result<(LocalCounter, Verdict), Error> {
    let mut counters = LocalCounters::default();
    let claim = Claim::new(policy, Amount::ONE);
    let mut rules = [Applying::new((), claim)];
    rules[0].usage = Some(counters.add(counter));
    let reserving = Some(Reserving { ttl: HOUR, nonce: 1 });
    for act in [Act::Peek, Act::Charge] {
        decide(&mut rules, &mut counters, Call { reserving, ..Call::booking(act) }, now)?;
    }
    Ok((counters.0.remove(0), rules[0].verdict))
}

/// A host with no paths, intervals or time zones.
enum Bare {}

impl Host for Bare {
    type Path = ();
    type Zone = ();

    fn path(text: &str) -> Result<((), String), String> {
        Ok(((), text.to_owned()))
    }

    fn can_store(text: &str) -> bool {
        text.is_ascii()
    }

    fn interval(_: &str) -> Result<Interval, String> {
        Err("no intervals".into())
    }

    fn timestamp(_: &str, _: bool) -> Result<Instant, String> {
        Err("no timestamps".into())
    }

    fn zone(_: &str) -> Option<()> {
        None
    }

    fn wall_clock((): (), instant: Instant) -> Instant {
        instant
    }

    fn instant((): (), wall_clock: Instant) -> Instant {
        wall_clock
    }

    fn add_months(wall_clock: Instant, _: i32) -> Instant {
        wall_clock
    }
}

/// A context that has the same text at every path.
struct Echo<'a>(&'a str);

impl Context<Bare> for Echo<'_> {
    fn member(&self, _: &[Step]) -> Found<'_> {
        Found::Text(self.0.into())
    }

    fn absence(&self, _: &[Step]) -> Absence {
        Absence::Missing
    }

    fn matches(&self, (): &()) -> Result<Option<bool>, String> {
        Ok(Some(true))
    }

    fn query(&self, (): &()) -> Result<Found<'_>, String> {
        Ok(self.member(&[]))
    }
}
