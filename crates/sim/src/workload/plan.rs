//! Random RC requests in one direction, and what must come of each, byte by byte.

use nicless_core::{Atomic, Capabilities, Completion, Operation, QpId, Remote, Sge, Status, Tag};

use crate::host::Host;
use crate::memory::{remote, split};
use crate::random::Random;

/// What a plan is drawn from.
#[derive(Clone, Copy)]
pub struct Mix {
    pub most_requests: u32,
    /// Lengths lie at, and between, the multiples of this.
    pub unit: u32,
    /// Whether one request in 300 has a wrong rkey.
    pub has_bad_keys: bool,
    /// Whether one request in 200 has whole pages and over 256 KiB, for which transports have other paths.
    pub has_large: bool,
}

struct Request {
    operation: Operation,
    local: Sge,
    /// The peer's memory that a SEND or WRITE fills.
    target: Option<Sge>,
    /// What ends up in `target`, or else in `local`.
    data: Vec<u8>,
    /// The tag of the receive completion, if it makes one.
    tag: Option<Tag>,
    has_bad_key: bool,
}

/// Its last request is a SEND, whose arrival shows that all have arrived.
pub struct Plan {
    /// The requester and the responder, each with its host.
    ends: [(usize, QpId); 2],
    /// The `wr_id` of the first request and of its receive, which tells them from other plans'.
    first_id: u64,
    capabilities: Capabilities,
    requests: Vec<Request>,
    /// The peer's word that the atomics work on, and its value after all of them.
    word: (Sge, u64),
    posted: usize,
    receives_posted: usize,
    /// How far the two hosts' completions have been read.
    cursors: [usize; 2],
    statuses: Vec<Status>,
    /// The requests before this one have arrived, as a receive completion has shown.
    delivered: usize,
}

impl Plan {
    /// `number` differs from that of every other plan, and is not 0.
    pub fn draw(random: &mut Random, hosts: &[Host], ends: [(usize, QpId); 2], number: u32, mix: Mix) -> Self {
        let [us, peer] = ends.map(|(host, _)| &hosts[host]);
        let mut plan = Self {
            ends,
            first_id: u64::from(number) << 32,
            capabilities: us.device().worker().verbs().profile().capabilities,
            requests: Vec::new(),
            word: (peer.blank(8), 0),
            posted: 0,
            receives_posted: 0,
            cursors: [0; 2],
            statuses: Vec::new(),
            delivered: 0,
        };
        let kinds = if plan.capabilities.contains(Capabilities::ATOMICS) { 4 } else { 3 };
        for left in (0..=random.below(mix.most_requests)).rev() {
            let kind = if left == 0 { 0 } else { random.below(kinds) };
            let request = plan.draw_request(random, [us, peer], kind, mix);
            plan.requests.push(request);
        }
        plan
    }

    fn draw_request(&mut self, random: &mut Random, [us, peer]: [&Host; 2], kind: u32, mix: Mix) -> Request {
        let is_large = mix.has_large && random.below(200) == 0;
        let units = if random.percent(3) { 150 * 256 / mix.unit } else { random.below(5) };
        let odd = random.below(mix.unit);
        let length = (units * mix.unit + random.pick(&[0, 1, 2, odd])).saturating_sub(1);
        let length = if is_large { 4096 * (65 + random.below(16)) } else { length };
        let (mut data, immediate) = (random.bytes(length), random.percent(40).then(|| random.u64() as u32));
        let immediate_if = |capability| immediate.filter(|_| self.capabilities.contains(capability));
        let has_bad_key = mix.has_bad_keys && kind != 0 && length > 0 && random.below(300) == 0;
        let named = |buffer: Sge| Remote { key: buffer.key ^ u32::from(has_bad_key), ..remote(buffer) };
        let (operation, target, tag) = match kind {
            0 => {
                let tag = immediate_if(Capabilities::SEND_WITH_IMMEDIATE).map_or(Tag::None, Tag::Immediate);
                (Operation::Send { tag }, Some(peer.blank(length)), Some(tag))
            }
            1 => {
                let (target, immediate) = (peer.blank(length), immediate_if(Capabilities::WRITE_WITH_IMMEDIATE));
                (Operation::Write { to: named(target), immediate }, Some(target), immediate.map(Tag::Immediate))
            }
            2 => (Operation::Read { from: named(peer.store(&data)) }, None, None),
            _ => {
                let ((word, value), add) = (self.word, u64::from(random.below(1000)) + 1);
                let atomic =
                    random.pick(&[Atomic::FetchAdd { add }, Atomic::CompareSwap { compare: value, swap: value + add }]);
                (data, self.word.1) = (value.to_ne_bytes().to_vec(), value + add);
                (Operation::Atomic { at: named(word), atomic }, None, None)
            }
        };
        let local = match target {
            Some(_) => us.store(&data),
            None if is_large => us.blank_in_pages(0, data.len() as u32),
            None => us.blank(data.len() as u32),
        };
        Request { operation, local, target, data, tag, has_bad_key }
    }

    /// Posts some requests and some of the peer's receives, and returns whether all are posted.
    pub fn post_some(&mut self, random: &mut Random, hosts: &[Host]) -> bool {
        let ([(us, qp), (peer, peer_qp)], numbered) = (self.ends, self.requests.iter().zip(self.first_id..));
        let ready = if self.capabilities.contains(Capabilities::RNR_RETRY) { usize::MAX } else { self.receives_posted };
        for (request, id) in numbered.clone().take(ready).skip(self.posted).take(random.below(8) as usize) {
            let may_split = request.target.is_some() || self.capabilities.contains(Capabilities::SCATTERED_READ);
            let (whole, pieces) = ([request.local], split(request.local));
            hosts[us].post(qp, id, request.operation, if may_split && random.percent(50) { &pieces } else { &whole });
            self.posted += 1;
        }
        for (request, id) in numbered.skip(self.receives_posted).take(random.below(9) as usize) {
            if let (Some(target), Some(_)) = (request.target, request.tag) {
                let (whole, pieces) = ([target], split(target));
                hosts[peer].post_receive(peer_qp, id, if random.percent(50) { &pieces } else { &whole });
            }
            self.receives_posted += 1;
        }
        self.posted.min(self.receives_posted) == self.requests.len()
    }

    /// Checks the completions that are new, and the bytes that each of them promises.
    pub fn check_progress(&mut self, hosts: &[Host]) {
        let [us, peer] = self.ends.map(|(host, _)| &hosts[host]);
        let first_id = self.first_id;
        let is_ours = |done: &&Completion| done.wr_id >> 32 == first_id >> 32;
        let [sent, received] = std::mem::replace(&mut self.cursors, [us.sent.len(), peer.received.len()]);
        for done in us.sent[sent..].iter().filter(is_ours) {
            assert_eq!(done.wr_id - first_id, self.statuses.len() as u64, "completions are out of order");
            let request = &self.requests[self.statuses.len()];
            match done.status {
                Status::Success => {
                    assert!(!request.has_bad_key && self.error().is_none(), "{done:?} should have failed");
                    assert!(us.load(request.local) == request.data, "{:?} went wrong", request.operation);
                }
                Status::Flushed => {}
                status => {
                    assert!(matches!(self.error(), None | Some(Status::Flushed)), "a second error, {status}");
                    assert!(status != Status::RemoteAccess || request.has_bad_key, "a good key was refused");
                }
            }
            self.statuses.push(done.status);
        }
        for done in peer.received[received..].iter().filter(is_ours).filter(|done| done.status == Status::Success) {
            let ahead = self.requests[self.delivered..].iter().position(|request| request.tag.is_some());
            let index = self.delivered + ahead.expect("a message came twice");
            let Request { tag, local, .. } = self.requests[index];
            assert_eq!((done.wr_id - first_id, Some(done.tag()), done.length), (index as u64, tag, local.length));
            self.check_bytes(hosts, self.delivered..index + 1, false);
            self.delivered = index + 1;
        }
    }

    fn check_bytes(&self, hosts: &[Host], range: std::ops::Range<usize>, with_results: bool) {
        let [us, peer] = self.ends.map(|(host, _)| &hosts[host]);
        for request in self.requests[range].iter().filter(|request| with_results || request.target.is_some()) {
            let bytes = request.target.map_or_else(|| us.load(request.local), |target| peer.load(target));
            assert!(bytes == request.data, "{:?} went wrong", request.operation);
        }
    }

    /// Whether every request has completed, and unless one has failed, has arrived.
    pub fn is_done(&self) -> bool {
        self.statuses.len() == self.requests.len() && (self.delivered == self.requests.len() || self.error().is_some())
    }

    /// The status of the request that failed, or `Flushed` if the queue pair failed for another reason.
    pub fn error(&self) -> Option<Status> {
        let errors = self.statuses.iter().copied().filter(|&status| status != Status::Success);
        errors.min_by_key(|&status| status == Status::Flushed)
    }

    pub fn has_bad_key(&self) -> bool {
        self.requests.iter().any(|request| request.has_bad_key)
    }

    /// Checks all that has succeeded, once nothing is on its way any more.
    pub fn check_end(&mut self, hosts: &[Host]) {
        self.check_progress(hosts);
        let succeeded = self.statuses.iter().take_while(|&&status| status == Status::Success).count();
        let mut unseen = self.requests.iter().take(succeeded).skip(self.delivered);
        assert!(unseen.all(|request| request.tag.is_none()), "a message completed and never came");
        self.check_bytes(hosts, 0..succeeded, true);
        let word = hosts[self.ends[1].0].load(self.word.0);
        assert!(succeeded < self.requests.len() || word == self.word.1.to_ne_bytes(), "an atomic ran twice");
    }
}
