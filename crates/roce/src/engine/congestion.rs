//! Congestion notification packets (annex A17.9.3), the only thing that makes a card slow down.

use std::time::{Duration, Instant};

use nicless_core::Counter;
use nicless_core::Psn;

use super::segment::{Connection, Peer};
use super::{Context, Packet, PacketIo};
use crate::wire::{Body, Header, Marks, Path};

/// DCQCN's least time between two CNPs for one queue pair.
const BETWEEN_CNPS: Duration = Duration::from_micros(50);
/// How long a CNP stops a sender that has no window to shrink.
pub(super) const PAUSE: Duration = Duration::from_micros(100);
/// DSCP 48 with ECT(0), as ConnectX sends them, so that a switch lets them pass the congested queue.
const TRAFFIC_CLASS: u8 = 48 << 2 | 2;

/// Sends the CNPs of one queue pair.
#[derive(Default)]
pub(super) struct Notifier {
    quiet_until: Option<Instant>,
}

impl Notifier {
    /// Answers a packet that a switch has marked, or that has found our socket nearly full.
    #[inline]
    pub(super) fn note(&mut self, cx: &mut Context<'_, impl PacketIo>, at: &Connection, packet: &Packet<'_>) {
        // Another nicless end learns of a full socket from BECN in the ACK.
        if packet.envelope.path.is_congested() || cx.io.is_overrun() && at.heard != Peer::Negotiates {
            self.notify(cx, at, packet);
        }
    }

    #[cold]
    fn notify(&mut self, cx: &mut Context<'_, impl PacketIo>, at: &Connection, packet: &Packet<'_>) {
        let destination = match packet.header.body {
            _ if self.quiet_until.is_some_and(|end| cx.now < end) => return,
            Body::Acknowledge(_) | Body::Receipt => return,
            Body::Datagram { source, .. } => source,
            _ => at.peer,
        };
        self.quiet_until = Some(cx.now + BETWEEN_CNPS);
        let path = Path { traffic_class: TRAFFIC_CLASS, ..packet.envelope.path.reversed() };
        let marks = Marks { congested: true, ..Marks::default() };
        let header = Header { service: at.service, destination, psn: Psn::default(), marks, body: Body::Congestion };
        let _always_filled = cx.io.send(&path, &header, 0, |_| Ok(()));
        cx.verbs.count(Counter::CnpsSent);
    }
}
