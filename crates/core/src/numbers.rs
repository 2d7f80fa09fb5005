//! The protocol's numbers, each with its arithmetic.

use std::fmt;
use std::ops::Add;
use std::time::Duration;

const MASK_24: u32 = 0x00ff_ffff;

/// A 24-bit packet sequence number. Not `Ord`: order on a circle is not transitive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Psn(u32);

impl Psn {
    /// Keeps the low 24 bits, as Linux does.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// Packets by which `self` leads `other`, in `-2^23..2^23`; negative means behind.
    #[inline]
    pub fn ahead_of(self, other: Psn) -> i32 {
        (self.0.wrapping_sub(other.0) << 8).cast_signed() >> 8
    }
}

impl Add<u32> for Psn {
    type Output = Psn;

    #[inline]
    fn add(self, packets: u32) -> Psn {
        Psn::new(self.0.wrapping_add(packets))
    }
}

impl fmt::Display for Psn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// A 24-bit queue pair number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Qpn(u32);

impl Qpn {
    /// Stands for every queue pair in a multicast group.
    pub const MULTICAST: Self = Self(MASK_24);

    /// Keeps the low 24 bits.
    #[inline]
    pub const fn new(value: u32) -> Self {
        Self(value & MASK_24)
    }

    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Qpn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#08x}", self.0)
    }
}

/// The most payload in one packet. The values are those of `enum ibv_mtu`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mtu {
    #[default]
    B256 = 1,
    B512,
    B1024,
    B2048,
    B4096,
}

impl Mtu {
    pub const ALL: [Mtu; 5] = [Mtu::B256, Mtu::B512, Mtu::B1024, Mtu::B2048, Mtu::B4096];

    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&mtu| mtu as u32 == code)
    }

    #[inline]
    pub const fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The packets that carry a message of `length` bytes; an empty message takes one.
    #[inline]
    pub fn packets(self, length: u32) -> u32 {
        (length.saturating_sub(1) >> (7 + self as u32)) + 1
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

/// The time that a queue pair's `timeout` attribute stands for; 0 waits for ever.
pub fn ack_timeout(code: u8) -> Option<Duration> {
    (code != 0).then(|| Duration::from_nanos(4096 << (code & 31)))
}

/// The time that a `min_rnr_timer` stands for (see ibv_modify_qp(3)); 0 is the longest.
pub fn rnr_delay(code: u8) -> Duration {
    let tens_of_microseconds = match code & 31 {
        0 => 65_536,
        1 => 1,
        even if even % 2 == 0 => 1 << (even / 2),
        odd => 3 << (odd / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn psn_order_survives_the_wrap() {
        let last = Psn::new(0x00ff_ffff);
        assert_eq!((last + 3).get(), 2);
        assert_eq!(((last + 3).ahead_of(last), last.ahead_of(last + 3)), (3, -3));
    }

    #[test]
    fn timers_have_their_documented_values() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 30, 31].map(|code| rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 327_680, 491_520]);
        assert_eq!((ack_timeout(0), ack_timeout(14)), (None, Some(Duration::from_nanos(67_108_864))));
    }

    #[test]
    fn an_empty_message_takes_one_packet() {
        assert_eq!([0, 1, 1024, 1025].map(|length| Mtu::B1024.packets(length)), [1, 1, 1, 2]);
    }
}
