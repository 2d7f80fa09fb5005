//! Packets that no queue pair takes. The wire has no answer for them, so we say it here.

use nicless_core::{Code, Counter, QpState, Service, TimeoutCause};
use nicless_host::report::log;

use super::Context;
use crate::wire::{self, Body, Path};

#[derive(Clone, Copy)]
pub(crate) enum DropReason {
    UnknownQp,
    OtherService,
    NotReceiving(QpState),
    /// With the path that the queue pair listens to.
    OtherPath(Path),
}

impl DropReason {
    #[cold]
    pub(crate) fn discard<L>(self, cx: &mut Context<'_, L>, arrived: &Path, packet: &[u8]) {
        cx.verbs.count(match self {
            Self::UnknownQp => Counter::DroppedUnknownQp,
            Self::OtherService => Counter::DroppedWrongService,
            Self::NotReceiving(_) => Counter::DroppedQpNotReady,
            Self::OtherPath(_) => Counter::DroppedWrongAddress,
        });
        let Ok((header, _)) = wire::decode(packet) else { return };
        let to = header.destination;
        let reason = match self {
            Self::UnknownQp => TimeoutCause::no_such_qp(to),
            Self::OtherService => TimeoutCause::other_service(to),
            Self::NotReceiving(state) => TimeoutCause::not_receiving(to, state),
            Self::OtherPath(_) if header.service == Service::Ud => {
                TimeoutCause::new(Code::WrongAddress, format_args!("{} is no GID of this port", arrived.destination))
            }
            Self::OtherPath(expected) => TimeoutCause::new(
                Code::WrongAddress,
                format_args!(
                    "it goes from GID {} to {}, but queue pair {to} takes packets from {} to {}; each end's dgid must \
                     be the other's own GID",
                    arrived.source, arrived.destination, expected.source, expected.destination
                ),
            ),
        };
        match header.body {
            Body::Acknowledge(_) | Body::AtomicAcknowledge { .. } | Body::ReadResponse { .. } => {}
            Body::Congestion | Body::Receipt => {}
            _ if matches!(header.service, Service::Uc | Service::Ud) => {
                log::suspect(reason.code, format_args!("a message from {} was dropped: {reason}", arrived.source));
            }
            _ => cx.verbs.note_stray(&arrived.source, to, header.psn, cx.now, reason),
        }
    }
}
