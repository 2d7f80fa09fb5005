//! How processes find each other: abstract Unix sockets, which vanish with their owner.

use std::io;
use std::os::fd::AsFd;

use nicless_core::{Refusal, refuse};
use nicless_host::fork::PrivateFd;
use nicless_host::random;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::fabric::{Fabric, Slot};
use crate::pull::Credentials;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// Every version uses these names, so that two versions meet and can say that they differ.
fn address(fabric: &Fabric, slot: Slot) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("nicless/{}/{fabric}/{}", geteuid().as_raw(), slot.0).as_bytes())
}

fn socket() -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

/// Claims a free slot. It starts at random, so that a dead process's QP numbers stay dead.
pub(crate) fn listen(fabric: &Fabric) -> Result<(PrivateFd, Slot), Refusal> {
    let failed = |error: Errno| Refusal::system(format_args!("join the fabric \"{fabric}\""), error);
    let listener = socket().map_err(failed)?;
    let first = random::u32() as u16 % Slot::LAST;
    for slot in (0..Slot::LAST).map(|step| Slot((first + step) % Slot::LAST + 1)) {
        match net::bind(&listener, &address(fabric, slot).map_err(failed)?) {
            Err(Errno::ADDRINUSE) => {}
            bound => {
                return bound.and_then(|()| net::listen(&listener, 4096)).map(|()| (listener, slot)).map_err(failed);
            }
        }
    }
    refuse!(
        Exhausted,
        "the fabric \"{fabric}\" already has {} processes; give this job its own with --fabric",
        Slot::LAST
    )
}

/// Succeeds at once even if the owner of `slot` is stopped.
pub(crate) fn connect(fabric: &Fabric, slot: Slot) -> io::Result<(PrivateFd, Credentials)> {
    let socket = socket()?;
    net::connect(&socket, &address(fabric, slot)?)?;
    let credentials = same_user(&socket)?;
    Ok((socket, credentials))
}

pub(crate) fn accept(listener: &PrivateFd) -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::accept_with(listener, FLAGS))
}

/// Anyone can bind or call an abstract name, so both ends ask the kernel who the other is.
pub(crate) fn same_user(socket: &PrivateFd) -> io::Result<Credentials> {
    let credentials = Credentials::of_peer(socket.as_fd())?;
    if credentials.user != geteuid().as_raw() {
        return Err(io::Error::other(format!("it belongs to user {}, and shm does not cross users", credentials.user)));
    }
    Ok(credentials)
}
