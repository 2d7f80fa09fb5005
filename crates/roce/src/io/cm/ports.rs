//! The connection manager's ports, owned across a host's processes with no daemon.
//!
//! A port is held by binding an abstract Unix name, which vanishes with its owner. A listener binds
//! a second name that ends with its slot. Others find that by trying names, and need no answer.

use std::collections::HashMap;
use std::net::{Ipv6Addr, SocketAddr};
use std::ops::RangeInclusive;

use nicless_core::{CmId, Endpoint, PortSpace, Refusal, refuse};
use nicless_host::fork::PrivateFd;
use nicless_host::random;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use super::routes::refusal;
use crate::io::group::SLOTS;
use crate::io::{Place, sys};

const EPHEMERAL: RangeInclusive<u16> = 32768..=60999;
/// Of the names below.
const VERSION: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    space: PortSpace,
    is_ipv6: bool,
    port: u16,
}

impl Key {
    fn of(space: PortSpace, address: SocketAddr) -> Self {
        Self { space, is_ipv6: address.ip().to_canonical().is_ipv6(), port: address.port() }
    }
}

pub(super) struct Ports {
    place: Place,
    slot: u8,
    /// What each endpoint has bound, and the sockets that bear its names.
    held: HashMap<CmId, (Vec<Key>, Vec<PrivateFd>)>,
    listeners: HashMap<Key, CmId>,
    last_found: u8,
}

impl Ports {
    pub(super) fn new(place: Place, slot: u8) -> Self {
        Self { place, slot, held: HashMap::new(), listeners: HashMap::new(), last_found: slot }
    }

    fn name(&self, Key { space, is_ipv6, port }: Key, listener: Option<u8>) -> Result<SocketAddrUnix> {
        let (Place { index, port: udp_port, .. }, family) = (&self.place, if is_ipv6 { 6 } else { 4 });
        let slot = listener.map(|slot| format!("/{slot}")).unwrap_or_default();
        let name = format!("nicless/roce/{index}/{udp_port}/cm{VERSION}/{space:?}{family}/{port}{slot}");
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }

    fn claim(&self, keys: &[Key], listener: Option<u8>) -> Result<Vec<PrivateFd>> {
        let claim_one = |&key| {
            let socket = sys::socket(AddressFamily::UNIX, SocketType::DGRAM)?;
            net::bind(&socket, &self.name(key, listener)?).map(|()| socket)
        };
        keys.iter().map(claim_one).collect()
    }

    /// A port that is only a connection's source identifies nothing on the wire, so it is not held.
    pub(super) fn bind(
        &mut self,
        id: CmId,
        endpoint: &Endpoint,
        address: SocketAddr,
        implicit: bool,
    ) -> std::result::Result<u16, Refusal> {
        let mut ephemeral = EPHEMERAL.cycle().skip(random::u32() as usize % EPHEMERAL.len()).take(EPHEMERAL.len());
        let mut wanted = Some(address.port()).filter(|&port| port != 0).or_else(|| ephemeral.next());
        let covers_ipv4 = address.ip() == Ipv6Addr::UNSPECIFIED && !endpoint.options().only_own_family;
        while let Some(port) = wanted {
            if implicit {
                return Ok(port);
            }
            let key = Key { port, ..Key::of(endpoint.space(), address) };
            let keys = if covers_ipv4 { vec![key, Key { is_ipv6: false, ..key }] } else { vec![key] };
            match self.claim(&keys, None) {
                Ok(sockets) => {
                    self.held.insert(id, (keys, sockets));
                    return Ok(port);
                }
                Err(Errno::ADDRINUSE) => wanted = ephemeral.next().filter(|_| address.port() == 0),
                Err(error) => return Err(Refusal::system(format_args!("bind {address}"), error)),
            }
        }
        let (port, interface) = (address.port(), &self.place.interface);
        let reason = format!("port {port} is in use on {interface}; choose another, or another --udp-port");
        Err(refusal(Errno::ADDRINUSE, reason))
    }

    pub(super) fn listen(&mut self, id: CmId) -> std::result::Result<(), Refusal> {
        let Some((keys, _)) = self.held.get(&id) else {
            refuse!(Invalid, "the id was bound to connect, and not to listen");
        };
        let signs = self.claim(keys, Some(self.slot)).map_err(|error| Refusal::system("listen", error))?;
        self.listeners.extend(keys.iter().map(|&key| (key, id)));
        self.held.entry(id).or_default().1.extend(signs);
        Ok(())
    }

    pub(super) fn release(&mut self, id: CmId) {
        self.held.remove(&id).into_iter().flat_map(|(keys, _)| keys).for_each(|key| _ = self.listeners.remove(&key));
    }

    /// Our own listener on the port of `address`.
    pub(super) fn listener(&self, space: PortSpace, address: SocketAddr) -> Option<CmId> {
        self.listeners.get(&Key::of(space, address)).copied()
    }

    /// The slot of the process that listens on the port of `address`.
    pub(super) fn find_listener(&mut self, space: PortSpace, address: SocketAddr) -> Result<Option<u8>> {
        let (key, socket) = (Key::of(space, address), sys::socket(AddressFamily::UNIX, SocketType::DGRAM)?);
        let exists = |listener| self.name(key, listener).and_then(|name| net::connect(&socket, &name)).is_ok();
        if !exists(None) {
            return Ok(None);
        }
        let found = [self.last_found].into_iter().chain(SLOTS).find(|&slot| exists(Some(slot)));
        Ok(found.inspect(|&slot| self.last_found = slot))
    }
}
