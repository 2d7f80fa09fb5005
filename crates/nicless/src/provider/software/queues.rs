//! Completion queues and queue pairs on nicless's own devices.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use nicless_core::{
    self as core, Atomic, CompletionChannel, Mtu, Operation, Psn, QpAttributes, QpMask, QpState, Qpn, Refusal,
    SendFlags, Sge, Status, Tag, Worker, limits,
};

use super::{AddressHandle, Domain, OrError, address_of};
use crate::provider::{Action, Cq, Finished, Posted, Qp, QpOptions, RNR_TIMER, Segment, Work, ours};
use crate::{Endpoint, ErrorKind, RemoteRegion, Result, Service};

pub(super) const RETRY_COUNT: u8 = 7;

struct CompletionQueue {
    domain: Arc<Domain>,
    id: core::CqId,
    home: core::Home,
    channel: Arc<CompletionChannel>,
}

pub(super) fn create_cq(domain: &Arc<Domain>, capacity: u32) -> Result<Box<dyn Cq>> {
    let channel = nicless_devices::event_queue().or_error()?;
    let non_blocking = rustix::io::ioctl_fionbio(&*channel, true);
    non_blocking.map_err(|error| Refusal::system("set up an event descriptor", error)).or_error()?;
    let options = core::CqOptions { capacity, channel: Some(Arc::clone(&channel)), ..Default::default() };
    let id = domain.with(|control| control.create_cq(domain.context, options))?;
    let home = domain.with(|control| control.home(core::Subject::Cq(id)))?;
    Ok(Box::new(CompletionQueue { domain: Arc::clone(domain), id, home, channel }))
}

impl Cq for CompletionQueue {
    fn poll(&self, finished: &mut [Finished]) -> Result<usize> {
        let (most, mut next) = (finished.len(), 0);
        let take = |completion| {
            finished[next] = translate(completion);
            next += 1;
        };
        self.domain.adapter.poll(&self.home, self.id, most, take).or_error()
    }

    fn arm(&self) -> Result<()> {
        while self.channel.take().is_ok() {}
        self.domain.adapter.arm_cq(&self.home, self.id, core::Notify::Any).or_error()
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.channel.as_fd())
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        let _ = self.domain.with(|control| control.destroy_cq(self.id));
    }
}

#[inline]
fn translate(completion: core::Completion) -> Finished {
    Finished {
        id: completion.wr_id,
        failure: match completion.status {
            Status::Success => None,
            Status::Flushed => Some(ErrorKind::Flushed),
            Status::LocalLength => Some(ErrorKind::TooLong),
            Status::RemoteAccess => Some(ErrorKind::RemoteAccess),
            Status::RemoteInvalidRequest | Status::RemoteOperation | Status::RnrRetryExceeded => {
                Some(ErrorKind::Rejected)
            }
            Status::RetryExceeded => Some(ErrorKind::Unreachable),
            _ => Some(ErrorKind::Other),
        },
        length: completion.length,
        immediate: if let Tag::Immediate(value) = completion.tag() { Some(value) } else { None },
        written: completion.opcode == core::Opcode::ReceiveWrite,
        has_header: completion.origin().has_grh,
        source_lid: completion.origin().lid,
        source_qp: completion.origin().qp.get(),
    }
}

pub(super) struct QueuePair {
    domain: Arc<Domain>,
    pub id: core::QpId,
    home: core::Home,
    /// Set if it was connected by address.
    pub connection: OnceLock<core::CmId>,
}

pub(super) fn create_qp(domain: &Arc<Domain>, options: &QpOptions<'_>) -> Result<(Arc<dyn Qp>, Endpoint)> {
    let service = match options.service {
        Service::Rc => core::Service::Rc,
        Service::Uc => core::Service::Uc,
        Service::Ud => core::Service::Ud,
    };
    let capacity = core::QpCapacity {
        max_send_wr: options.send_depth,
        max_recv_wr: options.receive_depth,
        max_send_sge: 1,
        max_recv_sge: if options.service == Service::Ud { 2 } else { 1 },
        max_inline_data: 0,
    };
    let [send_cq, receive_cq] = [options.send_cq, options.receive_cq].map(|cq| ours::<CompletionQueue>(cq).id);
    let wanted = core::QpOptions { service, send_cq, receive_cq, srq: None, capacity, signal_all: true, cookie: 0 };
    let (id, home) = domain.adapter.create_qp(|control| control.create_qp(domain.pd, wanted)).or_error()?;
    let psn = Psn::new(nicless_host::random::u32());
    let qp = QueuePair { domain: Arc::clone(domain), id, home, connection: OnceLock::new() };
    let number = qp.with(|worker| start(worker, id, options.qkey, psn)).inspect_err(|_| _ = qp.destroy())?;
    let control = domain.adapter.lock().or_error()?;
    let device = control.profile();
    let endpoint = Endpoint {
        service: options.service,
        qp: number.get(),
        psn: psn.get(),
        qkey: options.qkey,
        lid: device.lid,
        gid: device.valid_gids().next().map_or([0; 16], |(_, entry)| entry.gid.0),
        mtu: device.active_mtu as u8,
        read_depth: device.limits.max_read_depth,
    };
    Ok((Arc::new(qp), endpoint))
}

impl QueuePair {
    #[inline(always)]
    fn with<T>(&self, call: impl FnOnce(&mut Worker) -> Result<T, Refusal>) -> Result<T> {
        self.domain.adapter.worker(&self.home).and_then(|mut worker| call(&mut worker)).or_error()
    }
}

fn enter(
    worker: &mut Worker,
    id: core::QpId,
    state: QpState,
    with: &QpAttributes,
    mask: QpMask,
) -> Result<(), Refusal> {
    worker.modify_qp(id, &QpAttributes { state, ..*with }, mask | QpMask::STATE)
}

/// Takes a new queue pair as far as it can go without a peer.
fn start(worker: &mut Worker, id: core::QpId, qkey: u32, send_psn: Psn) -> Result<Qpn, Refusal> {
    let (number, service) = worker.query_qp(id).map(|qp| (qp.number(), qp.service()))?;
    // Each region decides what peers may do with it.
    let access = if service == core::Service::Rc { core::Access::REMOTE } else { core::Access::REMOTE_WRITE };
    let with = QpAttributes { port: limits::PORT, access, qkey, send_psn, ..Default::default() };
    let port = QpMask::PORT | QpMask::PKEY_INDEX;
    if service == core::Service::Ud {
        enter(worker, id, QpState::Init, &with, port | QpMask::QKEY)?;
        enter(worker, id, QpState::Rtr, &with, QpMask::empty())?;
        enter(worker, id, QpState::Rts, &with, QpMask::SQ_PSN)?;
    } else {
        enter(worker, id, QpState::Init, &with, port | QpMask::ACCESS_FLAGS)?;
    }
    Ok(number)
}

impl Qp for QueuePair {
    fn connect(&self, own: &Endpoint, peer: &Endpoint, ack_timeout_code: u8) -> Result<()> {
        let with = QpAttributes {
            path_mtu: Mtu::from_code(own.mtu.min(peer.mtu).into()).unwrap_or_default(),
            peer_qp: Qpn::new(peer.qp),
            receive_psn: Psn::new(peer.psn),
            send_psn: Psn::new(own.psn),
            requester_depth: own.read_depth.min(peer.read_depth),
            responder_depth: own.read_depth,
            min_rnr_timer: RNR_TIMER,
            timeout: ack_timeout_code,
            retry_count: RETRY_COUNT,
            rnr_retry: QpAttributes::RNR_RETRY_FOR_EVER,
            ..Default::default()
        };
        let mut receiving = QpMask::AV | QpMask::PATH_MTU | QpMask::DEST_QPN | QpMask::RQ_PSN;
        let mut sending = QpMask::SQ_PSN;
        if own.service == Service::Rc {
            receiving |= QpMask::MAX_DEST_RD_ATOMIC | QpMask::MIN_RNR_TIMER;
            sending |= QpMask::TIMEOUT | QpMask::RETRY_CNT | QpMask::RNR_RETRY | QpMask::MAX_QP_RD_ATOMIC;
        }
        self.with(|worker| {
            let with = QpAttributes { address: address_of(worker.verbs().profile(), peer), ..with };
            enter(worker, self.id, QpState::Rtr, &with, receiving)?;
            enter(worker, self.id, QpState::Rts, &with, sending)
        })
    }

    unsafe fn post(&self, receives: bool, list: &mut dyn Iterator<Item = Work<'_>>) -> Posted {
        let mut posted = 0;
        let result = self.with(|worker| {
            if receives {
                worker.post_receives(self.id, |poster| {
                    for work in list {
                        let both = [work.header.unwrap_or_default(), work.data].map(sge);
                        let used = usize::from(work.header.is_none())..1 + usize::from(work.data.length > 0);
                        poster.push(work.id, &both[used])?;
                        posted += 1;
                    }
                    Ok(())
                })
            } else {
                worker.post_sends(self.id, |poster| {
                    for work in list {
                        poster.push(send_request(&work, &[sge(work.data)][..usize::from(work.data.length > 0)]))?;
                        posted += 1;
                    }
                    Ok(())
                })
            }
        });
        (posted, result)
    }

    fn flush(&self) -> Result<()> {
        self.with(|worker| enter(worker, self.id, QpState::Error, &QpAttributes::default(), QpMask::empty()))
    }

    fn has_failed(&self) -> Result<bool> {
        self.with(|worker| Ok(matches!(worker.query_qp(self.id)?.state(), QpState::Error | QpState::Sqe)))
    }

    fn cause(&self) -> Option<String> {
        self.with(|worker| Ok(worker.query_qp(self.id)?.cause().map(ToString::to_string))).ok()?.or_else(|| {
            let worker = self.domain.adapter.connections().ok()?;
            let connection = worker.query_cm_id(*self.connection.get()?).ok()?;
            let peer = connection.peer().filter(|_| connection.state() == core::CmState::Closed)?;
            Some(format!("{peer} has disconnected or died"))
        })
    }

    fn destroy(&self) -> Result<()> {
        self.domain.with(|control| control.destroy_qp(self.id).map(drop))
    }
}

#[inline]
fn sge(Segment { address, length, key }: Segment) -> Sge {
    Sge { address, length, key }
}

#[inline]
fn send_request<'a>(work: &Work<'_>, list: &'a [Sge]) -> core::SendRequest<'a> {
    let remote = |region: RemoteRegion| core::Remote { address: region.address(), key: region.key() };
    let operation = match *work.action {
        Action::Send => Operation::Send { tag: work.immediate.map_or(Tag::None, Tag::Immediate) },
        Action::Write(to) => Operation::Write { to: remote(to), immediate: work.immediate },
        Action::Read(from) => Operation::Read { from: remote(from) },
        Action::FetchAdd { at, add } => Operation::Atomic { at: remote(at), atomic: Atomic::FetchAdd { add } },
        Action::CompareSwap { at, compare, swap } => {
            Operation::Atomic { at: remote(at), atomic: Atomic::CompareSwap { compare, swap } }
        }
        Action::Receive => unreachable!("receives are posted apart"),
    };
    core::SendRequest {
        wr_id: work.id,
        operation,
        flags: if work.fence { SendFlags::FENCE } else { SendFlags::empty() },
        payload: core::Payload::Registered(list),
        destination: work.destination.map(|(handle, peer)| core::Destination {
            address: ours::<AddressHandle>(handle).address,
            qp: Qpn::new(peer.qp),
            qkey: peer.qkey,
        }),
    }
}
