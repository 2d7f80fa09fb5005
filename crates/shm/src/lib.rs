//! The `shm` transport: queue pairs of one user's processes, joined by shared memory.
//!
//! Two processes that talk share a Unix socket, and memory with a *link* each way: one block queue
//! for requests and one for responses. All their queue pairs share those links. The
//! responder counts the requests that it has handled, and that count acknowledges every request
//! to which it sent no other answer. Large payloads are *lent* and pulled, not copied in.
//!
//! This crate is internal to nicless; its interface may change in any release.

mod cm;
mod control;
mod copier;
mod fabric;
mod link;
mod loans;
mod narrator;
mod pair;
mod pull;
mod records;
mod rendezvous;
mod requester;
mod responder;
mod socket;
#[cfg(test)]
mod tests;
mod token;

use std::sync::Arc;

pub use fabric::{Fabric, describe};
pub use loans::CopyMode;
use nicless_core::{
    Address, Caller, Connector, Gid, Notice, QpId, QpState, Qpn, Refusal, Service, Transport, Verbs, Witness,
};
use nicless_host::wait::reactor::Reactor;

use crate::cm::Switchboard;
use crate::copier::Copier;
use crate::fabric::Slot;
use crate::requester::{Changes, Requester};
use crate::responder::Responder;
use crate::token::Token;

/// What both halves of the transport know.
struct Site {
    fabric: Fabric,
    copy: CopyMode,
    reactor: Arc<Reactor>,
    /// Ours in the fabric, from the first queue pair on.
    slot: Slot,
    /// Whether peers should wake the progress thread.
    watching: bool,
    witness: Option<Arc<dyn Witness>>,
    copier: Arc<Copier>,
}

pub struct Shm {
    site: Site,
    requester: Requester,
    responder: Responder,
    switchboard: Switchboard,
    /// A listener may have failed to accept a caller.
    callers_may_wait: bool,
}

impl Shm {
    pub fn new(fabric: Fabric, copy: CopyMode, reactor: Arc<Reactor>) -> Self {
        let fabric = fabric.unjoined();
        let switchboard = Switchboard::new(fabric.clone(), Arc::clone(&reactor));
        let site = Site {
            fabric,
            copy,
            reactor,
            slot: Slot::default(),
            watching: false,
            witness: None,
            copier: Arc::new(Copier::new()),
        };
        Self {
            site,
            requester: Requester::default(),
            responder: Responder::default(),
            switchboard,
            callers_may_wait: false,
        }
    }

    /// With `--pcap`.
    pub fn witnessed(mut self, witness: Option<Arc<dyn Witness>>) -> Self {
        self.site.witness = witness;
        self
    }

    /// Gets a queue pair that has entered RTR all that its traffic will need, in both directions.
    #[cold]
    fn link_up(&mut self, verbs: &mut Verbs, id: QpId) {
        let Some(qp) = verbs.find_qp(id) else { return };
        if qp.service() == Service::Ud || !fabric::leads_here(&qp.attributes().address) {
            return;
        }
        let peer = Slot::of(qp.attributes().peer_qp);
        self.responder.admit_callers(&self.site, &mut self.requester);
        self.requester.reach(&self.site, peer);
        if let Some(changes) = self.requester.take_changes() {
            self.follow(verbs, changes);
            self.responder.admit_callers(&self.site, &mut self.requester);
        }
        self.requester.attach(id, peer);
        self.callers_may_wait |= self.responder.retry_doors(&self.site);
    }

    /// Opens and closes the inbound halves of the pairs that the requester has opened and closed.
    #[inline]
    fn follow_requester(&mut self, verbs: &mut Verbs) {
        if let Some(changes) = self.requester.take_changes() {
            self.follow(verbs, changes);
        }
    }

    #[cold]
    fn follow(&mut self, verbs: &mut Verbs, changes: Changes) {
        changes.opened.into_iter().for_each(|link| _ = self.responder.add_link(&self.site, link, None));
        if changes.any_closed {
            self.responder.remove_closed(&self.site, verbs);
        }
    }
}

impl Transport for Shm {
    fn add_qp(&mut self, _: &Verbs, qp: QpId) -> Result<Qpn, Refusal> {
        let number = self.responder.add_qp(&mut self.site, qp)?;
        self.requester.add_qp(qp);
        Ok(number)
    }

    /// As on InfiniBand, an address that leads nowhere shows only when nothing comes back.
    fn check_address(&self, _: &Verbs, _: &Address) -> Result<(), Refusal> {
        Ok(())
    }

    #[inline]
    fn notice(&mut self, verbs: &mut Verbs, notice: Notice) {
        if notice != Notice::PollerMayLeave {
            self.requester.notice(&self.site, verbs, notice);
            self.responder.notice(verbs, notice);
            if let Notice::Moved { qp, to: QpState::Rtr, .. } = notice {
                self.link_up(verbs, qp);
            }
        }
    }

    fn transmit(&mut self, verbs: &mut Verbs, qp: QpId) {
        self.requester.transmit(&self.site, verbs, qp);
        self.follow_requester(verbs);
    }

    fn progress(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        if self.callers_may_wait && caller == Caller::Thread {
            self.callers_may_wait = self.responder.retry_doors(&self.site) | self.switchboard.retry_doors();
        }
        let served = self.responder.progress(&self.site, verbs, &mut self.requester, caller);
        let answered = self.requester.progress(&self.site, verbs, caller);
        self.follow_requester(verbs);
        answered | served
    }

    fn descriptor_ready(&mut self, verbs: &mut Verbs, token: u64) {
        self.callers_may_wait |= matches!(Token::from(token), Token::Door(_) | Token::Port(_));
        match Token::from(token) {
            Token::Door(index) => self.responder.accept(&self.site, index),
            Token::Port(index) => self.switchboard.accept(index),
            Token::Trunk(index) => self.switchboard.hear(verbs, index),
            Token::Stranger(index) => self.responder.greet(&self.site, &mut self.requester, index),
            Token::Inbound(index) => self.responder.hear(&self.site, verbs, index),
            Token::Outbound(index) => self.requester.hear(&self.site, verbs, index),
        }
        self.follow_requester(verbs);
    }

    fn shares_processor(&mut self) -> Option<bool> {
        // The borrower's assistant needs a processor, and what we wait for takes a while.
        if self.requester.lends_much() {
            return Some(true);
        }
        let ours = rustix::thread::sched_getcpu();
        self.requester
            .links()
            .chain(self.responder.links())
            .map(|link| link.shares_processor(ours))
            .reduce(|a, b| a | b)
    }

    fn connector(&mut self) -> Option<&mut dyn Connector> {
        Some(&mut self.switchboard)
    }

    fn join_group(&mut self, _: &Verbs, group: Gid) -> Result<(), Refusal> {
        self.responder.join_group(&self.site, group)
    }

    fn join_delay(&self) -> std::time::Duration {
        fabric::ROLL_CALL
    }

    fn leave_group(&mut self, _: &mut Verbs, group: Gid) {
        self.responder.leave_group(&self.site, group);
    }

    fn watch(&mut self, on: bool) {
        // A peer clears our flag when it rings, so turning it on is never redundant.
        if std::mem::replace(&mut self.site.watching, on) || on {
            self.requester.set_asleep(&self.site, on);
            self.responder.links().for_each(|link| _ = link.set_asleep(on));
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        }
    }
}
