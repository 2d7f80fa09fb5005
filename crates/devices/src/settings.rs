//! The options that choose a device. Each is a flag and a variable, and this table is both.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;

use nicless_host::explain;
use nicless_host::interface::Interface;
use nicless_host::report::code::Code;
use nicless_host::report::log::{Level, printable};
use nicless_inject::Plan;
use nicless_roce::{TidFlows, UdpPort};
use nicless_shm::{CopyMode, Fabric};

use crate::transports::TransportKind;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    pub transport: TransportKind,
    pub fabric: Fabric,
    pub shm_copy: CopyMode,
    pub interface: Interface,
    /// The rest of `--interface A,B`. Each has a device of its own: see [`Settings::devices`].
    pub further_interfaces: Vec<Interface>,
    /// The place of `interface` in that list, from 0.
    pub device_index: usize,
    pub udp_port: UdpPort,
    pub no_tid: bool,
    pub tid_flows: TidFlows,
    pub log: Level,
    pub strict: bool,
    pub fault: Plan,
    pub no_timeouts: bool,
    pub pcap: Option<PathBuf>,
}

pub struct OptionSpec {
    /// Without the leading dashes.
    pub flag: &'static str,
    pub variable: &'static str,
    /// `None` for a switch, whose variable is 1 or 0.
    pub value_name: Option<&'static str>,
    pub help: &'static str,
    /// Sets the option, or says what a valid value looks like.
    set: fn(&mut Settings, &str) -> Result<(), String>,
}

/// They are set in this order, so a later one can depend on the transport.
pub const OPTIONS: &[OptionSpec] = &[
    OptionSpec {
        flag: "transport",
        variable: "NICLESS_TRANSPORT",
        value_name: Some("NAME"),
        help: "What carries the data: shm (default), roce, which is RoCEv2 over UDP, or iwarp, over TCP",
        set: |settings, value| parse(&mut settings.transport, value),
    },
    OptionSpec {
        flag: "fabric",
        variable: "NICLESS_FABRIC",
        value_name: Some("NAME"),
        help: "On shm, only processes with the same fabric name reach each other",
        set: |settings, value| parse(&mut settings.fabric, value),
    },
    OptionSpec {
        flag: "shm-copy",
        variable: "NICLESS_SHM_COPY",
        value_name: Some("MODE"),
        help: "How large payloads cross on shm: auto (default), or ring, which never calls process_vm_readv",
        set: |settings, value| parse(&mut settings.shm_copy, value),
    },
    OptionSpec {
        flag: "interface",
        variable: "NICLESS_INTERFACE",
        value_name: Some("NAME"),
        help: "On roce and iwarp, the network interface whose addresses the device has: lo (default) reaches only this host",
        set: |settings, value| {
            let mut all = value.split(',').map(|name| name.trim().parse()).collect::<Result<Vec<Interface>, _>>()?;
            if (1..all.len()).any(|index| all[..index].contains(&all[index])) {
                return Err("each interface once".into());
            }
            (settings.interface, settings.further_interfaces) = (all.remove(0), all);
            Ok(())
        },
    },
    OptionSpec {
        flag: "udp-port",
        variable: "NICLESS_UDP_PORT",
        value_name: Some("PORT"),
        help: "On roce, the UDP port at both ends: 4791 (default), which other adapters expect",
        set: |settings, value| parse(&mut settings.udp_port, value),
    },
    OptionSpec {
        flag: "no-tid",
        variable: "NICLESS_NO_TID",
        value_name: None,
        help: "On roce, never turn a large READ into a TID READ, and send nothing that asks for it",
        set: |settings, value| switch(&mut settings.no_tid, value),
    },
    OptionSpec {
        flag: "tid-flows",
        variable: "NICLESS_TID_FLOWS",
        value_name: Some("COUNT"),
        help: "On roce, how many queue pairs have TID READs in flight at once, each with a socket: 1 to 32, 8 by default",
        set: |settings, value| parse(&mut settings.tid_flows, value),
    },
    OptionSpec {
        flag: "log",
        variable: "NICLESS_LOG",
        value_name: Some("LEVEL"),
        help: "What to explain on standard error: off, error, warn (default), info, debug or trace",
        set: |settings, value| parse(&mut settings.log, value),
    },
    OptionSpec {
        flag: "strict",
        variable: "NICLESS_STRICT",
        value_name: None,
        help: "Check for bugs that a card lets pass, and exit with status 123 if one is found",
        set: |settings, value| switch(&mut settings.strict, value),
    },
    OptionSpec {
        flag: "fault",
        variable: "NICLESS_FAULT",
        value_name: Some("SPEC"),
        help: "Faults to inject, with commas: port-down=2s+500ms, fatal=2s, fail=ibv_reg_mr:3, seed=1, and on roce drop=1%, \
               duplicate=1%, reorder=1%, corrupt=1%, delay=5ms or delay=5ms@1%",
        set: |settings, value| {
            parse(&mut settings.fault, value)?;
            match settings.fault.needs_packets().filter(|_| !settings.transport.has_packets()) {
                Some(fault) => Err(format!(
                    "only fatal, port-down, fail and seed on {}, which has no packets of its own to harm; {} needs --transport roce",
                    settings.transport,
                    printable(fault.as_bytes())
                )),
                None => Ok(()),
            }
        },
    },
    OptionSpec {
        flag: "no-timeouts",
        variable: "NICLESS_NO_TIMEOUTS",
        value_name: None,
        help: "Never give up on a silent peer, which may sit at a breakpoint",
        set: |settings, value| switch(&mut settings.no_timeouts, value),
    },
    OptionSpec {
        flag: "pcap",
        variable: "NICLESS_PCAP",
        value_name: Some("FILE"),
        help: "Add all packets to this capture file, which processes may share",
        set: |settings, value| parse(settings.pcap.insert(PathBuf::new()), value),
    },
];

/// Names each variable that is nearly one of ours, and so does nothing. Others are the user's own.
pub fn explain_ignored_variables() {
    let names = std::env::vars_os().map(|(name, _)| printable(name.as_encoded_bytes()));
    for name in names.filter(|name| OPTIONS.iter().all(|option| option.variable != name)) {
        let distance = |option: &&OptionSpec| strsim::osa_distance(&name.to_ascii_uppercase(), option.variable);
        // Short names are near each other by chance.
        let is_near = |option: &&OptionSpec| distance(option) <= if option.flag.len() > 4 { 2 } else { 1 };
        if let Some(meant) = OPTIONS.iter().min_by_key(distance).filter(is_near) {
            let valid = OPTIONS.iter().map(|option| option.variable).collect::<Vec<_>>().join(", ");
            explain!(
                Warn,
                Code::BadOption,
                "{name} is ignored; did you mean {}? The variables are {valid}",
                meant.variable
            );
        }
    }
}

fn parse<T: FromStr<Err: Display>>(setting: &mut T, value: &str) -> Result<(), String> {
    *setting = value.parse().map_err(|expected: T::Err| expected.to_string())?;
    Ok(())
}

fn switch(setting: &mut bool, value: &str) -> Result<(), String> {
    *setting = match value.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => true,
        "0" | "false" | "no" | "off" => false,
        _ => return Err("1 or 0".into()),
    };
    Ok(())
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("\"{value}\" is not valid for --{flag} ({variable}); expected {expected}")]
pub struct BadSetting {
    flag: &'static str,
    variable: &'static str,
    value: String,
    expected: String,
}

impl Settings {
    /// The settings of each device, in the order of `--interface`. There is at least one.
    pub fn devices(&self) -> Vec<Self> {
        let further = self.further_interfaces.iter().filter(|_| self.transport.networked().is_some());
        let names = std::iter::once(&self.interface).chain(further).cloned();
        let on = |(interface, device_index)| Self {
            interface,
            device_index,
            further_interfaces: Vec::new(),
            ..self.clone()
        };
        names.zip(self.device_index..).map(on).collect()
    }

    /// Reads each option from `lookup`, which is given its variable's name.
    /// An empty value counts as unset.
    pub fn from_lookup(lookup: impl Fn(&str) -> Option<String>) -> Result<Self, BadSetting> {
        let mut settings = Self::default();
        for &OptionSpec { flag, variable, set, .. } in OPTIONS {
            if let Some(value) = lookup(variable).filter(|value| !value.trim().is_empty()) {
                set(&mut settings, value.trim()).map_err(|expected| BadSetting {
                    flag,
                    variable,
                    value: printable(value.as_bytes()),
                    expected,
                })?;
            }
        }
        Ok(settings)
    }

    /// The value of a variable in this process's environment.
    pub fn variable(name: &str) -> Option<String> {
        std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
    }

    pub fn from_environment() -> Result<Self, BadSetting> {
        Self::from_lookup(Self::variable)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings, BadSetting> {
        Settings::from_lookup(|variable| (variable == name).then(|| value.to_owned()))
    }

    #[test]
    fn a_bad_value_names_the_option_and_the_valid_forms() {
        assert_eq!(
            with("NICLESS_SHM_COPY", "fast\x1b").unwrap_err().to_string(),
            "\"fast?\" is not valid for --shm-copy (NICLESS_SHM_COPY); expected auto or ring"
        );
    }

    #[test]
    fn an_empty_value_is_the_default_and_spaces_are_ignored() {
        assert_eq!(with("NICLESS_TRANSPORT", ""), Ok(Settings::default()));
        assert_eq!(with("NICLESS_LOG", " Debug\r").unwrap().log, Level::Debug);
    }
}
