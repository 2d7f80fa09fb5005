//! `--no-timeouts`: waiting for a peer that sits at a breakpoint.

use std::time::Duration;

use crate::report::diagnostics::Diagnostics;

pub fn are_suspended() -> bool {
    Diagnostics::current().has_no_timeouts()
}

/// How long to wait for a peer before giving up, where that is `usually`.
pub fn effective(usually: Duration) -> Duration {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    if are_suspended() { YEAR } else { usually }
}
