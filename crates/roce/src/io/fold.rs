//! Copying a payload and checksumming it in one pass, which hides the copy behind the arithmetic.
//!
//! Each byte is read once, so the checksum fits the copy even if the program is writing the source.
#![allow(unsafe_code)]

use crc32fast::Hasher;
use nicless_host::bytes::{Sink, Source};

/// Four lanes of 16 bytes are folded at a time.
const STRIDE: usize = 64;

/// Copies `from` into `to`, which is as long, and continues `crc` over the copy.
#[inline]
pub(super) fn copy_and_update(crc: &mut Hasher, from: Source<'_>, to: &mut [u8]) {
    let folded = fold_strides(crc, from, to);
    Sink::from(&mut to[folded..]).copy_from(from.split_at(folded).1);
    crc.update(&to[folded..]);
}

#[cfg(not(target_arch = "x86_64"))]
fn fold_strides(_: &mut Hasher, _: Source<'_>, _: &mut [u8]) -> usize {
    0
}

/// Returns how many bytes it has dealt with.
#[cfg(target_arch = "x86_64")]
#[inline]
fn fold_strides(crc: &mut Hasher, from: Source<'_>, to: &mut [u8]) -> usize {
    let length = from.len().min(to.len()) / STRIDE * STRIDE;
    if length == 0 || !(is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("avx")) {
        return 0;
    }
    // SAFETY: the processor has the instructions, and both sides hold `length` bytes, which is a
    // positive number of strides.
    let remainder = unsafe { x86::fold(!crc.clone().finalize(), from.as_ptr(), to.as_mut_ptr(), length) };
    // The remainder has the CRC of all that came before, when taken from a register of zero.
    *crc = Hasher::new_with_initial(!0);
    crc.update(&remainder);
    length
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::STRIDE;

    /// x^(512+32) and x^(512-32) modulo the CRC-32 polynomial, bit-reflected and shifted by one.
    /// They carry the two halves of a lane forward by one stride.
    const FORWARD: (i64, i64) = (0x1_5444_2bd4, 0x1_c6e4_1596);

    /// The processor's own prefetcher stops at each page, and a packet is about a page.
    const LOOKAHEAD: usize = 1024;

    /// # Safety
    /// `length` is a positive multiple of [`STRIDE`], readable at `from` and writable at `to`.
    #[target_feature(enable = "pclmulqdq,avx")]
    pub(super) unsafe fn fold(register: u32, from: *const u8, to: *mut u8, length: usize) -> [u8; STRIDE] {
        // SAFETY: it is called only with offsets of whole lanes within `length`. The read is
        // volatile, so that the compiler cannot read the source once more for the checksum.
        let carry = |offset: usize| unsafe {
            let lane = from.add(offset).cast::<Unaligned>().read_volatile().0;
            _mm_storeu_si128(to.add(offset).cast(), lane);
            lane
        };
        let forward = _mm_set_epi64x(FORWARD.1, FORWARD.0);
        let mut lanes = [carry(0), carry(16), carry(32), carry(48)];
        lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(register.cast_signed()));
        for stride in (STRIDE..length).step_by(STRIDE) {
            _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(stride + LOOKAHEAD).cast());
            _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(stride + LOOKAHEAD).cast());
            for (index, lane) in lanes.iter_mut().enumerate() {
                let (low, high) =
                    (_mm_clmulepi64_si128::<0>(*lane, forward), _mm_clmulepi64_si128::<0x11>(*lane, forward));
                *lane = _mm_xor_si128(_mm_xor_si128(low, carry(stride + 16 * index)), high);
            }
        }
        // SAFETY: both types are 64 bytes, of which any pattern is valid.
        unsafe { std::mem::transmute(lanes) }
    }

    #[repr(C, packed)]
    struct Unaligned(__m128i);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_plain_copy_and_crc_at_every_length() {
        let bytes: Vec<u8> = (0..4200u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
        for length in 0..=4096 {
            let (head, payload) = bytes[..length % 61 + length].split_at(length % 61);
            let (mut crc, mut copy) = (Hasher::new(), vec![0; length]);
            crc.update(head);
            copy_and_update(&mut crc, payload.into(), &mut copy);
            assert_eq!((crc.finalize(), &copy[..]), (crc32fast::hash(&bytes[..head.len() + length]), payload));
        }
    }
}
