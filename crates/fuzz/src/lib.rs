//! A fuzzing target for each parser of ours, with inputs to start from.
//!
//! A target takes any bytes, and panics if the product breaks a promise. `scripts/fuzz` gives them
//! to libFuzzer; they live in the workspace so that every test run compiles and exercises them.

mod captures;
mod cm;
mod dialogue;
mod end;
mod iwarp;
mod options;
mod port_mapper;
mod probe;
mod ring;
mod roce;
mod script;
mod shm;
mod shm_calls;

use nicless_host::report::log::{self, Level};
use nicless_transfer::fuzzing as transfer;

pub struct Target {
    pub name: &'static str,
    pub seeds: fn() -> Vec<Vec<u8>>,
    body: fn(&[u8]),
}

pub const TARGETS: &[Target] = &[
    Target { name: "roce", seeds: roce::seeds, body: roce::run::<false> },
    Target { name: "tid", seeds: roce::tid_seeds, body: roce::run::<true> },
    Target { name: "cm", seeds: cm::seeds, body: cm::run },
    Target { name: "iwarp", seeds: iwarp::seeds, body: iwarp::run },
    Target { name: "port-mapper", seeds: port_mapper::seeds, body: port_mapper::run },
    Target { name: "ring", seeds: ring::seeds, body: ring::run },
    Target { name: "shm", seeds: shm::seeds, body: shm::run },
    Target { name: "shm-calls", seeds: shm_calls::seeds, body: shm_calls::run },
    Target { name: "options", seeds: options::seeds, body: options::run },
    Target { name: "probe", seeds: probe::seeds, body: probe::run },
    Target { name: "transfer", seeds: || transfer::seeds().into(), body: transfer::parse_everything },
];

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.iter().find(|target| target.name == name)
    }

    pub fn run(&self, input: &[u8]) {
        log::set_level(Level::Off);
        (self.body)(input);
    }
}

/// Text that quotes a stranger must not steer a terminal.
#[track_caller]
fn expect_plain(text: &str) {
    assert!(!text.contains(char::is_control), "{text:?}");
}
