//! Checksumming memory that the program may be writing, in one pass with a copy.
//!
//! Each byte is read once, so the checksum fits the copy whatever happens to the source.
#![allow(unsafe_code)]

use crc32fast::Hasher;
use nicless_host::memory::bytes::{Sink, Source};
use nicless_host::memory::guard;

/// Copies `from` into `to`, which is as long, and continues `crc` over the copy. `None` after a fault.
#[inline]
pub(crate) fn copy_and_update(crc: &mut Hasher, from: Source<'_>, to: &mut [u8]) -> Option<()> {
    // SAFETY: folding holds nothing.
    let folded = unsafe { guard::run(|| fold_strides(crc, from.split_at(to.len()).0, to)) }?;
    Sink::from(&mut to[folded..]).try_copy_from(from.split_at(folded).1).then(|| crc.update(&to[folded..]))
}

#[cfg(not(target_arch = "x86_64"))]
fn fold_strides(_: &mut Hasher, _: Source<'_>, _: &mut [u8]) -> usize {
    0
}

/// Returns how many bytes it has dealt with.
#[cfg(target_arch = "x86_64")]
#[inline]
fn fold_strides(crc: &mut Hasher, from: Source<'_>, to: &mut [u8]) -> usize {
    let has_narrow = is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("avx");
    let has_wide = has_narrow && is_x86_feature_detected!("vpclmulqdq") && is_x86_feature_detected!("avx2");
    // SAFETY: each is called only if the processor has its instructions.
    unsafe {
        match (has_wide && is_x86_feature_detected!("avx512f"), has_wide, has_narrow) {
            (true, ..) => x86::fold_512(crc, from, to),
            (_, true, _) => x86::fold_256(crc, from, to),
            (.., true) => x86::fold_128(crc, from, to),
            _ => 0,
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::transmute;

    use super::{Hasher, Source};

    /// Enough independent multiplications to hide how long each takes.
    const LANES: usize = 4;

    /// The processor's own prefetcher stops at each page, and a packet is about a page.
    const LOOKAHEAD: usize = 1024;

    /// The factors that carry the two halves of 16 bytes forward by `bytes`: x^(8 bytes + 32) and
    /// x^(8 bytes - 32) modulo the CRC-32 polynomial, bit-reflected and shifted by one.
    const fn forward(bytes: usize) -> [u64; 2] {
        const fn power(mut exponent: usize) -> u64 {
            let mut power = 1u32 << 31;
            while exponent > 0 {
                (power, exponent) = (power >> 1 ^ 0xedb8_8320 & (power & 1).wrapping_neg(), exponent - 1);
            }
            (power as u64) << 1
        }
        [power(8 * bytes + 32), power(8 * bytes - 32)]
    }

    #[repr(C, packed)]
    struct Unaligned<Lane>(Lane);

    macro_rules! fold {
        ($name:ident, $features:literal, $lane:ty, $multiply:ident, $xor:ident) => {
            /// Deals with as many whole strides as `from` has, and returns how many bytes that is.
            #[target_feature(enable = $features)]
            pub(super) fn $name(crc: &mut Hasher, from: Source<'_>, to: &mut [u8]) -> usize {
                const WIDTH: usize = size_of::<$lane>();
                const STRIDE: usize = LANES * WIDTH;
                let length = from.len() / STRIDE * STRIDE;
                if length == 0 {
                    return 0;
                }
                assert!(to.len() >= length);
                let (from, to) = (from.as_ptr(), to.as_mut_ptr());
                // SAFETY: it is called only with offsets of whole lanes within `length`. The read is
                // volatile, so that the compiler cannot read the source once more for the checksum.
                let carry = |offset: usize| unsafe {
                    let lane = from.add(offset).cast::<Unaligned<$lane>>().read_volatile().0;
                    to.add(offset).cast::<$lane>().write_unaligned(lane);
                    lane
                };
                let mut start = [0; WIDTH / 4];
                start[0] = !crc.clone().finalize();
                // SAFETY: each is as wide as a lane, of which any pattern is valid.
                let (by_stride, by_lane, start) = unsafe {
                    (
                        transmute::<[[u64; 2]; WIDTH / 16], $lane>(const { [forward(STRIDE); WIDTH / 16] }),
                        transmute::<[[u64; 2]; WIDTH / 16], $lane>(const { [forward(WIDTH); WIDTH / 16] }),
                        transmute::<[u32; WIDTH / 4], $lane>(start),
                    )
                };
                let fold = |lane: $lane, by: $lane, onto: $lane| {
                    $xor($xor($multiply::<0>(lane, by), onto), $multiply::<0x11>(lane, by))
                };
                let mut lanes = [start; LANES];
                for (index, lane) in lanes.iter_mut().enumerate() {
                    *lane = carry(WIDTH * index);
                }
                lanes[0] = $xor(lanes[0], start);
                for stride in (STRIDE..length).step_by(STRIDE) {
                    for line in 0..STRIDE / 64 {
                        _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(stride + 64 * line + LOOKAHEAD).cast());
                        _mm_prefetch::<_MM_HINT_T0>(to.wrapping_add(stride + 64 * line + LOOKAHEAD).cast());
                    }
                    for (index, lane) in lanes.iter_mut().enumerate() {
                        *lane = fold(*lane, by_stride, carry(stride + WIDTH * index));
                    }
                }
                let remainder = fold(fold(fold(lanes[0], by_lane, lanes[1]), by_lane, lanes[2]), by_lane, lanes[3]);
                // The remainder has the CRC of all that came before, when taken from a register of zero.
                *crc = Hasher::new_with_initial(!0);
                // SAFETY: both types are as wide, and any pattern is valid.
                crc.update(&unsafe { transmute::<$lane, [u8; WIDTH]>(remainder) });
                length
            }
        };
    }

    fold!(fold_128, "pclmulqdq,avx", __m128i, _mm_clmulepi64_si128, _mm_xor_si128);
    fold!(fold_256, "vpclmulqdq,avx2", __m256i, _mm256_clmulepi64_epi128, _mm256_xor_si256);
    fold!(fold_512, "vpclmulqdq,avx512f", __m512i, _mm512_clmulepi64_epi128, _mm512_xor_si512);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise() -> Vec<u8> {
        (0..4200u32).map(|i| (i.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
    }

    #[test]
    fn it_agrees_with_a_plain_copy_and_crc_at_every_length() {
        let bytes = noise();
        for length in 0..=4096 {
            let (head, payload) = bytes[..length % 61 + length].split_at(length % 61);
            let (mut crc, mut copy) = (Hasher::new(), vec![0; length]);
            crc.update(head);
            copy_and_update(&mut crc, payload.into(), &mut copy).unwrap();
            let expected = crc32fast::hash(&bytes[..head.len() + length]);
            assert_eq!((crc.finalize(), &copy[..]), (expected, payload));
        }
    }

    /// The test above reaches only the widest lanes that the processor has.
    #[test]
    #[cfg(target_arch = "x86_64")]
    fn narrower_lanes_agree_too() {
        type Fold = unsafe fn(&mut Hasher, Source<'_>, &mut [u8]) -> usize;
        let has_128 = is_x86_feature_detected!("pclmulqdq") && is_x86_feature_detected!("avx");
        let has_256 = is_x86_feature_detected!("vpclmulqdq") && is_x86_feature_detected!("avx2");
        for (fold, is_there) in [(x86::fold_128 as Fold, has_128), (x86::fold_256, has_256)] {
            if !is_there {
                return eprintln!("skipped: this processor has no such carry-less multiplication");
            }
            let (bytes, mut copy, mut crc) = (noise(), [0; 4096], Hasher::new());
            // SAFETY: the processor has the instructions.
            assert_eq!(unsafe { fold(&mut crc, bytes[..4100].into(), &mut copy) }, 4096);
            assert_eq!((crc.finalize(), &copy[..]), (crc32fast::hash(&bytes[..4096]), &bytes[..4096]));
        }
    }
}
