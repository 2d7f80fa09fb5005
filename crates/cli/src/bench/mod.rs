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
use std::net::{Ipv4Addr, UdpSocket};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Result, bail};
use nicless::Device;
use nicless_devices::{OPTIONS, OptionSpec};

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

    fn device_options(&self) -> Vec<(String, String)> {
        let chosen = |option: &OptionSpec| {
            let given = self.device.variables().find(|given| given.0 == option.variable && !given.1.trim().is_empty());
            let value = given.map(|given| given.1.to_owned()).or_else(|| private_default(option.flag))?;
            Some((option.flag.to_owned(), value))
        };
        OPTIONS.iter().filter_map(chosen).collect()
    }
}

/// Unless the user says otherwise, the two processes meet where no other program is.
fn private_default(flag: &str) -> Option<String> {
    match flag {
        "fabric" => Some(format!("bench-{}-{:x}", std::process::id(), UNIX_EPOCH.elapsed().ok()?.subsec_nanos())),
        "udp-port" => Some(UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).ok()?.local_addr().ok()?.port().to_string()),
        _ => None,
    }
}

fn open(options: &[(String, String)]) -> nicless::Result<Device> {
    options.iter().fold(Device::builder(), |builder, (name, value)| builder.option(name, value)).open()
}
