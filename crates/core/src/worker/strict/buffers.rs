//! Send buffers that change before their completion is polled.
//!
//! A card may read a buffer at any time until then, and again for a retransmission. But a program
//! that has heard from its peer may know that the message has arrived, so watching ends there.

use std::collections::{BTreeMap, VecDeque};

use nicless_host::finding;
use nicless_host::memory::bytes::Sink;
use nicless_host::report::code::Code;

use super::Checker;
use crate::access::Access;
use crate::cq::Frees;
use crate::ids::{CqId, QpId};
use crate::qp::Qp;
use crate::send_queue::{Stored, Wqe};
use crate::work::Sge;
use crate::worker::verbs::Verbs;

const MOST_LANDINGS: usize = 1 << 16;

struct Watch {
    number: u64,
    wqe: Wqe,
    list: Vec<Sge>,
    digest: u32,
    /// The queue pair's counts of all requests served, and of the one-sided ones, at posting.
    heard: (u64, u64),
}

struct Queue {
    id: QpId,
    watches: VecDeque<Watch>,
    /// The requests before this one have been seen.
    next: u64,
    /// The latest READ or atomic, which may be filling the buffer of a later request.
    last_fetch: Option<u64>,
}

#[derive(Default)]
pub(super) struct Buffers {
    /// By the queue pair's index.
    queues: BTreeMap<u32, Queue>,
    /// Those that may have watches.
    busy: Vec<u32>,
    /// Where receives were posted, as start and end.
    landings: BTreeMap<u64, u64>,
}

fn heard(qp: &Qp) -> (u64, u64) {
    (qp.traffic.received_messages, qp.served_one_sided)
}

/// `None` if the memory cannot be read, which is another check's business.
fn digest(verbs: &Verbs, qp: &Qp, list: &[Sge], length: u32) -> Option<u32> {
    let (mut crc, mut chunk) = (crc32fast::Hasher::new(), [0; 512]);
    let visited = verbs.memory.visit(qp.pd, list, (0, length), Access::empty(), |piece| {
        piece.read(|piece| {
            let mut rest = piece.source();
            while !rest.is_empty() && Sink::from(&mut chunk[..]).try_copy_from(rest) {
                crc.update(&chunk[..rest.len().min(chunk.len())]);
                rest = rest.split_at(chunk.len()).1;
            }
        })
    });
    visited.ok().map(|()| crc.finalize())
}

impl Queue {
    /// Ends the watches of the requests before `end`.
    fn verify_before(&mut self, verbs: &Verbs, landings: &BTreeMap<u64, u64>, end: u64) {
        let qp = verbs.qp(self.id);
        while let Some(watch) = self.watches.pop_front_if(|watch| watch.number < end) {
            let is_landing = |sge: &Sge| {
                let before_end = landings.range(..sge.address.saturating_add(sge.length.into())).next_back();
                before_end.is_some_and(|(_, &end)| end > sge.address)
            };
            let (all, one_sided) = heard(qp);
            let excused = one_sided != watch.heard.1 || all != watch.heard.0 && watch.list.iter().any(is_landing);
            if !excused && digest(verbs, qp, &watch.list, watch.wqe.length).is_some_and(|now| now != watch.digest) {
                finding!(
                    Error,
                    Code::BufferChanged,
                    "{qp}: the send buffer at {:#x} of {} was changed in flight, before its completion was polled. A \
                     card may send either content; wait for the completion, or use IBV_SEND_INLINE",
                    watch.list[0].address,
                    watch.wqe
                );
            }
        }
    }
}

impl Buffers {
    /// A request whose completion is yet to be polled, and which has such a buffer.
    pub(super) fn signalled_from(&self, id: QpId, wanted: impl Fn(&Sge) -> bool) -> Option<&Wqe> {
        let watches = &self.queues.get(&id.index())?.watches;
        watches.iter().find(|watch| watch.wqe.is_signalled() && watch.list.iter().any(&wanted)).map(|watch| &watch.wqe)
    }
}

impl Checker {
    /// New requests are in the send queue, and the transport has yet to see them.
    pub(crate) fn sends_posted(&mut self, verbs: &Verbs, id: QpId) {
        let (qp, Buffers { queues, busy, landings }) = (verbs.qp(id), &mut self.buffers);
        let queue =
            queues.entry(id.index()).or_insert(Queue { id, watches: VecDeque::new(), next: 0, last_fetch: None });
        let was_idle = queue.watches.is_empty();
        for number in queue.next.max(qp.sends.head())..qp.sends.tail() {
            let wqe = *qp.sends.wqe(number);
            if wqe.operation.fetches() {
                queue.verify_before(verbs, landings, number);
                queue.last_fetch = Some(number);
            } else if let Stored::Registered(list @ [_, ..]) = qp.sends.payload(number)
                && queue.last_fetch.is_none_or(|fetch| fetch < qp.sends.head())
                && let Some(digest) = digest(verbs, qp, list, wqe.length)
            {
                queue.watches.push_back(Watch { number, wqe, list: list.to_vec(), digest, heard: heard(qp) });
            }
        }
        queue.next = qp.sends.tail();
        if was_idle && !queue.watches.is_empty() && !busy.contains(&id.index()) {
            busy.push(id.index());
        }
        super::queues::check_signalling(qp);
    }

    pub(crate) fn receive_posted(&mut self, list: &[Sge]) {
        let landings = &mut self.buffers.landings;
        if landings.len() > MOST_LANDINGS {
            landings.clear();
        }
        landings.extend(list.iter().map(|sge| (sge.address, sge.address.saturating_add(sge.length.into()))));
    }

    /// The first `most` completions of `cq` are about to be handed over.
    pub(crate) fn polling(&mut self, verbs: &Verbs, cq: CqId, most: usize) {
        let Buffers { queues, busy, landings } = &mut self.buffers;
        let mut freed = BTreeMap::new();
        for entry in verbs.cqs.get(cq).into_iter().flat_map(|cq| cq.entries.iter().take(most)) {
            if let (Frees::Sends(count), Some(queue)) = (entry.frees, queues.get_mut(&entry.qp.index())) {
                let end = freed.entry(entry.qp.index()).or_insert(verbs.qp(entry.qp).sends.oldest_held());
                *end += u64::from(count);
                queue.verify_before(verbs, landings, *end);
            } else if matches!(entry.frees, Frees::Receive) {
                busy.retain(|index| {
                    queues.get_mut(index).is_some_and(|queue| {
                        queue.verify_before(verbs, landings, verbs.qp(queue.id).sends.started());
                        !queue.watches.is_empty()
                    })
                });
            }
        }
    }

    /// Its requests are forgotten, and their buffers are the program's again.
    pub(crate) fn qp_reset(&mut self, id: QpId) {
        self.buffers.queues.remove(&id.index());
    }
}
