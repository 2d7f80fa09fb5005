//! Single rules of RC, packet by packet.

use std::time::Duration;

use nicless_core::{Atomic, Mtu, Operation, QpState, Rejection, Remote, Status, Tag};
use nicless_roce::wire::{Body, Header, Part, Reth, Syndrome};
use nicless_sim::{attributes, remote};

use crate::pair::Pair;

const SEND: Operation = Operation::Send { tag: Tag::None };

/// Each acknowledgement's syndrome, and its PSN counted from the first.
fn syndromes(answers: &[Header]) -> Vec<(Syndrome, i32)> {
    let said = |answer: &Header| match answer.body {
        Body::Acknowledge(aeth) => Some((aeth.syndrome, answer.psn.ahead_of(attributes().send_psn))),
        _ => None,
    };
    answers.iter().filter_map(said).collect()
}

fn write(pair: &mut Pair, length: u32) {
    let (local, target) = (pair.hosts[0].blank(length), pair.hosts[1].blank(length));
    pair.post(0, 0, Operation::Write { to: remote(target), immediate: None }, local);
}

#[test]
fn duplicate_write_is_acked_but_not_applied() {
    let mut pair = Pair::calm(|_| ());
    let target = pair.hosts[1].blank(4);
    let header = pair
        .header(0, Body::Write { part: Part::ONLY, target: Reth { at: remote(target), length: 4 }, immediate: None });
    assert_eq!(syndromes(&pair.inject(header, b"once")), [(Syndrome::ACK, 0)]);
    assert_eq!(syndromes(&pair.inject(header, b"anew")), [(Syndrome::ACK, 0)]);
    assert_eq!(pair.hosts[1].load(target), b"once");
}

#[test]
fn duplicate_atomic_gets_the_first_answer_again() {
    let mut pair = Pair::calm(|_| ());
    let word = pair.hosts[1].store(&5u64.to_ne_bytes());
    let header = pair.header(0, Body::Atomic { at: remote(word), atomic: Atomic::FetchAdd { add: 1 } });
    for _ in 0..2 {
        assert!(matches!(
            pair.inject(header, &[])[..],
            [Header { body: Body::AtomicAcknowledge { original: 5, .. }, .. }]
        ));
    }
    assert_eq!(pair.hosts[1].load(word), 6u64.to_ne_bytes());
}

#[test]
fn duplicate_atomic_write_is_answered_but_not_applied() {
    let mut pair = Pair::calm(|_| ());
    let word = pair.hosts[1].blank(8);
    for value in [*b"original", *b"repeated"] {
        let header = pair.header(0, Body::AtomicWrite { target: Reth { at: remote(word), length: 8 }, value });
        assert!(matches!(
            pair.inject(header, &[])[..],
            [Header { body: Body::ReadResponse { part: Part::ONLY, .. }, .. }]
        ));
    }
    assert_eq!(pair.hosts[1].load(word), b"original");
}

#[test]
fn read_is_resumed_from_the_middle() {
    let mut pair = Pair::calm(|_| ());
    let mut at = remote(pair.hosts[1].blank(3000));
    assert_eq!(pair.inject(pair.header(0, Body::ReadRequest(Reth { at, length: 3000 })), &[]).len(), 3);
    at.address += 2048;
    let again = pair.header(2, Body::ReadRequest(Reth { at, length: 952 }));
    assert!(
        matches!(pair.inject(again, &[])[..], [Header { psn, body: Body::ReadResponse { part: Part::ONLY, .. }, .. }] if psn == again.psn)
    );
}

#[test]
fn ack_waits_behind_a_long_read() {
    let mut pair = Pair::calm(|_| ());
    let at = remote(pair.hosts[1].blank(1 << 20));
    pair.world.change_conditions(|network| network.back_pressure = 100);
    pair.inject(pair.header(0, Body::ReadRequest(Reth { at, length: 1 << 20 })), &[]);
    let empty_write = Body::Write { part: Part::ONLY, target: Reth::default(), immediate: None };
    assert_eq!(pair.inject(pair.header(1024, empty_write), &[]), []);
    pair.world.change_conditions(|network| network.back_pressure = 0);
    pair.run_for(Duration::from_millis(10));
    assert!(pair.network().sent.iter().map(|answer| answer.psn.ahead_of(attributes().send_psn)).eq(0..=1024));
}

#[test]
fn fatal_nak_waits_behind_a_long_read_and_nothing_after_it_is_served() {
    let mut pair = Pair::calm(|_| ());
    let [source, target] = [1 << 20, 4].map(|length| remote(pair.hosts[1].blank(length)));
    let write = |at| Body::Write { part: Part::ONLY, target: Reth { at, length: 4 }, immediate: None };
    pair.world.change_conditions(|network| network.back_pressure = 100);
    pair.inject(pair.header(0, Body::ReadRequest(Reth { at: source, length: 1 << 20 })), &[]);
    for at in [Remote { key: !target.key, ..target }, target] {
        assert_eq!(pair.inject(pair.header(1024, write(at)), b"late"), []);
    }
    pair.world.change_conditions(|network| network.back_pressure = 0);
    pair.run_for(Duration::from_millis(10));
    let sent = pair.network().sent.clone();
    assert!(sent.iter().map(|answer| answer.psn.ahead_of(attributes().send_psn)).eq(0..=1024));
    assert_eq!(syndromes(&sent), [(Syndrome::Rejected(Rejection::Access), 1024)]);
    assert_eq!(pair.hosts[1].inspect(pair.qps[1], |qp| qp.state()), QpState::Error);
}

#[test]
fn gap_draws_one_nak() {
    let mut pair = Pair::calm(|_| ());
    let send = Body::Send { part: Part::ONLY, tag: Tag::None };
    assert_eq!(syndromes(&pair.inject(pair.header(1, send), &[])), [(Syndrome::OutOfSequence, 0)]);
    assert_eq!(pair.inject(pair.header(2, send), &[]), []);
}

#[test]
fn nak_is_repeated_each_time_that_the_missing_packet_is_lost_again_but_not_for_all_retries() {
    let mut pair = Pair::calm(|_| ());
    let write = Body::Write { part: Part::ONLY, target: Reth::default(), immediate: None };
    let mut pass = |psns: &[u32]| -> Vec<_> {
        psns.iter().flat_map(|&psn| syndromes(&pair.inject(pair.header(psn, write), &[]))).collect()
    };
    (0..6).for_each(|_| assert_eq!(pass(&[2, 3, 5]), [(Syndrome::OutOfSequence, 0)]));
    assert_eq!(pass(&[2, 3, 5]), []);
    assert_eq!(pass(&[0, 2, 2]), [(Syndrome::ACK, 0), (Syndrome::OutOfSequence, 1), (Syndrome::OutOfSequence, 1)]);
}

#[test]
fn nak_is_repeated_in_silence_only_after_an_overrun() {
    for (overrun, naks) in [(false, 1), (true, 6)] {
        let mut pair = Pair::calm(|_| ());
        pair.network().overrun = overrun;
        pair.inject(pair.header(1, Body::Send { part: Part::ONLY, tag: Tag::None }), &[]);
        pair.run_for(Duration::from_secs(10));
        assert_eq!(syndromes(&pair.network().sent), vec![(Syndrome::OutOfSequence, 0); naks]);
    }
}

#[test]
fn request_that_breaks_the_rules_is_invalid_and_writes_nothing() {
    let (first, middle) = (Part { first: true, last: false }, Part { first: false, last: false });
    for (part, announced, carried) in
        [(Part::ONLY, 8, 12), (Part::ONLY, 8, 4), (first, 8, 1024), (middle, 8, 1024), (Part::ONLY, 2048, 2048)]
    {
        let mut pair = Pair::calm(|_| ());
        let target = pair.hosts[1].blank(2048);
        let body = Body::Write { part, target: Reth { at: remote(target), length: announced }, immediate: None };
        let answers = pair.inject(pair.header(0, body), &vec![1; carried]);
        assert_eq!(syndromes(&answers), [(Syndrome::Rejected(Rejection::InvalidRequest), 0)]);
        assert!(pair.hosts[1].load(target) == [0; 2048]);
    }
}

#[test]
fn acks_are_coalesced_and_nothing_is_sent_twice_without_loss() {
    let mut pair = Pair::calm(|_| ());
    write(&mut pair, 1 << 20);
    assert_eq!(pair.finish(1), Status::Success);
    let sent = pair.network().sent.clone();
    let acks = syndromes(&sent).len();
    assert!(sent.len() - acks == 1024 && acks < 256, "{} packets, {acks} ACKs", sent.len());
}

#[test]
fn no_more_reads_are_in_flight_than_max_rd_atomic() {
    let mut pair = Pair::calm(|ours| ours.requester_depth = 2);
    pair.world.change_conditions(|network| network.loss = 100);
    let (local, source) = (pair.hosts[0].blank(8), pair.hosts[1].blank(8));
    (0..5).for_each(|id| pair.post(0, id, Operation::Read { from: remote(source) }, local));
    pair.run_for(Duration::from_millis(50));
    assert_eq!(pair.network().sent.len(), 2);
}

#[test]
fn silence_fails_after_retry_cnt_timeouts_and_no_sooner() {
    for answered_before in [0, 1] {
        let mut pair = Pair::calm(|ours| ours.retry_count = 2);
        (0..answered_before).for_each(|_| write(&mut pair, 8));
        pair.run_for(Duration::from_millis(1));
        pair.world.change_conditions(|network| network.loss = 100);
        let began = pair.world.now();
        write(&mut pair, 8);
        assert_eq!(pair.finish(answered_before + 1), Status::RetryExceeded);
        assert_eq!(pair.world.now() - began, 3 * Duration::from_nanos(4096 << 14));
        assert_eq!(pair.cause(0).contains("never answered"), answered_before == 0);
    }
}

#[test]
fn rnr_fails_after_rnr_retry_waits() {
    let mut pair = Pair::calm(|ours| ours.rnr_retry = 3);
    let (local, began) = (pair.hosts[0].blank(8), pair.world.now());
    pair.post(0, 0, SEND, local);
    assert_eq!(pair.finish(1), Status::RnrRetryExceeded);
    assert_eq!(syndromes(&pair.network().sent), [(Syndrome::NotReady { timer: 12 }, 0); 4]);
    assert!(pair.world.now() - began >= 3 * Duration::from_micros(640));
}

#[test]
fn wrong_psn_in_either_direction_names_the_one_expected() {
    for offset in [100, 100u32.wrapping_neg()] {
        let mut pair = Pair::calm(|ours| ours.send_psn = ours.send_psn + offset);
        write(&mut pair, 8);
        assert_eq!(pair.finish(1), Status::RetryExceeded);
        assert!(pair.cause(0).contains("expects PSN 0xfffffe"), "{}", pair.cause(0));
    }
}

#[test]
fn unequal_mtus_are_explained_at_both_ends() {
    for mtu in [Mtu::B512, Mtu::B2048] {
        let mut pair = Pair::calm(|ours| ours.path_mtu = mtu);
        write(&mut pair, 5000);
        assert_eq!(pair.finish(1), Status::RemoteInvalidRequest);
        assert!(pair.cause(0).contains("MTU") && pair.cause(1).contains(&format!("is {mtu} and")));
    }
}

#[test]
fn the_ack_has_left_when_a_receive_completes_however_promptly_the_program_replies() {
    let mut pair = Pair::calm(|_| ());
    let (buffers, pinger) = ([0, 1].map(|side| pair.hosts[side].blank(8)), pair.number(0));
    for round in 1..100 {
        (0..2).for_each(|side| pair.post_receive(side, 0, buffers[side]));
        pair.post(0, 0, SEND, buffers[0]);
        pair.run_until(Duration::from_secs(1), |hosts| hosts[1].received.len() == round);
        let last = pair.network().sent.iter().rfind(|sent| sent.destination == pinger).copied();
        assert_eq!(syndromes(last.as_slice()), [(Syndrome::ACK, round as i32 - 1)]);
        pair.post(1, 0, SEND, buffers[1]);
        pair.run_until(Duration::from_secs(1), |hosts| hosts[0].received.len() == round);
    }
}
