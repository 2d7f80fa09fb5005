//! Why a call was refused.

use std::collections::TryReserveError;
use std::fmt::Display;
use std::io;

use nicless_host::interface::Unusable;
use nicless_host::log;
use rustix::io::Errno;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RefusalKind {
    /// An argument or the object's state is wrong.
    Invalid,
    /// More was asked for than the device reports.
    BeyondLimit,
    /// The device has as many such objects as it can hold.
    Exhausted,
    QueueFull,
    /// Other objects still use this one.
    Busy,
    BadMemory,
    Unsupported,
    /// The object was made by the parent of this forked process.
    Inherited,
    /// A system call failed with this errno.
    System(i32),
}

/// A refused call: the kind gives the errno, the reason gives the numbers and the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{}", .0.1)]
pub struct Refusal(
    /// Boxed, so that the data path's results fit in a register.
    Box<(RefusalKind, String)>,
);

impl Refusal {
    #[cold]
    pub fn new(kind: RefusalKind, reason: impl Display) -> Self {
        Self(Box::new((kind, reason.to_string())))
    }

    #[cold]
    pub fn system(attempt: impl Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        let errno = error.raw_os_error().unwrap_or(Errno::IO.raw_os_error());
        Self::new(RefusalKind::System(errno), format_args!("cannot {attempt}: {error}"))
    }

    pub fn kind(&self) -> RefusalKind {
        self.0.0
    }

    pub fn errno(&self) -> i32 {
        let errno = match self.kind() {
            RefusalKind::Invalid | RefusalKind::BeyondLimit => Errno::INVAL,
            RefusalKind::Exhausted | RefusalKind::QueueFull => Errno::NOMEM,
            RefusalKind::Busy => Errno::BUSY,
            RefusalKind::BadMemory => Errno::FAULT,
            RefusalKind::Unsupported => Errno::OPNOTSUPP,
            RefusalKind::Inherited => Errno::IO,
            RefusalKind::System(errno) => return errno,
        };
        errno.raw_os_error()
    }

    /// Tells the user why `call` failed, for callers that can return only a number.
    /// Correct programs probe for limits and features, so those are not warnings.
    #[cold]
    pub fn explain(&self, call: &str) {
        match self.kind() {
            RefusalKind::BeyondLimit | RefusalKind::QueueFull | RefusalKind::Unsupported => {
                log!(Info, "{call}: {self}")
            }
            _ => log!(Warn, "{call}: {self}"),
        }
    }
}

impl From<Unusable> for Refusal {
    fn from(interface: Unusable) -> Self {
        Self::new(RefusalKind::System(interface.errno), interface)
    }
}

/// `refuse!(Invalid, "format", ...)` returns early with that [`Refusal`].
#[macro_export]
macro_rules! refuse {
    ($kind:ident, $($reason:tt)+) => {
        return Err($crate::Refusal::new($crate::RefusalKind::$kind, format_args!($($reason)+)))
    };
}

/// Refuses a value above the limit that the device reports as `name`.
pub(crate) fn at_most(name: &str, wanted: u32, limit: u32) -> Result<(), Refusal> {
    if wanted > limit {
        refuse!(BeyondLimit, "{name} is {wanted}, but the device allows at most {limit}");
    }
    Ok(())
}

/// Refuses one more object where `count` has reached `limit`.
pub(crate) fn room_for(objects: &str, count: usize, limit: usize) -> Result<(), Refusal> {
    if count >= limit {
        refuse!(Exhausted, "this process already has {limit} {objects}, the most that the device allows");
    }
    Ok(())
}

/// A queue reserves all its room when it is made, so that posting never allocates.
impl From<TryReserveError> for Refusal {
    fn from(_: TryReserveError) -> Self {
        Self::new(
            RefusalKind::Exhausted,
            "there is no memory for a queue of this size; make it smaller, or raise `ulimit -v`",
        )
    }
}

/// Refuses an id whose object is gone.
#[inline]
pub(crate) fn existing<T>(what: &str, object: Option<T>) -> Result<T, Refusal> {
    match object {
        Some(object) => Ok(object),
        None => refuse!(Invalid, "the {what} has been destroyed"),
    }
}
