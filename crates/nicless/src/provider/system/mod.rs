//! The provider for the machine's own adapters: an open port, its memory and its address handles.

mod connections;
mod handshake;
mod opening;
mod queue_pair;
mod queues;

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use nicless_system::{self as sys, Failure, Family, Gid};
use nicless_verbs_sys::*;
use rustix::io::Errno;

use self::connections::Manager;
pub(super) use self::opening::{list, open};
use self::queue_pair::QueuePair;
use super::{Ah, Backlog, ConnParams, Connection, Context, Cq, OrError, Pages, Port, Qp, QpOptions, Registration};
use crate::error::fail;
use crate::watch::lock;
use crate::{Access, DeviceInfo, Endpoint, Error, ErrorKind, Result};

impl<T> OrError<T> for Result<T, Failure> {
    #[inline]
    fn or_error(self) -> Result<T> {
        self.map_err(|failure| {
            let kind = match errno(&failure) {
                _ if failure.is_unsupported() => ErrorKind::Unsupported,
                _ if failure.is_denied() => ErrorKind::PermissionDenied,
                Some(Errno::NOMEM | Errno::NOSPC | Errno::MFILE) => ErrorKind::Limit,
                Some(Errno::BUSY) => ErrorKind::Busy,
                Some(Errno::ADDRINUSE) => ErrorKind::AddressInUse,
                Some(Errno::INVAL) => ErrorKind::Invalid,
                Some(Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::NETUNREACH) => ErrorKind::Unreachable,
                _ => ErrorKind::System,
            };
            Error::new(kind, failure)
        })
    }
}

fn errno(failure: &Failure) -> Option<Errno> {
    (1..4096).contains(&failure.errno).then(|| Errno::from_raw_os_error(failure.errno))
}

/// One port of an open adapter, with a protection domain.
struct Domain {
    pd: Arc<sys::ProtectionDomain>,
    port: sys::Port,
    /// The port's, beginning with the one in our endpoints.
    gids: Vec<Gid>,
    info: DeviceInfo,
    read_depth: u8,
    queue_pairs: Mutex<HashMap<u32, Weak<QueuePair>>>,
    manager: OnceLock<Manager>,
}

impl Domain {
    /// Started on first need.
    fn manager(&self) -> Result<&Manager> {
        match self.manager.get() {
            Some(manager) => Ok(manager),
            None => Manager::start(self).map(|started| self.manager.get_or_init(|| started)),
        }
    }

    fn queue_pair(&self, number: u32) -> Option<Arc<QueuePair>> {
        lock(&self.queue_pairs).get(&number)?.upgrade()
    }

    fn address_of(&self, peer: &Endpoint) -> Result<ibv_ah_attr> {
        let (name, family, theirs) = (&self.info.name, self.port.family, Ipv6Addr::from(peer.gid));
        let local = ibv_ah_attr { dlid: peer.lid, port_num: self.port.number, ..Default::default() };
        if !self.port.is_routed {
            let is_our_subnet = self.gids.first().is_none_or(|own| own.value.octets()[..8] == peer.gid[..8]);
            if peer.lid == 0 {
                fail!(Invalid, "{name} is on {family}, and the peer's endpoint, which has no LID, is not");
            } else if is_our_subnet || theirs.is_unspecified() {
                return Ok(local);
            }
        }
        let is_alike = |own: &&Gid| {
            family != Family::Roce || own.value.to_canonical().is_ipv4() == theirs.to_canonical().is_ipv4()
        };
        let Some(own) = self.gids.iter().find(is_alike) else {
            let theirs = theirs.to_canonical();
            fail!(
                Unreachable,
                "{name} has no GID that can reach {theirs}; give its interface an address of that family"
            );
        };
        let grh = ibv_global_route {
            dgid: ibv_gid { raw: peer.gid },
            sgid_index: own.index,
            hop_limit: if family == Family::Thunderbolt { 1 } else { 64 },
            ..Default::default()
        };
        Ok(ibv_ah_attr { grh, is_global: 1, ..local })
    }

    /// The `ibv_access_flags` that let peers have `access`, as far as the device allows.
    fn remote_rights(&self, access: Access) -> u32 {
        let flags = [
            (Access::READ, IBV_ACCESS_REMOTE_READ),
            (Access::WRITE, IBV_ACCESS_REMOTE_WRITE),
            (Access::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC),
        ];
        let access = self.info.capabilities.usable(access);
        flags.iter().filter(|flag| access.contains(flag.0)).map(|flag| flag.1).sum()
    }

    /// Explains the failure to make something that takes locked memory, or one of `most` slots.
    fn or_shortage<T>(&self, result: Result<T, Failure>, what: impl std::fmt::Display, most: usize) -> Result<T> {
        let Err(failure) = &result else { return result.or_error() };
        if !failure.is_shortage() {
            return result.or_error();
        }
        let locked = sys::locked_memory_limit().map_or(String::new(), |limit| {
            format!("this process may lock {} KiB in all (raise `ulimit -l`), and ", limit / 1024)
        });
        fail!(Limit, "cannot have {what}: {failure}; {locked}{} has room for {most}", self.info.name)
    }

    /// # Safety
    /// As for [`Context::register`].
    unsafe fn register_with(
        &self,
        pages: &dyn Pages,
        part: Range<usize>,
        rights: u32,
    ) -> Result<Box<dyn Registration>> {
        let (start, rights) = (pages.start().as_ptr().wrapping_add(part.start), rights | IBV_ACCESS_LOCAL_WRITE);
        // SAFETY: our caller promises what this asks for.
        let region = unsafe { sys::MemoryRegion::new(&self.pd, start, part.len(), rights) };
        let what = format_args!("a registration of {} bytes", part.len());
        Ok(Box::new(self.or_shortage(region, what, self.info.max_registrations)?))
    }

    fn has_address(&self, address: IpAddr) -> bool {
        self.info.addresses.contains(&address.to_canonical())
    }
}

impl Context for Arc<Domain> {
    fn counters(&self) -> Result<BTreeMap<String, u64>> {
        Ok(BTreeMap::new())
    }

    fn allocate(&self, length: usize) -> Result<Box<dyn Pages>> {
        Ok(Box::new(sys::Pages::new(length).or_error()?))
    }

    unsafe fn register(&self, pages: &dyn Pages, part: Range<usize>, access: Access) -> Result<Box<dyn Registration>> {
        let (rights, mut part) = (self.remote_rights(access), part);
        if rights == 0 {
            // Thunderbolt takes only whole pages, and the rest of them is open to nobody.
            let page = rustix::param::page_size();
            part = part.start - part.start % page..part.end.next_multiple_of(page);
        }
        // SAFETY: our caller promises what this asks for, and `Pages` come whole.
        unsafe { self.register_with(pages, part, rights) }
    }

    /// Also on a device that is made to deny [`Capability::Write`](crate::Capability::Write).
    unsafe fn register_sink(&self, pages: &dyn Pages, part: Range<usize>) -> Result<Box<dyn Registration>> {
        // SAFETY: our caller promises the same.
        unsafe { self.register_with(pages, part, IBV_ACCESS_REMOTE_WRITE) }
    }

    fn create_cq(&self, capacity: u32) -> Result<Box<dyn Cq>> {
        queues::create_cq(self, capacity)
    }

    fn create_qp(&self, options: &QpOptions<'_>) -> Result<(Arc<dyn Qp>, Endpoint)> {
        queue_pair::create(self, options)
    }

    fn create_ah(&self, peer: &Endpoint) -> Result<Box<dyn Ah>> {
        Ok(Box::new(sys::AddressHandle::new(&self.pd, self.address_of(peer)?).or_error()?))
    }

    fn listen(&self, address: SocketAddr, backlog: Arc<Backlog>) -> Result<(Box<dyn Port>, SocketAddr)> {
        if !address.ip().is_unspecified() && !self.has_address(address.ip()) {
            let DeviceInfo { name, addresses, .. } = &self.info;
            fail!(Invalid, "cannot listen at {address}: {name} has only the addresses {addresses:?}");
        }
        self.manager()?.listen(address, backlog)
    }

    fn watch(&self, ip: IpAddr, backlog: Arc<Backlog>) -> Result<Box<dyn Port>> {
        self.manager()?.watch(ip, backlog)
    }

    fn connect(&self, qp: &dyn Qp, peer: SocketAddr, params: &ConnParams<'_>) -> Result<Connection> {
        self.manager()?.connect(self, qp, peer, params)
    }
}

// SAFETY: the pages are a private mapping of their own.
unsafe impl Pages for sys::Pages {
    fn start(&self) -> NonNull<u8> {
        self.start()
    }
}

impl Registration for sys::MemoryRegion {
    fn local_key(&self) -> u32 {
        self.local_key
    }

    fn remote_key(&self) -> u32 {
        self.remote_key
    }

    fn deregister(&self) -> Result<()> {
        self.deregister().or_error()
    }
}

impl Ah for sys::AddressHandle {}
