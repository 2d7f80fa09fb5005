//! One end of a link: the shared memory, its layout, and the socket beside it.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::time::Instant;

use nicless_blockq::Ring;
use nicless_host::bytes::Sink;
use nicless_host::credentials::Credentials;
use nicless_host::fork::PrivateFd;
use nicless_host::mapping::{Fixed, Mapping};
use nicless_host::random;
use nicless_host::reactor::Reactor;

use crate::Site;
use crate::control::Message;
use crate::fabric::Slot;
use crate::loans::{LOAN_SLOTS, Loans};
use crate::rendezvous::{self, Name};

const RING: usize = Ring::footprint(256 << 10);
/// Words that different ends write lie this far apart, as processors fetch lines in pairs.
const APART: usize = 128;
const STAMPS: usize = 8 * APART;
const REQUESTS: usize = STAMPS + 2 * LOAN_SLOTS * 8;
const RESPONSES: usize = REQUESTS + RING;
const SIZE: usize = RESPONSES + RING;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Requester,
    Responder,
}

impl End {
    pub(crate) fn other(self) -> Self {
        if self == Self::Requester { Self::Responder } else { Self::Requester }
    }
}

/// A link's memory. The peer can write all of it, so nothing read here is trusted.
pub(crate) struct Memory(Fixed<SIZE>);

#[derive(Clone, Copy)]
pub(crate) struct Layout<'a>(Sink<'a>);

impl Memory {
    fn new(mapping: Mapping) -> io::Result<Self> {
        Fixed::new(mapping).map(Self).ok_or_else(|| io::Error::other("the shared memory has the wrong size"))
    }

    #[inline(always)]
    pub(crate) fn layout(&self) -> Layout<'_> {
        Layout(self.0.bytes())
    }
}

impl<'a> Layout<'a> {
    #[inline]
    fn word(self, offset: usize) -> &'a AtomicU64 {
        self.0.atomic_u64(offset).expect("the offset is an aligned constant")
    }

    #[inline(always)]
    fn ring(self, offset: usize) -> Ring<'a> {
        self.0.get(offset, RING).and_then(Ring::new).expect("the rings are part of the layout")
    }

    /// A random number that names this link.
    pub(crate) fn identity(self) -> &'a AtomicU64 {
        self.word(0)
    }

    /// The identity of the opposite link, whose count of handled requests rides in the notes of
    /// this link's request blocks. It changes only while no request is in flight.
    pub(crate) fn reports_on(self) -> &'a AtomicU64 {
        self.word(8)
    }

    /// How many requests the responder has handled. Their responses are published first.
    #[inline]
    pub(crate) fn handled(self) -> &'a AtomicU64 {
        self.word(APART)
    }

    /// Set while the responder waits for room among the responses.
    #[inline]
    pub(crate) fn starved(self) -> &'a AtomicU64 {
        self.word(2 * APART)
    }

    /// Set while that end wants the bell rung for news.
    #[inline]
    fn asleep(self, end: End) -> &'a AtomicU64 {
        self.word((3 + end as usize) * APART)
    }

    /// One more than the processor on which that end last waited.
    fn processor(self, end: End) -> &'a AtomicU64 {
        self.word(5 * APART + 8 * end as usize)
    }

    /// Holds a loan's stamp for as long as its lender stands by it.
    pub(crate) fn stamp(self, lender: End, slot: u8) -> &'a AtomicU64 {
        self.word(STAMPS + (lender as usize * LOAN_SLOTS + usize::from(slot) % LOAN_SLOTS) * 8)
    }

    #[inline]
    pub(crate) fn requests(self) -> Ring<'a> {
        self.ring(REQUESTS)
    }

    #[inline]
    pub(crate) fn responses(self) -> Ring<'a> {
        self.ring(RESPONSES)
    }
}

/// The slow half of a link: its socket, and what is agreed over it.
pub(crate) struct Line {
    pub(crate) socket: PrivateFd,
    pub(crate) end: End,
    pub(crate) loans: Loans,
    /// Why the link is over, once it is.
    pub(crate) closed: Option<String>,
    reactor: Arc<Reactor>,
}

impl Line {
    /// Takes in the messages that wait on the socket; a flood is left for the next call.
    pub(crate) fn hear(&mut self) {
        for _ in 0..512 {
            match Message::receive(&self.socket) {
                None => return,
                Some((Message::Goodbye(reason), _)) => {
                    self.closed.get_or_insert(reason);
                    return;
                }
                Some((Message::Share(allocation), file)) => self.loans.map(allocation, file),
                Some((Message::Forget(allocation), _)) => self.loans.unmap(allocation),
                Some((Message::Bell | Message::Hello { .. } | Message::Call(..), _)) => {}
            }
        }
    }

    /// As [`Self::hear`], ahead of the progress thread. A bell may be among the messages, so the
    /// thread is woken in its place.
    pub(crate) fn hear_early(&mut self) {
        self.hear();
        self.reactor.wake_by(Instant::now());
    }

    /// Ends a link whose memory holds nonsense.
    #[cold]
    pub(crate) fn condemn(&mut self, fault: impl std::fmt::Display) {
        let reason = format!("the memory shared with it is corrupt: {fault}");
        nicless_host::explain!(Error, nicless_core::Code::BadPeer, "closing the link to a peer, because {reason}");
        let _ = Message::Goodbye(reason.clone()).send(&self.socket, None);
        self.closed = Some(reason);
    }

    /// A full socket has rung already.
    #[inline(never)]
    pub(crate) fn ring(&self) {
        let _ = Message::Bell.send(&self.socket, None);
    }

    /// After publishing something: rings if the peer asked for that, and returns whether it did.
    #[inline]
    pub(crate) fn wake_peer(&self, layout: Layout<'_>) -> bool {
        // Pairs with the fence after `set_asleep`: we see the flag, or the peer sees the news.
        fence(Ordering::SeqCst);
        self.wake_peer_unfenced(layout)
    }

    /// The same, but may miss a peer that falls asleep at this very moment.
    #[inline]
    pub(crate) fn wake_peer_unfenced(&self, layout: Layout<'_>) -> bool {
        let asleep = layout.asleep(self.end.other());
        let wanted = asleep.load(Ordering::Relaxed) != 0 && asleep.swap(0, Ordering::Relaxed) != 0;
        if wanted {
            self.ring();
        }
        wanted
    }
}

pub(crate) struct Link {
    pub(crate) memory: Memory,
    pub(crate) line: Line,
    pub(crate) peer: Slot,
    pub(crate) identity: u64,
}

impl Link {
    /// Opens a link to `peer`. It can be written at once, before the peer has looked at it.
    pub(crate) fn connect(site: &Site, name: Name, peer: Slot) -> io::Result<Self> {
        let (socket, credentials) = rendezvous::connect(&site.fabric, name)?;
        let (mapping, file) = Mapping::shared("nicless-link", SIZE)?;
        let memory = Memory::new(mapping)?;
        memory.layout().identity().store(random::u64() | 1, Ordering::Relaxed);
        Message::hello(site.slot).send(&socket, Some(file.as_fd()))?;
        Ok(Self::new(site, End::Requester, socket, memory, peer, credentials))
    }

    /// Answers the first message on an accepted socket, or tells the stranger why not.
    pub(crate) fn accept(
        site: &Site,
        socket: PrivateFd,
        first: Message,
        file: Option<PrivateFd>,
    ) -> Result<Self, String> {
        let admitted = || -> io::Result<_> {
            let credentials = rendezvous::same_user(&socket)?;
            let slot = first.introduction().map_err(io::Error::other)?;
            let file =
                file.ok_or_else(|| io::Error::other("the responder is out of descriptors; raise its `ulimit -n`"))?;
            Ok((Memory::new(Mapping::of_peer(file.as_fd())?)?, slot, credentials))
        };
        match admitted() {
            Ok((memory, peer, credentials)) => Ok(Self::new(site, End::Responder, socket, memory, peer, credentials)),
            Err(error) => {
                let _ = Message::Goodbye(error.to_string()).send(&socket, None);
                Err(error.to_string())
            }
        }
    }

    fn new(site: &Site, end: End, socket: PrivateFd, memory: Memory, peer: Slot, credentials: Credentials) -> Self {
        let identity = memory.layout().identity().load(Ordering::Relaxed);
        let line = Line {
            socket,
            end,
            loans: Loans::new(site, credentials.process, identity),
            closed: None,
            reactor: Arc::clone(&site.reactor),
        };
        let link = Self { memory, line, peer, identity };
        link.set_asleep(site.watching);
        link
    }

    /// Takes the request ring's page faults now and not between messages, for a process's first
    /// few links. With many peers, the memory matters more.
    pub(crate) fn warm_up(&self, other_links: usize) {
        if other_links < 4 {
            self.memory.0.mapping().prefault(RESPONSES + 4096);
        }
    }

    /// Returns whether that was a change.
    pub(crate) fn set_asleep(&self, asleep: bool) -> bool {
        change(self.memory.layout().asleep(self.line.end), asleep.into())
    }

    /// Notes that we wait on `processor`, and returns whether the peer last did too.
    pub(crate) fn shares_processor(&self, processor: usize) -> bool {
        let (layout, ours) = (self.memory.layout(), processor as u64 + 1);
        change(layout.processor(self.line.end), ours);
        layout.processor(self.line.end.other()).load(Ordering::Relaxed) == ours
    }
}

/// Storing the same value again would still take the line from the peer's cache.
fn change(word: &AtomicU64, value: u64) -> bool {
    let differs = word.load(Ordering::Relaxed) != value;
    if differs {
        word.store(value, Ordering::Relaxed);
    }
    differs
}
