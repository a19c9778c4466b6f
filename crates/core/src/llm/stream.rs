//! The usage of a response, or of the events of a stream together.

use std::mem;

use super::counts::Usage;
use super::json::{Json, at};
use super::report::{Report, UsageObject};
use super::shapes::ALL_STEPS;
use crate::error::{Error, Result};

/// Reads a response, one event, or an array of either.
pub fn usage(response: impl Json) -> Result<Usage> {
    let usage = match response.elements() {
        Some(events) => of_events(events)?,
        None => of_response(response)?,
    };
    usage.ok_or_else(|| {
        Error::invalid("response has no token usage in a known shape")
            .hint("Pass the provider's whole response, or an array of the events of its stream.")
    })
}

fn of_response(response: impl Json) -> Result<Option<Usage>> {
    let own =
        UsageObject::find(response).map(|source| source.read()).transpose()?.map(Report::usage);
    // A result of the AI SDK may have its usage only in its steps, and has more detail there.
    let steps = match at(response, "steps").and_then(Json::elements) {
        Some(steps) => of_events(steps).map_err(|error| error.within("steps"))?,
        None => None,
    };
    Ok(own.into_iter().chain(steps).reduce(Usage::max))
}

/// Reports add up, except those that restate earlier ones. `None` if no event has any.
fn of_events<J: Json>(events: impl Iterator<Item = J>) -> Result<Option<Usage>> {
    let mut stream = Stream { calls: None, steps: Usage::default(), open: None };
    for (index, event) in events.enumerate() {
        if let Some(source) = UsageObject::find(event) {
            stream.add(source).map_err(|error| error.within(format_args!("element {index}")))?;
        }
    }
    stream.close();
    Ok(stream.calls.map(|calls| calls + stream.steps))
}

/// The events so far.
struct Stream<J> {
    /// What has been closed by a sum over steps. `None` until something is reported.
    calls: Option<Usage>,
    /// The finished responses since then.
    steps: Usage,
    /// The latest response, which a later event may restate.
    open: Option<(UsageObject<J>, Report)>,
}

impl<J: Json> Stream<J> {
    fn add(&mut self, source: UsageObject<J>) -> Result<()> {
        let report = match source.read() {
            Err(_) if source.is_blank()? => return Ok(()),
            report => report?,
        };
        let calls = *self.calls.get_or_insert_default();
        if let Some((earlier, so_far)) = &mut self.open
            && source.restates(earlier)
        {
            (*earlier, *so_far) = (source, so_far.max(report));
            return Ok(());
        }
        self.close();
        match source.place {
            ALL_STEPS => self.calls = Some(calls + mem::take(&mut self.steps).max(report.usage())),
            _ => self.open = Some((source, report)),
        }
        Ok(())
    }

    fn close(&mut self) {
        if let Some((_, report)) = self.open.take() {
            self.steps = self.steps + report.usage();
        }
    }
}
