//! The list of transports: the only place that names them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use nicless_core::{Profile, Refusal, Transport};
use nicless_host::interface::Link;
use nicless_host::wait::reactor::Reactor;

use crate::aids::Aids;
use crate::settings::Settings;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TransportKind {
    #[default]
    Shm,
    Roce,
    Iwarp,
}

/// How a transport makes its device from a network interface.
pub(crate) struct Networked {
    pub(crate) check: fn(&Link) -> Result<(), Refusal>,
    pub(crate) describe: fn(&Link) -> Profile,
}

impl TransportKind {
    pub const ALL: &[Self] = &[Self::Shm, Self::Roce, Self::Iwarp];

    /// Whether it makes packets, which a fault can harm. TCP would hide that.
    pub fn has_packets(self) -> bool {
        self == Self::Roce
    }

    /// `None` if it needs no interface.
    pub(crate) fn networked(self) -> Option<Networked> {
        match self {
            Self::Shm => None,
            Self::Roce => Some(Networked { check: nicless_roce::check_link, describe: nicless_roce::describe_link }),
            Self::Iwarp => Some(Networked { check: |_| Ok(()), describe: nicless_iwarp::describe_link }),
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for TransportKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let names = || Self::ALL.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(" or ");
        Self::ALL.iter().copied().find(|kind| kind.name() == name).ok_or_else(names)
    }
}

/// What the device that `settings` select looks like. Nothing stays open.
pub fn describe(settings: &Settings) -> Result<Profile, Refusal> {
    let Some(Networked { check, describe }) = settings.transport.networked() else {
        return Ok(nicless_shm::describe());
    };
    let link = settings.interface.look_up()?;
    check(&link).map(|()| describe(&link))
}

pub(crate) fn open(settings: &Settings, aids: Aids, reactor: Arc<Reactor>) -> Box<dyn Transport> {
    // A function for each, so that only one of these large values is on the stack.
    let open = match settings.transport {
        TransportKind::Shm => open_shm,
        TransportKind::Roce => open_roce,
        TransportKind::Iwarp => open_iwarp,
    };
    open(settings, aids, reactor)
}

#[inline(never)]
fn open_shm(settings: &Settings, aids: Aids, reactor: Arc<Reactor>) -> Box<dyn Transport> {
    let witness = aids.capture.map(|capture| Arc::new(nicless_roce::StandIn(capture)) as _);
    Box::new(nicless_shm::Shm::new(settings.fabric.clone(), settings.shm_copy, reactor).witnessed(witness))
}

#[inline(never)]
fn open_roce(settings: &Settings, aids: Aids, reactor: Arc<Reactor>) -> Box<dyn Transport> {
    let tid = (!settings.no_tid).then_some(settings.tid_flows);
    let roce = nicless_roce::Roce::new(settings.interface.clone(), settings.udp_port, tid, reactor);
    Box::new(roce.tapped(aids.capture, aids.injector))
}

#[inline(never)]
fn open_iwarp(settings: &Settings, aids: Aids, reactor: Arc<Reactor>) -> Box<dyn Transport> {
    Box::new(nicless_iwarp::Iwarp::new(settings.interface.clone(), reactor).tapped(aids.capture))
}
