//! Ports for the transports that have none from the kernel, owned across processes with no daemon.
//!
//! A claim is a few abstract Unix names, which vanish with their owner. Names cannot be listed,
//! only tried, so each claim to a port takes one of its numbered seats, and further names under
//! that seat say which address it has and whether it is shared. The rules are Linux's: two claims
//! clash if their addresses overlap, unless both set `RDMA_OPTION_ID_REUSEADDR` and neither listens.
//! The error is `EADDRNOTAVAIL` if either address is a wildcard, and `EADDRINUSE` if they are equal.

use std::fmt::Display;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::time::Duration;

use nicless_host::process::fork::PrivateFd;
use nicless_host::random;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::CmIdEntry;
use crate::refusal::{Refusal, RefusalKind};

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// Claims to one port in one IP version.
const SEATS: u8 = 32;
/// Of the names.
const VERSION: u8 = 2;
/// How many ms a claim waits for another to the same port, whose process may be stopped.
const TURN_PATIENCE: u32 = 200;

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
struct Seat {
    place: SocketAddr,
    /// What the names of all this port's seats begin with.
    port_name: String,
    number: u8,
    shared: Option<PrivateFd>,
    /// The seat's own name is dropped last, so that its next holder finds the others free.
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
    for _ in 0..TURN_PATIENCE {
        match hold_name(&format!("nicless/cm{VERSION}/turn/{port}")) {
            Err(Errno::ADDRINUSE) => std::thread::sleep(Duration::from_millis(1)),
            turn => return turn.ok(),
        }
    }
    None
}

fn is_clash(error: Errno) -> bool {
    matches!(error, Errno::ADDRINUSE | Errno::ADDRNOTAVAIL)
}

/// Explains an error of a [`PortClaim`]. `advice` follows "port N is in use", and says where and what to do.
pub fn explain(port: u16, error: Errno, advice: impl Display) -> Refusal {
    if !is_clash(error) {
        return Refusal::system(format_args!("take port {port}"), error);
    }
    Refusal::new(RefusalKind::System(error.raw_os_error()), format_args!("port {port} is in use {advice}"))
        .coded(crate::Code::PortTaken)
}

impl Seat {
    fn take(port_name: String, place: SocketAddr, is_shared: bool) -> Result<Self> {
        let mut seats = (0..SEATS).map(|number| Ok((number, hold_name(&format!("{port_name}/{number}"))?)));
        let (number, seat) = seats.find(|seat| !matches!(seat, Err(Errno::ADDRINUSE))).ok_or(Errno::ADDRINUSE)??;
        let below = |last: &dyn Display| hold_name(&format!("{port_name}/{number}/{last}"));
        let (_names, shared) = ([below(&Compact(place.ip()))?, seat], is_shared.then(|| below(&"+")).transpose()?);
        let seat = Self { place, port_name, number, _names, shared };
        seat.check(is_shared).map(|()| seat)
    }

    fn check(&self, is_shared: bool) -> Result<()> {
        let (exists, port_name) = (name_finder()?, &self.port_name);
        let [own, wildcard] = listening_places(self.place).map(|place| Compact(place.ip()));
        (0..SEATS).filter(|&other| other != self.number).try_for_each(|other| {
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

/// A port, held until this is dropped.
pub struct PortClaim {
    port: u16,
    seats: Vec<Seat>,
}

impl PortClaim {
    /// Takes the port of `address` for `cm_id`, or any free one if that is 0, among those who give
    /// the same `scope`, of at most 48 bytes. A port that will only be a connection's source, which
    /// is `implicit`, identifies nothing and so is not held.
    pub fn new(scope: &str, cm_id: &CmIdEntry, address: SocketAddr, implicit: bool) -> Result<Self> {
        let (options, ip) = (cm_id.options(), address.ip().to_canonical());
        let covers_ipv4 = address.ip() == Ipv6Addr::UNSPECIFIED && !options.only_own_family;
        let take = |port, is_shared| {
            let addresses = [Some(ip), covers_ipv4.then_some(Ipv4Addr::UNSPECIFIED.into())];
            let seats = addresses.into_iter().flatten().filter(|_| !implicit).map(|ip| {
                let (space, family) = (cm_id.space() as u16, if ip.is_ipv4() { 4 } else { 6 });
                Seat::take(format!("{scope}/cm{VERSION}/{space:x}v{family}:{port}"), (ip, port).into(), is_shared)
            });
            seats.collect::<Result<_>>().map(|seats| Self { port, seats })
        };
        if address.port() != 0 {
            return take(address.port(), options.reuse_address);
        }
        let ports = EPHEMERAL.cycle().skip(random::u32() as usize % EPHEMERAL.len()).take(EPHEMERAL.len());
        let is_free = |claim: &Result<Self>| !claim.as_ref().is_err_and(|&error| is_clash(error));
        let alone = |port| take(port, options.reuse_address).and_then(|claim| claim.check_alone().map(|()| claim));
        ports.map(alone).find(is_free).unwrap_or(Err(Errno::ADDRINUSE))
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    fn check_alone(&self) -> Result<()> {
        self.seats.iter().filter(|seat| seat.shared.is_some()).try_for_each(|seat| seat.check(false))
    }

    /// Stops sharing the port, as a listener must, and returns where to listen: nowhere, if the
    /// claim was implicit.
    pub fn keep_to_itself(&mut self) -> Result<Vec<SocketAddr>> {
        self.check_alone()?;
        self.seats.iter_mut().for_each(|seat| seat.shared = None);
        Ok(self.seats.iter().map(|seat| seat.place).collect())
    }
}
