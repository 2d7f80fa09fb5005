//! The form in which descriptors travel between processes: a letter for the kind, a version, and
//! big-endian fields. As text it is the same bytes in hexadecimal.

use std::fmt;

use crate::Result;
use crate::error::fail;

pub(crate) struct Format {
    pub name: &'static str,
    pub letter: u8,
    pub version: u8,
    /// Of the fields together.
    pub length: usize,
}

impl Format {
    pub fn encode(&self, fields: &[&[u8]]) -> Vec<u8> {
        [&[self.letter, self.version][..], &fields.concat()].concat()
    }

    pub fn decode<'a>(&self, bytes: &'a [u8]) -> Result<Fields<'a>> {
        let Self { name, letter, version, length } = *self;
        match bytes {
            [first, ..] if *first != letter => fail!(Invalid, "this is not the encoding of {name}"),
            [_, theirs, ..] if *theirs != version => fail!(
                Unsupported,
                "this is {name} in format {theirs}, but this nicless reads format {version}; use one release at both ends"
            ),
            // Private data comes padded with zeros.
            [_, _, fields @ ..] if fields.get(length..).is_some_and(|rest| rest.iter().all(|&byte| byte == 0)) => {
                Ok(Fields(fields))
            }
            _ => fail!(Invalid, "{name} takes {} bytes, not {}", length + 2, bytes.len()),
        }
    }

    pub fn bytes_of(&self, text: &str) -> Result<Vec<u8>> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let (pairs, odd) = text.trim().as_bytes().as_chunks();
        match pairs.iter().map(|&[high, low]| Some((digit(high)? << 4 | digit(low)?) as u8)).collect() {
            Some(bytes) if odd.is_empty() => Ok(bytes),
            _ => fail!(Invalid, "{} is written as pairs of hexadecimal digits", self.name),
        }
    }
}

pub(crate) fn write_text(bytes: &[u8], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
}

/// The fields that are still to be read.
pub(crate) struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    pub fn take<const N: usize>(&mut self) -> [u8; N] {
        let (field, rest) = self.0.split_first_chunk().expect("the format's length covers its fields");
        self.0 = rest;
        *field
    }
}
