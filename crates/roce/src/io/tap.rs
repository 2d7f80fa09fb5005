//! `--pcap` and `--fault`, between the engine and the sockets. Without them there is no tap.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nicless_inject::{Fate, Fates, Injector};
use nicless_pcap::{Capture, Frames, Route};

use crate::wire::{BTH, Envelope, ICRC, Path, UDP_PORT, icrc};

/// How long a packet waits for another to change places with.
const LONGEST_SWAP: Duration = Duration::from_millis(1);
/// More than this are lost, as in any full queue.
const MOST_HELD: usize = 1 << 14;

/// A packet that a fault keeps back.
pub(super) struct Held {
    pub(super) path: Path,
    pub(super) port: u16,
    pub(super) packet: Vec<u8>,
    pub(super) fate: Fate,
}

/// What all the workers of a device share, so that one seed decides the fates of all their packets.
struct Faults {
    fates: Option<Fates>,
    port_down: bool,
}

/// Each worker has its own, since another that took a packet from it could send that out of order.
#[derive(Default)]
struct Queue {
    /// By when each is due, and then in order of arrival.
    held: BTreeMap<(Instant, u64), Held>,
    arrivals: u64,
    /// Where in `held` the one is that waits for a later packet.
    swapping: Option<(Instant, u64)>,
}

pub(super) struct Tap {
    capture: Option<Arc<Capture>>,
    /// The port that stands for RoCE's own.
    udp_port: u16,
    faults: Arc<Mutex<Faults>>,
    queue: Mutex<Queue>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Tap {
    pub(super) fn new(capture: Option<Arc<Capture>>, injector: Option<Arc<Injector>>, udp_port: u16) -> Option<Self> {
        (capture.is_some() || injector.is_some()).then(|| {
            let faults = Arc::new(Mutex::new(Faults { fates: injector.map(Fates::new), port_down: false }));
            Self { capture, udp_port, faults, queue: Mutex::default() }
        })
    }

    pub(super) fn for_worker(&self) -> Arc<Self> {
        let (capture, faults) = (self.capture.clone(), Arc::clone(&self.faults));
        Arc::new(Self { capture, udp_port: self.udp_port, faults, queue: Mutex::default() })
    }

    pub(super) fn set_port_down(&self, down: bool) {
        lock(&self.faults).port_down = down;
    }

    pub(super) fn captures(&self) -> bool {
        self.capture.is_some()
    }

    pub(super) fn harms(&self) -> bool {
        lock(&self.faults).fates.is_some()
    }

    pub(super) fn draw(&self, can_keep: bool) -> Fate {
        let mut faults = lock(&self.faults);
        let lost = faults.port_down.then_some(Fate { copies: 0, ..Fate::UNHARMED });
        lost.or_else(|| Some(faults.fates.as_mut()?.draw(can_keep))).unwrap_or(Fate::UNHARMED)
    }

    /// Draws a packet's fate, and queues it for [`Self::take_due`] unless it is lost.
    pub(super) fn admit(&self, path: Path, port: u16, packet: &[u8], now: Instant) {
        let fate = self.draw(true);
        let mut queue = lock(&self.queue);
        if fate.copies == 0 || queue.held.len() == MOST_HELD {
            return;
        }
        let (mut due, arrival) = (now + fate.hold.delay, queue.arrivals);
        queue.arrivals += 2;
        if let Some(overtaken) = queue.swapping.take().and_then(|key| queue.held.remove(&key)) {
            queue.held.insert((due, arrival + 1), overtaken);
        } else if fate.hold.reordered {
            due += LONGEST_SWAP;
            queue.swapping = Some((due, arrival));
        }
        queue.held.insert((due, arrival), Held { path, port, packet: packet.to_vec(), fate });
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        lock(&self.queue).held.first_key_value().map(|((due, _), _)| *due)
    }

    /// With no time given, whatever is held.
    pub(super) fn take_due(&self, now: Option<Instant>) -> Option<Held> {
        lock(&self.queue)
            .held
            .first_entry()
            .filter(|first| now.is_none_or(|now| first.key().0 <= now))
            .map(|first| first.remove())
    }

    /// Seals one packet, and has `send` send it as its fate says.
    pub(super) fn send_one<E>(
        &self,
        envelope: &Envelope,
        packet: &mut [u8],
        fate: Fate,
        send: impl Fn(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        icrc::seal(envelope, packet);
        if let Some(random) = fate.corruption {
            corrupt(envelope, packet, random);
        }
        (0..fate.copies).try_for_each(|_| self.sending(envelope, packet, packet.len(), || send(packet)))
    }

    /// Records the packets of `block`, each `segment` long, if `send` succeeds.
    pub(super) fn sending<E>(
        &self,
        envelope: &Envelope,
        block: &[u8],
        segment: usize,
        send: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(capture) = &self.capture else { return send() };
        capture.announce(sender_of(envelope));
        capture.record(|frames| {
            send()?;
            for (id, packet) in (0..).zip(block.chunks(segment)) {
                self.add(frames, Envelope { id, ..*envelope }, packet);
            }
            Ok(())
        })
    }

    /// Records a packet that has arrived, and returns whether the port takes it.
    pub(super) fn receives(&self, mut envelope: Envelope, packet: &[u8]) -> bool {
        if lock(&self.faults).port_down {
            return false;
        }
        if let Some(capture) = self.capture.as_ref().filter(|capture| !capture.covers(sender_of(&envelope))) {
            if packet.len() >= BTH + ICRC {
                icrc::verify(&mut envelope, packet);
            }
            capture.record(|frames| self.add(frames, envelope, packet));
        }
        true
    }

    /// Dissectors know RoCE by its port, so another `--udp-port` is shown as that one. The ICRC
    /// covers the port; it stays as right or as wrong as it was.
    fn add(&self, frames: &mut Frames, envelope: Envelope, packet: &[u8]) {
        let is_ours = envelope.destination_port == self.udp_port;
        let shown =
            Envelope { destination_port: if is_ours { UDP_PORT } else { envelope.destination_port }, ..envelope };
        let mut copy = packet.to_vec();
        if shown != envelope && packet.len() >= BTH + ICRC {
            let mut as_sent = packet.to_vec();
            icrc::seal(&envelope, &mut as_sent);
            icrc::seal(&shown, &mut copy);
            (packet.len() - ICRC..packet.len()).for_each(|at| copy[at] ^= as_sent[at] ^ packet[at]);
        }
        frames.udp(&route_of(&shown), &copy);
    }
}

fn sender_of(envelope: &Envelope) -> (IpAddr, u16) {
    (envelope.path.source, envelope.source_port)
}

pub(super) fn route_of(envelope: &Envelope) -> Route {
    let from = SocketAddr::new(envelope.path.source, envelope.source_port);
    let to = SocketAddr::new(envelope.path.destination, envelope.destination_port);
    Route { from, to, traffic_class: envelope.path.traffic_class, id: envelope.id }
}

/// Flips one bit that the ICRC guards.
fn corrupt(envelope: &Envelope, packet: &mut [u8], random: u32) {
    let bits = packet.len() * 8;
    for bit in (0..bits).map(|step| (random as usize + step) % bits) {
        packet[bit / 8] ^= 1 << (bit % 8);
        if !icrc::verify(&mut { *envelope }, packet) {
            return;
        }
        packet[bit / 8] ^= 1 << (bit % 8);
    }
}
