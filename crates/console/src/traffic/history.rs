//! The last day of traffic, from the differences between samples of the database's totals.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The seconds in a bar and the number of bars, for each of the chart's ranges.
const TRACKS: [(i64, i64); 4] = [(1, 120), (10, 180), (60, 180), (600, 145)];
/// Bounds the memory: a bar has room for this many series with calls, at about 100 bytes each.
const SERIES_IN_BAR: usize = 512;
/// Calls between samples that are further apart than this, or than a bar if that is longer, cannot be placed.
const LONGEST_INTERVAL: f64 = 10.0;
/// The latest seconds are no gap: their sample is still to come.
const SAMPLE_DELAY: f64 = 3.0;
/// What rounding may take from the seconds that a bar has seen.
const ROUNDING: f64 = 0.01;

/// The calls to a rule set, or the verdicts of one rule.
#[derive(Debug, Deserialize, PartialEq, Eq, Hash)]
pub struct Series {
    rule_set: String,
    rule: Option<String>,
}

/// Fractions arise where the calls between two samples are shared between two bars.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, PartialEq)]
pub struct Counts {
    allowed: f64,
    denied: f64,
    shadow: f64,
    errors: f64,
}

impl Counts {
    fn add(&mut self, other: Self, share: f64) {
        self.allowed += other.allowed * share;
        self.denied += other.denied * share;
        self.shadow += other.shadow * share;
        self.errors += other.errors * share;
    }

    /// Totals that fell have started again from zero, as those of a rule set that is defined anew.
    fn since(self, before: Self) -> Self {
        let mut news = self;
        news.add(before, -1.0);
        let has_fallen = news.allowed.min(news.denied).min(news.shadow).min(news.errors) < 0.0;
        if has_fallen { self } else { news }
    }
}

#[derive(Deserialize)]
pub struct Sample {
    /// The totals of two sessions cannot be compared: a restart or a failover may lie between.
    session: i64,
    /// Rule sets first, so that they are the last to be left out of a full bar.
    totals: Vec<(Series, Counts)>,
}

struct Latest {
    time: f64,
    session: i64,
    totals: HashMap<Arc<Series>, Counts>,
}

#[derive(Default)]
struct Bar {
    /// How many of its seconds lie between samples.
    seen: f64,
    counts: HashMap<Arc<Series>, Counts>,
}

/// A bar of one series, as the page gets it.
#[derive(Debug, Serialize)]
pub struct Point {
    start: i64,
    /// Some of its time was not seen, so there may have been more calls.
    gap: bool,
    #[serde(flatten)]
    counts: Counts,
}

/// The bars of one range. Times are in seconds since 1970.
pub struct Track {
    step: i64,
    length: i64,
    /// By their start.
    bars: BTreeMap<i64, Bar>,
}

impl Track {
    fn starts(&self, now: f64) -> impl Iterator<Item = i64> + use<> {
        let (step, last) = (self.step, now as i64 / self.step);
        (last + 1 - self.length..=last).map(move |number| number * step)
    }

    fn record(&mut self, interval: &Range<f64>, news: &[(Arc<Series>, Counts)]) {
        let kept: Vec<_> = self.starts(interval.end).collect();
        self.bars.retain(|start, _| kept.binary_search(start).is_ok());
        let seconds = interval.end - interval.start;
        if seconds > LONGEST_INTERVAL.max(self.step as f64) {
            return;
        }
        for start in kept {
            let end = (start + self.step) as f64;
            let overlap = interval.end.min(end) - interval.start.max(start as f64);
            if overlap <= 0.0 {
                continue;
            }
            let bar = self.bars.entry(start).or_default();
            bar.seen += overlap;
            for (series, counts) in news {
                if bar.counts.len() < SERIES_IN_BAR || bar.counts.contains_key(series) {
                    bar.counts.entry(series.clone()).or_default().add(*counts, overlap / seconds);
                }
            }
        }
    }

    pub fn points(&self, series: &Series, now: f64) -> Vec<Point> {
        let unseen = Bar::default();
        let point = |start| {
            let bar = self.bars.get(&start).unwrap_or(&unseen);
            let counts = bar.counts.get(series);
            let due = (now - SAMPLE_DELAY - start as f64).min(self.step as f64);
            let is_left_out = counts.is_none() && bar.counts.len() == SERIES_IN_BAR;
            let gap = bar.seen + ROUNDING < due || is_left_out;
            Point { start, gap, counts: counts.copied().unwrap_or_default() }
        };
        self.starts(now).map(point).collect()
    }

    /// Of the bars in view, or of the one that starts at `only`.
    pub fn total(&self, series: &Series, only: Option<i64>, now: f64) -> Counts {
        let mut total = Counts::default();
        for start in self.starts(now).filter(|&start| only.is_none_or(|only| only == start)) {
            if let Some(counts) = self.bars.get(&start).and_then(|bar| bar.counts.get(series)) {
                total.add(*counts, 1.0);
            }
        }
        total
    }
}

pub struct History {
    latest: Option<Latest>,
    tracks: [Track; TRACKS.len()],
}

impl History {
    pub fn new() -> Self {
        let tracks = TRACKS.map(|(step, length)| Track { step, length, bars: BTreeMap::new() });
        Self { latest: None, tracks }
    }

    pub fn track(&self, step: i64) -> Option<&Track> {
        self.tracks.iter().find(|track| track.step == step)
    }

    pub fn record(&mut self, sample: Sample, time: f64) {
        let before = self.latest.take();
        let (mut totals, mut news) = (HashMap::new(), Vec::new());
        for (series, total) in sample.totals {
            // What has just appeared, as after a rename, brings a past along that did not happen just now.
            let Some((series, earlier)) =
                before.as_ref().and_then(|it| it.totals.get_key_value(&series))
            else {
                totals.insert(Arc::new(series), total);
                continue;
            };
            if total != *earlier {
                news.push((series.clone(), total.since(*earlier)));
            }
            totals.insert(series.clone(), total);
        }
        if let Some(before) = before
            && before.session == sample.session
            && before.time < time
        {
            for track in &mut self.tracks {
                track.record(&(before.time..time), &news);
            }
        }
        self.latest = Some(Latest { time, session: sample.session, totals });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: f64 = 1_800_000_000.0;
    const DAY: u32 = 86_400;

    fn series(name: &str) -> Series {
        Series { rule_set: name.to_owned(), rule: None }
    }

    fn record(history: &mut History, second: u32, session: i64, denied: u32) {
        let counts = Counts { denied: denied.into(), ..Counts::default() };
        let sample = Sample { session, totals: vec![(series("api"), counts)] };
        history.record(sample, START + f64::from(second));
    }

    /// For each bar from `START` that has a gap or a denial: its second, and those.
    fn notable(history: &History, step: i64, second: u32) -> Vec<(i64, bool, f64)> {
        let points = history.track(step).unwrap().points(&series("api"), START + f64::from(second));
        let all = points.iter().map(|it| (it.start - START as i64, it.gap, it.counts.denied));
        all.filter(|&(start, gap, denied)| start >= 0 && (gap || denied > 0.0)).collect()
    }

    #[test]
    fn a_flood_is_kept_for_a_day_in_bounded_memory() {
        let mut history = History::new();
        for second in (0..=DAY + 1200).step_by(10) {
            record(&mut history, second, 1, if second > 20 { 5000 } else { 0 });
            match second {
                600 => assert_eq!(notable(&history, 10, second), [(20, false, 5000.0)]),
                DAY => assert_eq!(notable(&history, 600, second), [(0, false, 5000.0)]),
                _ => {}
            }
        }
        assert_eq!(notable(&history, 600, DAY + 1200), []);
        assert!(history.tracks.iter().all(|track| track.bars.len() as i64 <= track.length));
    }

    #[test]
    fn calls_that_cannot_be_placed_leave_a_gap() {
        let mut history = History::new();
        for (second, session, denied) in
            [(0, 1, 7), (10, 1, 8), (30, 1, 108), (40, 2, 900), (50, 2, 3)]
        {
            record(&mut history, second, session, denied);
        }
        let gap = |start| (start, true, 0.0);
        assert_eq!(
            notable(&history, 10, 50),
            [(0, false, 1.0), gap(10), gap(20), gap(30), (40, false, 3.0)]
        );
        assert_eq!(notable(&history, 60, 50), [(0, true, 104.0)]);
    }

    #[test]
    fn a_series_that_a_full_bar_lacks_is_a_gap() {
        let mut history = History::new();
        for second in [0.0, 10.0] {
            let counts = Counts { denied: second, ..Counts::default() };
            let names = (0..SERIES_IN_BAR).map(|n| n.to_string()).chain(["api".to_owned()]);
            let totals = names.map(|name| (series(&name), counts)).collect();
            history.record(Sample { session: 1, totals }, START + second);
        }
        assert_eq!(notable(&history, 10, 10), [(0, true, 0.0)]);
    }
}
