//! The connection manager's management datagrams (IBTA vol. 1, 12.6 and 12.11), with the header
//! that annex A11 puts in front of a request's private data.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use nicless_core::{CmParams, Gid, Mtu, PortSpace, Psn, Qpn, Service, limits};

use super::{BTH, Body, Header, Marks};

/// The queue pair that sends and receives them, and its Q_Key.
pub const QP: Qpn = Qpn::new(1);
pub const QKEY: u32 = 0x8001_0000;
pub const LENGTH: usize = 256;
/// Where in a packet the sender's communication id is. In most messages the receiver's follows.
pub const IDS_OFFSET: usize = BTH + DETH + COMMON_HEADER;

const DETH: usize = 8;
const COMMON_HEADER: usize = 24;
/// Base version, management class, class version and the method Send.
const START: [u8; 4] = [1, 7, 2, 3];
const IP_HEADER: usize = 36;
const MOST_INFORMATION: usize = 72;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// Why a REJ was sent (12.6.7.2).
pub mod reason {
    pub const NO_RESOURCES: u16 = 3;
    pub const TIMEOUT: u16 = 4;
    pub const UNKNOWN_CONNECTION: u16 = 6;
    pub const NO_LISTENER: u16 = 8;
    pub const WRONG_SERVICE_TYPE: u16 = 9;
    pub const WRONG_MTU: u16 = 26;
    pub const BY_PROGRAM: u16 = 28;
}

/// How a look-up ended (12.11.2.1).
pub mod status {
    pub const FOUND: u8 = 0;
    pub const NO_LISTENER: u8 = 1;
    pub const REJECTED: u8 = 2;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mad {
    pub transaction: u64,
    /// The two communication ids; 0 where one is unknown, or the message has no place for it.
    pub sender: u32,
    pub receiver: u32,
    pub message: Message,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// REQ, or without `terms` SIDR_REQ.
    Request(Box<Request>),
    /// MRA: the answer may take `4.096 us << timeout`.
    Wait { about: About, timeout: u8 },
    /// REJ.
    Reject { about: About, reason: u16, information: Vec<u8>, private_data: Vec<u8> },
    /// REP.
    Reply { params: CmParams, guid: u64, ack_delay: u8 },
    /// RTU.
    Ready,
    /// DREQ, which names the receiver's queue pair.
    Disconnect { qp: Qpn },
    /// DREP.
    Disconnected,
    /// SIDR_REP.
    LookedUp { status: u8, service: ServiceId, params: CmParams },
}

/// The message that an MRA or a REJ answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum About {
    Request,
    Reply,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ServiceId(u64);

impl ServiceId {
    pub fn new(space: PortSpace, port: u16) -> Self {
        Self((space as u64) << 16 | u64::from(port))
    }

    /// The port that it names, if that is one of `space`.
    pub fn port_in(self, space: PortSpace) -> Option<u16> {
        Some(self.0 as u16).filter(|&port| Self::new(space, port) == self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub service: ServiceId,
    /// From where and to where; `None` if the private data does not begin with an IP header.
    pub addresses: Option<(SocketAddr, IpAddr)>,
    pub params: CmParams,
    pub terms: Option<Terms>,
}

impl Request {
    pub fn space(&self) -> PortSpace {
        if self.terms.is_some() { PortSpace::Tcp } else { PortSpace::Udp }
    }
}

/// What a REQ has beyond the parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub guid: u64,
    pub is_reliable: bool,
    /// How soon the receiver is to answer, how soon the sender will, and how often to repeat.
    pub timeouts: [u8; 2],
    pub retries: u8,
    /// The sender's, and the receiver's.
    pub gids: [Gid; 2],
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

/// What follows the common header.
struct Data([u8; LENGTH - COMMON_HEADER]);

impl Data {
    fn get<const N: usize>(&self, at: usize) -> [u8; N] {
        std::array::from_fn(|index| self.0[at + index])
    }

    fn u32(&self, at: usize) -> u32 {
        u32::from_be_bytes(self.get(at))
    }

    fn u64(&self, at: usize) -> u64 {
        u64::from_be_bytes(self.get(at))
    }

    fn about(&self) -> About {
        [About::Request, About::Reply, About::Other, About::Other][usize::from(self.0[8] >> 6)]
    }

    /// What does not fit is cut off.
    fn put(&mut self, at: usize, field: impl AsRef<[u8]>) {
        self.0[at..].iter_mut().zip(field.as_ref()).for_each(|(to, &byte)| *to = byte);
    }

    fn put_24(&mut self, at: usize, number: u32, last: u8) {
        self.put(at, (number << 8 | u32::from(last)).to_be_bytes());
    }
}

impl Mad {
    /// The UD packet that carries it, with room for the ICRC.
    pub fn to_packet(&self, psn: Psn) -> Vec<u8> {
        let body = Body::Datagram { qkey: QKEY, source: QP, immediate: None };
        Header { service: Service::Ud, destination: QP, psn, marks: Marks::PLAIN, body }.to_packet(&self.encode())
    }

    /// `None` for anything but a well-formed message of the kinds above.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, data) = bytes.split_first_chunk::<COMMON_HEADER>().filter(|_| bytes.starts_with(&START))?;
        let data = Data(data.try_into().ok()?);
        let (mut sender, mut receiver) = (data.u32(0), data.u32(4));
        let message = match u16::from_be_bytes([header[16], header[17]]) {
            kind @ (REQ | SIDR_REQ) => {
                receiver = 0;
                Message::Request(Box::new(decode_request(&data, kind)?))
            }
            MRA => Message::Wait { about: data.about(), timeout: data.0[9] >> 3 },
            REJ => Message::Reject {
                about: data.about(),
                reason: u16::from_be_bytes(data.get(10)),
                information: data.0[12..][..MOST_INFORMATION].get(..usize::from(data.0[9] >> 1))?.to_vec(),
                private_data: data.0[84..].to_vec(),
            },
            REP => {
                let [responder_depth, requester_depth, first, second] = data.get(24);
                let params = CmParams {
                    private_data: data.0[36..].to_vec(),
                    qp: Qpn::new(data.u32(12) >> 8),
                    psn: Psn::new(data.u32(20) >> 8),
                    responder_depth,
                    requester_depth,
                    flow_control: first & 1 != 0,
                    rnr_retry: second >> 5,
                    has_srq: second & 0x10 != 0,
                    ..CmParams::default()
                };
                Message::Reply { params, guid: data.u64(28), ack_delay: first >> 3 }
            }
            RTU => Message::Ready,
            DREQ => Message::Disconnect { qp: Qpn::new(data.u32(8) >> 8) },
            DREP => Message::Disconnected,
            SIDR_REP => {
                (sender, receiver) = (0, sender);
                let (qp, qkey, private_data) = (Qpn::new(data.u32(8) >> 8), data.u32(20), data.0[96..].to_vec());
                let params = CmParams { qp, qkey, private_data, ..CmParams::default() };
                Message::LookedUp { status: data.0[4], service: ServiceId(data.u64(12)), params }
            }
            _ => return None,
        };
        Some(Self { transaction: u64::from_be_bytes(*header[8..].first_chunk()?), sender, receiver, message })
    }

    pub fn encode(&self) -> [u8; LENGTH] {
        let mut data = Data([0; _]);
        data.put(0, self.sender.to_be_bytes());
        data.put(4, self.receiver.to_be_bytes());
        let kind = match &self.message {
            Message::Request(request) => encode_request(&mut data, request),
            Message::Wait { about, timeout } => {
                data.put(8, [(*about as u8) << 6, timeout << 3]);
                MRA
            }
            Message::Reject { about, reason, information, private_data } => {
                data.put(8, [(*about as u8) << 6, (information.len() as u8) << 1]);
                data.put(10, reason.to_be_bytes());
                data.put(12, information);
                data.put(84, private_data);
                REJ
            }
            Message::Reply { params, guid, ack_delay } => {
                data.put_24(12, params.qp.get(), 0);
                data.put_24(20, params.psn.get(), 0);
                data.put(24, [params.responder_depth, params.requester_depth]);
                data.put(26, [ack_delay << 3 | u8::from(params.flow_control)]);
                data.put(27, [params.rnr_retry << 5 | u8::from(params.has_srq) << 4]);
                data.put(28, guid.to_be_bytes());
                data.put(36, &params.private_data);
                REP
            }
            Message::Ready => RTU,
            Message::Disconnect { qp } => {
                data.put_24(8, qp.get(), 0);
                DREQ
            }
            Message::Disconnected => DREP,
            Message::LookedUp { status, service, params } => {
                data.put(0, self.receiver.to_be_bytes());
                data.put(4, [*status, 0, 0, 0]);
                data.put_24(8, params.qp.get(), 0);
                data.put(12, service.0.to_be_bytes());
                data.put(20, params.qkey.to_be_bytes());
                data.put(96, &params.private_data);
                SIDR_REP
            }
        };
        let mut bytes = [0; LENGTH];
        bytes[..4].copy_from_slice(&START);
        bytes[8..16].copy_from_slice(&self.transaction.to_be_bytes());
        bytes[16..18].copy_from_slice(&kind.to_be_bytes());
        bytes[COMMON_HEADER..].copy_from_slice(&data.0);
        bytes
    }
}

fn private_data_offset(kind: u16) -> usize {
    if kind == REQ { 140 } else { 16 }
}

fn decode_request(data: &Data, kind: u16) -> Option<Request> {
    let at = private_data_offset(kind);
    let [version, family, port @ ..] = data.get::<4>(at);
    let address = |at| match (version >> 4, family >> 4) {
        (0, 4) => Some(IpAddr::from(Ipv4Addr::from(data.u32(at + 12)))),
        (0, 6) => Some(Ipv6Addr::from(data.get::<16>(at)).to_canonical()),
        _ => None,
    };
    let addresses = address(at + 4).map(|from| SocketAddr::new(from, u16::from_be_bytes(port))).zip(address(at + 20));
    let addresses = addresses.filter(|(from, to)| from.is_ipv4() == to.is_ipv4());
    let params = CmParams { private_data: data.0[at + IP_HEADER..].to_vec(), ..CmParams::default() };
    let request = Request { service: ServiceId(data.u64(8)), addresses, params, terms: None };
    if kind == SIDR_REQ {
        return Some(request);
    }
    let bytes = &data.0;
    let params = CmParams {
        qp: Qpn::new(data.u32(32) >> 8),
        responder_depth: bytes[35],
        requester_depth: bytes[39],
        flow_control: bytes[43] & 1 != 0,
        psn: Psn::new(data.u32(44) >> 8),
        retry_count: bytes[47] & 7,
        mtu: Mtu::from_code(u32::from(bytes[50] >> 4))?,
        rnr_retry: bytes[50] & 7,
        has_srq: bytes[51] & 8 != 0,
        ack_timeout: bytes[95] >> 3,
        ..request.params
    };
    let terms = Terms {
        guid: data.u64(16),
        is_reliable: bytes[43] & 6 == 0 && bytes[51] & 7 == 0,
        timeouts: [bytes[43] >> 3, bytes[47] >> 3],
        retries: bytes[51] >> 4,
        gids: [Gid(data.get(56)), Gid(data.get(72))],
        flow_label: data.u32(88) >> 12,
        traffic_class: bytes[92],
        hop_limit: bytes[93],
    };
    Some(Request { params, terms: Some(terms), ..request })
}

fn encode_request(data: &mut Data, Request { service, addresses, params, terms }: &Request) -> u16 {
    let kind = if terms.is_some() { REQ } else { SIDR_REQ };
    let at = private_data_offset(kind);
    data.put(4, [0; 4]);
    data.put(8, service.0.to_be_bytes());
    if let Some((from, to)) = *addresses {
        data.put(at + 1, [if to.is_ipv4() { 0x40 } else { 0x60 }]);
        data.put(at + 2, from.port().to_be_bytes());
        for (at, address) in [(at + 4, from.ip()), (at + 20, to)] {
            match address {
                IpAddr::V4(address) => data.put(at + 12, address.octets()),
                IpAddr::V6(address) => data.put(at, address.octets()),
            }
        }
    }
    data.put(at + IP_HEADER, &params.private_data);
    let Some(terms) = terms else {
        data.put(4, limits::PKEY.to_be_bytes());
        return kind;
    };
    data.put(16, terms.guid.to_be_bytes());
    data.put_24(32, params.qp.get(), params.responder_depth);
    data.put_24(36, 0, params.requester_depth);
    data.put_24(40, 0, terms.timeouts[0] << 3 | u8::from(!terms.is_reliable) << 1 | u8::from(params.flow_control));
    data.put_24(44, params.psn.get(), terms.timeouts[1] << 3 | params.retry_count);
    data.put(48, limits::PKEY.to_be_bytes());
    data.put(50, [(params.mtu as u8) << 4 | params.rnr_retry, terms.retries << 4 | u8::from(params.has_srq) << 3]);
    // RoCE has no LIDs, so both are the permissive one.
    data.put(52, [0xff; 4]);
    data.put(56, terms.gids[0].0);
    data.put(72, terms.gids[1].0);
    data.put(88, (terms.flow_label << 12).to_be_bytes());
    data.put(92, [terms.traffic_class, terms.hop_limit, 0, params.ack_timeout << 3]);
    kind
}
