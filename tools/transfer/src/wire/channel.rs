//! Sealed messages on a connection whose handshake is done.

use std::io::{self, IoSlice, Read, Write};
use std::net::{IpAddr, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cipher::Cipher;
use super::message::{BLOCK, decode, encode};
use crate::error::Break;

/// A length, its complement, and the tag. With the complement, damage to the length shows at once,
/// and not as a wait for bytes that never come.
const HEADER: usize = 4 + 4 + 16;
const MAX_MESSAGE: usize = BLOCK + 1024;

pub struct Channel {
    socket: Arc<TcpStream>,
    outgoing: Cipher,
    incoming: Cipher,
    /// For payloads, whichever way they travel.
    pub payload: Cipher,
    record: Vec<u8>,
}

impl Channel {
    pub(super) fn new(socket: Arc<TcpStream>, outgoing: [u8; 32], incoming: [u8; 32], payload: [u8; 32]) -> Self {
        let [outgoing, incoming, payload] = [outgoing, incoming, payload].map(Cipher::new);
        Self { socket, outgoing, incoming, payload, record: Vec::new() }
    }

    pub fn socket(&self) -> &TcpStream {
        &self.socket
    }

    pub fn peer_ip(&self) -> io::Result<IpAddr> {
        Ok(self.socket.peer_addr()?.ip().to_canonical())
    }

    /// How long a call may wait without a byte moving.
    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.set_read_timeout(Some(timeout))?;
        self.socket.set_write_timeout(Some(timeout))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<(), Break> {
        self.send_with(message, &[])
    }

    /// `trailer` follows the message as it is.
    pub fn send_with(&mut self, message: &impl Serialize, trailer: &[u8]) -> Result<(), Break> {
        self.record.clear();
        encode(message, &mut self.record);
        let (len, tag) = (self.record.len() as u32, self.outgoing.seal(&mut self.record));
        let lengths = [len, !len].map(u32::to_le_bytes);
        let mut parts = [lengths.as_flattened(), &tag, &self.record, trailer].map(IoSlice::new);
        let mut left = &mut parts[..];
        while !left.is_empty() {
            match self.socket().write_vectored(left) {
                Ok(written) => IoSlice::advance_slices(&mut left, written),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(())
    }

    pub fn receive<'a, T: Deserialize<'a>>(&'a mut self) -> Result<T, Break> {
        let mut header = [0; HEADER];
        self.socket().read_exact(&mut header)?;
        let [a, b, c, d, e, f, g, h, tag @ ..] = header;
        let len = u32::from_le_bytes([a, b, c, d]);
        if !len != u32::from_le_bytes([e, f, g, h]) || len as usize > MAX_MESSAGE {
            return Err(Break::damaged());
        }
        self.record.resize(len as usize, 0);
        (&*self.socket).read_exact(&mut self.record)?;
        if !self.incoming.open(&mut self.record, tag) {
            return Err(Break::damaged());
        }
        decode(&self.record).map_err(Break::violation)
    }
}
