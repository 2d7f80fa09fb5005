//! `nicless stat`: the live devices of this user's processes.

mod report;
mod table;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nicless_devices::stat::{Sighting, survey};

use self::report::Report;

/// How long a process may take to answer.
const TIMEOUT: Duration = Duration::from_secs(1);
/// The time over which a single look measures rates.
const GLANCE: Duration = Duration::from_millis(250);
const REFRESH: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Stat {
    /// Print JSON; with --watch, one line for each look
    #[arg(long)]
    json: bool,
    /// Look again every second, until interrupted
    #[arg(long)]
    watch: bool,
}

struct Look {
    at: Instant,
    sightings: Vec<Sighting>,
}

impl Look {
    fn take() -> Result<Self> {
        Ok(Self { at: Instant::now(), sightings: survey(TIMEOUT).context("cannot list sockets in /proc/net/unix")? })
    }
}

impl Stat {
    pub fn execute(self) -> ExitCode {
        match self.run() {
            Err(error)
                if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
            {
                let _ = writeln!(io::stderr(), "nicless stat: {error:#}");
                ExitCode::FAILURE
            }
            _ => ExitCode::SUCCESS,
        }
    }

    fn run(&self) -> Result<()> {
        let (mut out, mut earlier) = (io::stdout(), Look::take()?);
        let mut pause = if earlier.sightings.is_empty() { Duration::ZERO } else { GLANCE };
        loop {
            std::thread::sleep(pause.saturating_sub(earlier.at.elapsed()));
            let now = Look::take()?;
            let report = Report::new(&earlier.sightings, &now.sightings, now.at - earlier.at);
            match (self.json, self.watch) {
                (true, true) => writeln!(out, "{}", serde_json::to_string(&report)?)?,
                (true, false) => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
                (false, true) if out.is_terminal() => write!(out, "{CLEAR_SCREEN}{report}")?,
                (false, true) => writeln!(out, "{report}")?,
                (false, false) => write!(out, "{report}")?,
            }
            if !self.watch {
                return Ok(());
            }
            (earlier, pause) = (now, REFRESH);
        }
    }
}
