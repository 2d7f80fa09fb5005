//! The queue pair state machine: which moves exist, and which attributes each needs and allows.

use super::{QpMask as M, Service};
use super::{QpState::Error, QpState::Init, QpState::Reset, QpState::Rtr, QpState::Rts, QpState::Sqd, QpState::Sqe};
use super::{Service::Rc, Service::Uc, Service::Ud};
use crate::qp_state::QpState;
use crate::refusal::Refusal;
use crate::refuse;

/// The required and the optional attributes of a move, if a program may make it.
fn attributes_of(service: Service, from: QpState, to: QpState) -> Option<(M, M)> {
    let none = M::empty();
    let by_service = |ud: M, connected: M, rc_also: M| match service {
        Ud => ud,
        Uc => connected,
        Rc => connected | rc_also,
    };
    let basics = M::PKEY_INDEX | M::PORT | by_service(M::QKEY, M::ACCESS_FLAGS, none);
    let retries = M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC;
    let responding = M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER;
    let paths = M::ALT_PATH | M::PATH_MIG_STATE;
    let running = M::CUR_STATE | by_service(M::QKEY, M::ACCESS_FLAGS | paths, M::MIN_RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (basics, none),
        (Init, Init) => (none, basics),
        (Init, Rtr) => (
            by_service(none, M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN, responding),
            M::PKEY_INDEX | by_service(M::QKEY, M::ACCESS_FLAGS | M::ALT_PATH, none),
        ),
        (Rtr, Rts) => (M::SQ_PSN | by_service(none, none, retries), running),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, M::EN_SQD_ASYNC_NOTIFY),
        (Sqd, Sqd) => {
            (none, M::PKEY_INDEX | by_service(M::QKEY, M::AV | M::ACCESS_FLAGS | paths, M::PORT | retries | responding))
        }
        (Sqe, Rts) => (none, running - paths),
        _ => return None,
    })
}

/// iWARP's drivers look at the state and the rights, and neither need nor refuse any of InfiniBand's attributes.
pub(crate) fn check_iwarp_transition(from: QpState, to: QpState, mask: M) -> Result<(), Refusal> {
    // Until it is connected a queue pair is idle, under either name.
    let from = if matches!((from, to), (Rtr, Init | Rtr)) { Init } else { from };
    check_transition(Rc, from, to, mask, M::all())
}

/// The `ignored` attributes may be given or left out.
pub(crate) fn check_transition(
    service: Service,
    from: QpState,
    to: QpState,
    mask: M,
    ignored: M,
) -> Result<(), Refusal> {
    if mask.contains(M::RATE_LIMIT) {
        refuse!(Unsupported, "the device has no rate limits");
    }
    let Some((required, optional)) = attributes_of(service, from, to) else {
        refuse!(Invalid as QpState, "a queue pair cannot go from {from} to {to}; the way up is RESET, INIT, RTR, RTS");
    };
    let missing = required - mask - ignored;
    let surplus = mask - required - optional - ignored - M::STATE;
    match (missing.is_empty(), surplus.is_empty()) {
        (true, true) => Ok(()),
        (false, true) => refuse!(Invalid as QpMask, "{service} from {from} to {to} also needs {missing}"),
        (true, false) => refuse!(Invalid as QpMask, "{service} from {from} to {to} does not take {surplus}"),
        (false, false) => {
            refuse!(
                Invalid as QpMask,
                "{service} from {from} to {to} also needs {missing}, and does not take {surplus}"
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_what_is_missing_and_what_is_surplus() {
        let mask = M::STATE | M::PKEY_INDEX | M::QKEY | M::ACCESS_FLAGS;
        assert_eq!(
            check_transition(Rc, Reset, Init, mask, M::empty()).unwrap_err().to_string(),
            "RC from RESET to INIT also needs IBV_QP_PORT, and does not take IBV_QP_QKEY"
        );
    }
}
