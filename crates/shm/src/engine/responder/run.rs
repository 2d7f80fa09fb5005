//! Runs: whole SENDs or WRITEs in a row whose headers were predicted.
//!
//! They need none of the checks of [`super::serve::Server::serve`], and go to the core as any other does. That
//! method takes over at the first request that does not fit, and also answers one that the core declines.

use nicless_blockq::Records;
use nicless_core::{Data, Verbs};

use super::qp_table::{QpTable, ResponderQp};
use super::serve::{Session, place, take_remote};
use crate::wire::fabric::Slot;
use crate::wire::records::{Request, take};

/// Stands for any kind and any flags.
const ANY: u8 = 0;

/// Serves the run at the start of `records`, and returns whether there was one.
#[inline(always)]
pub(super) fn serve_run(
    verbs: &mut Verbs,
    qps: &mut QpTable,
    session: &mut Session,
    peer: Slot,
    records: &mut Records<'_>,
) -> bool {
    let Some(envelope) = records.clone().take_if(|mut record| take::<u64>(&mut record).ok()) else { return false };
    let Some(expected) = qps.predicting(peer, envelope) else { return false };
    let first = Request::with_envelope(envelope);
    if !verbs.qp(expected.qp).state().receives() {
        return false;
    }
    // The compiler makes the loop anew for the two commonest kinds, without flags.
    let (count, bytes) = match (first.kind, first.flags) {
        (Request::SEND, 0) => serve_alike::<{ Request::SEND }>(verbs, expected, peer, envelope, records),
        (Request::WRITE, 0) => serve_alike::<{ Request::WRITE }>(verbs, expected, peer, envelope, records),
        (Request::SEND | Request::WRITE, _) if !first.has(Request::RENDEZVOUS | Request::LOST) => {
            serve_alike::<ANY>(verbs, expected, peer, envelope, records)
        }
        _ => return false,
    };
    (session.handled, session.bytes) = (session.handled.wrapping_add(count), session.bytes + bytes);
    session.wrote |= first.kind == Request::WRITE;
    count > 0
}

/// Serves requests for as long as they have this envelope. Returns how many, and the size of their records.
#[inline(never)]
fn serve_alike<const KIND: u8>(
    verbs: &mut Verbs,
    expected: &mut ResponderQp,
    peer: Slot,
    envelope: u64,
    records: &mut Records<'_>,
) -> (u32, u32) {
    let alike = Request::with_envelope(envelope);
    let alike = if KIND == ANY { alike } else { Request { kind: KIND, flags: 0, ..alike } };
    let (mut unread, mut count) = (records.clone(), 0);
    while let Some(length) = unread.take_if(
        #[inline(always)]
        |mut body| {
            let words: [u64; 3] = take(&mut body).ok()?;
            let Request { psn, length, offset, tag, .. } = zerocopy::transmute!(words);
            let target = if alike.kind == Request::WRITE { Some(take_remote(&mut body).ok()?) } else { None };
            if words[0] != envelope || psn != expected.psn.get() || offset != 0 || length as usize != body.len() {
                return None;
            }
            let request = Request { psn, length, tag, ..alike };
            place(verbs, expected.qp, peer, &request, target, Data::Bytes(body), true).ok().map(|()| length)
        },
    ) {
        (expected.psn, count) = (expected.psn + expected.mtu.packets(length), count + 1);
    }
    let bytes = records.size() - unread.size();
    *records = unread;
    (count, bytes as u32)
}
