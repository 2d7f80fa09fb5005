//! The seam between the safe types and whatever implements the verbs.
//!
//! It speaks of addresses, keys and work request ids, as an adapter does. Which memory belongs to
//! whom is settled above it, once for every provider. Each object keeps alive what it needs of its
//! context, and a call is only ever given objects of its own context.
#![allow(unsafe_code)]

mod choice;
mod connection;
#[cfg(feature = "tokio")]
mod readiness;
#[cfg(target_os = "linux")]
mod software;
mod system;

use std::any::Any;
use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use self::choice::Choice;
pub(crate) use self::connection::{
    Backlog, ConnParams, ConnectRequest, Connection, ConnectionId, History, Port, Requests,
};
#[cfg(feature = "tokio")]
pub(crate) use self::readiness::notified;
use crate::error::fail;
use crate::{Access, DeviceBuilder, DeviceInfo, Endpoint, Error, ErrorKind, RemoteRegion, Result, Service};

/// 80 us: a receiver that has fallen behind is usually about to post.
const RNR_TIMER: u8 = 6;
/// How long to sleep between polls of a completion queue that cannot notify.
const NAP: Duration = Duration::from_micros(200);

/// Keeps the internal crates' error types out of the public interface, where a `From` would put them.
trait OrError<T> {
    fn or_error(self) -> Result<T>;
}

fn removed() -> Error {
    Error::new(ErrorKind::System, "the device has been removed or reset")
}

type Opened = (Box<dyn Context>, DeviceInfo);

pub(crate) fn open(builder: &DeviceBuilder) -> Result<Opened> {
    let choice = Choice::new(builder)?;
    #[cfg(target_os = "linux")]
    if !choice.is_system() {
        return software::open(&choice);
    }
    system::open(&choice)
}

pub(crate) fn list(builder: &DeviceBuilder) -> Result<Vec<DeviceInfo>> {
    let choice = Choice::new(builder)?;
    #[cfg(target_os = "linux")]
    if !choice.is_system() {
        return choice.each_device()?.map(|choice| Ok(software::open(&choice)?.1)).collect();
    }
    system::list(&choice)
}

fn ours<T: Any>(object: &dyn Any) -> &T {
    object.downcast_ref().expect("a call is only given objects of its own context")
}

/// An open device with one protection domain.
pub(crate) trait Context: Send + Sync {
    fn counters(&self) -> Result<BTreeMap<String, u64>>;

    fn allocate(&self, length: usize) -> Result<Box<dyn Pages>>;

    /// Registers a part of `pages` for local writes, and for `access` by peers.
    ///
    /// # Safety
    /// `part` lies within `pages`, which live until [`Registration::deregister`] has succeeded.
    /// No reference covers a byte while a request or a peer may write it.
    unsafe fn register(&self, pages: &dyn Pages, part: Range<usize>, access: Access) -> Result<Box<dyn Registration>>;

    /// Registers a part of `pages` for a READ's answer, on a device that takes that for a peer's WRITE.
    ///
    /// # Safety
    /// As for [`Self::register`].
    unsafe fn register_sink(&self, pages: &dyn Pages, part: Range<usize>) -> Result<Box<dyn Registration>> {
        // SAFETY: our caller promises the same.
        unsafe { self.register(pages, part, Access::WRITE) }
    }

    fn create_cq(&self, capacity: u32) -> Result<Box<dyn Cq>>;

    /// The queue pair takes receives at once; a UD one takes sends too.
    fn create_qp(&self, options: &QpOptions<'_>) -> Result<(Arc<dyn Qp>, Endpoint)>;

    fn create_ah(&self, peer: &Endpoint) -> Result<Box<dyn Ah>>;

    /// Also returns the address with the port that it got.
    fn listen(&self, address: SocketAddr, backlog: Arc<Backlog>) -> Result<(Box<dyn Port>, SocketAddr)>;

    /// Binds to `ip`, an address of the device, only so that `backlog` ends when the device is removed.
    fn watch(&self, ip: IpAddr, backlog: Arc<Backlog>) -> Result<Box<dyn Port>>;

    /// Starts to connect a new RC queue pair.
    fn connect(&self, qp: &dyn Qp, peer: SocketAddr, params: &ConnParams<'_>) -> Result<Connection>;
}

/// Zeroed memory in whole pages, which is freed on drop.
///
/// # Safety
/// [`Self::start`] is page-aligned and never changes. The length asked for, rounded up to a page,
/// can be read and written there, and nothing touches it but through a registration.
pub(crate) unsafe trait Pages: Any + Send + Sync {
    fn start(&self) -> NonNull<u8>;
}

pub(crate) trait Registration: Send + Sync {
    fn local_key(&self) -> u32;

    fn remote_key(&self) -> u32;

    /// After success, nothing reaches the memory through these keys.
    fn deregister(&self) -> Result<()>;
}

pub(crate) trait Ah: Any + Send + Sync {}

pub(crate) trait Cq: Any + Send + Sync {
    /// Fills the start of `finished`, and returns how much of it.
    fn poll(&self, finished: &mut [Finished]) -> Result<usize>;

    /// Forgets earlier notifications, and asks for one at the next completion.
    fn arm(&self) -> Result<()>;

    /// Readable from a notification until the next [`Self::arm`]. Without one, the queue must be polled.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Returns at a notification, at the timeout, or sooner.
    fn sleep(&self, timeout: Duration) -> Result<()> {
        let Some(descriptor) = self.descriptor() else {
            std::thread::sleep(timeout.min(NAP));
            return Ok(());
        };
        // macOS takes an `int` of milliseconds.
        let timeout = Timespec::try_from(timeout.min(Duration::from_secs(1 << 20))).ok();
        let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
        match rustix::event::poll(&mut watched, timeout.as_ref()) {
            Ok(_) if watched[0].revents().intersects(PollFlags::HUP | PollFlags::ERR) => Err(removed()),
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(error) => fail!(System, "cannot wait for a completion: {error}"),
        }
    }
}

/// How many requests of a list were taken, and why the next was not.
pub(crate) type Posted = (usize, Result<()>);

pub(crate) trait Qp: Any + Send + Sync {
    fn connect(&self, own: &Endpoint, peer: &Endpoint, ack_timeout_code: u8) -> Result<()>;

    /// Posts requests, all signalled and all of which [`Action::is_receive`] as `receives` says.
    ///
    /// # Safety
    /// No reference conflicts with what a request does to its memory, until its completion has
    /// been polled or [`Self::destroy`] has succeeded.
    unsafe fn post(&self, receives: bool, list: &mut dyn Iterator<Item = Work<'_>>) -> Posted;

    /// Moves to the error state.
    fn flush(&self) -> Result<()>;

    fn has_failed(&self) -> Result<bool>;

    /// Why it failed, if the provider knows.
    fn cause(&self) -> Option<String>;

    /// Whether to destroy it before the peer is told, since only that waits until its last
    /// acknowledgement has left. A farewell that overtook it would fail a message that has arrived.
    fn is_destroyed_first(&self) -> bool {
        false
    }

    /// After success, none of its requests touches memory. It may be called again if it
    /// [`is_destroyed_first`](Self::is_destroyed_first).
    fn destroy(&self) -> Result<()>;
}

pub(crate) struct QpOptions<'a> {
    pub service: Service,
    pub send_cq: &'a dyn Cq,
    pub receive_cq: &'a dyn Cq,
    pub send_depth: u32,
    pub receive_depth: u32,
    pub qkey: u32,
}

/// A piece of registered memory.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Segment {
    pub address: u64,
    pub length: u32,
    pub key: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Action {
    Receive,
    Send,
    Write(RemoteRegion),
    Read(RemoteRegion),
    FetchAdd { at: RemoteRegion, add: u64 },
    CompareSwap { at: RemoteRegion, compare: u64, swap: u64 },
}

impl Action {
    pub fn is_receive(&self) -> bool {
        matches!(self, Self::Receive)
    }
}

pub(crate) struct Work<'a> {
    pub id: u64,
    pub action: &'a Action,
    /// Left out if it is empty.
    pub data: Segment,
    /// Where the routing header of a received datagram goes.
    pub header: Option<Segment>,
    pub immediate: Option<u32>,
    pub fence: bool,
    pub destination: Option<(&'a dyn Ah, &'a Endpoint)>,
}

/// A work completion. After a failure only `id` means anything else.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Finished {
    pub id: u64,
    pub failure: Option<ErrorKind>,
    /// The rest concerns receives.
    pub length: u32,
    pub immediate: Option<u32>,
    /// By a WRITE with immediate data.
    pub written: bool,
    pub has_header: bool,
    pub source_lid: u16,
    pub source_qp: u32,
}
