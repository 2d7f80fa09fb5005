//! Conversions between `enum ibv_rate`, megabits a second, and multiples of 2.5 Gb/s.

const NONE: i32 = -1;
const IBV_RATE_MAX: i32 = 0;

#[derive(Clone, Copy)]
struct Rate {
    code: i32,
    multiple: i32,
    mbps: i32,
}

const fn rate(code: i32, multiple: i32, mbps: i32) -> Rate {
    Rate { code, multiple, mbps }
}

const RATES: &[Rate] = &[
    rate(2, 1, 2500),
    rate(3, 4, 10_000),
    rate(4, 12, 30_000),
    rate(5, 2, 5000),
    rate(6, 8, 20_000),
    rate(7, 16, 40_000),
    rate(8, 24, 60_000),
    rate(9, 32, 80_000),
    rate(10, 48, 120_000),
    rate(11, NONE, 14_062),
    rate(12, NONE, 56_250),
    rate(13, NONE, 112_500),
    rate(14, NONE, 168_750),
    rate(15, NONE, 25_781),
    rate(16, NONE, 103_125),
    rate(17, NONE, 206_250),
    rate(18, NONE, 309_375),
    rate(19, 11, 28_125),
    rate(20, 20, 53_125),
    rate(21, 160, 425_000),
    rate(22, 240, 637_500),
    rate(23, 320, 850_000),
    rate(24, 480, 1_275_000),
];

pub extern "C" fn to_multiple(code: i32) -> i32 {
    RATES.iter().find(|rate| rate.code == code).map_or(NONE, |rate| rate.multiple)
}

pub extern "C" fn to_mbps(code: i32) -> i32 {
    RATES.iter().find(|rate| rate.code == code).map_or(NONE, |rate| rate.mbps)
}

pub extern "C" fn from_multiple(multiple: i32) -> i32 {
    RATES.iter().find(|rate| rate.multiple == multiple && multiple != NONE).map_or(IBV_RATE_MAX, |rate| rate.code)
}

pub extern "C" fn from_mbps(mbps: i32) -> i32 {
    RATES.iter().find(|rate| rate.mbps == mbps).map_or(IBV_RATE_MAX, |rate| rate.code)
}
