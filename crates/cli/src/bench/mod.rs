//! `nicless bench`: latency, message rate and bandwidth between this process and a peer that it
//! starts, through the public Rust API alone.

mod catalog;
mod control;
mod measure;
#[cfg(target_os = "linux")]
mod packets;
mod pattern;
mod peer;
mod plan;
mod report;
mod side;
mod threads;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

#[cfg(target_os = "linux")]
use anyhow::Context;
use anyhow::Result;

use self::catalog::Work;
use self::measure::Session;
use self::plan::{Options, Step};
use self::report::{Report, Row};
use crate::device_options::DeviceOptions;
use crate::word::Word;

#[derive(clap::Args)]
#[command(after_help = catalog::help())]
pub struct Bench {
    /// Tests to run, by name or by half a name such as `read` or `latency` (default: all that the transport has)
    #[arg(value_name = "TEST")]
    tests: Vec<String>,
    /// Print a JSON list instead of a table
    #[arg(long)]
    json: bool,
    /// In place of the tests: the rate of WRITEs for one thread and for N, on one device in this process
    #[arg(long, value_name = "N", conflicts_with_all = ["tests", "cable"], value_parser = Word(clap::value_parser!(u8).range(1..=128)))]
    threads: Option<u8>,
    /// About how long each test runs, as a number or as a time such as 50ms
    #[arg(long, value_name = "SECONDS", default_value = "0.3", value_parser = seconds)]
    seconds: Duration,
    #[command(flatten)]
    options: DeviceOptions<true>,
    /// Two interfaces that are joined to each other, which the tests of frames flood
    #[arg(long, num_args = 2, value_names = ["FROM", "TO"], action = clap::ArgAction::Set)]
    cable: Vec<String>,
    /// Be the other end, and take orders on standard input
    #[arg(long, hide = true)]
    peer: bool,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    nicless_options::grammar::seconds(text)
        .filter(|time| time.as_secs_f64() <= 60.0)
        .ok_or("expected a time from 0 to 60 seconds")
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
        let choices = catalog::select(&self.tests)?;
        let options = Options::new(self.options.given.clone(), &choices)?;
        if let Some(threads) = self.threads {
            return threads::run(&options.open()?, threads.into(), self.seconds, self.json);
        }
        let mut report = Report::new(self.json);
        for step in plan::make(&choices, &options, !self.cable.is_empty())? {
            match step {
                Step::Verbs(setup, tests) => {
                    let mut session = Session::start(&setup)?;
                    report.begin(&session.device.info().name)?;
                    for test in tests {
                        let measured = session.measure(test, self.seconds)?;
                        report.add(Row::new(Work::Verbs(test), &session.device.info().transport, measured))?;
                    }
                }
                #[cfg(target_os = "linux")]
                Step::Packets(medium) => {
                    let work = Work::Packets(medium);
                    let mut session = packets::Session::start(medium, &self.cable).with_context(|| work.name())?;
                    report.begin("a packet queue")?;
                    let measured = session.measure(self.seconds).with_context(|| work.name())?;
                    report.add(Row::new(work, medium.transport(), measured))?;
                }
                #[cfg(not(target_os = "linux"))]
                Step::Packets(medium) => unreachable!("{} is planned only on Linux", medium.transport()),
            }
        }
        report.finish()
    }
}
