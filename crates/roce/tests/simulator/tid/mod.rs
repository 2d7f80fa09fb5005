//! TID READ, and what its tests share.

mod choice;
mod pool;
mod trouble;

use std::sync::LazyLock;

use nicless_core::{Mtu, Operation, QpAttributes, Service, Sge, Status};
use nicless_roce::wire::Body;
use nicless_roce::wire::tid::{Request, SEGMENT};

use crate::host::{Devices, Pair, attributes, remote};
use crate::network::Weather;
use crate::random::Random;

const PAGE: u32 = 4096;
/// The shortest READ that is converted.
const SHORTEST: u32 = SEGMENT + PAGE;
const MIB: u32 = 1 << 20;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| Random::new(7).bytes(17 * MIB));

fn large_packets() -> [QpAttributes; 2] {
    [QpAttributes { path_mtu: Mtu::B4096, ..attributes() }; 2]
}

fn calm(attributes: [QpAttributes; 2], devices: Devices) -> Pair {
    nicless_host::report::log::set_level(nicless_host::report::log::Level::Off);
    Pair::with(1, Weather::default(), Service::Rc, attributes, devices)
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
        let [us, peer] = &mut pair.hosts;
        let sink: Vec<_> = shape.iter().map(|&(skew, size)| us.store_in_pages(skew, &vec![0; size as usize])).collect();
        let length = sink.iter().map(|sge| sge.length as usize).sum();
        Self { id, source: peer.store(&NOISE[id as usize * 13..][..length]), sink }
    }

    fn post(self, pair: &mut Pair) -> Self {
        pair.hosts[0].post_list(self.id, Operation::Read { from: remote(self.source) }, &self.sink);
        self
    }

    fn aligned(pair: &mut Pair, id: u64, length: u32) -> Self {
        Self::prepare(pair, id, &[(0, length)]).post(pair)
    }

    /// The start of each page of the sink is blank or right. Looking at every byte after every step would take minutes.
    #[track_caller]
    fn check_so_far(&self, pair: &Pair) {
        let pages = self.sink.iter().flat_map(|&sge| pair.hosts[0].load(sge).chunks(PAGE as usize));
        for (page, expected) in pages.zip(NOISE[self.id as usize * 13..].chunks(PAGE as usize)) {
            assert!(page[..8] == [0; 8] || page[..8] == expected[..8], "READ {} shows foreign bytes", self.id);
        }
    }

    #[track_caller]
    fn check(&self, pair: &Pair) {
        let us = &pair.hosts[0];
        let done = us.sent.iter().find(|done| done.wr_id == self.id).expect("it has not completed");
        assert_eq!((done.status, done.length), (Status::Success, self.source.length), "{}", us.cause());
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
