//! iWARP's rules, with the test as the peer.

use nicless_core::{Atomic, CmParams, Fault, Operation, Remote, Status, Tag};
use nicless_iwarp::engine::negotiate;
use nicless_iwarp::wire::{Cause, Enhanced, Header, Opcode, ReadRequest, ReadyKinds, Role, Setup, Terminate};
use nicless_sim::remote;
use zerocopy::IntoBytes;

use crate::peer::{Dialogue, READ_DEPTH};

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

#[test]
fn the_responder_sends_only_after_a_frame_of_the_agreed_kind_or_any_message() {
    for (ready, first, receives) in [
        (None, untagged(Opcode::Send, 1, b"hi"), 1),
        (Some(ReadyKinds::WRITE), Header::of(Opcode::Write).frame(&[], false), 0),
        (Some(ReadyKinds::READ), read(1, Remote::default(), 0), 0),
        (Some(ReadyKinds::SEND), untagged(Opcode::Send, 1, &[]), 0),
    ] {
        let mut device = Dialogue::new(Role::Responder, ready, false);
        device.post_receive(8);
        let data = device.store(b"early");
        device.post(SEND, data);
        assert_eq!((device.tell(&[]), device.sent.len()), (vec![], 0));
        assert_eq!(device.tell(&first).last().unwrap().1, b"early");
        assert_eq!((device.sent.len(), device.received.len()), (1, receives));
    }
}

#[test]
fn a_send_without_a_receive_draws_the_terminate_of_rfc_5040() {
    let mut device = Dialogue::plain(Role::Responder);
    let answer = device.tell(&untagged(Opcode::Send, 1, b"hi"));
    assert_eq!(answer[0].1[..4], [0x12, 0x02, 0xc0, 0x00]);
    assert_eq!(device.cause(), Some(Fault::NoReceive));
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
        let mut device = Dialogue::plain(Role::Responder);
        device.post_receive(8);
        assert_eq!(last_words(&device.tell(&frame)), cause);
    }
}

#[test]
fn a_read_response_must_be_what_was_asked_for() {
    for (stag, offset, length) in [(2, 0, 8), (1, 1, 7), (1, 0, 9), (1, 0, 7)] {
        let mut device = Dialogue::plain(Role::Initiator);
        let sink = device.store(&[0; 8]);
        device.post(Operation::Read { from: Remote::default() }, sink);
        device.wait();
        let response = Header { stag, offset, ..Header::of(Opcode::ReadResponse) }.frame(&[7; 9][..length], false);
        assert!(last_words(&device.tell(&response)).denies_access());
        assert_eq!((device.sent[0].status, device.load(sink)), (Status::Flushed, vec![0; 8]));
    }
}

#[test]
fn a_peer_that_does_not_greet_is_sent_no_atomic() {
    let mut device = Dialogue::new(Role::Initiator, Some(ReadyKinds::WRITE), false);
    let result = device.store(&[0; 8]);
    device.post(Operation::Atomic { at: remote(result), atomic: Atomic::FetchAdd { add: 1 } }, result);
    assert_eq!(opcodes(&device.tell(&[])), [Opcode::Write, Opcode::ReadRequest]);
    let response = Header { stag: 1, ..Header::of(Opcode::ReadResponse) }.frame(&[], false);
    assert_eq!(opcodes(&device.tell(&response)), [Opcode::Terminate]);
    assert!(matches!(device.cause(), Some(Fault::PeerLacks(_))));
}

#[test]
fn deregistering_in_mid_frame_leaves_whole_frames_and_a_terminate() {
    let mut device = Dialogue::plain(Role::Responder);
    let source = device.store(&vec![1; 500_000]);
    device.tcp().change_conditions(|tcp| (tcp.cuts, tcp.piece) = (100, 20_000));
    device.tcp().inject(1, &read(1, remote(source), source.length));
    device.await_bytes(0);
    device.deregister();
    device.tcp().change_conditions(|tcp| tcp.cuts = 0);
    let frames = device.tell(&[]);
    assert_eq!((opcodes(&frames).len(), last_words(&frames)), (2, Cause::STAG));
    assert_eq!(Terminate::parse(&frames[1].1).unwrap().culprit.unwrap().msn, 1);
}

#[test]
fn a_request_completes_when_its_last_byte_is_acknowledged() {
    let mut device = Dialogue::plain(Role::Initiator);
    let data = device.store(&[1; 100]);
    device.post(SEND, data);
    device.post(Operation::Write { to: remote(data), immediate: None }, data);
    for (window, completed) in [(0, 0), (123, 0), (124, 1), (243, 1), (244, 2)] {
        device.tcp().change_conditions(|tcp| tcp.window = window);
        device.wait();
        assert_eq!(device.sent.len(), completed, "{window} bytes");
    }
}

#[test]
fn a_request_that_fails_in_the_queue_lets_those_before_it_succeed() {
    let mut device = Dialogue::plain(Role::Initiator);
    let (short, long) = (device.store(&[1; 100]), device.store(&vec![1; 2_000_000]));
    device.tcp().change_conditions(|tcp| (tcp.window, tcp.cuts, tcp.piece) = (0, 100, 20_000));
    device.post(SEND, short);
    device.post(SEND, long);
    device.await_bytes(1000);
    device.deregister();
    device.tcp().change_conditions(|tcp| tcp.cuts = 0);
    device.wait();
    assert!(device.sent.is_empty());
    assert_eq!(last_words(&[device.tell(&[]), device.tell(&[])].concat()), Cause::LOCAL);
    assert_eq!(
        device.sent.iter().map(|sent| sent.status).collect::<Vec<_>>(),
        [Status::Success, Status::LocalProtection]
    );
}

#[test]
fn after_its_first_four_the_small_posts_of_a_burst_share_one_send() {
    let mut device = Dialogue::plain(Role::Initiator);
    let sends = |device: &Dialogue| device.tcp().flow(1, |flow| flow.sends);
    let (data, before) = (device.store(&[1; 64]), sends(&device));
    (0..200).for_each(|_| device.post(Operation::Write { to: remote(data), immediate: None }, data));
    device.wait();
    assert_eq!((device.sent.len(), sends(&device) - before), (200, 4 + 1));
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
