//! One end of a link: the shared memory, its layout, and the socket beside it.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use nicless_blockq::Ring;
use nicless_host::memory::bytes::Sink;
use nicless_host::memory::mapping::{Fixed, Mapping};
use nicless_host::process::credentials::Credentials;

use crate::engine::Port;
use crate::engine::rendezvous::{Rendezvous, STAMP_COUNT};
use crate::engine::socket::ControlSocket;
use crate::wire::fabric::Slot;

const RING: usize = Ring::footprint(256 << 10);
/// Words that different ends write lie this far apart, as processors fetch lines in pairs.
const APART: usize = 128;
const STAMPS: usize = 8 * APART;
const REQUESTS: usize = STAMPS + 2 * STAMP_COUNT * 8;
const RESPONSES: usize = REQUESTS + RING;
/// Whole pages on every machine.
pub(crate) const SIZE: usize = (RESPONSES + RING).next_multiple_of(64 << 10);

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
    /// That of the link from the process that made `mapping`, and that of the link back.
    pub(crate) fn of_pair(mapping: Mapping) -> io::Result<[Self; 2]> {
        match mapping.into_halves().map(|halves| halves.map(Fixed::new)) {
            Some([Some(there), Some(back)]) => Ok([Self(there), Self(back)]),
            _ => Err(io::Error::other("the shared memory has the wrong size")),
        }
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

    /// Set once the called process has mapped the link.
    pub(crate) fn accepted(self) -> &'a AtomicU64 {
        self.word(16)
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

    /// Set while that end wants the doorbell rung for news.
    #[inline]
    fn asleep(self, end: End) -> &'a AtomicU64 {
        self.word((3 + end as usize) * APART)
    }

    /// One more than the processor on which that end last waited.
    fn processor(self, end: End) -> &'a AtomicU64 {
        self.word(5 * APART + 8 * end as usize)
    }

    /// Holds an advertisement's stamp until its `source` revokes it.
    pub(crate) fn stamp(self, source: End, slot: u8) -> &'a AtomicU64 {
        self.word(STAMPS + (source as usize * STAMP_COUNT + usize::from(slot) % STAMP_COUNT) * 8)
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

/// The slow half of a link: its socket and its rendezvous state.
pub(crate) struct LinkControl {
    pub(crate) socket: Arc<ControlSocket>,
    pub(crate) end: End,
    pub(crate) rendezvous: Rendezvous,
}

impl LinkControl {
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
            self.socket.ring_doorbell();
        }
        wanted
    }
}

pub(crate) struct Link {
    pub(crate) memory: Memory,
    pub(crate) control: LinkControl,
    pub(crate) peer: Slot,
    pub(crate) identity: u64,
}

impl Link {
    pub(crate) fn new(
        port: &Port,
        end: End,
        socket: &Arc<ControlSocket>,
        memory: Memory,
        (peer, credentials): (Slot, Credentials),
    ) -> Self {
        let identity = memory.layout().identity().load(Ordering::Relaxed);
        let control = LinkControl {
            socket: Arc::clone(socket),
            end,
            rendezvous: Rendezvous::new(port, credentials.process, identity),
        };
        let link = Self { memory, control, peer, identity };
        link.set_asleep(port.watching);
        link
    }

    /// Whether both processes hold the link, so that it works whatever either gives up from now on.
    pub(crate) fn is_accepted(&self) -> bool {
        self.memory.layout().accepted().load(Ordering::Relaxed) != 0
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
        change(self.memory.layout().asleep(self.control.end), asleep.into())
    }

    /// Notes that we wait on `processor`, and returns whether the peer last did too.
    pub(crate) fn shares_processor(&self, processor: usize) -> bool {
        let (layout, ours) = (self.memory.layout(), processor as u64 + 1);
        change(layout.processor(self.control.end), ours);
        layout.processor(self.control.end.other()).load(Ordering::Relaxed) == ours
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
