//! A socket to a listener's process, which all connections to that port share.

use std::collections::{BTreeMap, VecDeque};

use nicless_core::{CmId, CmParams, Id};
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::{Interest, Reactor};
use rustix::io::Errno;

use super::call::Call;
use crate::control::Message;
use crate::token::Token;

pub(super) type TrunkId = Id<Trunk>;

/// One connection on a trunk.
pub(super) struct Party {
    pub(super) id: CmId,
    /// An unanswered request that went over an old trunk, whose port may have a new owner by now.
    pub(super) may_redial: Option<CmParams>,
}

pub(super) enum Role {
    Dialed,
    Accepted { listener: CmId, greeted: bool },
}

pub(super) struct Trunk {
    pub(super) socket: PrivateFd,
    pub(super) role: Role,
    /// By the number that the dialing end gave each.
    pub(super) parties: BTreeMap<u64, Party>,
    /// What the socket had no room for. The peer's messages add at most one each, and while any
    /// wait here, the accepting end reads no more.
    outbox: VecDeque<Message>,
}

impl Trunk {
    pub(super) fn new(socket: PrivateFd, role: Role) -> Self {
        Self { socket, role, parties: BTreeMap::new(), outbox: VecDeque::new() }
    }

    pub(super) fn send(&mut self, reactor: &Reactor, id: TrunkId, number: u64, call: &Call) {
        self.outbox.push_back(Message::Call(number, call.encode()));
        if self.outbox.len() == 1 && !self.write_out() {
            self.watch(reactor, id);
        }
    }

    /// Sends what waits, now that there may be room.
    pub(super) fn flush(&mut self, reactor: &Reactor, id: TrunkId) {
        if !self.outbox.is_empty() && self.write_out() {
            self.watch(reactor, id);
        }
    }

    /// Returns whether all has gone. A broken socket takes everything; reading tells of its end.
    fn write_out(&mut self) -> bool {
        while self.outbox.pop_front_if(|message| message.send(&self.socket, None) != Err(Errno::AGAIN)).is_some() {}
        self.outbox.is_empty()
    }

    fn watch(&self, reactor: &Reactor, id: TrunkId) {
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.is_reading());
        interest.set(Interest::OUT, !self.outbox.is_empty());
        let _ = reactor.modify(&self.socket, Token::Trunk(id.index()).into(), interest);
    }

    pub(super) fn is_reading(&self) -> bool {
        self.outbox.is_empty() || matches!(self.role, Role::Dialed)
    }

    /// The dialing end hangs up once nothing needs the trunk.
    pub(super) fn is_spent(&self) -> bool {
        matches!(self.role, Role::Dialed) && self.parties.is_empty() && self.outbox.is_empty()
    }
}
