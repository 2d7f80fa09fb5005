//! Whole devices on the simulator's network. `SEED=N cargo test -p nicless-roce --test simulator` repeats a seed.

mod cm;
mod coalescing;
mod congestion;
mod dialogues;
mod hostile;
mod integrity;
mod pair;
mod reliable;
mod starved;
mod tid;
mod unreliable;

use nicless_sim::roce::Roce;
use nicless_sim::workload;

#[test]
fn the_workload_meets_no_wrong_byte_and_no_hang() {
    workload::check_seeds::<Roce>(2000);
}

#[test]
fn a_seed_gives_the_same_trace_again() {
    workload::check_replay::<Roce>(30);
}
