//! The instances of the transport that one worker drives: its own, and those of workers that it has absorbed.

use std::collections::BTreeMap;

use crate::ids::QpId;
use crate::worker::transport::{Caller, Notice, Transport};
use crate::worker::verbs::Verbs;

/// How far a further worker's own port has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Closed,
    /// No queue pair has reached RTR on it, so no peer relies on it.
    Unused,
    Used,
}

pub(crate) struct Ports {
    /// New queue pairs get their numbers from it.
    pub(crate) own: Box<dyn Transport>,
    pub(super) stage: Stage,
    /// See [`Transport::minds_leaving_pollers`].
    pub(super) mind_leaving_pollers: bool,
    /// By the index of the worker that opened them.
    absorbed: BTreeMap<usize, Box<dyn Transport>>,
    /// The queue pairs of the absorbed ones. A queue pair's number ties it to its port.
    port_of: BTreeMap<QpId, usize>,
}

impl Ports {
    pub(super) fn new(own: Box<dyn Transport>) -> Self {
        Self {
            mind_leaving_pollers: own.minds_leaving_pollers(),
            own,
            stage: Stage::Closed,
            absorbed: BTreeMap::new(),
            port_of: BTreeMap::new(),
        }
    }

    /// Takes over the ports of the worker `index`, which has these queue pairs. Returns the ports' indices.
    pub(super) fn absorb(&mut self, mut other: Self, index: usize, qps: &[QpId]) -> Vec<usize> {
        qps.iter().for_each(|&qp| _ = other.port_of.entry(qp).or_insert(index));
        other.absorbed.insert(index, other.own);
        self.stage = Stage::Used;
        let moved = other.absorbed.keys().copied().collect();
        self.absorbed.append(&mut other.absorbed);
        self.port_of.append(&mut other.port_of);
        moved
    }

    /// Gives an absorbed port back, unless it still has a queue pair.
    pub(super) fn take_unused(&mut self, port: usize) -> Option<Box<dyn Transport>> {
        self.port_of.values().all(|&used| used != port).then(|| self.absorbed.remove(&port))?
    }

    pub(super) fn numbered(&mut self, port: usize) -> &mut dyn Transport {
        &mut **self.absorbed.get_mut(&port).unwrap_or(&mut self.own)
    }

    #[inline(always)]
    pub(super) fn of(&mut self, qp: QpId) -> &mut dyn Transport {
        #[inline(never)]
        fn look_up(ports: &mut Ports, qp: QpId) -> &mut dyn Transport {
            match ports.port_of.get(&qp) {
                Some(&port) => ports.numbered(port),
                None => &mut *ports.own,
            }
        }
        if self.port_of.is_empty() {
            return &mut *self.own;
        }
        std::hint::cold_path();
        look_up(self, qp)
    }

    /// Its own comes last, so that a connection manager there says goodbye after the others have sent all.
    #[inline(always)]
    pub(crate) fn each(&mut self, mut visit: impl FnMut(&mut dyn Transport)) {
        if !self.absorbed.is_empty() {
            std::hint::cold_path();
            self.absorbed.values_mut().for_each(|transport| visit(&mut **transport));
        }
        visit(&mut *self.own);
    }

    #[inline(always)]
    pub(super) fn transmit(&mut self, verbs: &mut Verbs, qp: QpId) {
        self.of(qp).transmit(verbs, qp);
    }

    #[inline(always)]
    pub(super) fn progress(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        #[inline(never)]
        fn of_all(ports: &mut Ports, verbs: &mut Verbs, caller: Caller) -> bool {
            let mut worked = false;
            ports.each(|transport| worked |= transport.progress(verbs, caller));
            worked
        }
        if self.absorbed.is_empty() {
            return self.own.progress(verbs, caller);
        }
        std::hint::cold_path();
        of_all(self, verbs, caller)
    }

    #[inline]
    pub(super) fn notice(&mut self, verbs: &mut Verbs, notice: Notice) {
        match notice {
            Notice::Moved { qp, .. } => self.of(qp).notice(verbs, notice),
            Notice::Destroyed { qp, .. } => {
                self.of(qp).notice(verbs, notice);
                self.port_of.remove(&qp);
            }
            _ => self.each(|transport| transport.notice(verbs, notice)),
        }
    }
}
