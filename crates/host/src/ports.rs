//! The connection manager's ports, which are owned across processes with no daemon.
//!
//! A claim is a few abstract Unix names, which vanish with their owner. Names cannot be listed, only
//! tried, so each claim to a port takes one of its numbered reservations, and further names under that
//! say which address it has and whether it is shared. The rules are Linux's: two claims clash if their
//! addresses overlap, unless both set `RDMA_OPTION_ID_REUSEADDR` and neither listens. The error is
//! `EADDRNOTAVAIL` if either address is a wildcard, and `EADDRINUSE` if they are equal.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::process::fork::PrivateFd;
use crate::random;

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// Claims to one port in one IP version.
const RESERVATIONS: u8 = 32;
/// Of the names.
const VERSION: u8 = 2;
/// How long a claim waits for another to the same port, whose process may be stopped.
const TURN_TIMEOUT_MS: u32 = 200;

fn socket() -> Result<PrivateFd> {
    PrivateFd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None))
}

/// Takes an abstract name, or fails with `ADDRINUSE`.
pub fn hold_name(name: &str) -> Result<PrivateFd> {
    let socket = socket()?;
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?).map(|()| socket)
}

/// A test for whether anybody holds a name. It needs no answer, so the holder may be stopped.
pub fn name_finder() -> Result<impl Fn(&str) -> bool> {
    let socket = socket()?;
    Ok(move |name: &str| {
        SocketAddrUnix::new_abstract_name(name.as_bytes()).and_then(|name| net::connect(&socket, &name)).is_ok()
    })
}

/// The addresses at which a listener for `target` may be bound, the closer first.
pub fn listening_places(target: SocketAddr) -> [SocketAddr; 2] {
    let address = target.ip().to_canonical();
    let wildcard = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    [address, wildcard].map(|address| SocketAddr::new(address, target.port()))
}

/// A claim within one IP version.
struct Reservation {
    place: SocketAddr,
    /// What the names of all this port's reservations begin with.
    port_name: String,
    number: u8,
    shared: Option<PrivateFd>,
    /// The reservation's own name is dropped last, so that its next holder finds the others free.
    _names: [PrivateFd; 2],
}

/// Keeps other claims to `port` waiting until the result is dropped. Two claims that clash never both
/// succeed, but without taking turns both may fail. This sleeps, so call it before taking the device's lock.
#[must_use]
pub fn take_turn(port: u16) -> Option<PrivateFd> {
    // Rivals for any free port just move on to the next.
    if port == 0 {
        return None;
    }
    for _ in 0..TURN_TIMEOUT_MS {
        match hold_name(&format!("nicless/cm{VERSION}/turn/{port}")) {
            Err(Errno::ADDRINUSE) => std::thread::sleep(Duration::from_millis(1)),
            turn => return turn.ok(),
        }
    }
    None
}

/// Whether a claim has failed because of another.
pub fn is_clash(error: Errno) -> bool {
    matches!(error, Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)
}

impl Reservation {
    fn take(port_name: String, place: SocketAddr, is_shared: bool) -> Result<Self> {
        let mut reservations =
            (0..RESERVATIONS).map(|number| Ok((number, hold_name(&format!("{port_name}/{number}"))?)));
        let (number, reservation) = reservations
            .find(|reservation| !matches!(reservation, Err(Errno::ADDRINUSE)))
            .ok_or(Errno::ADDRINUSE)??;
        let below = |last: &dyn Display| hold_name(&format!("{port_name}/{number}/{last}"));
        let (_names, shared) =
            ([below(&Compact(place.ip()))?, reservation], is_shared.then(|| below(&"+")).transpose()?);
        let reservation = Self { place, port_name, number, _names, shared };
        reservation.check(is_shared).map(|()| reservation)
    }

    fn check(&self, is_shared: bool) -> Result<()> {
        let (exists, port_name) = (name_finder()?, &self.port_name);
        let [own, wildcard] = listening_places(self.place).map(|place| Compact(place.ip()));
        (0..RESERVATIONS).filter(|&other| other != self.number).try_for_each(|other| {
            let has = |last: &dyn Display| exists(&format!("{port_name}/{other}/{last}"));
            if !exists(&format!("{port_name}/{other}")) || is_shared && has(&"+") {
                Ok(())
            } else if own.0.is_unspecified() || has(&wildcard) {
                Err(Errno::ADDRNOTAVAIL)
            } else if has(&own) {
                Err(Errno::ADDRINUSE)
            } else {
                Ok(())
            }
        })
    }
}

/// An address in few bytes, since a whole name has only 107.
struct Compact(IpAddr);

impl Display for Compact {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            IpAddr::V4(address) => write!(f, "{:x}", address.to_bits()),
            IpAddr::V6(address) => write!(f, "{:x}", address.to_bits()),
        }
    }
}

/// What decides whether two claims to one port clash.
#[derive(Clone, Copy, Debug)]
pub struct PortRules {
    /// A value of `enum rdma_port_space`. Each space has ports of its own.
    pub space: u16,
    pub reuse_address: bool,
    /// An IPv6 wildcard does not stand for IPv4 too.
    pub only_own_family: bool,
}

/// A port, held until this is dropped.
pub struct PortClaim {
    port: u16,
    reservations: Vec<Reservation>,
}

impl PortClaim {
    /// Takes the port of `address`, or any free one if that is 0, among those who give
    /// the same `scope`, of at most 48 bytes. A port that will only be a connection's source, which
    /// is `implicit`, identifies nothing and so is not held.
    pub fn new(scope: &str, rules: impl Into<PortRules>, address: SocketAddr, implicit: bool) -> Result<Self> {
        let (rules, ip) = (rules.into(), address.ip().to_canonical());
        let covers_ipv4 = address.ip() == Ipv6Addr::UNSPECIFIED && !rules.only_own_family;
        let take = |port, is_shared| {
            let addresses = [Some(ip), covers_ipv4.then_some(Ipv4Addr::UNSPECIFIED.into())];
            let reservations = addresses.into_iter().flatten().filter(|_| !implicit).map(|ip| {
                let (space, family) = (rules.space, if ip.is_ipv4() { 4 } else { 6 });
                Reservation::take(
                    format!("{scope}/cm{VERSION}/{space:x}v{family}:{port}"),
                    (ip, port).into(),
                    is_shared,
                )
            });
            reservations.collect::<Result<_>>().map(|reservations| Self { port, reservations })
        };
        if address.port() != 0 {
            return take(address.port(), rules.reuse_address);
        }
        let ports = EPHEMERAL.cycle().skip(random::u32() as usize % EPHEMERAL.len()).take(EPHEMERAL.len());
        let is_free = |claim: &Result<Self>| !claim.as_ref().is_err_and(|&error| is_clash(error));
        let alone = |port| take(port, rules.reuse_address).and_then(|claim| claim.check_alone().map(|()| claim));
        ports.map(alone).find(is_free).unwrap_or(Err(Errno::ADDRINUSE))
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    fn check_alone(&self) -> Result<()> {
        self.reservations
            .iter()
            .filter(|reservation| reservation.shared.is_some())
            .try_for_each(|reservation| reservation.check(false))
    }

    /// Stops sharing the port, as a listener must, and returns where to listen: nowhere, if the
    /// claim was implicit.
    pub fn keep_to_itself(&mut self) -> Result<Vec<SocketAddr>> {
        self.check_alone()?;
        self.reservations.iter_mut().for_each(|reservation| reservation.shared = None);
        Ok(self.reservations.iter().map(|reservation| reservation.place).collect())
    }
}
