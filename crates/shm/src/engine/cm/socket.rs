//! A socket to a listener's process, which all connections to that port share.

use std::collections::{BTreeMap, VecDeque};

use nicless_core::{CmId, CmParams, Id};
use nicless_host::wait::reactor::Interest;
use rustix::io::Errno;

use crate::engine::token::Token;
use crate::os::Socket;
use crate::wire::cm::CmPacket;
use crate::wire::control::Message;

pub(super) type CmSocketId = Id<CmSocket>;

/// One connection on a socket.
pub(super) struct Connection {
    pub(super) id: CmId,
    /// An unanswered request that went over an old socket, whose port may have a new owner by now.
    pub(super) may_resend: Option<CmParams>,
}

pub(super) enum Role {
    Active,
    Accepted { listener: CmId, greeted: bool },
}

pub(super) struct CmSocket {
    pub(super) socket: Box<dyn Socket>,
    pub(super) role: Role,
    /// By the number that the active end gave each.
    pub(super) connections: BTreeMap<u64, Connection>,
    /// What the socket had no room for. The peer's messages add at most one each, and while any
    /// wait here, the accepting end reads no more.
    outbox: VecDeque<Message>,
}

impl CmSocket {
    pub(super) fn new(socket: Box<dyn Socket>, role: Role) -> Self {
        Self { socket, role, connections: BTreeMap::new(), outbox: VecDeque::new() }
    }

    pub(super) fn send(&mut self, id: CmSocketId, number: u64, message: &CmPacket) {
        self.outbox.push_back(Message::Cm(number, message.encode()));
        if self.outbox.len() == 1 && !self.write_out() {
            self.watch(id);
        }
    }

    /// Sends what waits, now that there may be room.
    pub(super) fn flush(&mut self, id: CmSocketId) {
        if !self.outbox.is_empty() && self.write_out() {
            self.watch(id);
        }
    }

    /// Returns whether all has gone. A broken socket takes everything; reading tells of its end.
    fn write_out(&mut self) -> bool {
        while self.outbox.pop_front_if(|message| self.socket.send(message, None) != Err(Errno::AGAIN)).is_some() {}
        self.outbox.is_empty()
    }

    fn watch(&self, id: CmSocketId) {
        let mut interest = Interest::empty();
        interest.set(Interest::IN, self.is_reading());
        interest.set(Interest::OUT, !self.outbox.is_empty());
        let _ = self.socket.watch(Token::CmSocket(id.index()).into(), interest);
    }

    pub(super) fn is_reading(&self) -> bool {
        self.outbox.is_empty() || matches!(self.role, Role::Active)
    }

    /// The active end closes it once nothing needs the socket.
    pub(super) fn is_unused(&self) -> bool {
        matches!(self.role, Role::Active) && self.connections.is_empty() && self.outbox.is_empty()
    }
}
