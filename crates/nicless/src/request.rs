//! What a queue pair is asked to do.

use std::ops::Range;

use crate::error::fail;
use crate::memory::ReadSink;
use crate::provider::{Action, Segment, Work};
use crate::{Buffer, Destination, Device, Operation, RemoteRegion, Result, Service, Span};

/// The memory at this end of a request: a [`Buffer`] or a [`Span`], which both convert to it.
#[derive(Debug)]
pub struct Local(Memory);

#[derive(Debug)]
enum Memory {
    None,
    Buffer(Buffer),
    Span(Span),
}

impl From<Buffer> for Local {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Memory::Buffer(buffer))
    }
}

impl From<Span> for Local {
    #[inline]
    fn from(span: Span) -> Self {
        Self(Memory::Span(span))
    }
}

impl Local {
    /// No bytes: for a message that is only its immediate data, and for its receive.
    pub fn empty() -> Self {
        Self(Memory::None)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match &self.0 {
            Memory::None => 0,
            Memory::Buffer(buffer) => buffer.length(),
            Memory::Span(span) => span.part.len(),
        }
    }

    #[inline]
    fn device(&self) -> Option<&Device> {
        match &self.0 {
            Memory::None => None,
            Memory::Buffer(buffer) => Some(buffer.device()),
            Memory::Span(span) => Some(span.memory().device()),
        }
    }

    #[inline]
    fn segment(&self, whole: bool, most: usize) -> Segment {
        match &self.0 {
            Memory::None => Segment::default(),
            Memory::Buffer(buffer) => buffer.segment(0..most.min(if whole { buffer.capacity() } else { self.len() })),
            Memory::Span(span) => span.memory().segment(span.part.start..span.part.start + most.min(span.part.len())),
        }
    }

    /// The buffer that holds its bytes, which is not to be dereferenced, and where they are in that.
    pub(crate) fn place(&self) -> Option<(&Buffer, Range<usize>)> {
        match &self.0 {
            Memory::None => None,
            Memory::Buffer(buffer) => Some((buffer, 0..buffer.length())),
            Memory::Span(span) => Some((span.memory().buffer(), span.part.clone())),
        }
    }

    /// Ends the peers' access through `sink`. If that fails, the memory is given up.
    #[cold]
    pub(crate) fn close_sink(&mut self, sink: ReadSink) -> Result<()> {
        let closed = sink.close().inspect_err(|_| std::mem::forget(std::mem::replace(self, Self::empty())));
        closed.map_err(|error| error.within("the memory of a READ stays open to peers, and is given up"))
    }

    #[inline]
    pub(crate) fn into_buffer(self) -> Option<Buffer> {
        if let Memory::Buffer(buffer) = self.0 { Some(buffer) } else { None }
    }
}

/// A work request, for [`QueuePair::post`](crate::QueuePair::post).
///
/// | Request | RC | UC | UD | The peer |
/// |---|---|---|---|---|
/// | [`send`](Self::send) | yes | yes | with [`to`](Self::to) | has posted a [`receive`](Self::receive) |
/// | [`write`](Self::write) | yes | yes | | has a region with [`Access::WRITE`](crate::Access::WRITE) |
/// | [`read`](Self::read) | yes | | | has a region with [`Access::READ`](crate::Access::READ) |
/// | atomics | yes | | | has a region with [`Access::ATOMIC`](crate::Access::ATOMIC) |
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request {
    pub(crate) id: u64,
    pub(crate) action: Action,
    pub(crate) local: Local,
    immediate: Option<u32>,
    fence: bool,
    /// A buffer offers its capacity, and not just its length.
    whole: bool,
    pub(crate) destination: Option<Destination>,
    /// Lent by the ledger, for an atomic's result or a datagram's header.
    pub(crate) scratch: Option<Box<Buffer>>,
    /// Opened by the ledger, which closes it again unless it takes the request.
    pub(crate) sink: Option<Box<ReadSink>>,
}

impl Request {
    #[inline]
    fn new(action: Action, local: Local) -> Self {
        Self {
            id: 0,
            action,
            local,
            immediate: None,
            fence: false,
            whole: false,
            destination: None,
            scratch: None,
            sink: None,
        }
    }

    /// Takes the next message. A buffer offers its whole capacity, and comes back with the
    /// message's length. A message that does not fit fails the queue pair.
    #[inline]
    pub fn receive(into: impl Into<Local>) -> Self {
        Self { whole: true, ..Self::new(Action::Receive, into.into()) }
    }

    /// As [`receive`](Self::receive), but the buffer offers only its present length. This is for a
    /// device on which a receive must span as many [frames](crate::DeviceInfo::frame) as its message.
    #[inline]
    pub fn receive_sized(into: Buffer) -> Self {
        Self::new(Action::Receive, into.into())
    }

    /// Sends `message` to the peer's next receive.
    #[inline]
    pub fn send(message: impl Into<Local>) -> Self {
        Self::new(Action::Send, message.into())
    }

    /// Copies all of `from` to the start of `to`.
    #[inline]
    pub fn write(from: impl Into<Local>, to: RemoteRegion) -> Self {
        Self::new(Action::Write(to), from.into())
    }

    /// Fills all of `into` from the start of `from`.
    #[inline]
    pub fn read(into: impl Into<Local>, from: RemoteRegion) -> Self {
        Self::new(Action::Read(from), into.into())
    }

    /// Adds to the aligned word at the start of `at`.
    /// [`Completion::fetched`](crate::Completion::fetched) gives the value before.
    pub fn fetch_add(at: RemoteRegion, add: u64) -> Self {
        Self::new(Action::FetchAdd { at, add }, Local::empty())
    }

    /// Sets the aligned word at the start of `at` to `swap`, if it equals `compare`.
    /// [`Completion::fetched`](crate::Completion::fetched) gives the value before.
    pub fn compare_swap(at: RemoteRegion, compare: u64, swap: u64) -> Self {
        Self::new(Action::CompareSwap { at, compare, swap }, Local::empty())
    }

    /// A number of your own, which comes back in the completion. The default is 0.
    #[inline]
    pub fn id(self, id: u64) -> Self {
        Self { id, ..self }
    }

    /// Adds a word to a SEND or WRITE, which appears in the completion of the peer's next receive.
    /// A WRITE then uses that receive up, and leaves its memory alone.
    #[inline]
    pub fn immediate(self, value: u32) -> Self {
        Self { immediate: Some(value), ..self }
    }

    /// Holds the request back until all earlier READs and atomics have completed.
    pub fn fence(self) -> Self {
        Self { fence: true, ..self }
    }

    /// Says where a datagram goes.
    pub fn to(self, destination: &Destination) -> Self {
        Self { destination: Some(destination.clone()), ..self }
    }

    /// The buffer that it was made with, if any.
    pub fn into_buffer(self) -> Option<Buffer> {
        self.local.into_buffer()
    }

    #[inline]
    pub(crate) fn operation(&self) -> Operation {
        match self.action {
            Action::Receive => Operation::Receive,
            Action::Send => Operation::Send,
            Action::Write(_) => Operation::Write,
            Action::Read(_) => Operation::Read,
            Action::FetchAdd { .. } => Operation::FetchAdd,
            Action::CompareSwap { .. } => Operation::CompareSwap,
        }
    }

    #[inline]
    pub(crate) fn is_atomic(&self) -> bool {
        matches!(self.action, Action::FetchAdd { .. } | Action::CompareSwap { .. })
    }

    /// Refuses what can be known to be wrong, so that it does not cost the connection.
    #[inline]
    pub(crate) fn check(&self, device: &Device, service: Service) -> Result<()> {
        let (operation, len) = (self.operation(), self.local.len());
        self.local.device().map_or(Ok(()), |owner| device.check_owns("memory", owner))?;
        if self.immediate.is_some() && !matches!(operation, Operation::Send | Operation::Write) {
            fail!(Invalid, "only a SEND or a WRITE can carry immediate data");
        }
        match (&self.destination, service == Service::Ud && operation == Operation::Send) {
            (Some(destination), true) => device.check_owns("destination", destination.device())?,
            (None, true) => fail!(Invalid, "a datagram needs a destination; add Request::to"),
            (Some(_), false) => fail!(Invalid, "only a SEND on a UD queue pair takes a destination"),
            (None, false) => {}
        }
        match (self.action, service) {
            (Action::Receive, _) => return Ok(()),
            (Action::Send, _) | (Action::Write(_), Service::Uc) | (_, Service::Rc) => {}
            _ => fail!(Invalid, "a {service} queue pair cannot carry a {operation:?}; RC can"),
        }
        let limit = if service == Service::Ud { device.info().max_datagram } else { device.info().max_message };
        match self.action {
            _ if len > limit => fail!(Limit, "the message has {len} bytes, but {service} carries at most {limit}"),
            Action::Write(remote) | Action::Read(remote) if len > remote.len() => {
                fail!(Invalid, "the local memory has {len} bytes, but the remote region only {}", remote.len())
            }
            Action::FetchAdd { at, .. } | Action::CompareSwap { at, .. }
                if at.len() < 8 || !at.address().is_multiple_of(8) =>
            {
                fail!(Invalid, "an atomic needs 8 aligned bytes, not {} at {:#x}", at.len(), at.address())
            }
            _ => Ok(()),
        }
    }

    /// The request as a provider takes it. It has passed [`Self::check`].
    #[inline]
    pub(crate) fn work(&self, id: u64, max_message: usize) -> Work<'_> {
        let (data, header) = match &self.scratch {
            Some(scratch) if self.is_atomic() => (scratch.segment(0..8), None),
            scratch => (
                self.local.segment(self.whole, max_message),
                scratch.as_ref().map(|header| header.segment(0..header.capacity())),
            ),
        };
        let data = self.sink.as_ref().map_or(data, |sink| Segment { key: sink.key, ..data });
        let destination = self.destination.as_ref().map(Destination::route);
        Work { id, action: &self.action, data, header, immediate: self.immediate, fence: self.fence, destination }
    }
}
