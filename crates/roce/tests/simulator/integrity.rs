//! Which IP identifications a receiver believes. Damage that goes unseen looks like another
//! identification, so each one that is believed stands for a chance of 1 in 2^32.

use std::time::{Duration, Instant};

use nicless_roce::engine::Engine;
use nicless_roce::wire::{Envelope, LONGEST_PACKET, Path, UDP_PORT, icrc};
use nicless_sim::Random;

const RC: u8 = 0x04;
const UD: u8 = 0x64;

struct Receiver {
    engine: Engine,
    now: Instant,
    packet: Vec<u8>,
}

fn envelope(id: u16) -> Envelope {
    let path = Path { source: [192, 0, 2, 1].into(), destination: [192, 0, 2, 2].into(), traffic_class: 0 };
    Envelope { path, source_port: 0xc000, destination_port: UDP_PORT, id, ..Envelope::default() }
}

impl Receiver {
    fn new(opcode: u8) -> Self {
        Self { engine: Engine::new(1, 1 << 20), now: Instant::now(), packet: vec![opcode; 64] }
    }

    fn takes_spoiled(&mut self, id: u16, spoil: impl FnOnce(&mut [u8])) -> bool {
        let mut packet = self.packet.clone();
        icrc::seal(&envelope(id), &mut packet);
        spoil(&mut packet);
        self.engine.check_integrity(self.now, &mut envelope(0), &packet).is_ok()
    }

    fn takes(&mut self, id: u16) -> bool {
        self.takes_spoiled(id, |_| ())
    }

    fn takes_all(&mut self, ids: impl IntoIterator<Item = u16>) -> bool {
        ids.into_iter().all(|id| self.takes(id))
    }

    fn meets_damage(&mut self, id: u16) {
        assert!(!self.takes_spoiled(id, |packet| packet[20] ^= 1));
    }
}

/// What a flipped bit does to the solution depends only on how far into the packet it is.
#[test]
fn no_flipped_bit_passes_for_any_identification() {
    const CONGESTION_BYTE: usize = 4;
    let mut packet = vec![UD; LONGEST_PACKET];
    icrc::seal(&envelope(0), &mut packet);
    for bit in (0..8 * LONGEST_PACKET).filter(|bit| bit / 8 != CONGESTION_BYTE) {
        packet[bit / 8] ^= 1 << (bit % 8);
        assert!(!icrc::verify(&mut envelope(0), &packet), "bit {bit}");
        packet[bit / 8] ^= 1 << (bit % 8);
    }
}

#[test]
fn random_damage_does_not_pass_and_costs_no_whole_packet() {
    for (opcode, stride, between) in [(UD, 0, 1), (UD, 1, 2), (RC, 1, 1000), (RC, 0, u32::MAX), (UD, 1, u32::MAX)] {
        let (mut receiver, mut random, mut id) = (Receiver::new(opcode), Random::new(between.into()), 777 * stride);
        let mut damaged = 0;
        // Without a guard, about five would pass.
        while damaged < 300_000 {
            assert!(receiver.takes(id));
            for _ in 0..between.min(300_000) {
                id = id.wrapping_add(stride);
                let noise = random.u64().to_le_bytes();
                assert!(!receiver.takes_spoiled(id, |packet| packet[20..28].copy_from_slice(&noise)));
                damaged += 1;
            }
            id = id.wrapping_add(stride);
            receiver.now += Duration::from_micros(5);
        }
    }
}

#[test]
fn blocks_that_restart_may_lose_packets_but_never_pass_63() {
    let mut receiver = Receiver::new(UD);
    assert!(receiver.takes_all((0..64).chain(0..10).chain([40, 39, 63, 7, 0])));
    receiver.now += Duration::from_secs(100);
    assert!(!receiver.takes(64) && receiver.takes_all(0..3));
}

#[test]
fn jumps_after_a_pause_are_believed_even_on_a_path_that_does_damage() {
    let (mut receiver, mut random, mut id) = (Receiver::new(UD), Random::new(1), 50_000u16);
    assert!(receiver.takes(id));
    for _ in 0..1000 {
        let ticks = 1 + random.below(1000);
        receiver.now += Duration::from_millis(ticks.into());
        id = id.wrapping_add(1 + random.below(ticks) as u16);
        if random.percent(30) {
            receiver.meets_damage(id);
            id = id.wrapping_add(1);
        }
        assert!(receiver.takes(id));
    }
}

#[test]
fn a_far_jump_of_a_regular_sender_costs_rc_one_packet_and_ud_none() {
    for opcode in [RC, UD] {
        let mut receiver = Receiver::new(opcode);
        assert!(receiver.takes_all((9000..9600).chain(10_000..10_010)));
        assert_eq!(receiver.takes(30_000), opcode == UD);
        assert!(receiver.takes_all([30_001, 50_000, 3000]));
    }
}

#[test]
fn a_sender_without_any_order_gets_through_whether_or_not_there_is_damage() {
    for (opcode, has_damage) in [(RC, false), (UD, false), (RC, true), (UD, true)] {
        let (mut receiver, mut random, mut lost) = (Receiver::new(opcode), Random::new(2), 0);
        for count in 0..10_000 {
            if has_damage && count % 100 == 0 {
                receiver.meets_damage(0);
            }
            lost += u32::from(!receiver.takes(random.u64() as u16));
        }
        assert!(lost <= if has_damage { 5 } else { 0 }, "{lost} lost");
    }
}

#[test]
fn an_address_is_suspect_for_ten_seconds() {
    for (seconds, is_believed) in [(9, false), (11, true)] {
        let mut receiver = Receiver::new(UD);
        receiver.meets_damage(5);
        receiver.now += Duration::from_secs(seconds);
        assert_eq!(receiver.takes(40_000), is_believed);
        assert!(receiver.takes(40_001));
    }
}
