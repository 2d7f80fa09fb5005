//! For a transport without packets: telling a capture what a wire would have carried.

use crate::fault::Rejection;
use crate::numbers::{Mtu, Psn, Qpn};
use crate::qp::Service;
use crate::work::Operation;

/// A request, whole. Its parts are told by their offset in it.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub service: Service,
    pub requester: Qpn,
    pub responder: Qpn,
    /// Tell the two processes apart.
    pub stations: [u16; 2],
    /// Of its first packet.
    pub psn: Psn,
    pub mtu: Mtu,
    pub operation: Operation,
    pub length: u32,
    pub solicited: bool,
    pub qkey: u32,
    /// On XRC, the responder's shared receive queue.
    pub srq: Option<u32>,
}

#[derive(Clone, Copy, Debug)]
pub enum CaptureEvent<'a> {
    /// A part of a SEND or WRITE, or an atomic.
    Request {
        offset: u32,
        payload: &'a [u8],
    },
    ReadRequest {
        offset: u32,
        length: u32,
    },
    /// A part of the answer to the READ request for `asked`.
    ReadResult {
        asked: (u32, u32),
        offset: u32,
        payload: &'a [u8],
    },
    AtomicResult(u64),
    Acknowledged,
    NotReady {
        offset: u32,
        timer: u8,
    },
    OutOfSequence {
        expected: Psn,
    },
    Rejected {
        offset: u32,
        rejection: Rejection,
    },
}

pub trait CaptureSink: Send + Sync {
    fn record(&self, exchange: &Exchange, event: CaptureEvent<'_>);

    /// We record all requests of the process `name`, with their answers.
    fn announce(&self, name: &str);

    /// Whether a writer of the same capture has announced `name`.
    fn covers(&self, name: &str) -> bool;
}
