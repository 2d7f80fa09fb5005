//! Two queue pairs of one device, joined by a stream that moves bytes in seeded, uneven pieces.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard};

use fastrand::Rng;
use nicless_core::*;
use nicless_host::memory::bytes::{Sink, Source};
use nicless_iwarp::engine::{ByteStream, Scratch, Stream, Terms};
use nicless_iwarp::transport::Errno;
use nicless_iwarp::wire::{self, Header, MAX_PAYLOAD, ReadyKinds, Role};

pub const INITIATOR: usize = 0;
pub const RESPONDER: usize = 1;
pub const READ_DEPTH: u8 = 4;
const MEMORY: usize = 64 << 20;

pub struct Cable {
    /// What is on its way to each side.
    pub towards: [VecDeque<u8>; 2],
    /// The most that one call moves.
    pub piece: usize,
    /// So many unread bytes are acknowledged.
    pub window: usize,
    pub sends: usize,
    random: Rng,
}

struct Plug<'a>(&'a mut Cable, usize);

impl Cable {
    fn allowance(&mut self) -> usize {
        if self.piece == usize::MAX { self.piece } else { self.random.usize(..=self.piece) }
    }
}

impl ByteStream for Plug<'_> {
    fn send(&mut self, parts: &[Source<'_>]) -> Result<usize, Errno> {
        let (allowance, mut taken) = (self.0.allowance(), 0);
        self.0.sends += 1;
        for part in parts {
            let bytes = part.split_at(allowance - taken).0.to_vec();
            taken += bytes.len();
            self.0.towards[1 - self.1].extend(&bytes);
        }
        Ok(taken)
    }

    fn receive(&mut self, parts: &[Sink<'_>]) -> Result<usize, Errno> {
        let (allowance, mut given) = (self.0.allowance(), 0);
        let arrived = &mut self.0.towards[self.1];
        for part in parts {
            let bytes: Vec<_> = arrived.drain(..part.len().min(allowance - given).min(arrived.len())).collect();
            part.copy_from(bytes[..].into());
            given += bytes.len();
        }
        Ok(given)
    }

    fn unacknowledged(&mut self) -> usize {
        self.0.towards[1 - self.1].len().saturating_sub(self.0.window)
    }
}

struct Simulated {
    cable: Arc<Mutex<Cable>>,
    terms: [Option<Terms>; 2],
    streams: [Option<Stream>; 2],
    scratch: Scratch,
}

impl Transport for Simulated {
    fn add_qp(&mut self, _: &Verbs, qp: QpId) -> Result<Qpn, Refusal> {
        Ok(Qpn::new(qp.index()))
    }

    fn check_address(&self, _: &Verbs, _: &Address) -> Result<(), Refusal> {
        Ok(())
    }

    fn notice(&mut self, _: &mut Verbs, notice: Notice) {
        if let Notice::Moved { qp, to: QpState::Rts, .. } = notice {
            let side = qp.index() as usize;
            self.streams[side] = self.terms[side].map(|terms| Stream::new(qp, terms));
        }
    }

    fn transmit(&mut self, _: &mut Verbs, _: QpId) {}

    fn progress(&mut self, verbs: &mut Verbs, _: Caller) -> bool {
        let mut cable = self.cable.lock().unwrap();
        for (side, slot) in self.streams.iter_mut().enumerate() {
            let (Some(stream), plug) = (slot.as_mut(), &mut Plug(&mut cable, side)) else { continue };
            let received = stream.receive(verbs, plug, &mut self.scratch);
            let sent = received.and_then(|_| stream.transmit(verbs, plug, &mut self.scratch));
            stream.complete_acknowledged(verbs, plug);
            if let Err(end) = sent {
                assert_eq!(verbs.qp(stream.qp()).state(), QpState::Error);
                cable.towards[1 - side].extend(stream.last_bytes(end));
                *slot = None;
            }
        }
        true
    }

    fn descriptor_ready(&mut self, _: &mut Verbs, _: u64) {}

    fn watch(&mut self, _: bool) {}
}

pub fn terms(role: Role) -> Terms {
    Terms { role, crc: false, max_payload: MAX_PAYLOAD, ready: Some(ReadyKinds::WRITE), peer_depth: READ_DEPTH }
}

pub struct Pair {
    pub nic: Nic,
    pub sent: [Vec<Completion>; 2],
    pub received: [Vec<Completion>; 2],
    pub region: MrId,
    qps: [QpId; 2],
    cq: CqId,
    cable: Arc<Mutex<Cable>>,
    memory: Vec<u8>,
    used: usize,
    key: u32,
}

impl Pair {
    /// The test itself plays a side that has no terms.
    pub fn new(seed: u64, piece: usize, terms: [Option<Terms>; 2]) -> Self {
        nicless_host::report::log::set_level(nicless_host::report::log::Level::Off);
        let cable =
            Cable { towards: Default::default(), piece, window: usize::MAX, sends: 0, random: Rng::with_seed(seed) };
        let cable = Arc::new(Mutex::new(cable));
        let transport = Simulated { cable: cable.clone(), terms, streams: [None, None], scratch: Scratch::default() };
        let mut nic = Nic::new(
            nicless_iwarp::describe(&Default::default()).unwrap(),
            Box::new(transport),
            std::sync::Arc::new(nicless_core::Machine),
        );
        let context = nic.open_context(EventQueue::new().unwrap());
        let pd = nic.allocate_pd(context).unwrap();
        let cq = nic.create_cq(context, CqOptions { capacity: 1024, ..Default::default() }).unwrap();
        let capacity =
            QpCapacity { max_send_wr: 256, max_recv_wr: 256, max_send_sge: 2, max_recv_sge: 2, max_inline_data: 0 };
        let options = QpOptions {
            service: Service::Rc,
            send_cq: cq,
            receive_cq: cq,
            srq: None,
            capacity,
            signal_all: true,
            cookie: 0,
        };
        let qps = [(); 2].map(|()| nic.create_qp(pd, options).unwrap());
        qps.into_iter().for_each(|qp| make_ready(&mut nic, qp));
        let mut memory = vec![0; MEMORY];
        let (start, access) = (memory.as_mut_ptr(), Access::LOCAL_WRITE | Access::REMOTE);
        // SAFETY: the memory outlives `nic`, and is borrowed only between calls to it, on one thread.
        let registration = unsafe { Registration::new(start, MEMORY, start.addr() as u64, access) };
        let (region, key) = nic.register(pd, registration.unwrap()).unwrap();
        Self {
            nic,
            sent: Default::default(),
            received: Default::default(),
            region,
            qps,
            cq,
            cable,
            memory,
            used: 0,
            key,
        }
    }

    /// Both sides are ours, and the stream moves all that it is given.
    pub fn calm() -> Self {
        Self::new(0, usize::MAX, [Role::Initiator, Role::Responder].map(|role| Some(terms(role))))
    }

    /// One side is ours, and the test plays the other.
    pub fn facing(ours: Terms) -> Self {
        Self::new(0, usize::MAX, [Role::Initiator, Role::Responder].map(|role| (role == ours.role).then_some(ours)))
    }

    pub fn cable(&self) -> MutexGuard<'_, Cable> {
        self.cable.lock().unwrap()
    }

    /// Fresh registered memory with these contents, between zeros.
    pub fn store(&mut self, bytes: &[u8]) -> Sge {
        let offset = self.used.next_multiple_of(8) + 8;
        self.used = offset + bytes.len();
        self.memory[offset..self.used].copy_from_slice(bytes);
        Sge { address: (self.memory.as_ptr().addr() + offset) as u64, length: bytes.len() as u32, key: self.key }
    }

    pub fn load(&self, sge: Sge) -> &[u8] {
        let (before, rest) = self.memory.split_at(sge.address as usize - self.memory.as_ptr().addr());
        let (bytes, after) = rest.split_at(sge.length as usize);
        assert_eq!([before.last_chunk(), after.first_chunk()], [Some(&[0; 8]); 2], "a stray write");
        bytes
    }

    pub fn post(&mut self, side: usize, operation: Operation, local: Sge) {
        let list = if operation.fetches() { vec![local] } else { split(local).to_vec() };
        let (flags, payload) = (SendFlags::empty(), Payload::Registered(&list));
        let request = SendRequest { wr_id: local.address, operation, flags, payload, destination: None };
        self.nic.send_batch(self.qps[side]).unwrap().push(&request).unwrap();
    }

    pub fn post_receive(&mut self, side: usize, length: usize) -> Sge {
        let room = self.store(&vec![0; length]);
        self.nic.post_receive(self.qps[side], room.address, &split(room)).unwrap();
        room
    }

    pub fn step(&mut self) {
        self.nic.progress(Caller::Poller);
        self.nic.take_completions(self.cq, usize::MAX, |completion| {
            let is_receive = matches!(completion.opcode, Opcode::Receive | Opcode::ReceiveWrite);
            let lists = if is_receive { &mut self.received } else { &mut self.sent };
            lists[completion.qp.get() as usize].push(completion);
        });
    }

    pub fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        for _ in 0..1_000_000 {
            if done(self) {
                return;
            }
            self.step();
        }
        panic!("stuck; the causes are {:?} and {:?}", self.cause(INITIATOR), self.cause(RESPONDER));
    }

    /// Gives `side` these bytes from the test, and returns the frames that it sends.
    pub fn tell(&mut self, side: usize, bytes: &[u8]) -> Vec<(Header, Vec<u8>)> {
        self.cable().towards[side].extend(bytes);
        (0..4).for_each(|_| self.step());
        frames(&Vec::from(std::mem::take(&mut self.cable().towards[1 - side])))
    }

    pub fn cause(&self, side: usize) -> Option<Fault> {
        self.nic.query_qp(self.qps[side]).unwrap().cause().cloned()
    }
}

fn make_ready(nic: &mut Nic, qp: QpId) {
    use QpMask as M;
    let (address, port) = (Address { port: limits::PORT, ..Address::default() }, limits::PORT);
    let (access, requester_depth, responder_depth) = (Access::REMOTE, READ_DEPTH, READ_DEPTH);
    for (state, mask) in [
        (QpState::Init, M::ACCESS_FLAGS | M::PKEY_INDEX | M::PORT),
        (QpState::Rtr, M::AV | M::PATH_MTU | M::DEST_QPN | M::RQ_PSN | M::MAX_DEST_RD_ATOMIC | M::MIN_RNR_TIMER),
        (QpState::Rts, M::SQ_PSN | M::TIMEOUT | M::RETRY_CNT | M::RNR_RETRY | M::MAX_QP_RD_ATOMIC),
    ] {
        let attributes =
            QpAttributes { state, address, port, access, requester_depth, responder_depth, ..Default::default() };
        nic.modify_qp(qp, &attributes, mask | M::STATE).unwrap();
    }
}

/// In two pieces, so that segments straddle them.
fn split(whole: Sge) -> [Sge; 2] {
    let first = whole.length * 2 / 5;
    [
        Sge { length: first, ..whole },
        Sge { address: whole.address + u64::from(first), length: whole.length - first, ..whole },
    ]
}

pub fn at(sge: Sge) -> Remote {
    Remote { address: sge.address, key: sge.key }
}

/// The header and payload of each FPDU in `bytes`, which must hold nothing else.
pub fn frames(mut bytes: &[u8]) -> Vec<(Header, Vec<u8>)> {
    std::iter::from_fn(|| {
        let frame = bytes.split_off(..wire::frame_length(*bytes.first_chunk()?)).unwrap();
        let header = Header::parse(frame).unwrap().unwrap();
        Some((header, frame[header.size()..frame.len() - header.trailer()].to_vec()))
    })
    .collect()
}
