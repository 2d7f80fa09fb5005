//! The responder's single steps, for the transports that do not use the `serve_*` methods yet.

use nicless_host::memory::bytes::{Sink, Source, WordOperation};

use crate::address::Grh;
use crate::completion::Origin;
use crate::fault::Fault;
use crate::memory::Access;
use crate::qp::QpId;
use crate::responder::{Data, Declined, MessageEnd, ReceivedDatagram};
use crate::send_queue::Wqe;
use crate::verbs::Verbs;
use crate::work::{Atomic, Remote, Tag};

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub written: bool,
    pub length: u32,
    pub tag: Tag,
    pub solicited: bool,
    pub origin: Origin,
}

impl Arrival {
    fn end(self) -> MessageEnd {
        MessageEnd { length: self.length, tag: self.tag, solicited: self.solicited, origin: self.origin }
    }
}

fn fault_of(declined: Declined) -> Fault {
    if let Declined::Failed(fault) = declined { *fault } else { Fault::NoReceive }
}

impl Verbs {
    pub fn start_short_sends(
        &mut self,
        id: QpId,
        longest: u32,
        most: usize,
        mut take: impl FnMut(u64, &Wqe, Source<'_>) -> bool,
    ) -> u32 {
        let mut count = 0;
        while (count as usize) < most
            && let Some(next) = self.next_send(&self.qps[id])
            && let Some(payload) = next.payload.filter(|_| next.wqe.length <= longest)
            && take(next.number, next.wqe, payload)
        {
            next.start();
            count += 1;
        }
        count
    }

    pub fn receive_short_send(&mut self, id: QpId, data: Source<'_>, arrival: Arrival) -> bool {
        self.qps[id].state().receives() && self.serve_send(id, 0, Data::Bytes(data), Some(arrival.end())).is_ok()
    }

    pub fn place_short_write(&mut self, id: QpId, to: Remote, data: Source<'_>) -> bool {
        let end = MessageEnd { length: data.len() as u32, ..MessageEnd::default() };
        self.qps[id].state().receives()
            && self.serve_write(id, (to, end.length), 0, Data::Bytes(data), Some(end)).is_ok()
    }

    pub fn note_request(&mut self, id: QpId) {
        self.qps[id].admit();
    }

    pub fn claim_receive(&mut self, id: QpId) -> bool {
        self.qps[id].claim_receive(&mut self.srqs).is_some()
    }

    pub fn claim_receive_for_write(&mut self, id: QpId, to: Remote, length: u32) -> Result<bool, Fault> {
        let checked = self.write_part(id, to, length, 0, 0, |_| ());
        let is_claimed = matches!(checked, Ok(()) | Err(Fault::RemoteKey(_))) && self.claim_receive(id);
        checked.map(|()| is_claimed)
    }

    pub fn scatter_receive(
        &self,
        id: QpId,
        offset: u32,
        length: u32,
        mut visit: impl FnMut(Sink<'_>),
    ) -> Result<(), Fault> {
        let fill = &mut |place: Sink<'_>| {
            visit(place);
            true
        };
        self.qps[id].fill_receive(&self.memory, offset, length, fill).map_err(fault_of)
    }

    pub fn place_receive(&mut self, id: QpId, offset: u32, data: Source<'_>) -> Result<(), Fault> {
        self.serve_send(id, offset, Data::Bytes(data), None).map_err(fault_of)
    }

    pub fn finish_receive(&mut self, id: QpId, arrival: Arrival) -> Result<(), Fault> {
        match arrival.written {
            true => self.serve_immediate(id, arrival.end()),
            false => self.serve_send(id, 0, Data::Bytes((&[][..]).into()), Some(arrival.end())),
        }
        .map_err(fault_of)
    }

    pub fn admits_qkey(&mut self, id: QpId, qkey: u32) -> bool {
        let admitted = qkey == self.qps[id].attributes.qkey;
        if !admitted {
            self.drop_for_qkey(id, qkey);
        }
        admitted
    }

    pub fn receive_datagram(&mut self, id: QpId, grh: Option<&Grh>, payload: Source<'_>, arrival: Arrival) {
        let (Arrival { tag, solicited, origin, .. }, qkey) = (arrival, self.qps[id].attributes.qkey);
        self.serve_datagram(id, &ReceivedDatagram { qkey, grh, payload, tag, solicited, origin });
    }

    pub fn write_part<T>(
        &self,
        id: QpId,
        to: Remote,
        length: u32,
        offset: u32,
        most: u32,
        write: impl FnOnce(Sink<'_>) -> T,
    ) -> Result<T, Fault> {
        let piece =
            self.qps[id].open(id, &self.memory, to.with_length(length), (offset, most), Access::REMOTE_WRITE)?;
        piece.write(write).map_err(Fault::RemoteKey)
    }

    pub fn perform_atomic(&self, id: QpId, at: Remote, atomic: Atomic) -> Result<u64, Fault> {
        let operation = match atomic {
            Atomic::FetchAdd { add } => WordOperation::Add(add),
            Atomic::CompareSwap { compare, swap } => WordOperation::CompareSwap { compare, swap },
        };
        self.update_word(id, at, Access::REMOTE_ATOMIC, operation)
    }

    pub fn perform_atomic_write(&self, id: QpId, to: Remote, value: [u8; 8]) -> Result<(), Fault> {
        if self.qps[id].attributes.responder_depth == 0 {
            return Err(Fault::NoResponderDepth);
        }
        self.update_word(id, to, Access::REMOTE_WRITE, WordOperation::Swap(u64::from_ne_bytes(value))).map(drop)
    }
}
