//! Telling the reactor's descriptors apart.

/// What a descriptor in the reactor is; the numbers are indices into tables.
#[derive(Clone, Copy)]
pub(crate) enum Token {
    Listener(u32),
    Pending(u32),
    Inbound(u32),
    Outbound(u32),
    CmListener(u32),
    CmSocket(u32),
}

impl From<Token> for u64 {
    fn from(token: Token) -> u64 {
        let (kind, index) = match token {
            Token::Listener(index) => (0, index),
            Token::Pending(index) => (1, index),
            Token::Inbound(index) => (2, index),
            Token::Outbound(index) => (3, index),
            Token::CmListener(index) => (4, index),
            Token::CmSocket(index) => (5, index),
        };
        kind << 32 | u64::from(index)
    }
}

impl From<u64> for Token {
    fn from(token: u64) -> Self {
        match token >> 32 {
            0 => Self::Listener(token as u32),
            1 => Self::Pending(token as u32),
            2 => Self::Inbound(token as u32),
            3 => Self::Outbound(token as u32),
            4 => Self::CmListener(token as u32),
            _ => Self::CmSocket(token as u32),
        }
    }
}
