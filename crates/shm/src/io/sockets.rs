//! How processes find each other: abstract Unix sockets, which vanish with their owner.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nicless_core::{Code, Gid, PortSpace};
use nicless_host::explain;
use nicless_host::interface::as_ipv6;
use nicless_host::process::credentials::Credentials;
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::{Interest, Reactor};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::wire::control::Message;
use crate::wire::fabric::{Fabric, Slot};

use crate::engine::token::Token;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// Edge-triggered, or a caller that cannot be accepted would keep the thread spinning.
const CALLERS: Interest = Interest::IN.union(Interest::ET);
const BETWEEN_ACCEPTS: Duration = Duration::from_millis(20);

/// Something that one process in a fabric can own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Name {
    Process(Slot),
    CmListener {
        space: PortSpace,
        place: SocketAddr,
    },
    /// One of the places in a multicast group.
    Member {
        group: Gid,
        index: u8,
    },
}

/// Every version uses these addresses, so that two versions meet and can say that they differ.
fn address(fabric: &Fabric, name: Name) -> Result<SocketAddrUnix, Errno> {
    let mut address = format!("nicless/{}/{fabric}\t", fabric.user()).into_bytes();
    match name {
        Name::Process(slot) => address.extend(format!("{}", slot.0).bytes()),
        Name::CmListener { space, place } => {
            // The whole of an IPv6 address would not fit beside a long fabric name.
            let bits = as_ipv6(place.ip()).to_bits();
            let folded = ((bits >> 64) as u64).rotate_left(17) ^ bits as u64;
            address.extend(format!("p{:02x}{:04x}{folded:x}", space as u8, place.port()).bytes());
        }
        Name::Member { group, index } => address.extend([b'g', index].into_iter().chain(group.0)),
    }
    SocketAddrUnix::new_abstract_name(&address)
}

fn socket() -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// Takes a name, or fails with `ADDRINUSE`.
pub(crate) fn claim(fabric: &Fabric, name: Name) -> Result<PrivateFd, Errno> {
    let socket = socket()?;
    net::bind(&socket, &address(fabric, name)?).map(|()| socket)
}

/// Takes the first of `names` that is free.
pub(crate) fn claim_any(fabric: &Fabric, mut names: impl Iterator<Item = Name>) -> Result<(PrivateFd, Name), Errno> {
    let claimed = names.find_map(|name| {
        Some(claim(fabric, name).map(|socket| (socket, name)))
            .filter(|claimed| !matches!(claimed, Err(Errno::ADDRINUSE)))
    });
    claimed.unwrap_or(Err(Errno::ADDRINUSE))
}

/// Succeeds at once even if the owner of `name` is stopped.
pub(crate) fn connect(fabric: &Fabric, name: Name) -> io::Result<(PrivateFd, Credentials)> {
    let socket = socket()?;
    net::connect(&socket, &address(fabric, name)?)?;
    let credentials = same_user(fabric.user(), &socket)?;
    Ok((socket, credentials))
}

/// Anyone can bind or call an abstract name, so both ends ask the kernel who the other is.
/// It must be the fabric's `user`, or the one that we have become since.
pub(crate) fn same_user(user: u32, socket: &PrivateFd) -> io::Result<Credentials> {
    let credentials = Credentials::of_peer(socket.as_fd())?;
    if credentials.user != user && credentials.user != geteuid().as_raw() {
        return Err(io::Error::other(format!("it belongs to user {}, and shm does not cross users", credentials.user)));
    }
    Ok(credentials)
}

/// A claimed name that takes callers.
pub(crate) struct Listener {
    socket: PrivateFd,
    user: u32,
    /// Given up when descriptors run out, so that a caller can be captured, and does not wait.
    spare: Option<PrivateFd>,
    token: Option<Token>,
    /// When to try again for callers that could be neither accepted nor captured.
    retry_at: Option<Instant>,
}

impl Listener {
    pub(crate) fn new(fabric: &Fabric, socket: PrivateFd) -> Self {
        Self { spare: spare(&socket), socket, user: fabric.user(), token: None, retry_at: None }
    }

    pub(crate) fn open(&mut self, reactor: &Reactor, token: Token) -> io::Result<()> {
        net::listen(&self.socket, 4096)?;
        self.token = Some(token);
        reactor.add(&self.socket, token.into(), CALLERS)
    }

    /// For the progress thread: has the reactor report callers that are left over, since no new edge will.
    /// Returns whether it must be called again.
    pub(crate) fn retry(&mut self, reactor: &Reactor) -> bool {
        match self.retry_at.zip(self.token) {
            Some((due, _)) if due > Instant::now() => reactor.wake_by(due),
            Some((_, token)) => {
                self.retry_at = None;
                let _ = reactor.modify(&self.socket, token.into(), CALLERS);
            }
            None => {}
        }
        self.retry_at.is_some()
    }

    pub(crate) fn close(self, reactor: &Reactor) {
        reactor.remove(&self.socket);
    }

    /// The next caller that is this user's. CmPacket it until there is none.
    pub(crate) fn accept(&mut self) -> Option<PrivateFd> {
        let accept = || PrivateFd::open(|| net::accept_with(&self.socket, FLAGS));
        let error = loop {
            match accept() {
                Ok(socket) if same_user(self.user, &socket).is_ok() => return Some(socket),
                Ok(socket) => {
                    let _ = Message::Goodbye("it runs as another user, and shm does not cross users".into())
                        .send(&socket, None);
                }
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {
                    let turned_away = accept().map(|socket| {
                        explain!(
                            Error,
                            Code::SystemError,
                            "turning a peer away, because this process is out of descriptors; raise `ulimit -n`"
                        );
                        let _ = Message::Goodbye("its process is out of descriptors; raise `ulimit -n`".into())
                            .send(&socket, None);
                    });
                    self.spare = spare(&self.socket);
                    if let Err(error) = turned_away {
                        break error;
                    }
                }
                Err(error) => break error,
            }
        };
        self.retry_at = (error != Errno::AGAIN).then(|| Instant::now() + BETWEEN_ACCEPTS);
        None
    }
}

fn spare(socket: &PrivateFd) -> Option<PrivateFd> {
    PrivateFd::open(|| rustix::io::fcntl_dupfd_cloexec(socket, 0)).ok()
}
