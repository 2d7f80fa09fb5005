//! How a request ended.

use crate::{Buffer, Endpoint, Error, ErrorKind, Result};

/// What a request did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// [`Request::receive`](crate::Request::receive).
    Receive,
    /// A receive that a peer's WRITE with immediate data used up. Its own memory is unchanged.
    ReceiveWrite,
    /// [`Request::send`](crate::Request::send).
    Send,
    /// [`Request::write`](crate::Request::write).
    Write,
    /// [`Request::read`](crate::Request::read).
    Read,
    /// [`Request::fetch_add`](crate::Request::fetch_add).
    FetchAdd,
    /// [`Request::compare_swap`](crate::Request::compare_swap).
    CompareSwap,
}

/// The end of a request, good or bad: see [`check`](Self::check). It returns the request's buffer.
#[derive(Debug)]
#[must_use = "the request may have failed"]
pub struct Completion {
    pub(crate) id: u64,
    pub(crate) qp: u32,
    pub(crate) operation: Operation,
    pub(crate) byte_count: u32,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) detail: Detail,
}

#[derive(Debug)]
pub(crate) enum Detail {
    Plain,
    Failed(Error),
    Fetched(u64),
    Received { immediate: Option<u32>, sender: Option<Endpoint> },
}

impl Completion {
    /// Whether the request succeeded, and if not, why.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if let Detail::Failed(error) = &self.detail { Err(error.clone()) } else { Ok(()) }
    }

    /// What [`Request::id`](crate::Request::id) was given.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// The [`number`](crate::QueuePair::number) of the queue pair that it was posted to.
    pub fn qp_number(&self) -> u32 {
        self.qp
    }

    /// What the request did, or was to do.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// How many bytes it moved; 0 if it failed.
    pub fn byte_count(&self) -> usize {
        self.byte_count as usize
    }

    /// The immediate data that came with a received message.
    pub fn immediate(&self) -> Option<u32> {
        if let Detail::Received { immediate, .. } = self.detail { immediate } else { None }
    }

    /// Who sent a received datagram; [`Device::destination`](crate::Device::destination) takes it.
    /// A reply arrives if both queue pairs have the same Q_Key.
    pub fn sender(&self) -> Option<Endpoint> {
        if let Detail::Received { sender, .. } = self.detail { sender } else { None }
    }

    /// The value that a successful atomic found.
    pub fn fetched(&self) -> Option<u64> {
        if let Detail::Fetched(value) = self.detail { Some(value) } else { None }
    }

    /// The bytes that the request moved into or out of its buffer.
    /// Empty if it failed, or had no [`Buffer`].
    pub fn bytes(&self) -> &[u8] {
        let moved = if self.operation == Operation::ReceiveWrite { 0 } else { self.byte_count() };
        self.buffer.as_deref().and_then(|bytes| bytes.get(..moved)).unwrap_or_default()
    }

    /// The request's buffer, if it had one, also after a failure.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        self.buffer
    }
}

/// The error of a request that ended as `kind`, on a queue pair that failed for `cause`.
#[cold]
pub(crate) fn failure(kind: ErrorKind, cause: Option<String>) -> Error {
    let summary = match kind {
        ErrorKind::Flushed => "the queue pair has stopped",
        ErrorKind::TooLong => "the message does not fit its receive",
        ErrorKind::RemoteAccess => "the peer denied access to its memory",
        ErrorKind::Rejected => "the peer rejected the request",
        ErrorKind::Unreachable => "the peer does not answer",
        _ => "the request failed",
    };
    match cause {
        Some(cause) if kind == ErrorKind::Flushed => Error::new(kind, format_args!("{summary}: {cause}")),
        Some(cause) => Error::new(kind, cause),
        None => Error::new(kind, summary),
    }
}
