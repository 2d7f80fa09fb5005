//! MPA's setup frames, and then DDP and RDMAP on the terms that they lead to, in the simulator.

use std::time::Duration;

use nicless_core::{Caller, CmEventKind, ConnectOptions, Service};
use nicless_iwarp::engine::negotiate::{self, Path};
use nicless_iwarp::wire::{self, Parsed, Role, Setup};
use nicless_sim::iwarp::{Tcp, TcpConditions};
use nicless_sim::{Cluster, Conditions, LATENCY, World};

use crate::captures;
use crate::dialogue::{self, FORGE, Medium, POST, RECEIVE, RUN};
use crate::end::End;
use crate::script::{Bytes, step};

const PORT: u16 = 7471;

struct Wire {
    world: World,
    tcp: Tcp,
}

impl Wire {
    /// Lets `span` pass, and runs no host meanwhile.
    fn skip(&self, span: Duration) {
        let limit = self.world.now() + span;
        while self.world.next_event(limit).is_some() {}
    }

    /// Lets `side` read a setup frame: the script's if it has one, or else the peer's. Says whether it had.
    fn deliver_setup(&self, end: &mut End, side: usize, script: &mut Bytes<'_>) -> bool {
        let length = script.u8().into();
        let bytes = script.take(length);
        if !bytes.is_empty() {
            check_formats([Role::Responder, Role::Initiator][side], bytes);
            self.tcp.intercept(side);
            self.tcp.inject(side, bytes);
        }
        // The initiator may pause after the reply.
        for span in [LATENCY, Duration::from_secs(1)] {
            self.skip(span);
            end.host.poll(Caller::Thread);
        }
        !bytes.is_empty()
    }
}

fn check_formats(sender: Role, bytes: &[u8]) {
    let setup = match Setup::parse(sender, bytes) {
        Ok(Parsed::Whole(setup)) => Some(setup),
        Ok(Parsed::Needs(_)) => Setup::parse_short_rejection(bytes),
        Err(bad) => return crate::expect_plain(&bad.to_string()),
    };
    if let Some(request) = setup {
        let rejection = negotiate::reject(&request, vec![]).encode(Role::Responder);
        assert!(matches!(Setup::parse(Role::Responder, &rejection), Ok(Parsed::Whole(_))), "we sent nonsense");
    }
}

pub fn run(input: &[u8]) {
    let mut script = Bytes(input);
    let path = Path { needs_crc: script.u8() & 1 != 0, max_payload: script.pick(&[wire::MAX_PAYLOAD, 512]) };
    let world = World::new(0, Conditions::default());
    let tcp = Tcp::with(&world, TcpConditions { path, window: 1000, ..TcpConditions::CLEAR });
    let mut cluster = Cluster::with_backend(tcp.clone(), world.clone(), 2);
    let (mut wire, mut ends) = (Wire { world, tcp }, [(); 2].map(|()| End::of(cluster.hosts.remove(0), Service::Rc)));

    let [client, server] = &mut ends;
    let options = || ConnectOptions { requester_depth: Some(4), responder_depth: Some(4), ..Default::default() };
    server.host.listen(PORT);
    client.host.connect_with((server.host.address, PORT).into(), client.qp, options());
    let has_forged_request = wire.deliver_setup(server, 1, &mut script);
    if let Some(request) = server.host.cm_events.iter().find(|event| event.kind == CmEventKind::ConnectRequest) {
        // It is refused if the initiator has not waited for it.
        let _ = server.host.try_accept(request.id, server.qp, options());
    }
    let has_forged_reply = wire.deliver_setup(client, 0, &mut script);
    let is_established = client.host.cm_events.iter().any(|event| event.kind == CmEventKind::Established);
    assert!(is_established || has_forged_request || has_forged_reply, "two sound ends did not connect");

    dialogue::play(&mut wire, &mut ends, script);
    ends.iter_mut().for_each(End::finish);
}

impl Medium for Wire {
    const LONGEST: u32 = 70_000;

    fn run(&mut self, ends: &mut [End; 2], mut choices: Bytes<'_>) {
        let (side, rounds, piece) = (choices.pick(&[0, 1]), choices.u8() % 8, choices.u16());
        self.tcp.change_conditions(|tcp| (tcp.cuts, tcp.piece) = (if piece == 0 { 0 } else { 100 }, piece.into()));
        let span = choices.pick(&[LATENCY, LATENCY, Duration::from_secs(1)]);
        for _ in 0..rounds {
            self.skip(span);
            ends[side].host.poll(Caller::Thread);
        }
    }

    fn spoil(&mut self, _: &mut [End; 2], side: usize, mut choices: Bytes<'_>) {
        let (reseals, skipped) = (choices.u8() & 1 != 0, choices.u16());
        self.tcp.flow(side, |flow| {
            let mut bytes = flow.unread.make_contiguous();
            choices.spoil(bytes.iter_mut().skip(skipped.into()));
            while reseals
                && let Some(length) = bytes.first_chunk().copied().map(wire::frame_length)
                && let Some(frame) = bytes.split_off_mut(..length)
            {
                wire::seal(frame);
            }
        });
    }

    fn forge(&mut self, _: &mut [End; 2], side: usize, choices: Bytes<'_>) {
        self.tcp.inject(side, choices.0);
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
