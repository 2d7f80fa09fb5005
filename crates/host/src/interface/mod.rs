//! The network interface that a device is tied to.

mod netlink;
mod route;
mod watch;

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;
use std::{fmt, io};

use rustix::io::Errno;

use netlink::{Assigned, Message, Question, Socket};
pub use route::source_for;
pub use watch::{Change, Watch};

/// As many as a GID index can tell apart.
const MOST_ADDRESSES: usize = 256;
const VACANT: IpAddr = IpAddr::V6(Ipv6Addr::UNSPECIFIED);

/// The name of a network interface; loopback by default, so that nothing is exposed unasked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface(String);

impl Default for Interface {
    fn default() -> Self {
        Self("lo".into())
    }
}

impl FromStr for Interface {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let legal = |byte: u8| byte.is_ascii_graphic() && !b"/:".contains(&byte);
        let valid = (1..libc::IFNAMSIZ).contains(&name.len()) && name.bytes().all(legal);
        valid.then(|| Self(name.into())).ok_or("the name of a network interface, as `ip link` lists them")
    }
}

impl fmt::Display for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// An interface as it was at one moment.
#[derive(Clone, Debug)]
pub struct Link {
    pub name: Interface,
    pub index: u32,
    pub mtu: u32,
    /// It is up, and has a carrier.
    pub running: bool,
    pub hardware_address: [u8; 6],
    /// By GID index: at first IPv4, then IPv6, and link-local last. An address keeps its slot while the
    /// interface is followed. One that goes leaves `::` there, and a new one takes the first such slot.
    pub addresses: Vec<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Unusable {
    pub errno: i32,
    reason: String,
}

impl Unusable {
    fn absent(reason: String) -> Self {
        Self { errno: Errno::NODEV.raw_os_error(), reason }
    }
}

impl Interface {
    /// Nothing stays open. While this process [watches](Self::watch) the interface, the name goes on
    /// meaning that one, even if it is renamed.
    pub fn look_up(&self) -> Result<Link, Unusable> {
        let followed = match watch::followed(self) {
            Some(None) => return Err(Unusable::absent(format!("interface {self} has been removed"))),
            followed => followed.flatten(),
        };
        let socket = Socket::open().map_err(|error| self.failure(error))?;
        let known = followed.clone().map_or_else(|| find(&socket, &Question::LinkNamed(self)), Ok);
        let link = match known.and_then(|known| Survey::again(&socket, &known)) {
            Ok(survey) => survey.link,
            Err(Errno::NODEV) => {
                let names = names(&socket).join(", ");
                let reason = format!("there is no interface {self}; --interface takes one of: {names}");
                return Err(Unusable::absent(reason));
            }
            Err(error) => return Err(self.failure(error)),
        };
        // Another interface may be waiting for its cable or for DHCP. Loopback has only been forgotten.
        if followed.is_none() && link.addresses.is_empty() && *self == Self::default() {
            return Err(Unusable::absent(format!(
                "interface {self} has no IP address; bring it up (`ip link set {self} up`)"
            )));
        }
        Ok(link)
    }

    /// Whether this process has followed the interface until it was removed.
    pub fn is_removed(&self) -> bool {
        matches!(watch::followed(self), Some(None))
    }

    /// The interface that has this name now, without its addresses. Sysfs may show another network namespace.
    pub fn ask_kernel(&self) -> io::Result<Link> {
        Ok(find(&Socket::open()?, &Question::LinkNamed(self))?)
    }

    fn failure(&self, error: Errno) -> Unusable {
        Unusable { errno: error.raw_os_error(), reason: format!("cannot look up interface {self}: {error}") }
    }
}

/// For a socket that hears no news.
fn links(socket: &Socket, question: &Question<'_>) -> Result<Vec<Link>, Errno> {
    let mut links = Vec::new();
    socket.ask(question, |message| {
        if let Message::Link { link, .. } = message {
            links.push(link);
        }
    })?;
    Ok(links)
}

fn find(socket: &Socket, question: &Question<'_>) -> Result<Link, Errno> {
    links(socket, question)?.pop().ok_or(Errno::NODEV)
}

fn names(socket: &Socket) -> Vec<String> {
    links(socket, &Question::AllLinks).unwrap_or_default().into_iter().map(|link| link.name.0).collect()
}

/// An interface with all that its addresses' slots are made from.
struct Survey {
    link: Link,
    assigned: Vec<Assigned>,
}

impl Survey {
    /// Reads the interface anew. The addresses that it still has keep their slots.
    fn again(socket: &Socket, known: &Link) -> Result<Self, Errno> {
        let (mut survey, mut is_left) = (Self { link: known.clone(), assigned: Vec::new() }, true);
        for question in [Question::LinkAt(known.index), Question::AllAddresses] {
            socket.ask(&question, |message| is_left &= !survey.is_about(&message) || survey.note(message))?;
        }
        survey.fill_slots();
        if is_left { Ok(survey) } else { Err(Errno::NODEV) }
    }

    fn is_about(&self, message: &Message) -> bool {
        match *message {
            Message::Link { link: Link { index, .. }, .. }
            | Message::LinkRemoved { index }
            | Message::Address { index, .. } => index == self.link.index,
            Message::End(_) => false,
        }
    }

    /// Takes in a message about the interface, and returns whether that still exists.
    fn note(&mut self, message: Message) -> bool {
        match message {
            Message::Link { link, .. } => {
                self.link = Link { addresses: std::mem::take(&mut self.link.addresses), ..link };
            }
            Message::Address { address, is_added, .. } => {
                self.assigned.retain(|other| *other != address);
                self.assigned.extend(is_added.then_some(address));
            }
            Message::LinkRemoved { .. } => return false,
            Message::End(_) => {}
        }
        true
    }

    fn fill_slots(&mut self) {
        let slots = &mut self.link.addresses;
        let rank = |address: &IpAddr| match address {
            IpAddr::V4(_) => 0,
            IpAddr::V6(address) => 1 + u8::from(address.is_unicast_link_local()),
        };
        let of_rank = |wanted| self.assigned.iter().map(|&(address, _)| address).filter(move |it| rank(it) == wanted);
        let current: Vec<_> = (0..3).flat_map(of_rank).collect();
        slots.iter_mut().filter(|slot| !current.contains(slot)).for_each(|slot| *slot = VACANT);
        for address in current {
            match slots.iter().position(|&slot| slot == VACANT) {
                _ if slots.contains(&address) => {}
                Some(vacant) => slots[vacant] = address,
                None if slots.len() < MOST_ADDRESSES => slots.push(address),
                None => return,
            }
        }
    }
}

impl Link {
    /// The EUI-64 of the hardware address, as on a card; an interface without one lends its IP address.
    pub fn guid(&self) -> u64 {
        let [.., w, x, y, z] = as_ipv6(self.addresses.first().copied().unwrap_or(VACANT)).octets();
        let hardware = self.hardware_address;
        let [a, b, c, d, e, f] = if hardware == [0; 6] { [0, 0, w, x, y, z] } else { hardware };
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }
}

/// An IPv4 address becomes an IPv4-mapped one, as in a GID.
#[inline]
pub fn as_ipv6(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}
