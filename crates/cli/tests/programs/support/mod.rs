//! What the tests share.

#[macro_use]
mod needs;
mod process;
mod sandbox;

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use needs::{is_present, skip, system_library};
pub use process::{Launch, Running, wait_until};
pub use sandbox::{Sandbox, is_root};

pub const SHM: &str = "shm";

pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

pub fn free_tcp_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr()).unwrap().port()
}

/// Held by a test whose processes spin. Two such pairs on two cores need a time slice per message.
pub fn take_the_cores() -> MutexGuard<'static, ()> {
    static CORES: Mutex<()> = Mutex::new(());
    CORES.lock().unwrap_or_else(PoisonError::into_inner)
}
