//! Against what Linux's siw sent.

use std::path::Path;

use nicless_core::{CmParams, Fault, Operation, Remote, Status, Tag};
use nicless_iwarp::engine::negotiate;
use nicless_iwarp::wire::{self, Cause, Enhanced, Opcode, Parsed, Role, Setup, Terminate};

use crate::peer::{Dialogue, frames};

/// What the initiator and the responder sent: the setup frame, and the bytes behind it.
fn conversation(name: &str) -> [(Setup, Vec<u8>); 2] {
    let file = std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/captures/iwarp-{name}.pcap")));
    let (file, mut streams, mut initiators_port) = (file.unwrap(), [Vec::new(), Vec::new()], None);
    let mut records = &file[24..];
    while let Some(record) = records.split_off(..16) {
        let length = u32::from_le_bytes(record[8..12].try_into().unwrap());
        let ip = &records.split_off(..length as usize).unwrap()[14..];
        let tcp = &ip[20..u16::from_be_bytes([ip[2], ip[3]]).into()];
        let side = usize::from(*initiators_port.get_or_insert(&tcp[..2]) != &tcp[..2]);
        streams[side].extend(&tcp[usize::from(tcp[12] >> 4) * 4..]);
    }
    [(Role::Initiator, &streams[0]), (Role::Responder, &streams[1])].map(|(role, bytes)| {
        let Ok(Parsed::Whole(setup)) = Setup::parse(role, bytes) else { panic!("{name}: no setup frame") };
        let encoded = setup.encode(role);
        assert!((0..encoded.len()).all(|cut| matches!(Setup::parse(role, &bytes[..cut]), Ok(Parsed::Needs(_)))));
        (setup, bytes.strip_prefix(&encoded[..]).expect("we encode it as it was sent").to_vec())
    })
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn every_frame_parses_and_is_encoded_to_the_same_bytes() {
    let mut count = 0;
    for name in [
        "send",
        "write",
        "read",
        "rping",
        "mpa1-crc",
        "mpa2-crc",
        "terminate-stag",
        "terminate-bounds",
        "terminate-no-buffer",
    ] {
        let [(_, requests), (reply, answers)] = conversation(name);
        for bytes in [requests, answers] {
            let frames = frames(&bytes);
            count += frames.len();
            let again: Vec<_> = frames.iter().flat_map(|(header, payload)| header.frame(payload, reply.crc)).collect();
            assert_eq!(again, bytes, "{name}");
        }
    }
    assert_eq!(count, 38);
}

#[test]
fn a_flipped_bit_fails_siws_crc() {
    let [_, (_, mut frame)] = conversation("mpa2-crc");
    assert!(wire::crc_holds(&frame));
    frame[20] ^= 4;
    assert!(!wire::crc_holds(&frame));
}

#[test]
fn we_answer_a_request_as_siw_does() {
    let path = negotiate::Path { needs_crc: false, max_payload: 1024 };
    for name in ["send", "rping", "mpa1-crc", "mpa2-crc"] {
        let [(request, _), (reply, _)] = conversation(name);
        let ours: CmParams = negotiate::params(&reply, None);
        assert_eq!(negotiate::accept(&request, ours, path).0, reply, "{name}");
    }
    let [(request, _), (reply, _)] = conversation("reject");
    assert_eq!((reply.rejected, &reply.private_data[..]), (true, &b"no"[..]));
    assert!(matches!(request.enhanced, Some(Enhanced { ready: None, .. })));
    let [(request, _), (reply, _)] = conversation("mpa-markers-refused");
    assert!(request.markers && reply.rejected);
}

#[test]
fn siws_terminate_is_read_despite_its_bit_order() {
    for (name, cause, culprit) in [
        ("terminate-stag", Cause::TAGGED_STAG, Opcode::Write),
        ("terminate-bounds", Cause::BOUNDS, Opcode::ReadRequest),
        ("terminate-no-buffer", Cause::NO_BUFFER, Opcode::Send),
    ] {
        let terminate = Terminate::parse(&frames(&conversation(name)[1].1)[0].1).unwrap();
        assert_eq!((terminate.cause, terminate.culprit.unwrap().opcode), (cause, culprit));
        assert_eq!(terminate.read.is_some(), culprit == Opcode::ReadRequest);
        assert_eq!(Terminate::parse(&frames(&terminate.frame(false))[0].1), Some(terminate));
    }
}

#[test]
fn siws_terminate_fails_the_read_that_it_names() {
    let mut device = Dialogue::plain(Role::Initiator);
    let local = device.store(&[0; 8]);
    device.post(Operation::Read { from: Remote::default() }, local);
    let [_, (_, mut terminate)] = conversation("terminate-bounds");
    // It echoes the request, which begins with the sink's STag.
    terminate[44..48].copy_from_slice(&device.tell(&[])[0].1[..4]);
    device.tell(&terminate);
    assert_eq!(device.sent[0].status, Status::RemoteAccess);
    assert!(matches!(device.cause(), Some(Fault::Rejected { reason, .. }) if reason.contains("outside")));
}

#[test]
fn siws_sends_arrive_one_byte_at_a_time() {
    let mut device = Dialogue::plain(Role::Responder);
    let rooms = [0, 13, 4001].map(|length| device.post_receive(length));
    conversation("send")[0].1.iter().for_each(|&byte| assert_eq!(device.tell(&[byte]), []));
    assert_eq!(device.received.len(), 3);
    for (room, done) in rooms.into_iter().zip(&device.received) {
        assert_eq!((done.status, done.length, done.tag()), (Status::Success, room.length, Tag::None));
        assert_eq!(device.load(room), pattern(room.length as usize));
    }
}
