//! MPA's setup frames, and then DDP and RDMAP on the terms that they lead to.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use nicless_core::*;
use nicless_host::memory::bytes::{Sink, Source};
use nicless_iwarp::engine::{ByteStream, Scratch, Stream, Terms, negotiate};
use nicless_iwarp::transport::Errno;
use nicless_iwarp::wire::{self, Parsed, Role, Setup};

use crate::captures;
use crate::dialogue::{self, FORGE, Medium, POST, RECEIVE, RUN};
use crate::end::End;
use crate::script::{Bytes, step};

/// So many unread bytes are acknowledged.
const WINDOW: usize = 1000;

#[derive(Default)]
struct Cable {
    towards: [VecDeque<u8>; 2],
    /// The most that one call moves.
    piece: usize,
}

#[derive(Clone)]
struct Plug(Arc<Mutex<Cable>>, usize);

impl ByteStream for Plug {
    fn send(&mut self, parts: &[Source<'_>]) -> Result<usize, Errno> {
        let (mut cable, mut taken) = (self.0.lock().unwrap(), 0);
        for part in parts {
            let bytes = part.split_at(cable.piece - taken).0.to_vec();
            taken += bytes.len();
            cable.towards[1 - self.1].extend(&bytes);
        }
        Ok(taken)
    }

    fn receive(&mut self, parts: &[Sink<'_>]) -> Result<usize, Errno> {
        let (Cable { towards, piece }, mut given) = (&mut *self.0.lock().unwrap(), 0);
        let arrived = &mut towards[self.1];
        for part in parts {
            let length = part.len().min(*piece - given).min(arrived.len());
            part.copy_from(arrived.make_contiguous()[..length].into());
            arrived.drain(..length);
            given += length;
        }
        Ok(given)
    }

    fn unacknowledged(&mut self) -> usize {
        self.0.lock().unwrap().towards[1 - self.1].len().saturating_sub(WINDOW)
    }
}

struct Streaming {
    plug: Plug,
    terms: Terms,
    stream: Option<Stream>,
    scratch: Scratch,
}

impl Transport for Streaming {
    fn add_qp(&mut self, _: &Verbs, _: QpId) -> Result<Qpn, Refusal> {
        Ok(Qpn::new(2))
    }

    fn check_address(&self, _: &Verbs, _: &Address) -> Result<(), Refusal> {
        Ok(())
    }

    fn notice(&mut self, _: &mut Verbs, notice: Notice) {
        if let Notice::Moved { qp, to, .. } = notice {
            self.stream = (to == QpState::Rts).then(|| Stream::new(qp, self.terms));
        }
    }

    fn transmit(&mut self, _: &mut Verbs, _: QpId) {}

    fn progress(&mut self, verbs: &mut Verbs, _: Caller) -> bool {
        let Self { plug, stream: Some(stream), scratch, .. } = self else { return false };
        stream.complete_acknowledged(verbs, plug);
        if let Err(end) = stream.receive(verbs, plug, scratch).and_then(|_| stream.transmit(verbs, plug, scratch)) {
            assert_eq!(verbs.qp(stream.qp()).state(), QpState::Error);
            plug.0.lock().unwrap().towards[1 - plug.1].extend(stream.last_bytes(end));
            self.stream = None;
        }
        true
    }

    fn descriptor_ready(&mut self, _: &mut Verbs, _: u64) {}

    fn watch(&mut self, _: bool) {}
}

fn setup(sender: Role, bytes: &[u8]) -> Option<Setup> {
    match Setup::parse(sender, bytes) {
        Ok(Parsed::Whole(setup)) => Some(setup),
        Ok(Parsed::Needs(_)) => Setup::parse_short_rejection(bytes),
        Err(bad) => {
            crate::expect_plain(&bad.to_string());
            None
        }
    }
}

/// The first two steps stand in for the request and the reply, if they are such.
fn handshake(script: &mut Bytes<'_>) -> Option<[Terms; 2]> {
    let path = negotiate::Path { needs_crc: script.u8() & 1 != 0, max_payload: script.pick(&[wire::MAX_PAYLOAD, 512]) };
    let ours = CmParams { responder_depth: 4, requester_depth: 4, ..CmParams::default() };
    let [request, reply] = [Role::Initiator, Role::Responder].map(|sender| {
        let length = script.u8().into();
        setup(sender, script.take(length))
    });
    let request = request.unwrap_or_else(|| negotiate::request(&ours, path));
    assert!(setup(Role::Responder, &negotiate::reject(&request, vec![]).encode(Role::Responder)).is_some());
    let (our_reply, responders) = negotiate::accept(&request, ours.clone(), path);
    let our_reply = setup(Role::Responder, &our_reply.encode(Role::Responder)).expect("we sent nonsense");
    Some([negotiate::conclude(&reply.unwrap_or(our_reply), &ours, path).ok()?, responders])
}

pub fn run(input: &[u8]) {
    let mut script = Bytes(input);
    let Some(terms) = handshake(&mut script) else { return };
    let mut cable = Arc::new(Mutex::new(Cable::default()));
    let mut ends = [0, 1].map(|side| {
        let device = Profile { protocol: Protocol::Iwarp, capabilities: *CAPABILITIES, ..nicless_shm::describe() };
        let (plug, scratch) = (Plug(Arc::clone(&cable), side), Scratch::default());
        let mut end = End::new(device, Streaming { plug, terms: terms[side], stream: None, scratch }, Service::Rc);
        end.connect(Address::default(), Qpn::new(2));
        end
    });
    dialogue::play(&mut cable, &mut ends, script);
    ends.iter_mut().for_each(End::finish);
}

static CAPABILITIES: std::sync::LazyLock<Capabilities> =
    std::sync::LazyLock::new(|| nicless_iwarp::describe(&Default::default()).unwrap().capabilities);

impl Medium for Arc<Mutex<Cable>> {
    const LONGEST: u32 = 70_000;

    fn run(&mut self, ends: &mut [End; 2], mut choices: Bytes<'_>) {
        let (side, rounds) = (choices.pick(&[0, 1]), choices.u8() % 8);
        self.lock().unwrap().piece = usize::from(choices.u16().wrapping_sub(1)) + 1;
        (0..rounds).for_each(|_| _ = ends[side].host.device().worker().progress(Caller::Poller));
    }

    fn spoil(&mut self, _: &mut [End; 2], side: usize, mut choices: Bytes<'_>) {
        let (reseals, skipped, mut cable) = (choices.u8() & 1 != 0, choices.u16(), self.lock().unwrap());
        let mut bytes = cable.towards[side].make_contiguous();
        choices.spoil(bytes.iter_mut().skip(skipped.into()));
        while reseals
            && let Some(length) = bytes.first_chunk().copied().map(wire::frame_length)
            && let Some(frame) = bytes.split_off_mut(..length)
        {
            wire::seal(frame);
        }
    }

    fn forge(&mut self, _: &mut [End; 2], side: usize, choices: Bytes<'_>) {
        self.lock().unwrap().towards[side].extend(choices.0);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = [dialogue::seeds(&[0; 4], &[0, 7]), dialogue::seeds(&[1, 1, 0, 0], &[3])].concat();
    for capture in captures::of("iwarp") {
        let mut seed = vec![0, 0];
        capture.iter().take(2).for_each(|(_, setup)| seed.extend([&[setup.len() as u8], &setup[..]].concat()));
        seed.extend([step(RECEIVE + 1, &[&[5, 1]]).repeat(3), step(POST, &[&[4, 0, 13]])].concat());
        for (is_first, bytes) in capture.iter().skip(2).take(8) {
            let side = u8::from(*is_first);
            seed.extend([step(FORGE + side, &[bytes]), step(RUN, &[&[side, 2]])].concat());
        }
        seeds.push(seed);
    }
    seeds
}
