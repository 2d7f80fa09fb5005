//! Answering the port mapper's requests, for the listeners of all nicless processes on the interface.
//!
//! Any process may be stopped, so they all read one socket, and whichever runs answers. A newcomer binds
//! a new one, since the others may all be stopped, and Linux gives datagrams to the socket bound last.
//! The others then ask it for that socket. If it does not answer, one of them binds a newer one.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nicless_core::{Profile, Verbs};
use nicless_host::environment::nanoseconds;
use nicless_host::log;
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::{Interest, Reactor};
use rustix::io::Result;
use rustix::net::{self, AddressFamily, ipproto, sockopt};
use rustix::time::ClockId;

use super::members::{self, Membership};
use super::{DATAGRAMS_PER_TURN, MEMBERS, REQUESTS, VERSION, drop_datagram, is_announced, receive, send, udp_socket};
use crate::io::sys;
use crate::transport::device;
use crate::wire::mapper::{Kind, Message, PORT};

/// How often a member is asked for its socket, and the least ms between; at random up to twice that.
const ASKS: u8 = 3;
const PAUSE: u64 = 40;

pub(in crate::io) struct Service {
    reactor: Arc<Reactor>,
    membership: Membership,
    socket: PrivateFd,
    bound_at: u64,
    newer: Option<Newer>,
}

/// A socket that was bound after ours, and that we have yet to get.
struct Newer {
    holder: u8,
    bound_at: u64,
    asks: u8,
    due: Instant,
}

/// For all that arrives on the interface and nothing else, and when it was bound.
fn bind(device: &Profile) -> Result<(PrivateFd, u64)> {
    let both = udp_socket(AddressFamily::INET6).and_then(|socket| {
        sockopt::set_ipv6_v6only(&socket, false).map(|()| (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED)))
    });
    let (socket, wildcard) =
        both.or_else(|_| udp_socket(AddressFamily::INET).map(|socket| (socket, Ipv4Addr::UNSPECIFIED.into())))?;
    sys::tie_to_interface(socket.as_fd(), device::interface_index(device))?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::new(wildcard, PORT))?;
    Ok((socket, nanoseconds(ClockId::Monotonic)))
}

/// Any local process can send us a descriptor.
fn is_mapper_socket(socket: &PrivateFd) -> bool {
    sockopt::socket_protocol(socket) == Ok(Some(ipproto::UDP))
        && net::getsockname(socket).and_then(SocketAddr::try_from).is_ok_and(|address| address.port() == PORT)
}

impl Service {
    /// `None` if the port cannot be had. If iwpmd has it, that rejects requests for our listeners,
    /// which sends a Linux peer straight to the plain port.
    pub(in crate::io) fn join(device: &Profile, reactor: &Arc<Reactor>) -> Option<Self> {
        let join = || -> std::io::Result<Self> {
            // First, so that of two newcomers the later to bind finds the other.
            let membership = Membership::take(format!("{}/mapper{VERSION}", device::scope(device)))?;
            let (socket, bound_at) = bind(device)?;
            let service = Self { reactor: Arc::clone(reactor), membership, socket, bound_at, newer: None };
            reactor.add(&service.socket, REQUESTS, Interest::IN)?;
            reactor.add(&service.membership, MEMBERS, Interest::IN)?;
            service.tell_all();
            Ok(service)
        };
        join().inspect_err(|error| log!(Info, "not answering as the port mapper, on UDP port {PORT}: {error}")).ok()
    }

    fn tell_all(&self) {
        self.membership.others().for_each(|other| self.tell(other, members::Kind::Bound));
    }

    fn tell(&self, member: u8, kind: members::Kind) {
        let attached = (kind == members::Kind::Give).then(|| self.socket.as_fd());
        self.membership.send(member, kind, self.bound_at, attached);
    }

    /// An accept is not sent again, so its ack means nothing to us: the peer repeats its request.
    pub(in crate::io) fn answer_requests(&self, verbs: &mut Verbs) {
        for (message, sender) in receive(verbs, &self.socket) {
            let device = verbs.profile();
            // What this host sends to its other addresses passes through loopback too.
            let is_elsewhere = device::is_loopback(device) && !device::has(device, sender.ip().to_canonical());
            match message.kind {
                _ if is_elsewhere => drop_datagram(verbs, "it is not for loopback"),
                Kind::Request => {
                    let kind = if is_announced(device, message.accepting) { Kind::Accept } else { Kind::Reject };
                    let _ = send(&self.socket, Message { kind, ..message }, sender);
                }
                Kind::Ack => {
                    log!(Debug, "{sender} has acknowledged our port mapper's accept for {}", message.accepting)
                }
                Kind::Accept | Kind::Reject => drop_datagram(verbs, "it answers no request of ours"),
            }
        }
    }

    pub(in crate::io) fn read_members(&mut self, verbs: &mut Verbs) {
        for _ in 0..DATAGRAMS_PER_TURN {
            let Some((message, attached)) = self.membership.receive() else { break };
            let Some(members::Message { kind, sender, bound_at }) = message else {
                drop_datagram(verbs, "it is no member's message");
                continue;
            };
            let newest = self.newer.as_ref().map_or(self.bound_at, |newer| newer.bound_at);
            match (kind, bound_at.get()) {
                (members::Kind::Ask, _) => self.tell(sender, members::Kind::Give),
                (members::Kind::Bound, bound_at) if bound_at > newest => {
                    self.newer = Some(Newer { holder: sender, bound_at, asks: 0, due: verbs.now() });
                }
                (members::Kind::Give, bound_at) if bound_at > self.bound_at => {
                    if let Some(socket) = attached.filter(is_mapper_socket) {
                        self.change_to(verbs, socket, bound_at);
                    }
                }
                _ => {}
            }
        }
        self.run_timer(verbs);
    }

    fn change_to(&mut self, verbs: &mut Verbs, socket: PrivateFd, bound_at: u64) {
        if self.reactor.add(&socket, REQUESTS, Interest::IN).is_ok() {
            self.answer_requests(verbs);
            self.reactor.remove(&self.socket);
            (self.socket, self.bound_at) = (socket, bound_at);
            self.newer.take_if(|newer| newer.bound_at <= bound_at);
        }
    }

    pub(in crate::io) fn run_timer(&mut self, verbs: &mut Verbs) {
        let Some(mut newer) = self.newer.take() else { return };
        if newer.due <= verbs.now() {
            if newer.asks == ASKS {
                if let Ok((socket, bound_at)) = bind(verbs.profile()) {
                    self.change_to(verbs, socket, bound_at);
                    self.tell_all();
                }
                return;
            }
            self.tell(newer.holder, members::Kind::Ask);
            newer.asks += 1;
            newer.due = verbs.now() + Duration::from_millis(PAUSE + verbs.random() % PAUSE);
        }
        self.reactor.wake_by(newer.due);
        self.newer = Some(newer);
    }
}

impl Drop for Service {
    /// Closing does not take a socket out of the reactor while another process holds it.
    fn drop(&mut self) {
        self.reactor.remove(&self.socket);
        self.reactor.remove(&self.membership);
    }
}
