//! shm's records: two devices of this process, and a third party that writes in their links' memory.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use nicless_core::{Address, Caller, Nic, Service};
use nicless_host::memory::bytes::Sink;
use nicless_host::wait::reactor::Reactor;
use nicless_shm::{CopyMode, Fabric, Shm};

use crate::dialogue::{self, Medium};
use crate::end::{End, REGION};
use crate::script::Bytes;

/// The size of each of a link's two rings, and how far into each records are looked for.
const RING: usize = 256 << 10;
const SEARCHED: usize = 24 << 10;
const LINE: usize = 64;

struct Reactors([Arc<Reactor>; 2]);

pub fn own_fabric() -> Fabric {
    format!("fuzz-{}-{}", std::process::id(), rustix::thread::gettid().as_raw_nonzero()).parse().unwrap()
}

/// Does what the progress thread would.
pub fn attend(nic: &mut Nic, reactor: &Reactor) {
    let mut ready = Vec::new();
    reactor.wait(Some(Duration::ZERO), &mut ready).unwrap();
    ready.iter().filter(|&&token| token != Reactor::ALARM).for_each(|&token| nic.descriptor_ready(0, token));
    assert!((0..10_000).any(|_| !nic.progress(Caller::Thread)), "it never runs out of work");
}

pub fn run(input: &[u8]) {
    let mut script = Bytes(input);
    let service = script.pick(&[Service::Rc, Service::Uc, Service::Ud]);
    let (copy, publishes) = script.pick(&[(CopyMode::Auto, false), (CopyMode::Auto, true), (CopyMode::Ring, false)]);
    let mut reactors = Reactors([(); 2].map(|()| Arc::new(Reactor::new().unwrap())));
    let device = |reactor| End::new(nicless_shm::describe(), Shm::new(own_fabric(), copy, reactor), service);
    let mut ends = reactors.0.clone().map(device);
    for side in [0, 1] {
        let peer = ends[1 - side].number();
        ends[side].connect(Address { lid: nicless_shm::describe().lid, ..Address::default() }, peer);
        if publishes {
            ends[side].publish_memory();
        }
    }
    dialogue::play(&mut reactors, &mut ends, script);
    ends.iter_mut().for_each(End::finish);
}

/// Where links are mapped, oldest first. Only one thread may run this target at a time.
fn links() -> Vec<Range<usize>> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let link = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let [start, end] = <[_; 2]>::from(columns[0].split_once('-')?).map(|number| usize::from_str_radix(number, 16));
        Some((columns[4].parse::<u64>().ok()?, start.ok()?..end.ok()?))
    };
    let mut links: Vec<_> = maps.lines().filter(|line| line.contains("memfd:nicless-link")).filter_map(link).collect();
    links.sort_by_key(|(inode, _)| *inode);
    links.dedup_by_key(|(inode, _)| *inode);
    let halves = |Range { start, end }: Range<usize>| [start..start.midpoint(end), start.midpoint(end)..end];
    links.into_iter().flat_map(|(_, pair)| halves(pair)).collect()
}

/// Spoils the bytes from a line that is in use on. Requests lie in the first ring, responses in the second.
fn spoil_ring(ring: usize, link: usize, mut choices: Bytes<'_>) {
    let Some(range) = links().into_iter().nth(link) else { return };
    // SAFETY: the link is mapped writable until its device next runs, which is on this thread.
    let all = unsafe { Sink::from_raw(std::ptr::with_exposed_provenance_mut(range.start), range.len()) };
    let searched = all.get(ring * RING, SEARCHED).unwrap();
    let mut bytes = searched.as_source().to_vec();
    let mut used = bytes.chunks(LINE).enumerate().rev().filter(|(_, line)| *line != [0; LINE]);
    let Some((line, _)) = used.nth(choices.u8().into()) else { return };
    choices.spoil(&mut bytes[line * LINE..]);
    searched.copy_from(bytes[..].into());
}

impl Medium for Reactors {
    const LONGEST: u32 = REGION;

    fn run(&mut self, ends: &mut [End; 2], mut choices: Bytes<'_>) {
        let side = choices.pick(&[0, 1]);
        (0..=choices.u8() % 4).for_each(|_| attend(&mut ends[side].host.device().worker(), &self.0[side]));
    }

    fn spoil(&mut self, _: &mut [End; 2], side: usize, choices: Bytes<'_>) {
        spoil_ring(1 - side, 0, choices);
    }

    fn forge(&mut self, _: &mut [End; 2], side: usize, choices: Bytes<'_>) {
        spoil_ring(side, 1, choices);
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let kinds = [([0, 0], &[0, 6, 7][..]), ([0, 1], &[7]), ([0, 2], &[7]), ([1, 0], &[0, 7]), ([2, 0], &[0])];
    kinds.iter().flat_map(|(prefix, sizes)| dialogue::seeds(prefix, sizes)).collect()
}
