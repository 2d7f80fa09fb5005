//! How many packets one RC queue pair may have in flight, and how long their round trip takes.
//!
//! RC has no congestion control of its own. This one is TCP's: double until the first sign of
//! trouble, then add one packet for each round trip, and shrink at most once in each.

use std::time::{Duration, Instant};

const SMALLEST: u32 = 4;
const INITIAL: u32 = 16;
const LARGEST: u32 = 2048;
/// A peer may hold an ACK, or wait for a processor, about this long.
const SHORTEST_PROBE_DELAY: Duration = Duration::from_millis(2);
/// A window that trouble has made small loses its last packet often, and then only a probe helps.
const SHORTEST_LOSSY_PROBE_DELAY: Duration = Duration::from_micros(250);

pub(super) struct Window {
    packets: u32,
    doubles_until: u32,
    /// Packets acknowledged since it last grew by one.
    earned: u32,
    /// Trouble before this packet has been acted on.
    shrunk_at: u64,
    /// The packet whose acknowledgement is being timed.
    timed: Option<(u64, Instant)>,
    round_trip: Duration,
}

impl Window {
    pub(super) fn new() -> Self {
        let round_trip = Duration::ZERO;
        Self { packets: INITIAL, doubles_until: LARGEST, earned: 0, shrunk_at: 0, timed: None, round_trip }
    }

    #[inline]
    pub(super) fn packets(&self) -> u32 {
        self.packets
    }

    /// Skips the slow start up to `packets`, unless there has been trouble.
    pub(super) fn open_to(&mut self, packets: u32) {
        if self.doubles_until == LARGEST {
            self.packets = self.packets.max(packets.min(LARGEST));
        }
    }

    /// A packet that will be answered goes out for the first time.
    #[inline]
    pub(super) fn time(&mut self, packet: u64, now: Instant) {
        self.timed.get_or_insert((packet, now));
    }

    /// `count` more packets have arrived, which makes all before `acked`.
    #[inline]
    pub(super) fn acknowledged(&mut self, acked: u64, count: u32, now: Instant) {
        if let Some((_, sent)) = self.timed.take_if(|(packet, _)| *packet < acked) {
            let sample = now.saturating_duration_since(sent);
            self.round_trip = if self.round_trip.is_zero() { sample } else { (self.round_trip * 7 + sample) / 8 };
        }
        if self.packets < self.doubles_until {
            self.packets = (self.packets + count).min(self.doubles_until);
        } else if acked > self.shrunk_at && self.packets < LARGEST {
            self.earned += count;
            if self.earned >= self.packets {
                (self.packets, self.earned) = (self.packets + 1, 0);
            }
        }
    }

    /// Packets in `flight` were lost, or the peer says that they soon will be.
    pub(super) fn shrink(&mut self, flight: std::ops::Range<u64>) {
        if flight.start >= self.shrunk_at {
            let used = self.packets.min((flight.end - flight.start) as u32);
            self.packets = (used / 2).max(SMALLEST);
            (self.doubles_until, self.earned, self.shrunk_at) = (self.packets, 0, flight.end);
        }
    }

    /// Nothing was heard for a whole timeout.
    pub(super) fn collapse(&mut self) {
        self.doubles_until = self.doubles_until.min(self.packets / 2).max(INITIAL);
        self.packets = SMALLEST;
    }

    /// An answer can no longer be matched with one transmission.
    pub(super) fn stop_timing(&mut self) {
        self.timed = None;
    }

    /// How long a silence must last to be suspect.
    #[inline]
    pub(super) fn probe_delay(&self) -> Duration {
        let is_troubled = self.shrunk_at > 0 && self.packets <= 2 * INITIAL;
        (self.round_trip * 3).max(if is_troubled { SHORTEST_LOSSY_PROBE_DELAY } else { SHORTEST_PROBE_DELAY })
    }
}
