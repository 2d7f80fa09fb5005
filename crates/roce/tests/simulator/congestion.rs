//! Congestion notification packets, in both directions.

use std::time::Duration;

use nicless_core::{Operation, Psn, Service, Status, Tag};
use nicless_roce::wire::{Body, Header, Marks, Part, Path, Reth};
use nicless_sim::{QKEY, remote};

use crate::pair::Pair;

const SERVICES: [Service; 3] = [Service::Rc, Service::Uc, Service::Ud];

fn carry(pair: &mut Pair, traffic_class: u8, header: Header) {
    let path = Path { traffic_class, ..pair.path_to(1) };
    pair.network().carry(path, header.to_packet(&[]));
}

fn cnp(pair: &Pair) -> Header {
    Header {
        psn: Psn::new(0),
        marks: Marks { congested: true, ..Marks::default() },
        ..pair.header(0, Body::Congestion)
    }
}

#[test]
fn a_mark_or_a_full_socket_draws_one_cnp_in_50_us_for_the_sender() {
    for service in SERVICES {
        for (traffic_class, overrun, cnps) in [(0b01, false, 0), (0b10, false, 0), (0b11, false, 20), (0, true, 20)] {
            let mut pair = Pair::of(service);
            let source = pair.number(0);
            let body = match service {
                Service::Ud => Body::Datagram { qkey: QKEY, source, immediate: None },
                _ => Body::Write { part: Part::ONLY, target: Reth::default(), immediate: None },
            };
            pair.network().overrun = overrun;
            for index in 0..100 {
                let header = Header { service, ..pair.header(index, body) };
                carry(&mut pair, traffic_class, header);
                pair.run_for(Duration::from_micros(10));
            }
            pair.run_for(Duration::from_millis(1));
            let heard = pair.hosts[0].counter("congestion_notices");
            assert_eq!(
                (pair.hosts[1].counter("cnps_sent"), heard, pair.hosts[0].counter("cnps_sent")),
                (cnps, cnps, 0)
            );
        }
    }
}

#[test]
fn cnps_slow_every_service_down_and_fail_nothing() {
    for service in SERVICES {
        let [calm, congested] = [false, true].map(|is_congested| {
            let mut pair = Pair::of(service);
            let (buffers, began) = ([0, 1].map(|side| pair.hosts[side].blank(2000)), pair.world.now());
            for id in 0..500 {
                pair.post_receive(0, id, buffers[0]);
                pair.post(1, id, Operation::Send { tag: Tag::None }, nicless_core::Sge { length: 1500, ..buffers[1] });
            }
            while pair.hosts[1].sent.len() < 500 || pair.hosts[0].received.len() < 500 {
                if is_congested {
                    let header = cnp(&pair);
                    carry(&mut pair, 0, header);
                }
                pair.run_for(Duration::from_micros(10));
                assert!(pair.world.now() < began + Duration::from_secs(1), "{service} has stopped");
            }
            assert!(pair.hosts[1].sent.iter().all(|done| done.status == Status::Success));
            pair.world.now() - began
        });
        assert!(congested > 2 * calm, "{service}: {congested:?} against {calm:?}");
    }
}

#[test]
fn a_cnp_pauses_the_responses_to_a_long_read() {
    let mut pair = Pair::of(Service::Rc);
    let at = remote(pair.hosts[1].blank(1 << 20));
    for header in [pair.header(0, Body::ReadRequest(Reth { at, length: 1 << 20 })), cnp(&pair)] {
        carry(&mut pair, 0, header);
    }
    pair.run_for(Duration::from_micros(100));
    assert_eq!(pair.network().sent.len(), 256);
    pair.run_for(Duration::from_micros(100));
    assert_eq!(pair.network().sent.len(), 1024);
}
