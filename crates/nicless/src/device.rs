//! Opening a device, and asking what it can do.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use crate::error::fail;
use crate::provider::Context;
use crate::{
    Access, Buffer, CompletionQueue, Destination, DeviceBuilder, Endpoint, Listener, QueuePair, Region, Result, Service,
};

/// Something that a device may lack. SEND and receive are always there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Capability {
    /// [`Service::Rc`].
    Rc,
    /// [`Service::Uc`].
    Uc,
    /// [`Service::Ud`].
    Ud,
    /// [`Request::write`](crate::Request::write).
    Write,
    /// [`Request::read`](crate::Request::read).
    Read,
    /// [`Request::fetch_add`](crate::Request::fetch_add) and [`Request::compare_swap`](crate::Request::compare_swap).
    Atomics,
    /// [`Request::immediate`](crate::Request::immediate) on both SENDs and WRITEs.
    Immediate,
    /// On RC, a message that finds no receive waits for one. Without this it fails the connection.
    RnrRetry,
    /// On RC, a SEND or WRITE completes once the peer's device has it. Without this it completes once
    /// its memory is free again, and only a reply or a later READ shows that it has arrived.
    Acknowledgements,
    /// [`Device::listen`] and [`QueuePair::connect_to`].
    ConnectByAddress,
    /// [`QueuePair::connect`].
    ConnectByEndpoint,
    /// Its queue pairs reach each other. Without this they reach only other machines.
    Loopback,
}

impl Capability {
    /// As `NICLESS_WITHOUT` names them.
    pub(crate) const NAMES: [(Self, &str); 12] = [
        (Self::Rc, "rc"),
        (Self::Uc, "uc"),
        (Self::Ud, "ud"),
        (Self::Write, "write"),
        (Self::Read, "read"),
        (Self::Atomics, "atomics"),
        (Self::Immediate, "immediate"),
        (Self::RnrRetry, "rnr-retry"),
        (Self::Acknowledgements, "acknowledgements"),
        (Self::ConnectByAddress, "connect-by-address"),
        (Self::ConnectByEndpoint, "connect-by-endpoint"),
        (Self::Loopback, "loopback"),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES.iter().find(|named| named.0 == self).expect("each has a name").1
    }
}

/// A set of capabilities.
#[derive(Clone, Copy, Default)]
pub(crate) struct Capabilities(u32);

impl Capabilities {
    #[inline]
    pub fn contains(self, capability: Capability) -> bool {
        self.0 & 1 << capability as u32 != 0
    }

    pub fn less(self, others: Self) -> Self {
        Self(self.0 & !others.0)
    }

    /// The rights in `access` that a peer could use.
    pub fn usable(self, access: Access) -> Access {
        let needs = [
            (Access::READ, Capability::Read),
            (Access::WRITE, Capability::Write),
            (Access::ATOMIC, Capability::Atomics),
        ];
        access & needs.into_iter().filter(|need| self.contains(need.1)).map(|need| need.0).collect()
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<T: IntoIterator<Item = Capability>>(all: T) -> Self {
        Self(all.into_iter().fold(0, |set, capability| set | 1 << capability as u32))
    }
}

impl fmt::Debug for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(Capability::NAMES.iter().map(|named| named.0).filter(|&one| self.contains(one))).finish()
    }
}

/// A device's name and limits. Its addresses and `max_datagram` are those that it had when it was opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// As `ibv_devices` shows it, such as `nicless_shm`.
    pub name: String,
    /// The number of the port that it uses, from 1.
    pub port: u8,
    /// What carries its data, such as `shm`.
    pub transport: String,
    /// Whether it is a real adapter, and not one of nicless's or of the kernel's software devices.
    pub is_hardware: bool,
    /// The IP addresses at which it can [`listen`](Device::listen), the usual one first.
    pub addresses: Vec<IpAddr>,
    /// The most bytes in one request.
    pub max_message: usize,
    /// The most bytes in one message on [`Service::Ud`].
    pub max_datagram: usize,
    /// The largest send or receive depth of a queue pair. An adapter may refuse somewhat less.
    pub max_queue_depth: usize,
    /// The largest capacity of a completion queue.
    pub max_completions: usize,
    /// The most queue pairs in one process.
    pub max_queue_pairs: usize,
    /// The most registrations at once. Each call that allocates or exposes memory makes one, and
    /// on an iWARP adapter so does each READ while it is under way.
    pub max_registrations: usize,
    /// On a device that carries messages in frames, as Thunderbolt does, the bytes in a frame.
    ///
    /// A receive must then span exactly as many frames as its message, so both ends need to know
    /// each message's size. A work queue holds [`max_queue_depth`](Self::max_queue_depth) frames.
    pub frame: Option<usize>,
    pub(crate) capabilities: Capabilities,
    /// An iWARP adapter takes a READ's answer only into memory that peers may write.
    pub(crate) reads_need_open_memory: bool,
}

impl DeviceInfo {
    /// Whether the device has `capability`.
    #[inline]
    pub fn supports(&self, capability: Capability) -> bool {
        self.capabilities.contains(capability)
    }
}

struct Opened {
    context: Box<dyn Context>,
    info: DeviceInfo,
}

/// An open device, with a protection domain of its own.
///
/// What a device makes works with whatever else it or its clones made. A peer connected to any of
/// its queue pairs can reach any of its regions, given the key; to keep peers apart, open a device
/// for each. It closes when it and all that it made are dropped.
#[derive(Clone)]
pub struct Device(Arc<Opened>);

impl Device {
    pub(crate) fn new(context: Box<dyn Context>, info: DeviceInfo) -> Self {
        Self(Arc::new(Opened { context, info }))
    }

    /// Opens the device that the `NICLESS_*` variables select; with none set, shared memory.
    pub fn open() -> Result<Self> {
        Self::builder().open()
    }

    /// As an iWARP adapter, it READs only into memory that is open to peers.
    #[cfg(all(test, target_os = "linux"))]
    pub(crate) fn needing_open_memory(mut self) -> Self {
        Arc::get_mut(&mut self.0).expect("it is new").info.reads_need_open_memory = true;
        self
    }

    /// Starts to choose a device.
    pub fn builder() -> DeviceBuilder {
        DeviceBuilder::default()
    }

    /// Its name and limits.
    pub fn info(&self) -> &DeviceInfo {
        &self.0.info
    }

    /// Whether it has `capability`.
    pub fn supports(&self, capability: Capability) -> bool {
        self.info().supports(capability)
    }

    #[inline]
    pub(crate) fn require(&self, capability: Capability) -> Result<()> {
        if !self.supports(capability) {
            let cure = match capability {
                Capability::ConnectByAddress => "swap Endpoints and use QueuePair::connect",
                Capability::ConnectByEndpoint => "use Device::listen and QueuePair::connect_to",
                _ => "ask Device::supports first",
            };
            fail!(Unsupported, "{} lacks the capability {capability:?}; {cure}", self.info().name);
        }
        Ok(())
    }

    /// What the device has counted in this process, by name: messages, bytes, retransmits,
    /// drops by reason and the like. A rare event's counter appears with the first one. `system` has none.
    pub fn counters(&self) -> Result<BTreeMap<String, u64>> {
        self.context().counters()
    }

    /// Allocates a buffer of `len` zeros, which starts on a page.
    ///
    /// This registers memory, which is slow: use a buffer again once it comes back.
    pub fn buffer(&self, len: usize) -> Result<Buffer> {
        Ok(self.buffers(1, len)?.remove(0))
    }

    /// Allocates a buffer that holds a copy of `bytes`.
    pub fn buffer_from(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.buffer(bytes.len())?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Allocates `count` buffers of `len` zeros in one registration, which is freed with the last
    /// of them. Each starts on a cache line, and on a page if `len` is a multiple of the page size.
    pub fn buffers(&self, count: usize, len: usize) -> Result<Vec<Buffer>> {
        Buffer::allocate(self, count, len)
    }

    /// Allocates `len` zeros, and opens them to peers.
    pub fn region(&self, len: usize, access: Access) -> Result<Region> {
        Ok(self.buffer(len)?.expose(access)?)
    }

    /// Creates a completion queue for up to `capacity` outstanding requests.
    pub fn completion_queue(&self, capacity: usize) -> Result<CompletionQueue> {
        CompletionQueue::new(self, capacity)
    }

    /// Creates a queue pair whose requests complete on `cq`. [`QueuePair::builder`] has more choices.
    pub fn queue_pair(&self, service: Service, cq: &CompletionQueue) -> Result<QueuePair> {
        self.check_owns("completion queue", cq.device())?;
        QueuePair::builder(service).build(cq)
    }

    /// Takes requests for connections at `address`, which is the device's or a wildcard.
    /// Port 0 stands for any free one; [`Listener::local_addr`] says which. On `system`, a
    /// wildcard listener rejects the requests that arrive at the machine's other RDMA ports.
    pub fn listen(&self, address: SocketAddr) -> Result<Listener> {
        self.require(Capability::ConnectByAddress)?;
        Listener::new(self, address)
    }

    /// Prepares to send datagrams to the UD queue pair at `peer`.
    pub fn destination(&self, peer: &Endpoint) -> Result<Destination> {
        self.require(Capability::Ud)?;
        Destination::new(self, peer)
    }

    pub(crate) fn context(&self) -> &dyn Context {
        &*self.0.context
    }

    #[inline]
    pub(crate) fn check_owns(&self, what: &str, owner: &Self) -> Result<()> {
        if !Arc::ptr_eq(&self.0, &owner.0) {
            fail!(Invalid, "the {what} was made by another Device; clone one device instead of opening it twice");
        }
        Ok(())
    }
}

/// Checks the size of a queue against the device's `limit`.
pub(crate) fn queue_size(name: &str, size: usize, limit: usize) -> Result<u32> {
    match u32::try_from(size) {
        Ok(0) => fail!(Invalid, "the {name} must be at least 1"),
        Ok(checked) if size <= limit => Ok(checked),
        _ => fail!(Limit, "the {name} is {size}, but the device allows at most {limit}"),
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}
