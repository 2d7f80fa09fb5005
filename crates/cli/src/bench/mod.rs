//! `nicless bench`: latency, message rate and bandwidth between this process and a peer that it
//! starts, through the public Rust API alone.

mod catalog;
mod control;
mod measure;
mod pattern;
mod peer;
mod report;
mod side;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};
use nicless::Device;
use nicless_devices::OPTIONS;

use self::measure::Session;
use crate::device_options::DeviceOptions;

#[derive(clap::Args)]
#[command(after_help = catalog::help())]
pub struct Bench {
    /// Tests to run, by name or by half a name such as `read` or `latency` (default: all)
    #[arg(value_name = "TEST")]
    tests: Vec<String>,
    /// Print a JSON list instead of a table
    #[arg(long)]
    json: bool,
    /// About how long each test runs
    #[arg(long, value_name = "SECONDS", default_value = "0.3", value_parser = seconds)]
    seconds: Duration,
    #[command(flatten)]
    device: DeviceOptions,
    /// Be the other end, and take orders on standard input
    #[arg(long, hide = true)]
    peer: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.parse() {
        Ok(seconds) if (0.0..=60.0).contains(&seconds) => Ok(Duration::from_secs_f64(seconds)),
        _ => Err("expected a number from 0 to 60"),
    }
}

impl Bench {
    pub fn execute(self) -> ExitCode {
        let Err(error) = (if self.peer { peer::serve() } else { self.run() }) else { return ExitCode::SUCCESS };
        if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
            let _ = writeln!(io::stderr(), "nicless bench: {error:#}");
        }
        ExitCode::FAILURE
    }

    fn run(&self) -> Result<()> {
        let mut tests = catalog::select(&self.tests)?;
        let options = self.device_options();
        let device = open(&options)?;
        if let Some(test) = tests.iter().find(|test| self.tests.contains(&test.name()) && !test.runs_on(&device)) {
            bail!("{} cannot run {}", device.info().name, test.name());
        }
        tests.retain(|test| test.runs_on(&device));
        let mut session = Session::start(&device, options)?;
        let mut out = io::stdout();
        if !self.json {
            writeln!(out, "{}", report::heading(&device))?;
        }
        let mut rows = Vec::new();
        for test in tests {
            let row = report::Row::new(test, &device, session.measure(test, self.seconds)?);
            if !self.json {
                writeln!(out, "{row}")?;
            }
            rows.push(row);
        }
        if self.json {
            writeln!(out, "{}", serde_json::to_string_pretty(&rows)?)?;
        }
        Ok(())
    }

    /// Unless the user names a fabric, it is one that no other program is on.
    fn device_options(&self) -> Vec<(String, String)> {
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let private = ("fabric".to_owned(), format!("bench-{}-{:x}", std::process::id(), time.subsec_nanos()));
        let given =
            self.device.variables().filter(|(_, value)| !value.trim().is_empty()).filter_map(|(name, value)| {
                Some((OPTIONS.iter().find(|option| option.variable == name)?.flag.to_owned(), value.to_owned()))
            });
        [private].into_iter().chain(given).collect()
    }
}

fn open(options: &[(String, String)]) -> nicless::Result<Device> {
    options.iter().fold(Device::builder(), |builder, (name, value)| builder.option(name, value)).open()
}
