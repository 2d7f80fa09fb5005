//! The responder's rules: matching receives, checking remote access, and failing.

use nicless_host::explain;
use nicless_host::memory::bytes::{Sink, Source, WordOperation};
use nicless_host::report::code::Code;

use crate::address::Grh;
use crate::completion::{Opcode, Origin, Status};
use crate::counter::Counter;
use crate::events::EventKind;
use crate::explain::Victim;
use crate::fault::{Fault, Rejection};
use crate::memory::{Access, Piece};
use crate::qp::{QpId, QpState, Service};
use crate::transport::Notice;
use crate::verbs::Verbs;
use crate::work::{Atomic, Remote, Sge, Tag, total_length};

/// A message whose last byte has been placed.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// A WRITE with immediate data, and not a SEND.
    pub written: bool,
    pub length: u32,
    pub tag: Tag,
    pub solicited: bool,
    pub origin: Origin,
}

impl Verbs {
    /// A connected queue pair has accepted a request from its peer.
    #[inline]
    pub fn note_request(&mut self, id: QpId) {
        let qp = &mut self.qps[id];
        if !std::mem::replace(&mut qp.established, true) && qp.state() == QpState::Rtr {
            self.raise(id, EventKind::CommunicationEstablished);
        }
    }

    /// Claims a receive for the arriving message, or returns false if none is posted.
    /// A receive that was claimed for a message that never ended is used again.
    #[inline]
    pub fn claim_receive(&mut self, id: QpId) -> bool {
        let qp = &mut self.qps[id];
        if qp.receiving.is_some() {
            return true;
        }
        qp.receiving = match qp.options.srq {
            None => qp.receives.take(&mut qp.receive_list),
            Some(srq_id) => {
                let srq = &mut self.srqs[srq_id];
                let taken = srq.queue.take(&mut qp.receive_list);
                if taken.is_some() && srq.queue.posted() < srq.limit {
                    srq.limit = 0;
                    srq.reporter.raise(EventKind::SrqLimitReached);
                }
                taken
            }
        };
        qp.receiving.is_some()
    }

    /// The same for a WRITE of `length` bytes with immediate data, whose target is checked first.
    /// A bad key takes the receive too, which [`Self::fail_request`] then completes with the error.
    #[inline]
    pub fn claim_receive_for_write(&mut self, id: QpId, to: Remote, length: u32) -> Result<bool, Fault> {
        match self.write_part(id, to, length, 0, 0, |_| ()) {
            Ok(()) => Ok(self.claim_receive(id)),
            Err(fault) => {
                if matches!(fault, Fault::RemoteKey(_)) {
                    self.claim_receive(id);
                }
                Err(fault)
            }
        }
    }

    /// Whether completions wait in the receive CQ, whose buffers the program may soon post again.
    pub fn has_unpolled_receives(&self, id: QpId) -> bool {
        let qp = &self.qps[id];
        let queue = qp.options.srq.map_or(&qp.receives, |srq| &self.srqs[srq].queue);
        queue.occupied() > queue.posted() + u32::from(qp.receiving.is_some())
    }

    /// Visits, in order, where `offset..offset + length` of a SEND belongs in the claimed receive.
    #[inline]
    pub fn scatter_receive(
        &self,
        id: QpId,
        offset: u32,
        length: u32,
        mut visit: impl FnMut(Sink<'_>),
    ) -> Result<(), Fault> {
        let qp = &self.qps[id];
        if qp.receiving.is_none() {
            return Err(Fault::InvalidRequest("a SEND goes on that never began".into()));
        }
        let (end, capacity) = (u64::from(offset) + u64::from(length), total_length(&qp.receive_list));
        if end > capacity {
            return Err(Fault::ReceiveTooSmall { length: end, capacity });
        }
        self.memory
            .visit(qp.receive_pd, &qp.receive_list, (offset, length), Access::LOCAL_WRITE, |piece| {
                piece.write(&mut visit)
            })
            .map_err(Fault::LocalKey)
    }

    /// Copies `data` to `offset` in the claimed receive.
    #[inline]
    pub fn place_receive(&self, id: QpId, offset: u32, mut data: Source<'_>) -> Result<(), Fault> {
        self.scatter_receive(id, offset, data.len() as u32, |sink| {
            sink.copy_from(data);
            data = data.split_at(sink.len()).1;
        })
    }

    /// Completes the claimed receive, after invalidating the key that the message names.
    #[inline]
    pub fn finish_receive(&mut self, id: QpId, arrival: Arrival) -> Result<(), Fault> {
        if let Tag::Invalidate(key) = arrival.tag {
            self.memory.invalidate(self.qps[id].pd, key, id).map_err(Fault::RemoteKey)?;
            self.notices.push(Notice::Revoked { key });
        }
        if !arrival.written {
            self.qps[id].traffic.note_received(arrival.length);
        }
        self.complete_current_receive(id, arrival.solicited, |completion| {
            completion.opcode = if arrival.written { Opcode::ReceiveWrite } else { Opcode::Receive };
            (completion.length, completion.tag, completion.origin) = (arrival.length, arrival.tag, arrival.origin);
        });
        Ok(())
    }

    /// Whether a UD queue pair takes a datagram with this Q_Key; if not, that is a counted drop.
    #[inline]
    pub fn admits_qkey(&mut self, id: QpId, qkey: u32) -> bool {
        let qp = &self.qps[id];
        let admitted = qkey == qp.attributes.qkey;
        if !admitted {
            explain!(
                Warn,
                Code::WrongQkey,
                "UD queue pair {} dropped a datagram with Q_Key {qkey:#x}; its own is {:#x}, and the sender's remote_qkey must equal that",
                qp.number,
                qp.attributes.qkey
            );
            self.count(Counter::DroppedWrongQkey);
        }
        admitted
    }

    /// Delivers a whole datagram into the claimed receive, behind the 40 bytes kept for `grh`.
    pub fn receive_datagram(&mut self, id: QpId, grh: Option<&Grh>, data: Source<'_>, mut arrival: Arrival) {
        const GRH: u32 = size_of::<Grh>() as u32;
        (arrival.length, arrival.origin.has_grh) = (GRH + data.len() as u32, grh.is_some());
        let delivered = self
            .place_receive(id, GRH, data)
            .and_then(|()| grh.map_or(Ok(()), |grh| self.place_receive(id, 0, grh[..].into())))
            .and_then(|()| self.finish_receive(id, arrival));
        match delivered {
            Ok(()) => {}
            Err(fault @ Fault::ReceiveTooSmall { .. }) => self.drop_long_datagram(id, &fault),
            Err(fault) => self.fail_request(id, fault),
        }
    }

    /// Anyone can send a datagram, so one that is too long must not fail the queue pair. The receive serves the
    /// next one (IBTA's responder class D), unless it is a shared queue's, which cannot be put back (class E).
    #[cold]
    fn drop_long_datagram(&mut self, id: QpId, fault: &Fault) {
        let qp = &self.qps[id];
        explain!(Warn, fault.code(), "{qp} dropped a datagram: {fault}");
        if qp.options.srq.is_some() {
            self.complete_current_receive(id, false, |completion| completion.status = Status::RemoteInvalidRequest);
        }
        self.count(Counter::DroppedReceiveTooSmall);
    }

    /// Checks all `length` bytes of a one-sided request, and opens a part of them, given by its offset
    /// and length. An empty request needs no key.
    #[inline]
    fn open(&self, id: QpId, at: Remote, length: u32, part: (u32, u32), needed: Access) -> Result<Piece<'_>, Fault> {
        let qp = &self.qps[id];
        if !qp.attributes.access.contains(needed) {
            return Err(Fault::NotPermitted { missing: needed });
        }
        if needed != Access::REMOTE_WRITE && qp.attributes.responder_depth == 0 {
            return Err(Fault::NoResponderDepth);
        }
        if length == 0 {
            return Ok(Piece::empty());
        }
        let whole = Sge { address: at.address, length, key: at.key };
        self.memory.remote(qp.pd, id, &whole, part, needed).map_err(Fault::RemoteKey)
    }

    /// Has `write` fill up to `most` bytes from `offset` on, in the target of a WRITE of `length` bytes.
    /// Ask again for each part that arrives: keys can be revoked, and pages can move.
    #[inline]
    pub fn write_part<T>(
        &self,
        id: QpId,
        to: Remote,
        length: u32,
        offset: u32,
        most: u32,
        write: impl FnOnce(Sink<'_>) -> T,
    ) -> Result<T, Fault> {
        self.open(id, to, length, (offset, most), Access::REMOTE_WRITE)?.write(write).map_err(Fault::RemoteKey)
    }

    /// The same in a READ's source. What `read` has copied is void if this fails.
    #[inline]
    pub fn read_part<'a, T>(
        &'a self,
        id: QpId,
        from: Remote,
        length: u32,
        offset: u32,
        most: u32,
        read: impl FnOnce(Piece<'a>) -> T,
    ) -> Result<T, Fault> {
        self.open(id, from, length, (offset, most), Access::REMOTE_READ)?.read(read).map_err(Fault::RemoteKey)
    }

    fn update_word(&self, id: QpId, at: Remote, needed: Access, operation: WordOperation) -> Result<u64, Fault> {
        let misaligned = Fault::Misaligned { address: at.address };
        if !at.address.is_multiple_of(8) {
            return Err(misaligned);
        }
        let found = self.open(id, at, 8, (0, 8), needed)?.write(|word| word.update_word(operation));
        found.map_err(Fault::RemoteKey)?.ok_or(misaligned)
    }

    /// Performs an atomic, and returns the value that it found.
    pub fn perform_atomic(&self, id: QpId, at: Remote, atomic: Atomic) -> Result<u64, Fault> {
        let operation = match atomic {
            Atomic::FetchAdd { add } => WordOperation::Add(add),
            Atomic::CompareSwap { compare, swap } => WordOperation::CompareSwap { compare, swap },
        };
        self.update_word(id, at, Access::REMOTE_ATOMIC, operation)
    }

    /// Performs an ATOMIC WRITE. It needs a WRITE's rights, and an atomic's alignment and resources.
    pub fn perform_atomic_write(&self, id: QpId, to: Remote, value: [u8; 8]) -> Result<(), Fault> {
        if self.qps[id].attributes.responder_depth == 0 {
            return Err(Fault::NoResponderDepth);
        }
        self.update_word(id, to, Access::REMOTE_WRITE, WordOperation::Swap(u64::from_ne_bytes(value))).map(drop)
    }

    /// An arriving request met `fault`; an RC transport sends back [`Fault::rejection`].
    ///
    /// A fault of the posted receive is reported in its completion, and fails the queue pair.
    /// Any other fails an RC queue pair with an event, and is only a drop on the other services.
    /// A bad key in a message that has claimed a receive is also reported in that receive.
    #[cold]
    pub fn fail_request(&mut self, id: QpId, fault: Fault) {
        let qp = &self.qps[id];
        if fault.lies_with_receive() {
            let status = fault.status();
            self.blame(id, Victim::Receive, fault);
            self.complete_current_receive(id, false, |completion| completion.status = status);
        } else if qp.service() == Service::Rc {
            let (event, name) = match fault.rejection() {
                Rejection::Access => (EventKind::QpAccessError, "IBV_EVENT_QP_ACCESS_ERR"),
                _ => (EventKind::QpRequestError, "IBV_EVENT_QP_REQ_ERR"),
            };
            let (status, ends_receive) =
                (fault.status(), qp.receiving.is_some() && matches!(fault, Fault::RemoteKey(_)));
            self.blame(id, if ends_receive { Victim::Receive } else { Victim::Event(name) }, fault);
            if ends_receive {
                self.complete_current_receive(id, false, |completion| completion.status = status);
            }
            self.raise(id, event);
        } else {
            explain!(Warn, fault.code(), "{} queue pair {} dropped a message: {fault}", qp.service(), qp.number);
            return self.count(Counter::DroppedInvalidRequest);
        }
        self.move_to(id, QpState::Error);
    }
}
