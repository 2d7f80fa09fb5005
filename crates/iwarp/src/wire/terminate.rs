//! The Terminate message (RFC 5040, 4.8), which ends a stream and says why.

use std::fmt;

use zerocopy::{FromBytes, IntoBytes};

use super::{Header, Opcode, ReadRequest};

const HAS_LENGTH: u8 = 0x80;
const HAS_DDP_HEADER: u8 = 0x40;
const HAS_READ_REQUEST: u8 = 0x20;

/// As four hexadecimal digits: the layer, the error type, and two of error code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause(pub u16);

macro_rules! causes {
    ($($name:ident = $code:literal, $meaning:literal;)+) => {
        impl Cause {
            $(pub const $name: Self = Self($code);)+

            fn meaning(self) -> &'static str {
                match self {
                    $(Self::$name => $meaning,)+
                    _ => "an error of no known kind",
                }
            }
        }
    };
}

causes! {
    LOCAL = 0x0000, "a failure at its own end";
    STAG = 0x0100, "the rkey is not valid";
    BOUNDS = 0x0101, "the range lies outside the rkey's region";
    RIGHTS = 0x0102, "the region or the queue pair lacks the access right";
    OTHER_STREAM = 0x0103, "the rkey belongs to another protection domain or queue pair";
    WRAP = 0x0104, "the range wraps around the address space";
    NOT_INVALIDATABLE = 0x0109, "the rkey cannot be invalidated";
    RDMAP_VERSION = 0x0205, "an unknown RDMAP version";
    OPCODE = 0x0206, "an unexpected opcode";
    STREAM = 0x0207, "a malformed message";
    DDP_LOCAL = 0x1000, "a buffer at its own end is unusable";
    TAGGED_STAG = 0x1100, "the key of a WRITE or a READ response is not valid";
    TAGGED_BOUNDS = 0x1101, "a WRITE or a READ response lies outside its key's region";
    TAGGED_OTHER_STREAM = 0x1102, "a WRITE's rkey belongs to another protection domain or queue pair";
    TAGGED_VERSION = 0x1104, "an unknown DDP version";
    QUEUE = 0x1201, "an invalid queue number";
    NO_BUFFER = 0x1202, "no receive was posted, or more READs came than responder_resources allows; iWARP retries neither";
    MSN = 0x1203, "a message number out of order";
    OFFSET = 0x1204, "a message offset out of order";
    TOO_LONG = 0x1205, "the message is longer than the posted receive";
    UNTAGGED_VERSION = 0x1206, "an unknown DDP version";
    CRC = 0x2002, "a frame failed its CRC";
    TOO_LITTLE_IRD = 0x2006, "it cannot serve as many READs at once as initiator_depth asks";
    NO_READY_KIND = 0x2007, "the two ends share no ready-to-receive message";
}

impl Cause {
    /// A remote protection error or a tagged buffer error.
    pub fn denies_access(self) -> bool {
        matches!(self.0 >> 8, 0x01 | 0x11)
    }

    /// Whether the sender of the Terminate blames itself.
    pub fn is_local(self) -> bool {
        matches!(self.0 >> 8, 0x00 | 0x10)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [kind, code] = self.0.to_be_bytes();
        write!(f, "{} (layer {}, type {}, code {code})", self.meaning(), kind >> 4, kind & 0xf)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate {
    pub cause: Cause,
    /// The segment to blame, whose length means nothing once parsed, and the READ request in it.
    pub culprit: Option<Header>,
    pub read: Option<ReadRequest>,
}

impl From<Cause> for Terminate {
    fn from(cause: Cause) -> Self {
        Self { cause, culprit: None, read: None }
    }
}

impl Terminate {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let (&[mut kind, code, mut flags, _], rest) = payload.split_first_chunk()?;
        // Linux's siw lays out its bit fields from the low end, which shows in the reserved bits.
        if flags & 7 != 0 && flags >> 5 == 0 {
            (kind, flags) = (kind.rotate_left(4), flags.reverse_bits());
        }
        // The length before the header need not be valid, and siw's is not.
        let with_any_length = [&[0, Header::MAX as u8], rest.get(2..).unwrap_or_default()].concat();
        let culprit = Header::parse(&with_any_length).ok().flatten().filter(|_| flags & HAS_DDP_HEADER != 0);
        let read = rest.get(Header::MAX..).filter(|_| flags & HAS_READ_REQUEST != 0);
        let read = read.and_then(|bytes| ReadRequest::read_from_prefix(bytes).ok()).map(|(request, _)| request);
        Some(Self { cause: Cause(u16::from_be_bytes([kind, code])), culprit, read })
    }

    /// The whole FPDU.
    pub fn frame(&self, crc: bool) -> Vec<u8> {
        let mut payload = [self.cause.0.to_be_bytes(), [0; 2]].concat();
        if let Some(header) = self.culprit {
            payload[2] |= HAS_LENGTH | HAS_DDP_HEADER;
            payload.extend(&header.encode()[..header.size()]);
        }
        if let Some(read) = self.read {
            payload[2] |= HAS_READ_REQUEST;
            payload.extend(read.as_bytes());
        }
        Header { msn: 1, ..Header::of(Opcode::Terminate) }.frame(&payload, crc)
    }
}
