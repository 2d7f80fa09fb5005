//! Peers that hold the ticket and misbehave. The commands are tried in `crates/cli/tests`.

mod bad_receiver;
mod bad_sender;
mod formats;

use std::time::{Duration, Instant};

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

fn deadline() -> Instant {
    Instant::now() + PATIENCE
}
