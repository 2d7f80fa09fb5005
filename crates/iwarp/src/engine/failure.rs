//! How a stream fails: the Terminate for each of the core's faults, and the reverse.

use nicless_core::{Counter, Declined, Fault, KeyFault, Rejection, Verbs};
use rustix::io::Errno;

use super::{End, HOST_TIMEOUT, Stream};
use crate::wire::{Cause, Header, Opcode, Terminate};

/// DDP checks a WRITE's key, and RDMAP all others (RFC 5040, 7).
fn cause_of(fault: &Fault, opcode: Opcode) -> Cause {
    let by_layer = |ddp, rdmap| if opcode == Opcode::Write { ddp } else { rdmap };
    match fault {
        Fault::RemoteKey(KeyFault::Unknown { .. }) => by_layer(Cause::TAGGED_STAG, Cause::STAG),
        Fault::RemoteKey(
            KeyFault::OutOfRange { .. }
            | KeyFault::Unpageable { .. }
            | KeyFault::Lost { .. }
            | KeyFault::Unmapped { .. },
        ) => by_layer(Cause::TAGGED_BOUNDS, Cause::BOUNDS),
        Fault::RemoteKey(KeyFault::OtherDomain { .. } | KeyFault::OtherQueuePair { .. }) => {
            by_layer(Cause::TAGGED_OTHER_STREAM, Cause::OTHER_STREAM)
        }
        Fault::RemoteKey(KeyFault::NotInvalidatable { .. }) => Cause::NOT_INVALIDATABLE,
        Fault::RemoteKey(KeyFault::MissingRight { .. }) | Fault::NotPermitted { .. } => Cause::RIGHTS,
        Fault::NoReceive | Fault::NoResponderDepth | Fault::TooManyReads { .. } => Cause::NO_BUFFER,
        Fault::ReceiveTooSmall { .. } => Cause::TOO_LONG,
        Fault::LocalKey(_) => Cause::DDP_LOCAL,
        _ => Cause::STREAM,
    }
}

fn blaming(cause: Cause, culprit: Option<&Header>) -> End {
    End(Some(Terminate { cause, culprit: culprit.copied(), read: None }))
}

impl Stream {
    /// The verbs refuse the peer's request.
    #[cold]
    pub(super) fn deny(&self, verbs: &mut Verbs, request: &Header, fault: Fault) -> End {
        let cause = cause_of(&fault, request.opcode);
        verbs.fail_request(self.qp, fault);
        blaming(cause, Some(request))
    }

    #[cold]
    pub(super) fn fail_placing(&self, verbs: &mut Verbs, header: &Header, declined: Declined) -> End {
        let fault = match declined {
            Declined::Failed(fault) => *fault,
            Declined::NoReceive => Fault::NoReceive,
            Declined::NotPulled => unreachable!("a direct read reports its own failure"),
        };
        match (header.opcode, self.oldest_fetch()) {
            (Opcode::ReadResponse | Opcode::AtomicResponse, Some(number)) => {
                verbs.fail_send(self.qp, number, fault);
                blaming(Cause::DDP_LOCAL, None)
            }
            _ => self.deny(verbs, header, fault),
        }
    }

    /// The peer has broken the protocol.
    #[cold]
    pub(super) fn violation(&self, verbs: &mut Verbs, cause: Cause, culprit: Option<&Header>) -> End {
        verbs.count(Counter::DroppedMalformed);
        verbs.fail_qp(self.qp, Fault::Connection(format!("what the peer sent is not valid iWARP: {cause}")));
        blaming(cause, culprit)
    }

    /// Only a READ or an atomic can still be blamed: the Terminate has acknowledged a SEND or WRITE.
    #[cold]
    pub(super) fn terminated(&self, verbs: &mut Verbs, payload: &[u8]) -> End {
        let Terminate { cause, culprit, read } = Terminate::parse(payload).unwrap_or(Cause::STREAM.into());
        let request = culprit.filter(|header| matches!(header.opcode, Opcode::ReadRequest | Opcode::AtomicRequest));
        // siw garbles the header's number, but not the request.
        let msn = read.map(|read| read.sink_stag.get()).or(request.map(|request| request.msn));
        let fetch = self.outstanding.iter().find(|fetch| Some(fetch.msn) == msn);
        if let Some(number) = fetch.and_then(|fetch| fetch.number) {
            let rejection = match cause {
                _ if cause.denies_access() => Rejection::Access,
                _ if cause.is_local() => Rejection::Operational,
                _ => Rejection::InvalidRequest,
            };
            verbs.fail_send(self.qp, number, Fault::Rejected { rejection, reason: cause.to_string() });
        }
        verbs.fail_qp(self.qp, Fault::Connection(format!("the peer sent Terminate: {cause}")));
        End(None)
    }

    /// All that the peer sent has been read. A socket gives its error only once, perhaps to a send.
    #[cold]
    pub fn lose(&self, verbs: &mut Verbs, error: Errno) -> End {
        let is_close = |error| matches!(error, Errno::CONNRESET | Errno::PIPE);
        let reason = match self.tx.refused.filter(|_| is_close(error)).unwrap_or(error) {
            error if is_close(error) => None,
            Errno::FAULT => Some("nicless's own memory is gone".into()),
            Errno::TIMEDOUT => Some(format!("the peer's host answered nothing for {} s", HOST_TIMEOUT.as_secs())),
            other => Some(other.to_string()),
        };
        match reason {
            Some(reason) => verbs.fail_qp(self.qp, Fault::Connection(reason)),
            None => verbs.close_qp(self.qp),
        }
        End(None)
    }
}
