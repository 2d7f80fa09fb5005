//! Runs: whole SENDs or WRITEs in a row whose headers were predicted.
//!
//! They need none of the checks of [`super::serve::Server::serve`], and go to the core as any other does. That
//! method takes over at the first request that does not fit, and also answers one that the core declines.

use nicless_blockq::{Consumer, Ring};
use nicless_core::{Data, Verbs};
use nicless_host::memory::bytes::Source;

use super::inbound::{ROUND_BYTES, ROUND_REQUESTS};
use super::qp_table::{QpTable, ResponderQp};
use super::serve::{Session, place, take_remote};
use crate::wire::fabric::Slot;
use crate::wire::records::{Request, take};

/// Stands for any kind and any flags.
const ANY: u8 = 0;

/// Where a run's records come from.
pub(super) struct Requests<'a> {
    pub(super) consumer: &'a mut Consumer,
    pub(super) ring: Ring<'a>,
    /// Whether to go on into later blocks.
    pub(super) is_streaming: bool,
}

/// Serves the run that begins in the open block, and returns whether there was one.
#[inline(always)]
pub(super) fn serve_run(
    verbs: &mut Verbs,
    qps: &mut QpTable,
    session: &mut Session,
    peer: Slot,
    requests: Requests<'_>,
) -> bool {
    let first_record = requests.consumer.peek(requests.ring);
    let Some(envelope) = first_record.ok().and_then(|mut record| take::<u64>(&mut record).ok()) else { return false };
    let Some(expected) = qps.predicting(peer, envelope) else { return false };
    let first = Request::with_envelope(envelope);
    if !verbs.qp(expected.qp).state().receives() {
        return false;
    }
    // The compiler makes the loop anew for the two commonest kinds, without flags.
    let (count, bytes) = match (first.kind, first.flags) {
        (Request::SEND, 0) => serve_alike::<{ Request::SEND }>(verbs, expected, peer, envelope, requests),
        (Request::WRITE, 0) => serve_alike::<{ Request::WRITE }>(verbs, expected, peer, envelope, requests),
        (Request::SEND | Request::WRITE, _) if !first.has(Request::RENDEZVOUS | Request::LOST) => {
            serve_alike::<ANY>(verbs, expected, peer, envelope, requests)
        }
        _ => return false,
    };
    (session.handled, session.bytes) = (session.handled.wrapping_add(count), session.bytes + bytes);
    count > 0
}

/// Serves requests for as long as they have this envelope. Returns how many, and the size of their payloads.
#[inline(never)]
fn serve_alike<const KIND: u8>(
    verbs: &mut Verbs,
    expected: &mut ResponderQp,
    peer: Slot,
    envelope: u64,
    Requests { consumer, ring, is_streaming }: Requests<'_>,
) -> (u32, u32) {
    let alike = Request::with_envelope(envelope);
    let alike = if KIND == ANY { alike } else { Request { kind: KIND, flags: 0, ..alike } };
    let (mut count, mut bytes) = (0, 0);
    loop {
        consumer.with_records(
            ring,
            #[inline(always)]
            |records| {
                while let Some(length) = records.take_if(
                    #[inline(always)]
                    |record| serve_record(verbs, expected, peer, (envelope, alike), record),
                ) {
                    expected.psn = expected.psn + expected.mtu.packets(length);
                    (count, bytes) = (count + 1, bytes + length);
                }
            },
        );
        let goes_on = is_streaming && !consumer.is_open() && count < ROUND_REQUESTS && bytes < ROUND_BYTES;
        // A corrupt block is left for the caller to find.
        if !goes_on || consumer.open(ring) != Ok(true) {
            return (count, bytes);
        }
    }
}

/// Returns the length of the payload, unless the record has another envelope than `alike` or is declined.
#[inline(always)]
fn serve_record(
    verbs: &mut Verbs,
    expected: &ResponderQp,
    peer: Slot,
    (envelope, alike): (u64, Request),
    mut body: Source<'_>,
) -> Option<u32> {
    let words: [u64; 3] = take(&mut body).ok()?;
    let Request { psn, length, offset, tag, .. } = zerocopy::transmute!(words);
    let target = if alike.kind == Request::WRITE { Some(take_remote(&mut body).ok()?) } else { None };
    if words[0] != envelope || psn != expected.psn.get() || offset != 0 || length as usize != body.len() {
        return None;
    }
    let request = Request { psn, length, tag, ..alike };
    place(verbs, expected.qp, peer, &request, target, Data::Bytes(body), true).ok().map(|()| length)
}
