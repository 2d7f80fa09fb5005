//! The requests that a device has, and the memory that they hold.
//!
//! Each completion queue has a ledger, with a lane for each work queue that completes there. A
//! request enters when the provider takes it, and leaves only with its own completion or once its
//! queue pair is destroyed. That is what makes posting safe.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::completion::{Detail, failure};
use crate::endpoint::Header;
use crate::error::fail;
use crate::memory::ReadSink;
use crate::provider::{Action, Finished, Posted, Qp};
use crate::{
    Buffer, Capability, Completion, Destination, Device, DeviceInfo, Endpoint, ErrorKind, Local, Operation, Request,
    Result, Service,
};

/// A work request id is a lane's index, and above that the request's number in the lane.
const LANE_BITS: u32 = 24;
const NUMBER_MASK: u64 = u64::MAX >> LANE_BITS;
/// As many as share one page.
const SCRATCH_BUFFERS_AT_ONCE: usize = 64;

/// A send queue or a receive queue.
pub(crate) struct WorkQueue {
    pub qp: Arc<dyn Qp>,
    pub endpoint: Endpoint,
    pub receives: bool,
    pub depth: usize,
}

struct Entry {
    id: u64,
    operation: Operation,
    local: Local,
    scratch: Option<Box<Buffer>>,
    sink: Option<Box<ReadSink>>,
    frames: u32,
    /// An adapter may use the address handle until the completion.
    _destination: Option<Destination>,
}

/// On cache lines of its own, since every request writes to it.
#[derive(Default)]
#[repr(align(128))]
struct Lane {
    queue: Option<WorkQueue>,
    /// Two threads that poll may settle requests out of order, which leaves gaps.
    entries: VecDeque<Option<Entry>>,
    /// The number of the first entry. It runs on when the lane is used again, so that a completion
    /// polled just before its queue pair was dropped matches nothing.
    first: u64,
    outstanding: usize,
    /// What they take of a queue that holds frames.
    frames: usize,
}

pub(crate) struct Ledger {
    device: Device,
    lanes: Vec<Lane>,
    free_lanes: Vec<usize>,
    /// How many more requests the completion queue is sure to have room for.
    room: usize,
    #[expect(clippy::vec_box, reason = "boxed, they keep every request small")]
    scratch: Vec<Box<Buffer>>,
}

impl Ledger {
    pub fn new(device: &Device, capacity: usize) -> Self {
        Self { device: device.clone(), lanes: Vec::new(), free_lanes: Vec::new(), room: capacity, scratch: Vec::new() }
    }

    pub fn open_lane(&mut self, queue: WorkQueue) -> usize {
        let index = self.free_lanes.pop().unwrap_or(self.lanes.len());
        self.lanes.resize_with(self.lanes.len().max(index + 1), Lane::default);
        self.lanes[index].entries.reserve_exact(queue.depth);
        self.lanes[index].queue = Some(queue);
        index
    }

    /// Drops the lane's requests if its queue pair was `destroyed`, and leaks them if not.
    pub fn close_lane(&mut self, index: usize, destroyed: bool) {
        let first = self.lanes[index].first.wrapping_add(self.lanes[index].entries.len() as u64);
        let lane = mem::replace(&mut self.lanes[index], Lane { first, ..Lane::default() });
        if destroyed {
            self.room += lane.outstanding;
            self.free_lanes.push(index);
        } else {
            mem::forget(lane);
        }
    }

    /// Posts requests that belong in this lane, and leaves those that were taken without memory.
    #[inline]
    pub fn post(&mut self, index: usize, requests: &mut [Request]) -> Posted {
        let (mut admitted, mut frames, mut verdict) = (0, self.lanes[index].frames, Ok(()));
        while admitted < requests.len() && verdict.is_ok() {
            verdict = self.admit(index, admitted, &mut frames, &mut requests[admitted]);
            admitted += usize::from(verdict.is_ok());
        }
        let Lane { queue: Some(queue), entries, first, outstanding, frames } = &mut self.lanes[index] else {
            unreachable!("a lane is open while its queue pair lives");
        };
        let (next, max_message) = (first.wrapping_add(entries.len() as u64), self.device.info().max_message);
        let mut list = requests[..admitted]
            .iter()
            .zip(0..)
            .map(|(request, place)| request.work(next.wrapping_add(place) << LANE_BITS | index as u64, max_message));
        // SAFETY: the requests own their memory, and those taken move it to `entries` below. It
        // leaves there only in `settle`, for their completion, and in `close_lane`.
        let (posted, mut result) = unsafe { queue.qp.post(queue.receives, &mut list) };
        entries.extend(requests[..posted].iter_mut().map(|request| {
            let own_frames = frames_of(request, self.device.info());
            *frames += own_frames as usize;
            Some(Entry {
                frames: own_frames,
                id: request.id,
                operation: request.operation(),
                local: mem::replace(&mut request.local, Local::empty()),
                scratch: request.scratch.take(),
                sink: request.sink.take(),
                _destination: request.destination.take(),
            })
        }));
        *outstanding += posted;
        self.room -= posted;
        for request in &mut requests[posted..admitted] {
            self.scratch.extend(request.scratch.take());
            result = request.sink.take().map_or(Ok(()), |sink| request.local.close_sink(*sink)).and(result);
        }
        (posted, if admitted == 0 { verdict } else { result.and(verdict) })
    }

    /// Readies a request that is to follow `ahead` others of its batch, and adds it to the lane's `frames`.
    #[inline]
    fn admit(&mut self, index: usize, ahead: usize, frames: &mut usize, request: &mut Request) -> Result<()> {
        let lane = &self.lanes[index];
        let queue = lane.queue.as_ref().expect("a lane is open while its queue pair lives");
        request.check(&self.device, queue.endpoint.service)?;
        check_capabilities(request, &self.device)?;
        *frames += frames_of(request, self.device.info()) as usize;
        if *frames > self.device.info().max_queue_depth {
            let room = self.device.info().max_queue_depth;
            fail!(QueueFull, "the queue would have {frames} frames, and holds {room}; take completions first");
        }
        if lane.outstanding + ahead >= queue.depth {
            let (name, depth) = (if queue.receives { "receive" } else { "send" }, queue.depth);
            fail!(QueueFull, "the {name} queue has {depth} requests; take completions first, or raise {name}_depth");
        }
        if ahead >= self.room {
            fail!(QueueFull, "the completion queue has no room for another request; take completions, or enlarge it");
        }
        if request.is_atomic() || queue.receives && queue.endpoint.service == Service::Ud {
            if self.scratch.is_empty() {
                let more = self.device.buffers(SCRATCH_BUFFERS_AT_ONCE, size_of::<Header>())?;
                self.scratch.extend(more.into_iter().map(Box::new));
            }
            request.scratch = self.scratch.pop();
        }
        if self.device.info().reads_need_open_memory
            && matches!(request.action, Action::Read(_))
            && let Some((buffer, part)) = request.local.place().filter(|place| !place.1.is_empty())
        {
            // SAFETY: the request holds the memory. It gives that back only in `post` and `settle`,
            // which both close the sink first.
            request.sink = Some(unsafe { ReadSink::open(buffer, part) }?);
        }
        Ok(())
    }

    /// Joins what the provider reports with its request, unless the queue pair has been dropped.
    #[inline]
    pub fn settle(&mut self, finished: &Finished) -> Option<Completion> {
        let lane = self.lanes.get_mut((finished.id % (1 << LANE_BITS)) as usize)?;
        let queue = lane.queue.as_ref()?;
        let place = (finished.id >> LANE_BITS).wrapping_sub(lane.first) & NUMBER_MASK;
        let Entry { id, mut operation, mut local, scratch, sink, frames, .. } =
            lane.entries.get_mut(place.try_into().ok()?)?.take()?;
        while lane.entries.pop_front_if(|entry| entry.is_none()).is_some() {
            lane.first = lane.first.wrapping_add(1);
        }
        lane.outstanding -= 1;
        lane.frames -= frames as usize;
        self.room += 1;

        let closed = sink.map_or(Ok(()), |sink| local.close_sink(*sink));
        let mut byte_count = local.len() as u32;
        let mut buffer = local.into_buffer();
        let detail = if let Err(error) = closed {
            Detail::Failed(error)
        } else if let Some(kind) = finished.failure {
            byte_count = 0;
            let kind = if kind == ErrorKind::TooLong && !queue.receives { ErrorKind::Other } else { kind };
            Detail::Failed(failure(kind, queue.qp.cause()))
        } else if queue.receives {
            let header = scratch.as_ref().and_then(|scratch| scratch.first_chunk());
            byte_count = finished.length.saturating_sub(header.map_or(0, |header: &Header| header.len() as u32));
            if finished.written {
                operation = Operation::ReceiveWrite;
            } else if let Some(buffer) = &mut buffer {
                let _ = buffer.set_len(byte_count as usize);
            }
            let sender = header.map(|header| queue.endpoint.sender_of(finished, header));
            Detail::Received { immediate: finished.immediate, sender }
        } else if let Some(word) = scratch.as_ref().and_then(|scratch| scratch.first_chunk()) {
            byte_count = 8;
            Detail::Fetched(u64::from_ne_bytes(*word))
        } else {
            Detail::Plain
        };
        self.scratch.extend(scratch);
        Some(Completion { id, qp: queue.endpoint.qp, operation, byte_count, buffer, detail })
    }
}

#[inline]
fn check_capabilities(request: &Request, device: &Device) -> Result<()> {
    match request.action {
        Action::Receive => return Ok(()),
        Action::Send => {}
        Action::Write(_) => device.require(Capability::Write)?,
        Action::Read(_) => device.require(Capability::Read)?,
        Action::FetchAdd { .. } | Action::CompareSwap { .. } => device.require(Capability::Atomics)?,
    }
    if !device.supports(Capability::Immediate) && request.work(0, 0).immediate.is_some() {
        device.require(Capability::Immediate)?;
    }
    Ok(())
}

/// 0 on a device without frames.
#[inline]
fn frames_of(request: &Request, device: &DeviceInfo) -> u32 {
    device.frame.map_or(0, |frame| request.work(0, device.max_message).data.length.div_ceil(frame as u32).max(1))
}

#[cfg(all(test, target_os = "linux"))]
mod tests;
