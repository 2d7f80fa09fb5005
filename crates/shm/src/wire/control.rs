//! The messages on a link's control socket, or the connection manager's. Each is one packet whose first byte says its kind.
//!
//! `Hello` and `Goodbye` keep their form in every version, so any two can capture each other apart.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;

use nicless_host::process::fork::PrivateFd;
use nicless_host::report::log::printable;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::wire::fabric::Slot;

/// Rises with every change to these messages, the link's memory or its records.
const PROTOCOL: u16 = 3;
const RELEASE: &str = env!("CARGO_PKG_VERSION");
const LONGEST: usize = 512;
/// The `Goodbye` that a closed socket reads as.
pub(crate) const HUNG_UP: &str = "its process has ended, or has closed the device";

/// Names the links' memory where no descriptor can.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(crate) struct Segment {
    pub(crate) id: i32,
    /// That of the first link in it. Another IPC namespace may have another segment with this id.
    pub(crate) identity: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// Opens a link each way, and carries their memfd unless it names a segment.
    Hello {
        protocol: u16,
        slot: Slot,
        release: String,
        segment: Option<Segment>,
    },
    /// Closes them, and says why.
    Goodbye(String),
    /// Wakes the progress thread.
    Doorbell,
    /// Carries the file of an allocation that advertisements will name.
    Share(u64),
    Forget(u64),
    /// A message of the connection manager, for the connection with this number.
    Cm(u64, Vec<u8>),
}

impl Message {
    pub(crate) fn hello(slot: Slot, segment: Option<Segment>) -> Self {
        Self::Hello { protocol: PROTOCOL, slot, release: RELEASE.into(), segment }
    }

    /// The sender's slot and segment, if this is a first message that we can take up.
    pub(crate) fn introduction(self) -> Result<(Slot, Option<Segment>), String> {
        match self {
            Self::Hello { protocol: PROTOCOL, slot, segment, .. } => Ok((slot, segment)),
            Self::Hello { protocol, release, .. } => Err(format!(
                "the caller runs nicless {release} (shm protocol {protocol}) and the called process nicless {RELEASE} \
                 (shm protocol {PROTOCOL}); run both with one version"
            )),
            _ => Err("it did not introduce itself".into()),
        }
    }

    /// Never waits: a stopped peer's socket may be full.
    pub(crate) fn send(&self, socket: &PrivateFd, file: Option<BorrowedFd<'_>>) -> Result<(), Errno> {
        let mut tail: &[u8] = &[];
        let (kind, number, text): (_, _, &[u8]) = match self {
            Self::Hello { protocol, slot, release, segment } => {
                tail = segment.as_ref().map_or(tail, IntoBytes::as_bytes);
                let number = u64::from(segment.is_some()) << 32 | u64::from(slot.0) << 16 | u64::from(*protocol);
                (b'H', number, release.as_bytes())
            }
            Self::Goodbye(reason) => (b'G', 0, reason.as_bytes()),
            Self::Cm(number, bytes) => (b'C', *number, bytes),
            Self::Doorbell => (b'B', 0, &[]),
            Self::Share(allocation) => (b'S', *allocation, &[]),
            Self::Forget(allocation) => (b'F', *allocation, &[]),
        };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        let (kind, number) = ([kind], number.to_le_bytes());
        let parts = [IoSlice::new(&kind), IoSlice::new(&number), IoSlice::new(text), IoSlice::new(tail)];
        net::sendmsg(socket, &parts, &mut ancillary, SendFlags::DONTWAIT | SendFlags::NOSIGNAL).map(drop)
    }

    /// The next message, with the file that it carried. A closed socket reads as `Goodbye`.
    pub(crate) fn receive(socket: &PrivateFd) -> Option<(Self, Option<PrivateFd>)> {
        let mut bytes = [0; LONGEST];
        let mut outcome = Err(Errno::AGAIN);
        let file = PrivateFd::open(|| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
            let mut receive =
                || net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags).map(|got| got.bytes);
            // A peer that closed with messages unread reports a reset once, ahead of its last words.
            outcome = receive().or_else(|error| if error == Errno::CONNRESET { receive() } else { Err(error) });
            match ancillary.drain().next() {
                Some(RecvAncillaryMessage::ScmRights(mut files)) => files.next().ok_or(()),
                _ => Err(()),
            }
        });
        let message = match outcome {
            Err(Errno::AGAIN | Errno::INTR) => return None,
            Ok(0) | Err(_) => Self::Goodbye(HUNG_UP.into()),
            Ok(length) => {
                Self::parse(&bytes[..length]).unwrap_or_else(|| Self::Goodbye("it does not speak nicless".into()))
            }
        };
        Some((message, file.ok()))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (kind, rest) = bytes.split_first()?;
        let (number, text) = rest.split_first_chunk()?;
        let number = u64::from_le_bytes(*number);
        Some(match kind {
            b'H' => {
                let (release, segment) = match Segment::read_from_suffix(text) {
                    Ok((release, segment)) if number >> 32 == 1 => (release, Some(segment)),
                    _ => (text, None),
                };
                let (protocol, slot) = (number as u16, Slot((number >> 16) as u16));
                Self::Hello { protocol, slot, release: printable(release), segment }
            }
            b'G' => Self::Goodbye(printable(text)),
            b'C' => Self::Cm(number, text.to_vec()),
            b'B' => Self::Doorbell,
            b'S' => Self::Share(number),
            b'F' => Self::Forget(number),
            _ => return None,
        })
    }
}
