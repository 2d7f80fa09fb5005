//! Lines on standard error, each beginning `nicless:`.

use std::fmt::{Arguments, Write};
use std::str::FromStr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use rustix::time::{ClockId, clock_gettime};

/// How much to say; each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Off,
    /// A queue or a link has failed.
    Error,
    /// A call was refused, or a message dropped, through a mistake of the program.
    #[default]
    Warn,
    /// What a correct program may meet too: a limit, a full queue, a fall-back.
    Info,
    Debug,
    Trace,
}

impl FromStr for Level {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "off" => Self::Off,
            "error" => Self::Error,
            "warn" => Self::Warn,
            "info" => Self::Info,
            "debug" => Self::Debug,
            "trace" => Self::Trace,
            _ => return Err("off, error, warn, info, debug or trace"),
        })
    }
}

static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Ordering::Relaxed);
}

#[inline]
pub fn enabled(level: Level) -> bool {
    level as u8 <= LEVEL.load(Ordering::Relaxed)
}

/// Lines allowed in each period, unless the level is `debug` or above.
const BURST: u64 = 20;
const PERIOD_SECONDS: u64 = 10;

/// Counts a line, and returns how many came before it in this period.
fn count_line() -> u64 {
    static PERIOD: AtomicU64 = AtomicU64::new(0);
    static LINES: AtomicU64 = AtomicU64::new(0);
    let period = clock_gettime(ClockId::Monotonic).tv_sec.unsigned_abs() / PERIOD_SECONDS;
    if PERIOD.swap(period, Ordering::Relaxed) != period {
        LINES.store(0, Ordering::Relaxed);
    }
    LINES.fetch_add(1, Ordering::Relaxed)
}

#[cold]
pub fn write(message: Arguments<'_>) {
    let mut line = String::from("nicless: ");
    let _ = match if enabled(Level::Debug) { 0 } else { count_line() } {
        ..BURST => writeln!(line, "{message}"),
        BURST => writeln!(line, "further messages are left out for a few seconds; NICLESS_LOG=debug shows all"),
        _ => return,
    };
    crate::signals::write_to_stderr(line.as_bytes());
}

/// A peer's bytes as text that cannot steer a terminal.
pub fn printable(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| if (b' '..=b'~').contains(&byte) { char::from(byte) } else { '?' }).collect()
}

/// `log!(Warn, "format", ...)` writes a line if that level is enabled.
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        if $crate::log::enabled($crate::log::Level::$level) {
            $crate::log::write(format_args!($($message)+));
        }
    };
}
