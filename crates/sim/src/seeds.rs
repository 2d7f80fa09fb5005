//! Running a scenario for many seeds.

use std::ops::Range;

/// Runs `scenario` for each seed below `count`, and prints the one that fails.
/// The variable `SEED=N`, or `SEED=FROM..TO`, chooses other seeds.
pub fn for_seeds(count: u64, mut scenario: impl FnMut(u64)) {
    struct Current(u64);
    impl Drop for Current {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("SEED={}", self.0);
            }
        }
    }
    for seed in std::env::var("SEED").map_or(0..count, |text| parse(&text).expect("SEED is N or FROM..TO")) {
        let _current = Current(seed);
        scenario(seed);
    }
}

fn parse(text: &str) -> Option<Range<u64>> {
    match text.split_once("..") {
        Some((from, to)) => Some(from.parse().ok()?..to.parse().ok()?),
        None => text.parse().ok().and_then(|seed: u64| Some(seed..seed.checked_add(1)?)),
    }
}
