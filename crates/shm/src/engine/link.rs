//! One end of a link: the shared memory, and the socket beside it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use nicless_host::process::credentials::Credentials;

use crate::engine::Port;
use crate::engine::rendezvous::Rendezvous;
use crate::engine::socket::ControlSocket;
use crate::wire::fabric::Slot;
use crate::wire::layout::{End, Layout, Memory};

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
    pub(crate) fn warm_up(&self, port: &Port, other_links: usize) {
        if other_links < 4 {
            port.os().prefault(&self.memory);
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
