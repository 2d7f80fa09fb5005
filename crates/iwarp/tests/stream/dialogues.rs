//! iWARP's rules, with the test as the peer.

use nicless_core::{Atomic, CmParams, Fault, Operation, Remote, Status, Tag};
use nicless_iwarp::engine::{Terms, negotiate};
use nicless_iwarp::wire::{Cause, Enhanced, Header, Opcode, ReadRequest, ReadyKinds, Role, Setup, Terminate};
use zerocopy::IntoBytes;

use crate::pair::{INITIATOR, Pair, READ_DEPTH, RESPONDER, at, terms};

const SEND: Operation = Operation::Send { tag: Tag::None };

fn untagged(opcode: Opcode, msn: u32, payload: &[u8]) -> Vec<u8> {
    Header { msn, ..Header::of(opcode) }.frame(payload, false)
}

fn read(msn: u32, from: Remote, length: u32) -> Vec<u8> {
    let (source_stag, source_offset) = (from.key.into(), from.address.into());
    let request = ReadRequest { length: length.into(), source_stag, source_offset, ..ReadRequest::default() };
    untagged(Opcode::ReadRequest, msn, request.as_bytes())
}

fn opcodes(frames: &[(Header, Vec<u8>)]) -> Vec<Opcode> {
    frames.iter().map(|frame| frame.0.opcode).collect()
}

fn last_words(frames: &[(Header, Vec<u8>)]) -> Cause {
    let (header, payload) = frames.last().unwrap();
    assert_eq!(header.opcode, Opcode::Terminate);
    Terminate::parse(payload).unwrap().cause
}

fn plain(role: Role) -> Pair {
    Pair::facing(Terms { ready: None, ..terms(role) })
}

#[test]
fn the_responder_sends_only_after_a_frame_of_the_agreed_kind_or_any_message() {
    for (ready, first, receives) in [
        (None, untagged(Opcode::Send, 1, b"hi"), 1),
        (Some(ReadyKinds::WRITE), Header::of(Opcode::Write).frame(&[], false), 0),
        (Some(ReadyKinds::READ), read(1, Remote::default(), 0), 0),
        (Some(ReadyKinds::SEND), untagged(Opcode::Send, 1, &[]), 0),
    ] {
        let mut pair = Pair::facing(Terms { ready, ..terms(Role::Responder) });
        pair.post_receive(RESPONDER, 8);
        let data = pair.store(b"early");
        pair.post(RESPONDER, SEND, data);
        assert_eq!((pair.tell(RESPONDER, &[]), pair.sent[RESPONDER].len()), (vec![], 0));
        assert_eq!(pair.tell(RESPONDER, &first).last().unwrap().1, b"early");
        assert_eq!((pair.sent[RESPONDER].len(), pair.received[RESPONDER].len()), (1, receives));
    }
}

#[test]
fn a_send_without_a_receive_draws_the_terminate_of_rfc_5040() {
    let mut pair = plain(Role::Responder);
    let answer = pair.tell(RESPONDER, &untagged(Opcode::Send, 1, b"hi"));
    assert_eq!(answer[0].1[..4], [0x12, 0x02, 0xc0, 0x00]);
    assert_eq!(pair.cause(RESPONDER), Some(Fault::NoReceive));
}

#[test]
fn each_broken_rule_has_its_code() {
    let with = |mut frame: Vec<u8>, index: usize, byte| {
        frame[index] = byte;
        frame
    };
    let send = || untagged(Opcode::Send, 1, b"12345678");
    for (frame, cause) in [
        (untagged(Opcode::Send, 2, &[]), Cause::MSN),
        (untagged(Opcode::Send, 1, b"123456789"), Cause::TOO_LONG),
        (with(send(), 19, 4), Cause::OFFSET),
        (with(send(), 11, 1), Cause::QUEUE),
        (with(send(), 2, 0x42), Cause::UNTAGGED_VERSION),
        (with(send(), 3, 0x83), Cause::RDMAP_VERSION),
        (with(send(), 3, 0x4f), Cause::OPCODE),
        (with(send(), 1, 17), Cause::STREAM),
        (untagged(Opcode::ReadRequest, 1, &[0; 27]), Cause::STREAM),
        (untagged(Opcode::AtomicResponse, 1, &[0; 12]), Cause::OPCODE),
        (Header::of(Opcode::ReadResponse).frame(b"unasked", false), Cause::OPCODE),
        (Header::of(Opcode::Write).frame(b"no key", false), Cause::TAGGED_STAG),
        (read(1, Remote::default(), 1), Cause::STAG),
        ((1..=u32::from(READ_DEPTH) + 1).flat_map(|msn| read(msn, Remote::default(), 0)).collect(), Cause::NO_BUFFER),
    ] {
        let mut pair = plain(Role::Responder);
        pair.post_receive(RESPONDER, 8);
        assert_eq!(last_words(&pair.tell(RESPONDER, &frame)), cause);
    }
}

#[test]
fn a_read_response_must_be_what_was_asked_for() {
    for (stag, offset, length) in [(2, 0, 8), (1, 1, 7), (1, 0, 9), (1, 0, 7)] {
        let mut pair = plain(Role::Initiator);
        let sink = pair.store(&[0; 8]);
        pair.post(INITIATOR, Operation::Read { from: Remote::default() }, sink);
        pair.step();
        let response = Header { stag, offset, ..Header::of(Opcode::ReadResponse) }.frame(&[7; 9][..length], false);
        assert!(last_words(&pair.tell(INITIATOR, &response)).denies_access());
        assert_eq!((pair.sent[INITIATOR][0].status, pair.load(sink)), (Status::Flushed, &[0; 8][..]));
    }
}

#[test]
fn a_peer_that_does_not_greet_is_sent_no_atomic() {
    let mut pair = Pair::facing(terms(Role::Initiator));
    let result = pair.store(&[0; 8]);
    pair.post(INITIATOR, Operation::Atomic { at: at(result), atomic: Atomic::FetchAdd { add: 1 } }, result);
    assert_eq!(opcodes(&pair.tell(INITIATOR, &[])), [Opcode::Write, Opcode::ReadRequest]);
    let response = Header { stag: 1, ..Header::of(Opcode::ReadResponse) }.frame(&[], false);
    assert_eq!(opcodes(&pair.tell(INITIATOR, &response)), [Opcode::Terminate]);
    assert!(matches!(pair.cause(INITIATOR), Some(Fault::PeerLacks(_))));
}

#[test]
fn deregistering_in_mid_frame_leaves_whole_frames_and_a_terminate() {
    let mut pair = plain(Role::Responder);
    let source = pair.store(&vec![1; 500_000]);
    pair.cable().piece = 20_000;
    pair.cable().towards[RESPONDER].extend(read(1, at(source), source.length));
    pair.run_until(|pair| !pair.cable().towards[INITIATOR].is_empty());
    pair.nic.deregister(pair.region).unwrap();
    pair.cable().piece = usize::MAX;
    let frames = pair.tell(RESPONDER, &[]);
    assert_eq!((opcodes(&frames).len(), last_words(&frames)), (2, Cause::STAG));
    assert_eq!(Terminate::parse(&frames[1].1).unwrap().culprit.unwrap().msn, 1);
}

#[test]
fn a_request_completes_when_its_last_byte_is_acknowledged() {
    let mut pair = plain(Role::Initiator);
    let data = pair.store(&[1; 100]);
    pair.post(INITIATOR, SEND, data);
    pair.post(INITIATOR, Operation::Write { to: at(data), immediate: None }, data);
    for (window, completed) in [(0, 0), (123, 0), (124, 1), (243, 1), (244, 2)] {
        pair.cable().window = window;
        pair.step();
        assert_eq!(pair.sent[INITIATOR].len(), completed, "{window} bytes");
    }
}

#[test]
fn a_request_that_fails_in_the_queue_lets_those_before_it_succeed() {
    let mut pair = plain(Role::Initiator);
    let (short, long) = (pair.store(&[1; 100]), pair.store(&vec![1; 2_000_000]));
    pair.post(INITIATOR, SEND, short);
    pair.post(INITIATOR, SEND, long);
    pair.cable().window = 0;
    pair.cable().piece = 20_000;
    pair.run_until(|pair| pair.cable().towards[RESPONDER].len() > 1000);
    pair.nic.deregister(pair.region).unwrap();
    pair.cable().piece = usize::MAX;
    (0..4).for_each(|_| pair.step());
    assert!(pair.sent[INITIATOR].is_empty());
    assert_eq!(last_words(&[pair.tell(INITIATOR, &[]), pair.tell(INITIATOR, &[])].concat()), Cause::LOCAL);
    assert_eq!(
        pair.sent[INITIATOR].iter().map(|sent| sent.status).collect::<Vec<_>>(),
        [Status::Success, Status::LocalProtection]
    );
}

#[test]
fn small_messages_share_one_send() {
    let mut pair = Pair::calm();
    (0..2).for_each(|_| pair.step());
    let (data, before) = (pair.store(&[1; 64]), pair.cable().sends);
    (0..200).for_each(|_| pair.post(INITIATOR, Operation::Write { to: at(data), immediate: None }, data));
    pair.step();
    assert_eq!((pair.sent[INITIATOR].len(), pair.cable().sends - before), (200, 1));
}

#[test]
fn depths_crc_and_ready_to_receive_are_negotiated() {
    let path = |needs_crc| negotiate::Path { needs_crc, max_payload: 1024 };
    let params =
        |responder_depth, requester_depth| CmParams { responder_depth, requester_depth, ..CmParams::default() };
    let request = negotiate::request(&params(2, 9), path(false));
    assert_eq!(request.encode(Role::Initiator)[16..], [0x10, 2, 0, 4, 0x80, 2, 0xc0, 9]);
    let (reply, theirs) = negotiate::accept(&request, params(5, 7), path(true));
    assert_eq!(reply.enhanced, Some(Enhanced { ird: 5, ord: 2, ready: Some(ReadyKinds::WRITE | ReadyKinds::READ) }));
    assert!(!negotiate::grants_one_kind(&reply));
    let ours = negotiate::conclude(&reply, &params(2, 9), path(false)).unwrap();
    assert_eq!([(ours.crc, ours.peer_depth), (theirs.crc, theirs.peer_depth)], [(true, 5), (true, 2)]);

    let old = negotiate::conclude(&Setup { revision: 1, enhanced: None, ..reply.clone() }, &params(2, 9), path(false));
    assert_eq!(old.map(|terms| (terms.ready, terms.peer_depth)), Ok((None, 9)));
    assert!(negotiate::conclude(&Setup { markers: true, ..reply }, &params(2, 9), path(false)).is_err());
}
