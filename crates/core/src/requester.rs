//! The requester's rules: when a request may start, which memory it reaches, and how it ends.
//!
//! Requests are named by their number in the [`crate::SendQueue`].

use nicless_host::memory::bytes::{Sink, Source};

use crate::completion::Status;
use crate::explain::Victim;
use crate::fault::Fault;
use crate::limits;
use crate::memory::{Access, Piece};
use crate::qp::{Qp, QpId, QpState, Service};
use crate::send_queue::Stored;
use crate::transport::Notice;
use crate::verbs::Verbs;
use crate::work::{Operation, SendFlags, total_length};

impl Verbs {
    /// Starts the next request, and returns its number for the transport to send.
    ///
    /// `None` means that none may start now: the queue is empty, or is held by its state, a fence
    /// or the read depth. Ask again after [`Self::finish_send`]. Binds, invalidations and requests
    /// that fail their local checks never reach the transport: they end here, in their turn.
    #[inline]
    pub fn start_send(&mut self, id: QpId) -> Option<u64> {
        loop {
            let qp = &self.qps[id];
            let number = qp.sends.started();
            if number == qp.sends.tail() || qp.state() != QpState::Rts {
                return None;
            }
            let wqe = qp.sends.wqe(number);
            let fenced = wqe.flags.contains(SendFlags::FENCE);
            let too_deep = wqe.operation.fetches() && qp.sends.fetching >= qp.attributes.requester_depth;
            if qp.sends.fetching > 0 && (fenced || too_deep) {
                return None;
            }
            let fault = if wqe.operation.is_local() { None } else { self.check_send(qp, number).err() };
            if fault.is_none() && !wqe.operation.is_local() {
                self.qps[id].sends.mark_started();
                return Some(number);
            }
            if number != qp.sends.head() {
                return None;
            }
            match fault {
                Some(fault) => self.fail_send(id, number, fault),
                None => self.perform_locally(id, number),
            }
        }
    }

    #[inline]
    fn check_send(&self, qp: &Qp, number: u64) -> Result<(), Fault> {
        let wqe = qp.sends.wqe(number);
        let list = match qp.sends.payload(number) {
            Stored::Registered(list) => list,
            Stored::Inline(_) => &[],
        };
        let limit = if qp.service() == Service::Ud { self.profile.active_mtu.bytes() } else { limits::MAX_MESSAGE };
        if wqe.length > limit {
            return Err(Fault::MessageTooLong { length: total_length(list).max(wqe.length.into()), limit });
        }
        let mut needed = Access::empty();
        if wqe.operation.fetches() {
            if matches!(wqe.operation, Operation::Atomic { .. }) && wqe.length != 8 {
                return Err(Fault::AtomicLength { length: wqe.length.into() });
            }
            if qp.attributes.requester_depth == 0 {
                return Err(Fault::NoRequesterDepth);
            }
            needed = Access::LOCAL_WRITE;
        }
        self.memory.visit(qp.pd, list, (0, wqe.length), needed, |_| Ok(())).map_err(Fault::LocalKey)
    }

    #[cold]
    fn perform_locally(&mut self, id: QpId, number: u64) {
        let qp = &self.qps[id];
        let revoked = match qp.sends.wqe(number).operation {
            Operation::Bind(binding) => self.memory.bind(qp.pd, id, &binding),
            Operation::Invalidate { key } => {
                self.memory.invalidate(qp.pd, key, id).map(|()| key).map_err(Fault::Invalidate)
            }
            _ => unreachable!("no other request is local"),
        };
        match revoked {
            Ok(key) => {
                self.notices.push(Notice::Revoked { key });
                self.complete_oldest_send(id, Status::Success);
            }
            Err(fault) => self.fail_send(id, number, fault),
        }
    }

    /// Visits, in order, the bytes at `offset..offset + length` of a SEND's or WRITE's payload.
    /// Keys are checked anew each time, since a region may have been deregistered.
    #[inline]
    pub fn gather<'a>(
        &'a self,
        id: QpId,
        number: u64,
        offset: u32,
        length: u32,
        mut visit: impl FnMut(Source<'a>),
    ) -> Result<(), Fault> {
        let qp = &self.qps[id];
        match qp.sends.payload(number) {
            Stored::Inline(bytes) => {
                visit(bytes[offset as usize..][..length as usize].into());
                Ok(())
            }
            Stored::Registered(list) => self
                .memory
                .visit(qp.pd, list, (offset, length), Access::empty(), |piece| {
                    piece.read(|piece| visit(piece.source()))
                })
                .map_err(Fault::LocalKey),
        }
    }

    /// The registered, contiguous memory that holds up to `most` bytes of a payload from `offset` on.
    pub fn contiguous_payload<'a>(&'a self, id: QpId, number: u64, offset: u32, most: u32) -> Option<Piece<'a>> {
        let qp = &self.qps[id];
        let Stored::Registered(list) = qp.sends.payload(number) else { return None };
        let mut first = None;
        let keep_first =
            |piece: Piece<'a>| if first.is_some() { Ok(()) } else { piece.read(|piece| first = Some(piece)) };
        self.memory.visit(qp.pd, list, (offset, most), Access::empty(), keep_first).ok()?;
        first
    }

    /// Visits, in order, where `offset..offset + length` of a READ's or atomic's result belongs.
    #[inline]
    pub fn scatter_result(
        &self,
        id: QpId,
        number: u64,
        offset: u32,
        length: u32,
        mut visit: impl FnMut(Sink<'_>),
    ) -> Result<(), Fault> {
        let qp = &self.qps[id];
        let wqe = qp.sends.wqe(number);
        match qp.sends.payload(number) {
            Stored::Registered(list)
                if wqe.operation.fetches() && u64::from(offset) + u64::from(length) <= wqe.length.into() =>
            {
                self.memory
                    .visit(qp.pd, list, (offset, length), Access::LOCAL_WRITE, |piece| piece.write(&mut visit))
                    .map_err(Fault::LocalKey)
            }
            _ => Err(Fault::BadResponse(format!("{length} bytes at offset {offset} were not asked for"))),
        }
    }

    /// Copies `data` to `offset` in a READ's or atomic's local buffer.
    #[inline]
    pub fn place_result(&self, id: QpId, number: u64, offset: u32, mut data: Source<'_>) -> Result<(), Fault> {
        self.scatter_result(id, number, offset, data.len() as u32, |sink| {
            sink.copy_in_order_from(data);
            data = data.split_at(sink.len()).1;
        })
    }

    /// A started request has succeeded. It completes once all before it have.
    #[inline]
    pub fn finish_send(&mut self, id: QpId, number: u64) {
        let sends = &mut self.qps[id].sends;
        if !(sends.head()..sends.started()).contains(&number) {
            return;
        }
        if number != sends.head() {
            return sends.mark_finished(number);
        }
        loop {
            self.complete_oldest_send(id, Status::Success);
            let sends = &self.qps[id].sends;
            if sends.head() == sends.started() {
                return self.report_if_drained(id);
            }
            if !sends.wqe(sends.head()).finished {
                return;
            }
        }
    }

    /// A request has failed. Every other request in the send queue is flushed; an RC queue pair
    /// goes to ERR, the others to SQE.
    #[cold]
    pub fn fail_send(&mut self, id: QpId, number: u64, fault: Fault) {
        let qp = &self.qps[id];
        if !(qp.sends.head()..qp.sends.tail()).contains(&number) {
            return;
        }
        let (status, reliable) = (fault.status(), qp.service() == Service::Rc);
        let earlier = number - qp.sends.head();
        self.blame(id, Victim::Send(number), fault);
        (0..earlier).for_each(|_| self.complete_oldest_send(id, Status::Flushed));
        self.complete_oldest_send(id, status);
        self.move_to(id, if reliable { QpState::Error } else { QpState::Sqe });
    }
}
