//! Runs the random workload on each transport that is named, for the seeds that `SEED` names:
//!
//! ```sh
//! SEED=0..100000 cargo run --release -p nicless-sim --example seeds -- roce
//! ```

use std::time::Instant;

/// Runs so many seeds unless `SEED` is set, and returns how many ran and how many gave up.
type Check = fn(u64) -> (u64, u64);

const TRANSPORTS: &[(&str, Check)] = &[
    ("roce", nicless_sim::workload::check_seeds::<nicless_sim::roce::Roce>),
    ("iwarp", nicless_sim::workload::check_seeds::<nicless_sim::iwarp::Tcp>),
    ("shm", nicless_sim::workload::check_seeds::<nicless_sim::shm::Shm>),
];

fn main() {
    for name in std::env::args().skip(1) {
        let Some((_, check)) = TRANSPORTS.iter().find(|(known, _)| *known == name) else {
            eprintln!("there is no transport {name:?}");
            std::process::exit(2);
        };
        let began = Instant::now();
        let (seeds, gave_up) = check(1000);
        println!("{name}: {seeds} seeds passed in {:.1?}; {gave_up} ran out of retries", began.elapsed());
    }
}
