//! Random RC traffic in both directions: each message arrives once, whole and in order, or the
//! queue pair fails with the right status.

use std::time::Duration;

use nicless_core::{Atomic, Mtu, Operation, Psn, QpAttributes, Remote, Service, Sge, Status, Tag};

use crate::for_seeds;
use crate::host::{Host, Pair, attributes, remote};
use crate::network::Weather;
use crate::random::Random;

/// A request, and what must come of it.
struct Planned {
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

struct Plan {
    requests: Vec<Planned>,
    posted: usize,
    receives_posted: usize,
    /// The peer's word that the atomics work on.
    word: Sge,
}

impl Plan {
    fn draw(random: &mut Random, [us, peer]: [&mut Host; 2], mtu: Mtu) -> Self {
        let (word, mut value) = (peer.blank(8), 0u64);
        let requests = (0..random.below(24)).map(|_| {
            let packets = if random.percent(3) { 150 * 256 / mtu.bytes() } else { random.below(5) };
            let odd = random.below(mtu.bytes());
            let length = (packets * mtu.bytes() + random.pick(&[0, 1, 2, odd])).saturating_sub(1);
            let (mut data, immediate) = (random.bytes(length), random.percent(40).then(|| random.next() as u32));
            let has_bad_key = length > 0 && random.below(300) == 0;
            let spoiled = |sge| Remote { key: remote(sge).key ^ u32::from(has_bad_key), ..remote(sge) };
            let (operation, target, tag) = match random.below(4) {
                0 => {
                    let tag = immediate.map_or(Tag::None, Tag::Immediate);
                    (Operation::Send { tag }, Some(peer.blank(length)), Some(tag))
                }
                1 => {
                    let target = peer.blank(length);
                    (Operation::Write { to: spoiled(target), immediate }, Some(target), immediate.map(Tag::Immediate))
                }
                2 => (Operation::Read { from: spoiled(peer.store(&data)) }, None, None),
                _ => {
                    let add = u64::from(random.below(1000)) + 1;
                    let atomic = random
                        .pick(&[Atomic::FetchAdd { add }, Atomic::CompareSwap { compare: value, swap: value + add }]);
                    (data, value) = (value.to_ne_bytes().to_vec(), value + add);
                    (Operation::Atomic { at: spoiled(word), atomic }, None, None)
                }
            };
            let local = if target.is_some() { us.store(&data) } else { us.blank(data.len() as u32) };
            let has_bad_key = has_bad_key && !matches!(operation, Operation::Send { .. });
            Planned { operation, local, target, data, tag, has_bad_key }
        });
        Self { requests: requests.collect(), posted: 0, receives_posted: 0, word }
    }

    /// Posts some requests and some of the peer's receives, and returns whether all are posted.
    fn post_some(&mut self, random: &mut Random, [us, peer]: [&mut Host; 2]) -> bool {
        for (request, id) in self.requests.iter().zip(0..).skip(self.posted).take(random.below(8) as usize) {
            us.post(id, request.operation, request.local);
            self.posted += 1;
        }
        for (request, id) in self.requests.iter().zip(0..).skip(self.receives_posted).take(random.below(9) as usize) {
            if let (Some(target), Some(_)) = (request.target, request.tag) {
                peer.post_receive(id, target);
            }
            self.receives_posted += 1;
        }
        self.posted.min(self.receives_posted) == self.requests.len()
    }

    /// Returns the first error, if there was one.
    fn check(&self, [us, peer]: [&Host; 2]) -> Option<Status> {
        assert!(us.sent.iter().map(|done| done.wr_id).eq(0..self.requests.len() as u64));
        let succeeded = us.sent.iter().take_while(|done| done.status == Status::Success).count();
        let delivered: Vec<_> = peer.received.iter().take_while(|done| done.status == Status::Success).collect();
        let mut announced = self.requests.iter().zip(0..).filter(|(request, _)| request.tag.is_some());
        for done in &delivered {
            let (request, id) = announced.next().expect("a message came twice");
            assert_eq!((done.wr_id, Some(done.tag()), done.length), (id, request.tag, request.local.length));
            assert!(peer.load(request.target.unwrap()) == request.data, "message {id} is damaged");
        }
        assert!(announced.all(|(_, id)| id >= succeeded as u64), "a message completed and never came");
        for request in &self.requests[..succeeded] {
            let result = request.target.map_or(us.load(request.local), |target| peer.load(target));
            assert!(result == request.data && !request.has_bad_key, "{:?} went wrong", request.operation);
        }
        let word = peer.load(self.word);
        let mut errors = us.sent[succeeded..].iter().filter(|done| done.status != Status::Flushed);
        let error = errors.next();
        assert!(errors.next().is_none() && us.sent[succeeded..].iter().all(|done| done.status != Status::Success));
        if let Some(denied) = error.filter(|done| done.status == Status::RemoteAccess) {
            assert!(self.requests[denied.wr_id as usize].has_bad_key);
        }
        if succeeded == self.requests.len() {
            let last = self.requests.iter().rev().find_map(|request| match request.operation {
                Operation::Atomic { atomic: Atomic::CompareSwap { swap, .. }, .. } => Some(swap),
                Operation::Atomic { atomic: Atomic::FetchAdd { add }, .. } => {
                    Some(u64::from_ne_bytes(*request.data.first_chunk()?) + add)
                }
                _ => None,
            });
            assert_eq!(word, last.unwrap_or(0).to_ne_bytes(), "an atomic ran twice");
        }
        us.sent.get(succeeded).map(|first| error.unwrap_or(first).status)
    }
}

/// Returns whether the retries ran out although the peer was there.
fn scenario(seed: u64) -> bool {
    let mut random = Random::new(seed);
    let (weather, path_mtu) = (Weather::draw(&mut random), random.pick(&Mtu::ALL));
    let psns = [(); 2].map(|()| Psn::new(random.below(60).wrapping_neg()));
    let (depth, min_rnr_timer) = (random.pick(&[1, 2, 16]), random.pick(&[1, 6, 12]));
    let both = [0, 1].map(|side| QpAttributes {
        path_mtu,
        min_rnr_timer,
        send_psn: psns[side],
        receive_psn: psns[1 - side],
        requester_depth: depth,
        responder_depth: depth,
        ..attributes()
    });
    let mut pair = Pair::new(seed, weather, Service::Rc, both);
    let [a, b] = &mut pair.hosts;
    let mut plans = [Plan::draw(&mut random, [a, b], path_mtu), Plan::draw(&mut random, [b, a], path_mtu)];
    let mut cable_is_cut = false;
    loop {
        let [a, b] = &mut pair.hosts;
        if plans[0].post_some(&mut random, [a, b]) & plans[1].post_some(&mut random, [b, a]) {
            break;
        }
        pair.run_for(Duration::from_micros(random.pick(&[0, 15, 100, 3000])));
        if random.below(200) == 0 {
            (cable_is_cut, pair.network().weather.loss) = (true, 100);
        }
    }
    let all_done = |hosts: &[Host; 2]| (0..2).all(|side| hosts[side].sent.len() == plans[side].requests.len());
    assert!(pair.run_until(Duration::from_secs(120), all_done), "stuck in {weather:?}");
    // Stragglers must do no harm either.
    pair.run_for(Duration::from_millis(10));

    let [a, b] = &pair.hosts;
    let errors = [plans[0].check([a, b]), plans[1].check([b, a])];
    let has_bad_key = plans.iter().flat_map(|plan| &plan.requests).any(|request| request.has_bad_key);
    for status in errors.into_iter().flatten() {
        match status {
            Status::RemoteAccess | Status::Flushed if has_bad_key => {}
            Status::RetryExceeded if has_bad_key || cable_is_cut || weather.loss > 0 => {}
            Status::Flushed if errors.contains(&Some(Status::RetryExceeded)) => {}
            _ => panic!("{status:?} in {weather:?}: {} / {}", a.cause(), b.cause()),
        }
    }
    errors != [None; 2] && !has_bad_key && !cable_is_cut
}

#[test]
fn ten_thousand_seeds_with_loss_duplication_and_reordering() {
    let mut gave_up = 0;
    for_seeds(10_000, |seed| gave_up += u32::from(scenario(seed)));
    // Eight tries in a row can be lost, but an engine that fails to recover would pass that way too.
    assert!(gave_up <= 5, "{gave_up} seeds ran out of retries");
}
