//! TID READ, and what its tests share.

mod conversion;
mod pool;
mod recovery;

use std::sync::LazyLock;

use nicless_core::{Mtu, Operation, QpAttributes, Service, Sge, Status};
use nicless_roce::wire::Body;
use nicless_roce::wire::tid::{Request, SEGMENT};
use nicless_sim::{Conditions, Random, attributes, remote};

use crate::pair::{Devices, Pair};

const PAGE: u32 = 4096;
/// The shortest READ that is converted.
const SHORTEST: u32 = SEGMENT + PAGE;
const MIB: u32 = 1 << 20;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| Random::new(7).bytes(17 * MIB));

fn large_packets() -> [QpAttributes; 2] {
    [QpAttributes { path_mtu: Mtu::B4096, ..attributes() }; 2]
}

fn calm(attributes: [QpAttributes; 2], devices: Devices) -> Pair {
    Pair::calm_with(Service::Rc, attributes, devices)
}

/// A READ by the first host, whose source differs from that of any other.
struct Read {
    id: u64,
    source: Sge,
    sink: Vec<Sge>,
}

impl Read {
    /// Into fresh SGEs, each with its offset in a page and its length.
    fn prepare(pair: &mut Pair, id: u64, shape: &[(u64, u32)]) -> Self {
        let [us, peer] = pair.both();
        let sink: Vec<_> = shape.iter().map(|&(skew, size)| us.blank_in_pages(skew, size)).collect();
        let length = sink.iter().map(|sge| sge.length as usize).sum();
        Self { id, source: peer.store(&NOISE[id as usize * 13..][..length]), sink }
    }

    fn post(self, pair: &mut Pair) -> Self {
        pair.hosts[0].post(pair.qps[0], self.id, Operation::Read { from: remote(self.source) }, &self.sink);
        self
    }

    fn aligned(pair: &mut Pair, id: u64, length: u32) -> Self {
        Self::prepare(pair, id, &[(0, length)]).post(pair)
    }

    /// The start of each page of the sink is blank or right. Looking at every byte after every step would take minutes.
    #[track_caller]
    fn check_so_far(&self, pair: &Pair) {
        let starts = |sge: &Sge| (sge.address..sge.address + u64::from(sge.length)).step_by(PAGE as usize);
        let start_of = |address| pair.hosts[0].bytes(Sge { address, length: 8, key: 0 }).as_source().to_vec();
        let pages = self.sink.iter().flat_map(starts).map(start_of);
        for (page, expected) in pages.zip(NOISE[self.id as usize * 13..].chunks(PAGE as usize)) {
            assert!(page[..8] == [0; 8] || page[..8] == expected[..8], "READ {} shows foreign bytes", self.id);
        }
    }

    #[track_caller]
    fn check(&self, pair: &Pair) {
        let us = &pair.hosts[0];
        let done = us.sent.iter().find(|done| done.wr_id == self.id).expect("it has not completed");
        assert_eq!((done.status, done.length), (Status::Success, self.source.length), "{}", pair.cause(0));
        let mut expected = &NOISE[self.id as usize * 13..];
        for &sge in &self.sink {
            assert!(us.load(sge) == expected.split_off(..sge.length as usize).unwrap(), "READ {} is wrong", self.id);
        }
    }
}

/// The TID READ requests that were sent, lost or not.
fn requests(pair: &Pair) -> Vec<Request> {
    let request = |body| if let Body::TidRequest(request) = body { Some(request) } else { None };
    pair.network().sent.iter().filter_map(|header| request(header.body)).collect()
}

fn counters<const N: usize>(pair: &Pair, names: [&str; N]) -> [u64; N] {
    names.map(|name| pair.hosts[0].counter(name))
}
