//! The time that decisions go by.

use rate_limit_core::host::Host;
use rate_limit_core::time::{Instant, Span, plausible};
use rate_limit_core::{Error, Result};

use crate::ledger::TRANSACTION;
use crate::pg::{Postgres, process, session, settings};

#[derive(Clone, Copy)]
pub struct Clock {
    frozen: Option<Instant>,
}

impl Clock {
    /// The real clock, unless `rate_limit.now` is set.
    pub fn current() -> Result<Self> {
        settings::now().map_or(Ok(Self { frozen: None }), Self::frozen_at)
    }

    fn frozen_at(text: String) -> Result<Self> {
        TRANSACTION.with(|open| open.undo_log.is_frozen = true);
        let frozen = Postgres::timestamp(&text, true).map_err(Error::invalid).and_then(plausible);
        Ok(Self { frozen: Some(frozen.map_err(|error| error.within("rate_limit.now"))?) })
    }

    pub fn now(self) -> Instant {
        self.frozen.unwrap_or_else(session::clock)
    }

    /// Sleeps until `instant`. A frozen clock takes as long, and this copy of it then moves there.
    pub fn sleep_until(&mut self, instant: Instant) {
        let ahead: Span = self.frozen.map_or(0, |frozen| frozen - session::clock());
        while let left @ 1.. = instant - ahead - session::clock() {
            process::sleep(left);
        }
        self.frozen = self.frozen.map(|frozen| frozen.max(instant));
    }
}
