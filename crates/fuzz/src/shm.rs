//! shm's records: two simulated devices, and a third party that writes in their links' memory.

use std::time::Duration;

use nicless_core::Service;
use nicless_shm::CopyMode;
use nicless_sim::shm::Shm;
use nicless_sim::{Cluster, Conditions, World};

use crate::dialogue::{self, Medium};
use crate::end::{End, REGION};
use crate::script::Bytes;

/// The size of each of a link's two rings, and how far into each records are looked for.
const RING: usize = 256 << 10;
const SEARCHED: usize = 24 << 10;
const LINE: usize = 64;

/// The time between two turns of a device: enough for a short RNR timer.
const PAUSE: Duration = Duration::from_micros(50);

pub fn run(input: &[u8]) {
    let mut script = Bytes(input);
    let service = script.pick(&[Service::Rc, Service::Uc, Service::Ud]);
    let (copy, publishes) = script.pick(&[(CopyMode::Auto, false), (CopyMode::Auto, true), (CopyMode::Ring, false)]);
    let mut cluster = Cluster::<Shm>::new(World::new(0, Conditions::default()), 0);
    cluster.backend.copy = copy;
    (0..2).for_each(|_| cluster.add_host());
    let mut ends = [(); 2].map(|()| End::of(cluster.hosts.remove(0), service));
    for side in [0, 1] {
        let (path, peer) = (ends[1 - side].host.path(), ends[1 - side].number());
        ends[side].connect(path, peer);
        if publishes {
            ends[side].publish_memory();
        }
    }
    dialogue::play(&mut cluster.backend, &mut ends, script);
    ends.iter_mut().for_each(End::finish);
}

/// Spoils the bytes from a line that is in use on. Requests lie in the first ring, responses in the second.
fn spoil_ring(shm: &Shm, ring: usize, link: usize, mut choices: Bytes<'_>) {
    shm.kernel.visit_link(link, |all| {
        let searched = all.get(ring * RING, SEARCHED).unwrap();
        let mut bytes = searched.as_source().to_vec();
        let mut used = bytes.chunks(LINE).enumerate().rev().filter(|(_, line)| *line != [0; LINE]);
        let Some((line, _)) = used.nth(choices.u8().into()) else { return };
        choices.spoil(&mut bytes[line * LINE..]);
        searched.copy_from(bytes[..].into());
    });
}

impl Medium for Shm {
    const LONGEST: u32 = REGION;

    fn run(&mut self, ends: &mut [End; 2], mut choices: Bytes<'_>) {
        let side = choices.pick(&[0, 1]);
        (0..=choices.u8() % 4).for_each(|_| self.attend(&mut ends[side].host, PAUSE));
    }

    fn spoil(&mut self, _: &mut [End; 2], side: usize, choices: Bytes<'_>) {
        spoil_ring(self, 1 - side, 0, choices);
    }

    fn forge(&mut self, _: &mut [End; 2], side: usize, choices: Bytes<'_>) {
        spoil_ring(self, side, 1, choices);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let kinds = [([0, 0], &[0, 6, 7][..]), ([0, 1], &[7]), ([0, 2], &[7]), ([1, 0], &[0, 7]), ([2, 0], &[0])];
    kinds.iter().flat_map(|(prefix, sizes)| dialogue::seeds(prefix, sizes)).collect()
}
