//! What is known of the other processes on this host's port: which run, which are paused and which have gone.
//!
//! A card answers for a process that is stopped, so the silence of such a peer must use up no retry.
//! Whoever waits for a neighbour asks here, and the port carries the question to that process as a
//! ping. A process that answers has read the packets that were sent to it before.

use std::collections::BTreeMap;
use std::time::Instant;

/// Why a process on this host may be silent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It has answered a ping, at this moment.
    Running(Instant),
    /// It has yet to answer the ping that was sent at this moment.
    Unresponsive(Instant),
    /// No other process has the slot.
    Absent,
}

#[derive(Default)]
struct Neighbour {
    is_there: bool,
    /// When the ping that is still unanswered was sent.
    asked: Option<Instant>,
    /// When the last ping that it answered was sent, and when the answer came.
    answered: Option<(Instant, Instant)>,
    /// When a process last left the slot.
    left: Option<Instant>,
}

/// By slot.
#[derive(Default)]
pub struct Neighbours {
    known: BTreeMap<u8, Neighbour>,
    pings: Vec<u8>,
}

impl Neighbours {
    /// Whether the process in `slot` has run since `moment`. If that is not known, it is pinged.
    pub fn presence(&mut self, slot: u8, moment: Instant, now: Instant) -> Presence {
        match self.known.get_mut(&slot).filter(|neighbour| neighbour.is_there) {
            None => Presence::Absent,
            Some(&mut Neighbour { answered: Some((asked, answered)), .. }) if asked >= moment => {
                Presence::Running(answered)
            }
            Some(neighbour) => Presence::Unresponsive(*neighbour.asked.get_or_insert_with(|| {
                self.pings.push(slot);
                now
            })),
        }
    }

    /// When a process last left `slot`, whether or not another has taken it since.
    pub fn departure(&self, slot: u8) -> Option<Instant> {
        self.known.get(&slot)?.left
    }

    /// Whether the process that a conversation which `began` then was with has left `slot`.
    pub fn has_ended(&self, slot: u8, began: Instant) -> bool {
        self.known.get(&slot).is_some_and(|it| it.left.is_some_and(|left| !it.is_there || left >= began))
    }

    #[inline]
    pub fn has_pings(&self) -> bool {
        !self.pings.is_empty()
    }

    /// The slots that the port is to ping.
    pub fn take_pings(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.pings)
    }

    pub fn handle_arrival(&mut self, slot: u8) {
        self.known.entry(slot).or_default().is_there = true;
    }

    pub fn handle_pong(&mut self, slot: u8, now: Instant) {
        if let Some(neighbour) = self.known.get_mut(&slot)
            && let Some(asked) = neighbour.asked.take()
        {
            neighbour.answered = Some((asked, now));
        }
    }

    pub fn handle_departure(&mut self, slot: u8, now: Instant) {
        self.known.insert(slot, Neighbour { left: Some(now), ..Neighbour::default() });
    }
}
