//! RoCE's packets, with or without TID READ: the formats alone, and then in the engine, on the
//! simulator's network.

use std::time::Duration;

use nicless_core::*;
use nicless_roce::wire::{Body, Envelope, ICRC, UDP_PORT, coalesced, decode, icrc};
use nicless_sim::roce::{FIRST_FLOW_PORT, Roce};
use nicless_sim::{Backend, Cluster, Conditions, LATENCY, World};

use crate::captures;
use crate::dialogue::{self, FORGE, Medium, POST, RECEIVE, RUN, SPOIL};
use crate::end::{End, PAST_A_SEGMENT, REGION, tail};
use crate::script::{Bytes, step};

/// The ends have taken its hosts.
struct Wire<const TID: bool>(Cluster<Roce>);

pub fn run<const TID: bool>(input: &[u8]) {
    let mut script = Bytes(input);
    let kind = usize::from(script.u8());
    let service = if TID { Service::Rc } else { [Service::Rc, Service::Uc, Service::Ud][kind % 3] };
    let world = World::new(script.u8().into(), Conditions::default());
    let backend = Roce::new(&world);
    let mut network = backend.network();
    (network.link_mtu, network.receive_buffer) = ([65_536, 9000][kind % 2], 425_984);
    (0..2).for_each(|side| network.machine(side).flows = TID.then_some(1));
    drop(network);
    let mut wire = Wire::<TID>(Cluster::with_backend(backend, world, 2));
    let mut ends = [(); 2].map(|()| End::of(wire.0.hosts.remove(0), service));
    for side in [0, 1] {
        let (path, peer) = (ends[1 - side].host.path(), ends[1 - side].number());
        ends[side].connect(path, peer);
    }
    dialogue::play(&mut wire, &mut ends, script);

    // Whatever was said, each request succeeds or fails once the network is left alone.
    wire.0.world.change_conditions(|network| *network = Conditions::default());
    let done = (0..100_000).any(|_| {
        wire.advance(&mut ends, Duration::from_secs(1));
        !ends.iter().any(End::is_sending)
    });
    assert!(done, "a request hangs");
    ends.iter_mut().for_each(End::finish);
}

impl<const TID: bool> Wire<TID> {
    fn advance(&self, ends: &mut [End; 2], most: Duration) {
        let world = &self.0.world;
        world.next_moment(world.now() + most);
        for End { host, .. } in ends {
            if host.device().worker().progress(Caller::Poller) {
                world.wake_at(host.index, world.now() + LATENCY);
            }
        }
    }

    /// Sends a packet with a good ICRC, which the network does not harm.
    fn inject(&self, side: usize, port: u16, mut packet: Vec<u8>) {
        check_formats(&packet);
        if let Ok((mut header, _)) = decode(&packet)
            && let Body::TidRequest(request) = &mut header.body
            && request.port != UDP_PORT
        {
            // The simulated hosts have no other ports.
            request.port = FIRST_FLOW_PORT + request.port.wrapping_sub(FIRST_FLOW_PORT) % 2;
            packet = header.to_packet(&[]);
        }
        packet.resize(packet.len().max(nicless_roce::wire::BTH + ICRC), 0);
        let (world, mut network) = (&self.0.world, self.0.backend.network());
        let (path, conditions) = (network.path(1 - side, side), world.conditions());
        world.change_conditions(|faults| *faults = Conditions::default());
        network.carry_to(path, port, packet, |_| ());
        world.change_conditions(|faults| *faults = conditions);
    }
}

impl<const TID: bool> Medium for Wire<TID> {
    const LONGEST: u32 = if TID { REGION } else { 70_000 };

    fn run(&mut self, ends: &mut [End; 2], mut choices: Bytes<'_>) {
        let (most, rounds) = (choices.pick(&[10, 10, 1000, 1_000_000]), choices.u8() % 8);
        let mut chance = || choices.pick(&[0, 10, 100]);
        self.0.world.change_conditions(|faults| {
            (faults.loss, faults.duplication, faults.reordering, faults.back_pressure) =
                (chance(), chance(), chance(), chance());
        });
        (0..rounds).for_each(|_| self.advance(ends, Duration::from_micros(most)));
    }

    fn spoil(&mut self, ends: &mut [End; 2], side: usize, mut choices: Bytes<'_>) {
        let sent = self.0.backend.network().sent.clone();
        let mut to_side = sent.iter().rev().filter(|header| header.destination == ends[side].number());
        let Some(header) = to_side.nth(choices.u8().into()) else { return };
        let is_for_flow = matches!(header.body, Body::TidResponse { .. });
        let (port, longest) = if is_for_flow { (FIRST_FLOW_PORT, 65_000) } else { (UDP_PORT, 4200) };
        let mut packet = header.to_packet(&vec![0xee; usize::from(choices.u16() % longest)]);
        choices.spoil(&mut packet);
        self.inject(side, port, packet);
    }

    /// Puts the right numbers into a captured packet, as far as the first byte says.
    fn forge(&mut self, ends: &mut [End; 2], side: usize, mut choices: Bytes<'_>) {
        let (mends, before_end) = (choices.u8(), choices.u16());
        let port = if TID && mends & 4 != 0 { FIRST_FLOW_PORT } else { UDP_PORT };
        let Some((mut header, payload)) = decode(choices.0).ok().filter(|_| mends & 1 != 0) else {
            return self.inject(side, port, choices.0.to_vec());
        };
        header.destination = ends[side].number();
        let place = Remote { address: tail(ends[side].whole, before_end.into()).address, key: ends[side].whole.key };
        let mut payload = payload.to_vec();
        match &mut header.body {
            _ if mends & 2 == 0 => {}
            Body::Coalesced => payload = aimed_at(place, &payload),
            Body::Write { target, .. } | Body::ReadRequest(target) => target.at = place,
            Body::Atomic { at, .. } => *at = place,
            _ => {}
        }
        self.inject(side, port, header.to_packet(&payload));
    }
}

/// The same coalesced packet, with every WRITE going to `place`.
fn aimed_at(place: Remote, entries: &[u8]) -> Vec<u8> {
    let (mut aimed, mut end) = (entries.to_vec(), 0);
    for (entry, message) in coalesced::entries(entries) {
        let entry = coalesced::Entry { target: entry.target.map(|_| place), ..entry };
        end += entry.write(message.into(), &mut aimed[end..]).expect("it is as long as before");
    }
    aimed
}

/// A script that forges a coalesced packet of two SENDs and a WRITE. No capture has one.
fn coalesced_seed() -> Vec<u8> {
    let headers = [0xc2, 0x40, 0xff, 0xff, 0, 0, 0, 0, 0x80, 0, 1, 0, 0, 0, 0, 1];
    let (send, send_with_immediate) = ([0, 0, 0, 4, 1, 2, 3, 4], [2, 0, 0, 1, 0, 0, 0, 9, 7, 0, 0, 0]);
    let write = [&[1, 0, 0, 4][..], &[0; 12], &[5, 6, 7, 8]].concat();
    let packet = [&headers[..], &send, &send_with_immediate, &write, &[0; ICRC]].concat();
    assert!(decode(&packet).is_ok_and(|(header, _)| header.body == Body::Coalesced));
    let forged = step(FORGE + 1, &[&[3, 0, 16], &packet]);
    [vec![0, 0], step(RECEIVE + 1, &[&[5]]).repeat(2), forged, step(RUN, &[&[0, 2]])].concat()
}

fn check_formats(packet: &[u8]) {
    let address = [10, 0, 0, 1].into();
    let path = nicless_roce::wire::Path { source: address, destination: address, traffic_class: 0 };
    if let Ok((header, payload)) = decode(packet) {
        icrc::verify(&mut Envelope { path, ..Envelope::default() }, packet);
        assert_eq!(decode(&header.to_packet(payload)), Ok((header, payload)));
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds: Vec<_> = (0..3).flat_map(|service| dialogue::seeds(&[service, 0], &[0, 4])).collect();
    for capture in captures::of("roce") {
        let service = match capture[0].1[0] >> 5 {
            0 => 0,
            1 => 1,
            _ => 2,
        };
        let mut seed = [vec![service, 0], step(RECEIVE + 1, &[&[5]]).repeat(5), step(POST, &[&[4, 0, 13]])].concat();
        for (is_first, packet) in capture.iter().take(12) {
            seed.extend([step(FORGE + u8::from(*is_first), &[&[3, 0, 16], packet]), step(RUN, &[&[0, 1]])].concat());
        }
        seeds.push(seed);
    }
    seeds.push(coalesced_seed());
    seeds
}

/// READs that qualify, with a harmless copy of a packet after each of the first few hops.
pub fn tid_seeds() -> Vec<Vec<u8>> {
    let script = |link: u8, hops: u8, loses: u8| {
        let (read, hop) = (step(POST, &[&[4, PAST_A_SEGMENT, 0]]), step(RUN, &[&[0, 1]]));
        let spoil = |side| step(SPOIL + side, &[&[0, 0, if side == 0 { 0xf0 } else { 0 }], &[0; 48]]);
        let last_hop = step(RUN, &[&[0, 1, loses]]);
        [vec![link, 0], read.repeat(2), hop.repeat(hops.into()), last_hop, spoil(0), spoil(1), hop].concat()
    };
    let scripts = |link| (0..6).flat_map(move |hops| (0..3).map(move |loses| script(link, hops, loses)));
    (0..2).flat_map(scripts).chain([coalesced_seed()]).collect()
}
