//! The pool of flows, and the queue pairs that wait for one.
//!
//! A flow is a socket that takes the responses of one queue pair's TID READs and nothing else.
//! A freed flow goes straight to the first waiter, so nobody can overtake.

use std::collections::VecDeque;

use nicless_core::QpId;

use crate::wire::Envelope;
use crate::wire::tid::Generation;

/// The most flows that a device can have.
pub const MOST_FLOWS: u8 = 32;

/// The members of a set of flows, which is a word with bit `n` for flow `n`.
#[inline]
pub fn flows_in(mut set: u32) -> impl Iterator<Item = u8> {
    std::iter::from_fn(move || {
        let lowest = (set != 0).then(|| set.trailing_zeros() as u8);
        set &= set.wrapping_sub(1);
        lowest
    })
}

/// How a device takes part in TID READ.
#[derive(Clone, Copy, Debug)]
pub struct TidOptions {
    /// From 1 to [`MOST_FLOWS`].
    pub flows: u8,
    pub link_mtu: u32,
    /// Random, so that a stranger cannot guess a flow's.
    pub first_generation: Generation,
}

/// The socket behind a flow.
#[derive(Clone, Copy, Debug)]
pub struct FlowSocket {
    pub port: u16,
    /// How many bytes may wait in it, with the kernel's overhead.
    pub capacity: usize,
}

/// What a flow has received: packets of one sender, all `segment` bytes long but the last.
#[derive(Clone, Copy, Debug)]
pub struct FlowDatagram {
    /// Only its source address and port need be known.
    pub envelope: Envelope,
    pub segment: usize,
    /// Of all of them, as far as they fitted.
    pub length: usize,
}

#[derive(Default)]
pub(super) struct Flows {
    owners: Vec<Option<QpId>>,
    /// Bit `n` says that flow `n` has an owner.
    busy: u32,
    waiters: VecDeque<QpId>,
    /// Waiters that have been given a flow, and do not know yet.
    pub(super) granted: VecDeque<QpId>,
    generation: Generation,
}

impl Flows {
    pub(super) fn new(options: &TidOptions) -> Self {
        let owners = vec![None; options.flows.clamp(1, MOST_FLOWS).into()];
        Self { owners, generation: options.first_generation, ..Self::default() }
    }

    #[inline]
    pub(super) fn busy(&self) -> u32 {
        self.busy
    }

    pub(super) fn owner(&self, flow: u8) -> Option<QpId> {
        *self.owners.get(usize::from(flow))?
    }

    pub(super) fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// The flow that `id` has been given.
    pub(super) fn of(&self, id: QpId) -> Option<u8> {
        self.position(Some(id))
    }

    fn position(&self, owner: Option<QpId>) -> Option<u8> {
        self.owners.iter().position(|&held_by| held_by == owner).map(|flow| flow as u8)
    }

    /// Gives `id` the lowest free flow, or else puts it at the end of the queue.
    pub(super) fn claim(&mut self, id: QpId) -> Option<u8> {
        let Some(flow) = self.position(None) else {
            self.waiters.push_back(id);
            return None;
        };
        self.owners[usize::from(flow)] = Some(id);
        self.busy |= 1 << flow;
        Some(flow)
    }

    /// Frees the flow that `id` has, or its place in the queue.
    pub(super) fn release(&mut self, id: QpId) {
        let Some(flow) = self.of(id) else { return self.waiters.retain(|&waiter| waiter != id) };
        let heir = self.waiters.pop_front();
        self.owners[usize::from(flow)] = heir;
        self.granted.extend(heir);
        self.busy &= !(u32::from(heir.is_none()) << flow);
    }

    pub(super) fn new_generation(&mut self) -> Generation {
        self.generation = self.generation.next();
        self.generation
    }
}
