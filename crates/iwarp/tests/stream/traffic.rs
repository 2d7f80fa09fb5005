//! Seeded runs: every operation in both directions, and then damage.

use fastrand::Rng;
use nicless_core::{Atomic, Fault, Operation, Sge, Status, Tag};
use nicless_iwarp::engine::Terms;
use nicless_iwarp::wire::{MAX_PAYLOAD, ReadyKinds, Role};

use crate::pair::{INITIATOR, Pair, RESPONDER, at, terms};

const REQUESTS: usize = 12;

struct Plan {
    pair: Pair,
    /// What memory must hold in the end.
    contents: Vec<(Sge, Vec<u8>)>,
    /// The length and tag of each side's receive completions.
    arrivals: [Vec<(u32, Tag)>; 2],
}

impl Plan {
    fn new(seed: u64, crc: bool) -> Self {
        let random = &mut Rng::with_seed(seed);
        let (piece, longest) = [(1, 200), (7, 600), (3000, 40_000), (100_000, 300_000)][seed as usize % 4];
        let max_payload = random.choice([128, 1424, MAX_PAYLOAD, MAX_PAYLOAD]).unwrap();
        let peer_depth = random.u8(1..=4);
        let both =
            [Role::Initiator, Role::Responder].map(|role| Some(Terms { crc, max_payload, peer_depth, ..terms(role) }));
        let mut plan = Self { pair: Pair::new(seed, piece, both), contents: Vec::new(), arrivals: Default::default() };
        for side in [INITIATOR, RESPONDER].repeat(REQUESTS) {
            let limit = random.choice([1, 20, longest, longest]).unwrap();
            let mut data = vec![0; random.usize(..limit)];
            random.fill(&mut data);
            plan.add(side, random, data);
        }
        plan
    }

    fn add(&mut self, side: usize, random: &mut Rng, data: Vec<u8>) {
        let (pair, arrivals) = (&mut self.pair, &mut self.arrivals[1 - side]);
        let (source, mut target) = (pair.store(&data), pair.store(&vec![0; data.len()]));
        match random.u8(..5) {
            0 => {
                target = pair.post_receive(1 - side, data.len());
                arrivals.push((source.length, Tag::None));
                pair.post(side, Operation::Send { tag: Tag::None }, source);
            }
            1 => pair.post(side, Operation::Write { to: at(target), immediate: None }, source),
            2 => {
                let word = random.u32(..);
                pair.post_receive(1 - side, 0);
                arrivals.push((source.length, Tag::Immediate(word)));
                pair.post(side, Operation::Write { to: at(target), immediate: Some(word) }, source);
            }
            3 => pair.post(side, Operation::Read { from: at(source) }, target),
            _ => {
                let (old, operand) = (random.u64(..), random.u64(..));
                let (atomic, new) = match random.u8(..3) {
                    0 => (Atomic::FetchAdd { add: operand }, old.wrapping_add(operand)),
                    1 => (Atomic::CompareSwap { compare: old, swap: operand }, operand),
                    _ => (Atomic::CompareSwap { compare: !old, swap: operand }, old),
                };
                let (word, result) = (pair.store(&old.to_ne_bytes()), pair.store(&[0; 8]));
                pair.post(side, Operation::Atomic { at: at(word), atomic }, result);
                return self.contents.extend([(word, new.to_ne_bytes().into()), (result, old.to_ne_bytes().into())]);
            }
        }
        self.contents.push((target, data));
    }
}

fn is_over(pair: &Pair) -> bool {
    pair.sent.iter().all(|sent| sent.len() == REQUESTS) && pair.cable().towards.iter().all(|bytes| bytes.is_empty())
}

#[test]
fn everything_arrives_intact_and_in_order_however_the_stream_is_split() {
    for seed in 0..120 {
        let Plan { mut pair, contents, arrivals } = Plan::new(seed, seed % 3 == 0);
        pair.run_until(is_over);
        for side in [INITIATOR, RESPONDER] {
            assert_eq!(pair.cause(side), None, "seed {seed}");
            assert!(pair.sent[side].iter().all(|done| done.status == Status::Success), "seed {seed}");
            assert!(pair.sent[side].is_sorted_by_key(|done| done.wr_id), "seed {seed}");
            let arrived: Vec<_> = pair.received[side].iter().map(|done| (done.length, done.tag())).collect();
            assert_eq!(arrived, arrivals[side], "seed {seed}");
        }
        assert!(contents.iter().all(|(place, bytes)| pair.load(*place) == bytes), "seed {seed}");
    }
}

#[test]
fn with_a_crc_no_damaged_byte_is_placed() {
    let mut caught = 0;
    for seed in 0..100 {
        let (Plan { mut pair, contents, .. }, mut random) = (Plan::new(seed, true), Rng::with_seed(seed));
        pair.cable().piece = 3000;
        for _ in 0..random.u32(1..4) {
            pair.step();
        }
        pair.run_until(|pair| !pair.cable().towards[INITIATOR].is_empty() || is_over(pair));
        if let Some(byte) = random.choice(pair.cable().towards[INITIATOR].iter_mut()) {
            *byte ^= 1 << (seed % 8);
        }
        (0..10_000).for_each(|_| pair.step());
        caught += usize::from(pair.cause(INITIATOR).is_some_and(|fault| fault.to_string().contains("CRC")));
        for (place, bytes) in contents.iter().filter(|(place, _)| place.length != 8) {
            assert!(pair.load(*place).iter().zip(bytes).all(|(found, sent)| [0, *sent].contains(found)), "seed {seed}");
        }
    }
    assert!(caught > 80, "{caught}");
}

/// Valid traffic with a few header bytes changed reaches far more checks than noise does.
#[test]
fn garbage_ends_the_stream_or_is_harmless() {
    let mut failures = 0;
    for seed in 0..600 {
        let (Plan { mut pair, .. }, mut random) = (Plan::new(4 * seed, false), Rng::with_seed(seed));
        pair.cable().piece = usize::MAX;
        for _ in 0..12 {
            pair.step();
            let bytes = &mut pair.cable().towards[INITIATOR];
            if !bytes.is_empty() && random.bool() {
                let reach = random.usize(1..=bytes.len());
                bytes[random.usize(..reach)] ^= 1 << random.u8(..8);
            }
        }
        if pair.cause(INITIATOR).is_some() {
            failures += 1;
            assert_eq!(pair.sent[INITIATOR].len(), REQUESTS, "seed {seed}: a request is left hanging");
        }
    }
    assert!(failures > 100, "{failures}");
}

#[test]
fn noise_is_answered_with_one_terminate() {
    for seed in 0..200 {
        let mut pair =
            Pair::facing(Terms { crc: seed % 2 == 0, ready: Some(ReadyKinds::SEND), ..terms(Role::Responder) });
        let mut noise = vec![0; 140_000];
        Rng::with_seed(seed).fill(&mut noise);
        assert_eq!(pair.tell(RESPONDER, &noise).len(), 1, "seed {seed}");
        assert!(matches!(pair.cause(RESPONDER), Some(Fault::Connection(_) | Fault::RemoteKey(_))), "seed {seed}");
    }
}
