//! The packets of a block: each is a 32-bit length, its bytes, and padding to a multiple of 4.

const LENGTH: usize = nicless_blockq::LENGTH as usize;

/// The longest packet at any far end.
pub const MAX_PACKET: usize = 64 << 10;
/// A block grows to this size, unless a single packet is larger. It then stays in the first-level
/// cache while the receiver walks through it.
pub(crate) const USUAL_SIZE: usize = 16 << 10;

/// The room that a packet of `len` bytes takes.
#[inline]
pub(crate) fn stride(len: usize) -> usize {
    nicless_blockq::stride(len) as usize
}

/// Begins a packet of `len` bytes at the start of `room`, and returns the place for them.
#[inline(always)]
pub(crate) fn begin(room: &mut [u8], len: usize) -> &mut [u8] {
    let (length, packet) = room[..LENGTH + len].split_first_chunk_mut().expect("there is room for the length");
    *length = (len as u32).to_ne_bytes();
    packet
}

/// Adds a packet of `len` bytes to `block`, and returns the place for them.
pub(crate) fn append(block: &mut Vec<u8>, len: usize) -> &mut [u8] {
    let start = block.len();
    block.resize(start + stride(len), 0);
    begin(&mut block[start..], len)
}

/// Walks through a block. It ends early, and stays, at a length that does not fit.
#[derive(Clone, Debug)]
pub struct Packets<'a> {
    rest: &'a [u8],
    /// The last packet's.
    last: Shape,
}

impl<'a> Packets<'a> {
    #[inline]
    pub fn new(block: &'a [u8]) -> Self {
        Self { rest: block, last: Shape::read(block).unwrap_or_default() }
    }

    /// The bytes not yet walked through.
    #[inline]
    pub fn size(&self) -> usize {
        self.rest.len()
    }
}

impl<'a> Iterator for Packets<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        // While lengths repeat, the processor guesses where the next packet is, and need not wait
        // for this length to load.
        if self.rest.len() < self.last.stride() || self.rest.first_chunk() != Some(&self.last.length.to_ne_bytes()) {
            self.last = Shape::read_anew(self.rest)?;
        }
        let (record, rest) = self.rest.split_at_checked(self.last.stride())?;
        self.rest = rest;
        Some(&record[LENGTH..][..self.last.length as usize])
    }
}

/// The room that a packet takes, in a form from which the compiler sees that its bytes lie within it.
#[derive(Clone, Copy, Debug, Default)]
struct Shape {
    length: u32,
    padding: u32,
}

impl Shape {
    /// That of the first packet in `bytes`, unless its length cannot be.
    #[inline(always)]
    fn read(bytes: &[u8]) -> Option<Self> {
        let length = u32::from_ne_bytes(*bytes.first_chunk()?);
        let len = length as usize;
        (len <= MAX_PACKET).then(|| Self { length, padding: (stride(len) - LENGTH - len) as u32 })
    }

    /// Out of line, or the loop over packets would have to jump over it.
    #[cold]
    #[inline(never)]
    fn read_anew(bytes: &[u8]) -> Option<Self> {
        Self::read(bytes)
    }

    #[inline(always)]
    fn stride(self) -> usize {
        LENGTH + self.length as usize + self.padding as usize
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn the_layout_is_that_of_the_specification() {
        let mut block = Vec::new();
        for packet in [&b"hello"[..], b"", b"four"] {
            append(&mut block, packet.len()).copy_from_slice(packet);
        }
        assert_eq!(block, b"\x05\0\0\0hello\0\0\0\0\0\0\0\x04\0\0\0four");
        assert!(Packets::new(&block).eq([&b"hello"[..], b"", b"four"]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn garbage_is_walked_up_to_its_first_bad_length(
            words in prop::collection::vec(prop_oneof![9 => 0..20u32, 1 => any::<u32>()], 0..40),
            cut in 0..4usize,
        ) {
            let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
            let bytes = &bytes[..bytes.len().saturating_sub(cut)];
            let mut packets = Packets::new(bytes);
            let walked: usize = packets.by_ref().map(|packet| stride(packet.len())).sum();
            prop_assert_eq!(walked + packets.size(), bytes.len());
            prop_assert_eq!(packets.next(), None);
            prop_assert!(packets.size() < LENGTH || stride(words[walked / 4] as usize) > packets.size());
        }
    }
}
