//! The messages by which the processes on one interface pass the port mapper's socket around.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use nicless_host::ports::hold_name;
use nicless_host::process::fork::PrivateFd;
use rustix::io::{Errno, Result};
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    SocketAddrUnix,
};
use zerocopy::native_endian::U64;
use zerocopy::{FromZeros, Immutable, IntoBytes, TryFromBytes};

#[derive(Clone, Copy, PartialEq, Eq, FromZeros, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Kind {
    /// The sender has bound a new socket.
    Bound = 0,
    /// The sender asks for ours.
    Ask,
    /// Here is the sender's.
    Give,
}

#[derive(Clone, Copy, FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) sender: u8,
    /// When the sender's socket was bound, in ns of the monotonic clock.
    pub(super) bound_at: U64,
}

/// One of 256 numbered abstract socket names. Names cannot be listed, only tried.
pub(super) struct Membership {
    prefix: String,
    number: u8,
    socket: PrivateFd,
}

impl AsFd for Membership {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Membership {
    pub(super) fn take(prefix: String) -> Result<Self> {
        let mut tries = (0..=u8::MAX).map(|number| Ok((number, hold_name(&format!("{prefix}/{number}"))?)));
        let (number, socket) = tries.find(|held| !matches!(held, Err(Errno::ADDRINUSE))).ok_or(Errno::USERS)??;
        Ok(Self { prefix, number, socket })
    }

    pub(super) fn others(&self) -> impl Iterator<Item = u8> {
        (0..=u8::MAX).filter(|&number| number != self.number)
    }

    /// It is lost if nobody has that number, or if its queue is full.
    pub(super) fn send(&self, to: u8, kind: Kind, bound_at: u64, attached: Option<BorrowedFd<'_>>) {
        let Ok(name) = SocketAddrUnix::new_abstract_name(format!("{}/{to}", self.prefix).as_bytes()) else { return };
        let message = Message { kind, sender: self.number, bound_at: bound_at.into() };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if attached.is_some() {
            control.push(SendAncillaryMessage::ScmRights(attached.as_slice()));
        }
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let _ = net::sendmsg_addr(self, &name, &[IoSlice::new(message.as_bytes())], &mut control, flags);
    }

    /// The next datagram, if any: its message unless it is malformed, and its descriptor.
    pub(super) fn receive(&self) -> Option<(Option<Message>, Option<PrivateFd>)> {
        let (mut bytes, mut length) = ([0; size_of::<Message>() + 1], None);
        let attached = PrivateFd::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            length = Some(net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?.bytes);
            let first = control.drain().find_map(|message| match message {
                RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
                _ => None,
            });
            first.ok_or(Errno::NODATA)
        });
        Some((Message::try_read_from_bytes(&bytes[..length?]).ok(), attached.ok()))
    }
}
