//! A TCP socket that never blocks, and how it is tuned for the way to its peer.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use nicless_host::memory::bytes::{Sink, Source};
use nicless_host::process::fork::PrivateFd;
use nicless_pcap::Capture;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use super::sys;
use super::tap::Tap;
use crate::engine::negotiate::Path;
use crate::engine::{Broken, Pipe};
use crate::wire::{self, MAX_PAYLOAD};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Another host that answers nothing for this long is given up.
pub(super) const SILENCE: Duration = Duration::from_secs(30);
/// A window probe that is lost now and then is no sign of a dead host.
const PROBES: u8 = 3;

pub(super) struct Socket {
    fd: PrivateFd,
    tap: Option<Box<RefCell<Tap>>>,
    is_between_hosts: bool,
    /// Bytes were read since any were sent, so the kernel may be delaying their ACK.
    owes_ack: bool,
    was_reset: Cell<bool>,
}

impl From<PrivateFd> for Socket {
    fn from(fd: PrivateFd) -> Self {
        Self { fd, tap: None, is_between_hosts: false, owes_ack: false, was_reset: Cell::new(false) }
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Socket {
    /// Holds `address` against every other socket, or with `shared` only against listeners.
    /// Connections that linger there after they closed are no obstacle.
    pub(super) fn bound(address: SocketAddr, shared: bool) -> Result<Self> {
        let socket = Self::open(address)?;
        if address.is_ipv6() {
            // A new address is refused while the kernel makes sure that nobody else has it.
            let _ = sockopt::set_ip_freebind(&socket, true);
        }
        socket.bind(address, shared)
    }

    /// The same, for only what arrives on one interface.
    pub(super) fn bound_within(interface_index: u32, address: SocketAddr, shared: bool) -> Result<Self> {
        let socket = Self::open(address)?;
        sys::tie_to_interface(socket.as_fd(), interface_index)?;
        socket.bind(address, shared)
    }

    fn open(address: SocketAddr) -> Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        PrivateFd::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None)).map(Self::from)
    }

    fn bind(self, address: SocketAddr, shared: bool) -> Result<Self> {
        sockopt::set_socket_reuseaddr(&self, address.port() != 0)?;
        net::bind(&self, &address)?;
        sockopt::set_socket_reuseaddr(&self, shared)?;
        Ok(self)
    }

    pub(super) fn local(&self) -> Result<SocketAddr> {
        net::getsockname(self)?.try_into()
    }

    pub(super) fn listen(&self) -> Result<()> {
        sockopt::set_socket_reuseaddr(self, true)?;
        net::listen(self, i32::MAX)
    }

    pub(super) fn accept(&self) -> Result<Self> {
        PrivateFd::open(|| net::accept_with(self, FLAGS)).map(Self::from)
    }

    pub(super) fn peer(&self) -> Result<SocketAddr> {
        net::getpeername(self)?.ok_or(Errno::NOTCONN)?.try_into()
    }

    /// Only begins: a failure may show in a later send or receive.
    pub(super) fn connect(&self, peer: SocketAddr) -> Result<()> {
        net::connect(self, &peer).or_else(|error| if error == Errno::INPROGRESS { Ok(()) } else { Err(error) })
    }

    /// Comes before `connect` or `listen`, whose connections inherit it.
    pub(super) fn prepare(&self, local: SocketAddr, type_of_service: u8) {
        // A connection works without any of these.
        let _ = sockopt::set_tcp_nodelay(self, true);
        let _ = match local {
            SocketAddr::V4(_) => sockopt::set_ip_tos(self, type_of_service),
            SocketAddr::V6(_) => sockopt::set_ipv6_tclass(self, type_of_service.into()),
        };
        // Only on loopback is a socket bound to the wildcard.
        if local.ip().is_loopback() || local.ip().is_unspecified() {
            // There is no queue to spare here, and the pacing of BBR costs a timer per segment.
            let _ = sockopt::set_tcp_congestion(self, "reno");
        }
    }

    /// Within a host nothing is damaged, and the kernel reports a dead peer. Between hosts, TCP's
    /// checksum is too weak (RFC 5044, 4.4), and an adapter wants each FPDU within one segment.
    pub(super) fn path(&mut self, local: SocketAddr, peer: SocketAddr) -> Path {
        if peer.ip().is_loopback() || peer.ip() == local.ip() {
            return Path { needs_crc: false, max_payload: MAX_PAYLOAD };
        }
        self.is_between_hosts = true;
        // Not TCP_USER_TIMEOUT, which a stopped program's closed window runs out too.
        if !nicless_host::report::timeouts::are_suspended() {
            let _ = sockopt::set_socket_keepalive(&*self, true);
            let _ = sockopt::set_tcp_keepidle(&*self, SILENCE / 2);
            let _ = sockopt::set_tcp_keepintvl(&*self, SILENCE / 2 / PROBES.into());
            let _ = sockopt::set_tcp_keepcnt(&*self, PROBES.into());
        }
        Path { needs_crc: true, max_payload: wire::payload_within(sys::segment_size(self.as_fd()).unwrap_or(536)) }
    }

    pub(super) fn record_in(&mut self, capture: Option<Arc<Capture>>) {
        self.tap = capture.map(|capture| Box::new(RefCell::new(Tap::new(capture))));
    }

    fn ends(&self) -> Option<[SocketAddr; 2]> {
        Some([self.local().ok()?, self.peer().ok()?])
    }

    #[inline]
    fn transmit(&self, parts: &[Source<'_>]) -> Result<usize> {
        let send = || sys::send(self.as_fd(), parts).inspect_err(|&error| self.note(error));
        self.tap.as_ref().map_or_else(send, |tap| tap.borrow_mut().sending(|| self.ends(), parts, send))
    }

    #[inline]
    fn note(&self, error: Errno) {
        if error == Errno::CONNRESET {
            self.was_reset.set(true);
        }
    }

    /// Sends the front of `bytes`, and removes what went.
    pub(super) fn send_some(&self, bytes: &mut Vec<u8>) -> Result<()> {
        match self.transmit(&[bytes[..].into()]) {
            Ok(sent) => _ = bytes.drain(..sent),
            Err(Errno::AGAIN) => {}
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// `Ok(0)` means "not now"; the end of the stream is `ECONNRESET`.
    #[inline]
    pub(super) fn receive_some(&self, parts: &[Sink<'_>]) -> Result<usize> {
        match sys::receive(self.as_fd(), parts).inspect_err(|&error| self.note(error)) {
            Ok(0) => Err(Errno::CONNRESET),
            Err(Errno::AGAIN) => Ok(0),
            other => other.inspect(|&length| {
                self.tap.iter().for_each(|tap| tap.borrow_mut().received(|| self.ends(), parts, length));
            }),
        }
    }

    /// Drops what has arrived, by way of `nowhere`. Fails at the end of the stream.
    pub(super) fn discard_input(&self, nowhere: &mut [u8]) -> Result<()> {
        for _ in 0..16 {
            if self.receive_some(&[(&mut *nowhere).into()])? == 0 {
                break;
            }
        }
        Ok(())
    }

    #[inline]
    pub(super) fn owes_ack(&self) -> bool {
        self.owes_ack
    }

    /// Sends the ACK that the kernel is delaying, if there is one.
    pub(super) fn acknowledge(&mut self) {
        self.owes_ack = false;
        let _ = sockopt::set_tcp_quickack(&*self, true);
    }

    pub(super) fn least_round_trip(&self) -> Duration {
        Duration::from_micros(sys::tcp_info(self.as_fd()).map_or(0, |info| info.least_round_trip_microseconds.into()))
    }

    /// Whether the peer's host has long answered neither data nor probes. It answers for a stopped program.
    pub(super) fn host_is_silent(&self) -> bool {
        sys::tcp_info(self.as_fd()).is_ok_and(|info| {
            u128::from(info.milliseconds_since_ack) >= SILENCE.as_millis()
                && (info.probes >= PROBES || info.retransmits > 0 && info.peer_window > 0)
        })
    }

    /// Leaves neither end in TIME_WAIT.
    pub(super) fn reset_on_close(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }

    pub(super) fn finish_sending(&self) {
        // TIME_WAIT inherits this, and then lets the port be bound again.
        let _ = sockopt::set_socket_reuseaddr(self, true);
        let _ = net::shutdown(self, Shutdown::Write);
    }

    pub(super) fn is_readable(&self) -> bool {
        self.becomes(PollFlags::IN, Duration::ZERO)
    }

    /// Waits up to `patience` for it.
    pub(super) fn peer_has_closed(&self, patience: Duration) -> bool {
        self.becomes(PollFlags::RDHUP, patience)
    }

    /// Whether `condition`, an error or a hang-up comes about within the time.
    fn becomes(&self, condition: PollFlags, patience: Duration) -> bool {
        let patience = Timespec::try_from(patience).unwrap_or_default();
        rustix::event::poll(&mut [PollFd::new(self, condition)], Some(&patience)) == Ok(1)
    }
}

#[cold]
pub(super) fn broken(error: Errno) -> Broken {
    match error {
        Errno::CONNRESET | Errno::PIPE => Broken::Closed,
        Errno::FAULT => Broken::BadMemory,
        Errno::TIMEDOUT => Broken::Failed(format!("the peer's host answered nothing for {} s", SILENCE.as_secs())),
        other => Broken::Failed(other.to_string()),
    }
}

impl Pipe for Socket {
    #[inline]
    fn send(&mut self, parts: &[Source<'_>]) -> std::result::Result<usize, Broken> {
        match self.transmit(parts) {
            Ok(sent) => {
                self.owes_ack = false;
                Ok(sent)
            }
            Err(Errno::AGAIN) => Ok(0),
            Err(error) => Err(broken(error)),
        }
    }

    #[inline]
    fn receive(&mut self, parts: &[Sink<'_>]) -> std::result::Result<usize, Broken> {
        let received = self.receive_some(parts).map_err(broken)?;
        self.owes_ack |= received > 0;
        // The program may end as soon as it has the message, and a reset acknowledges nothing.
        if self.owes_ack && self.is_between_hosts {
            self.acknowledge();
        }
        Ok(received)
    }

    #[inline]
    fn unacknowledged(&mut self) -> usize {
        // Within a host, what left before the peer closed was in its socket, and only the ACK was delayed.
        if self.was_reset.get()
            && !self.is_between_hosts
            && let Ok(info) = sys::tcp_info(self.as_fd())
        {
            return info.bytes_unsent as usize;
        }
        // A sandbox may forbid `ioctl`. If it forbids both calls, requests complete once they are sent.
        let is_busy = |info: sys::TcpInfo| info.segments_in_flight > 0 || info.bytes_unsent > 0;
        let all_or_none = |_| if sys::tcp_info(self.as_fd()).is_ok_and(is_busy) { usize::MAX } else { 0 };
        sys::unacknowledged(self.as_fd()).map_or_else(all_or_none, |bytes| bytes as usize)
    }
}
