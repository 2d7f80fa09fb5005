//! Deciding which tests run, and on which device.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::UNIX_EPOCH;

use anyhow::{Result, bail, ensure};
use nicless::{Capability, Device};
use nicless_options::{Key, Reader, variable};
use serde::{Deserialize, Serialize};

use super::catalog::{Choice, Medium, Metric, Test, Work};
use super::pattern::{REGION, SWEPT_REGION};

const TID_TRANSPORT: &str = "roce";

/// A name that no other program has.
pub fn private_name() -> String {
    format!("bench-{}-{:x}", std::process::id(), UNIX_EPOCH.elapsed().unwrap_or_default().subsec_nanos())
}

/// Device options by their flags. Both processes have the same, and the same variables.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Options(Vec<(String, String)>);

impl Options {
    /// Checks the user's flags. Unless those say otherwise, the two processes meet where no other program is.
    pub fn new(given: Vec<(String, String)>, choices: &[Choice]) -> Result<Self> {
        let mut options = Self(given);
        if choices.iter().all(|choice| matches!(choice.work, Work::Verbs(test) if test.sweeps() && choice.named)) {
            options.suggest(Key::Transport, TID_TRANSPORT)?;
        }
        let users = options.read()?;
        users.check()?;
        users.warn(nicless_options::to_stderr);
        options.suggest(Key::Fabric, private_name())?;
        if let Ok(free) = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|socket| socket.local_addr()) {
            options.suggest(Key::UdpPort, free.port())?;
        }
        Ok(options)
    }

    fn read(&self) -> Result<nicless_options::Options> {
        Ok(nicless_options::Options::read(Reader::Bench, &self.0, variable)?)
    }

    fn set(&mut self, key: Key, value: impl ToString) {
        self.0.push((key.spec().flag.into(), value.to_string()));
    }

    fn suggest(&mut self, key: Key, value: impl ToString) -> Result<()> {
        if self.read()?.text(key).is_none() {
            self.set(key, value);
        }
        Ok(())
    }

    /// One run may use several transports, and the user's own options have been checked.
    pub fn open(&self) -> nicless::Result<Device> {
        let builder = Device::builder().skip_inapplicable();
        self.0.iter().fold(builder, |builder, (name, value)| builder.option(name, value)).open()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Setup {
    pub options: Options,
    pub sink_len: usize,
}

/// What one peer process is started for.
pub enum Step {
    /// Neighbouring tests with the same setup share a connection.
    Verbs(Setup, Vec<Test>),
    Packets(Medium),
}

/// The step for a test, or why it cannot run.
type Outcome = std::result::Result<Step, String>;

/// The steps for `choices`. A named test that cannot run is an error, before any has run.
pub fn make(choices: &[Choice], given: &Options, has_cable: bool) -> Result<Vec<Step>> {
    let (mut steps, mut obstacles) = (Vec::new(), Vec::new());
    for &Choice { work, named } in choices {
        let outcome = match work {
            Work::Verbs(test) => for_verbs(test, named, given.clone())?,
            Work::Packets(medium) => for_packets(medium, named, given, has_cable)?,
        };
        match (outcome, steps.last_mut()) {
            (Ok(Step::Verbs(setup, tests)), Some(Step::Verbs(same, earlier))) if setup == *same => {
                earlier.extend(tests)
            }
            (Ok(step), _) => steps.push(step),
            (Err(obstacle), _) if named => bail!("{}: {obstacle}", work.name()),
            (Err(obstacle), _) => obstacles.push(format!("{}: {obstacle}", work.name())),
        }
    }
    ensure!(!steps.is_empty(), obstacles.join("; "));
    Ok(steps)
}

fn for_verbs(test: Test, named: bool, mut options: Options) -> Result<Outcome> {
    if test.sweeps() && named {
        options.suggest(Key::Transport, TID_TRANSPORT)?;
    }
    let device = options.open()?;
    let (name, has_tid) = (&device.info().name, device.info().transport == TID_TRANSPORT);
    ensure!(
        device.supports(Capability::Loopback),
        "{name} cannot reach itself, and bench runs both ends on this machine"
    );
    match test.metric {
        _ if !test.runs_on(&device) => return Ok(Err(format!("{name} lacks that operation"))),
        Metric::Sweep { tid } if !has_tid && (tid || !named) => {
            return Ok(Err(format!("{name} has no TID READ; use --transport {TID_TRANSPORT}")));
        }
        Metric::Sweep { tid: true } if options.read()?.is_on(Key::NoTid) => {
            return Ok(Err("--no-tid (NICLESS_NO_TID) rules it out; plain-read is the same work without TID".into()));
        }
        Metric::Sweep { tid: false } => options.set(Key::NoTid, true),
        _ => {}
    }
    let sink_len = if test.sweeps() { SWEPT_REGION } else { REGION };
    Ok(Ok(Step::Verbs(Setup { options, sink_len }, vec![test])))
}

fn for_packets(medium: Medium, named: bool, options: &Options, has_cable: bool) -> Result<Outcome> {
    Ok(match medium {
        _ if !cfg!(target_os = "linux") => Err("packet queues need Linux".into()),
        Medium::Memory if !named && options.open()?.info().transport != medium.transport() => {
            Err("it does not use the transport".into())
        }
        Medium::Xdp | Medium::Mmsg if !has_cable => Err("it needs --cable, such as the two ends of a veth pair".into()),
        _ => Ok(Step::Packets(medium)),
    })
}
