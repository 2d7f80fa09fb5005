//! The `roce` transport on real sockets. The C programs are in `tests/interop`.

mod card;
mod cm;
mod hosts;
mod last_ack;
mod rxe;
mod sockets;
mod tid;

/// The sum of a counter over the processes that wrote `log` under `NICLESS_LOG=info`.
fn total(log: &str, counter: &str) -> u64 {
    let number = |rest: &str| rest.split_whitespace().next().unwrap().parse::<u64>().unwrap();
    log.split(&format!(" {counter}=")).skip(1).map(number).sum()
}
