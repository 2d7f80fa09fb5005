//! Two whole devices, core and engine, on a simulated network with a virtual clock.
//!
//! A run follows from its seed alone. `SEED=N cargo test -p nicless-roce --test simulator` repeats one.

mod coalescing;
mod cm;
mod congestion;
mod dialogues;
mod host;
mod hostile;
mod integrity;
mod network;
mod random;
mod reliable;
mod starved;
mod tid;
mod unreliable;

/// Runs `scenario` for each seed below `count`, and names the one that fails.
fn for_seeds(count: u64, mut scenario: impl FnMut(u64)) {
    struct Current(u64);
    impl Drop for Current {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("SEED={}", self.0);
            }
        }
    }
    nicless_host::report::log::set_level(nicless_host::report::log::Level::Off);
    let chosen = std::env::var("SEED").ok().map(|seed| seed.parse::<u64>().expect("SEED is a number"));
    for seed in chosen.map_or(0..count, |seed| seed..seed + 1) {
        let _current = Current(seed);
        scenario(seed);
    }
}
