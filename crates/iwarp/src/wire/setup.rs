//! MPA's request and reply (RFC 5044, 7.1), with the enhancements of revision 2 (RFC 6581, 9).

const FIXED: usize = 20;
const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECTED: u8 = 0x20;
const ENHANCED: u8 = 0x10;
/// The private data field, which begins with the four enhanced bytes if there are any.
const MAX_FIELD: usize = 512;
pub const MAX_PRIVATE_DATA: usize = MAX_FIELD - 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Opens the connection and sends the request.
    Initiator,
    Responder,
}

impl Role {
    fn key(self) -> &'static [u8; 16] {
        match self {
            Self::Initiator => b"MPA ID Req Frame",
            Self::Responder => b"MPA ID Rep Frame",
        }
    }
}

bitflags::bitflags! {
    /// The empty messages that can say "ready to receive". The bits are the enhanced word's.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReadyKinds: u32 {
        const WRITE = 1 << 15;
        const READ = 1 << 14;
        const SEND = 1 << 30;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    /// The READs that the sender serves at once, and that it issues.
    pub ird: u16,
    pub ord: u16,
    /// Set in the peer-to-peer model, where either end may be the first to send.
    pub ready: Option<ReadyKinds>,
}

impl Enhanced {
    /// The depth that leaves the matter to the programs.
    pub const UNSTATED: u16 = 0x3fff;
    const PEER_TO_PEER: u32 = 1 << 31;

    fn from_word(word: u32) -> Self {
        let ready = (word & Self::PEER_TO_PEER != 0).then(|| ReadyKinds::from_bits_truncate(word));
        Self { ird: (word >> 16) as u16 & Self::UNSTATED, ord: word as u16 & Self::UNSTATED, ready }
    }

    fn word(self) -> u32 {
        let ready = self.ready.map_or(0, |kinds| Self::PEER_TO_PEER | kinds.bits());
        ready | u32::from(self.ird) << 16 | u32::from(self.ord)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    pub revision: u8,
    pub markers: bool,
    pub crc: bool,
    pub rejected: bool,
    pub enhanced: Option<Enhanced>,
    pub private_data: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parsed {
    /// At least this many more bytes belong to the frame.
    Needs(usize),
    Whole(Setup),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadSetup {
    #[error("its first bytes are not MPA's, so it is no iWARP peer")]
    NotMpa,
    #[error("it speaks MPA revision {0}, and nicless has 1 and 2")]
    Revision(u8),
    #[error("its MPA frame claims an impossible {0} bytes of private data")]
    Length(usize),
}

impl Setup {
    /// Reads the frame of `sender` from the first bytes of its stream.
    pub fn parse(sender: Role, bytes: &[u8]) -> Result<Parsed, BadSetup> {
        if bytes.iter().zip(sender.key()).any(|(found, expected)| found != expected) {
            return Err(BadSetup::NotMpa);
        }
        let Some((&[.., flags, revision, high, low], rest)) = bytes.split_first_chunk::<FIXED>() else {
            return Ok(Parsed::Needs(FIXED - bytes.len()));
        };
        if !(1..=2).contains(&revision) {
            return Err(BadSetup::Revision(revision));
        }
        let length = usize::from(u16::from_be_bytes([high, low]));
        let is_enhanced = revision == 2 && flags & ENHANCED != 0;
        if length > MAX_FIELD || is_enhanced && length < 4 {
            return Err(BadSetup::Length(length));
        }
        let Some(field) = rest.get(..length) else { return Ok(Parsed::Needs(length - rest.len())) };
        let (enhanced, private_data) = match field.split_first_chunk() {
            Some((&word, data)) if is_enhanced => (Some(Enhanced::from_word(u32::from_be_bytes(word))), data),
            _ => (None, field),
        };
        Ok(Parsed::Whole(Self {
            revision,
            markers: flags & MARKERS != 0,
            crc: flags & CRC != 0,
            rejected: sender == Role::Responder && flags & REJECTED != 0,
            enhanced,
            private_data: private_data.to_vec(),
        }))
    }

    /// Reads a rejection that ended with its stream, short of the length that it states. Intel's irdma
    /// states the length of the request's private data there.
    pub fn parse_short_rejection(bytes: &[u8]) -> Option<Self> {
        let mut frame = bytes.to_vec();
        let length = u16::try_from(bytes.len().checked_sub(FIXED)?).ok()?;
        frame[FIXED - 2..FIXED].copy_from_slice(&length.to_be_bytes());
        match Self::parse(Role::Responder, &frame) {
            Ok(Parsed::Whole(setup)) if setup.rejected => Some(setup),
            _ => None,
        }
    }

    pub fn encode(&self, sender: Role) -> Vec<u8> {
        let flags =
            [(self.markers, MARKERS), (self.crc, CRC), (self.rejected, REJECTED), (self.enhanced.is_some(), ENHANCED)];
        let flags = flags.into_iter().filter_map(|(set, bit)| set.then_some(bit)).sum();
        let mut field: Vec<u8> = self.enhanced.iter().flat_map(|enhanced| enhanced.word().to_be_bytes()).collect();
        field.extend(&self.private_data);
        [&sender.key()[..], &[flags, self.revision], &(field.len() as u16).to_be_bytes(), &field].concat()
    }
}
