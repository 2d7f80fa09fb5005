//! The options that a [`DeviceBuilder`](crate::DeviceBuilder) has beyond those of `nicless run`.

use std::net::IpAddr;

use crate::device::Capabilities;
use crate::error::fail;
use crate::{Capability, DeviceInfo, Result};

/// The last is accepted, and has no effect.
const OWN_OPTIONS: [&str; 4] = ["device", "reaching", "without", "writable-buffers"];
/// On an adapter these would do nothing, and a test that relied on them would pass.
const NOT_ON_SYSTEM: [&str; 3] = ["fault", "strict", "pcap"];

pub(super) struct Choice<'a> {
    options: &'a [(String, String)],
    pub is_system: bool,
    pub peer: Option<IpAddr>,
    /// Where the route to `peer` leaves from.
    pub source: Option<IpAddr>,
    denied: Capabilities,
}

fn variable(option: &str) -> Option<String> {
    let value = std::env::var_os(format!("NICLESS_{}", option.to_uppercase().replace('-', "_")))?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

impl<'a> Choice<'a> {
    pub fn new(options: &'a [(String, String)]) -> Result<Self> {
        let mut choice = Self { options, is_system: true, peer: None, source: None, denied: denied(options)? };
        choice.is_system = is_system(choice.value("transport").as_deref())?;
        check_names(options)?;
        if let Some(name) = choice.given("device").filter(|name| !choice.is_system && !name.trim().is_empty()) {
            fail!(Invalid, "the device {name:?} can be chosen only on the transport system");
        }
        let is_set = |option: &&str| choice.given(option).is_some_and(|value| !matches!(value.trim(), "" | "0"));
        if let Some(option) = NOT_ON_SYSTEM.into_iter().find(is_set).filter(|_| choice.is_system) {
            fail!(Unsupported, "the option {option} works only on nicless's own transports, and not on system");
        }
        let has_routes = choice.is_system || choice.value("transport").is_some_and(|name| name != "shm");
        if let Some(peer) = choice.given("reaching").filter(|_| has_routes) {
            let Ok(peer) = peer.parse::<IpAddr>() else { fail!(Invalid, "reaching takes an IP address, not {peer:?}") };
            match nicless_system::source_for(peer) {
                Ok(source) => (choice.peer, choice.source) = (Some(peer.to_canonical()), Some(source)),
                Err(error) => fail!(Unsupported, "no device reaches {peer}: {error}"),
            }
        }
        Ok(choice)
    }

    /// What the builder was last given for `option`.
    pub fn given(&self, option: &str) -> Option<&'a str> {
        self.options.iter().rfind(|given| given.0 == option).map(|given| given.1.as_str())
    }

    /// What the builder or else the environment has for `option`, unless that is blank.
    pub fn value(&self, option: &str) -> Option<String> {
        let value = self.given(option).map(|value| value.trim().to_owned()).or_else(|| variable(option));
        value.filter(|value| !value.is_empty())
    }

    /// The interface that an adapter must be on. Under `nicless run`, the variable is for another device.
    pub fn interface_of_adapter(&self) -> Option<String> {
        let is_for_us = self.given("interface").is_some() || variable("transport").is_none_or(|name| name == "system");
        self.value("interface").filter(|_| is_for_us)
    }

    pub fn adjust(&self, mut info: DeviceInfo) -> DeviceInfo {
        info.addresses.sort_by_key(|&address| Some(address) != self.source);
        DeviceInfo { capabilities: info.capabilities.less(self.denied), ..info }
    }
}

fn denied(options: &[(String, String)]) -> Result<Capabilities> {
    let lists = options.iter().filter(|given| given.0 == "without").map(|given| given.1.clone());
    let list = lists.chain(variable("without")).collect::<Vec<_>>().join(",");
    let capability = |name: &str| match Capability::NAMES.iter().find(|named| named.1.eq_ignore_ascii_case(name)) {
        Some(named) => Ok(named.0),
        None => {
            let known = Capability::NAMES.map(|named| named.1).join(", ");
            fail!(Invalid, "there is no capability {name:?} to do without (NICLESS_WITHOUT); there are {known}")
        }
    };
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(capability).collect()
}

#[cfg(target_os = "linux")]
fn is_system(transport: Option<&str>) -> Result<bool> {
    let ours = nicless_devices::TransportKind::ALL.iter().map(|kind| kind.name());
    match transport {
        Some(name) if name != "system" && ours.clone().all(|ours| ours != name) => {
            let ours = ours.collect::<Vec<_>>().join(", ");
            fail!(Invalid, "{name:?} is not valid for --transport (NICLESS_TRANSPORT); expected {ours} or system")
        }
        _ => Ok(transport == Some("system")),
    }
}

#[cfg(not(target_os = "linux"))]
fn is_system(transport: Option<&str>) -> Result<bool> {
    match transport {
        None | Some("system") => Ok(true),
        Some(name) => fail!(Unsupported, "there is no transport {name:?} here; all but system need Linux"),
    }
}

/// Elsewhere, the options of the Linux transports are not known, and must not stop portable code.
fn check_names(options: &[(String, String)]) -> Result<()> {
    #[cfg(target_os = "linux")]
    let known: Vec<_> = nicless_devices::OPTIONS.iter().map(|option| option.flag).chain(OWN_OPTIONS).collect();
    #[cfg(not(target_os = "linux"))]
    let known: Vec<_> = options.iter().map(|given| given.0.as_str()).chain(OWN_OPTIONS).collect();
    match options.iter().find(|given| !known.contains(&given.0.as_str())) {
        Some((unknown, _)) => fail!(Invalid, "there is no device option {unknown:?}; there are {}", known.join(", ")),
        None => Ok(()),
    }
}
