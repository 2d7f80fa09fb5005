//! The states of a queue pair.

use std::fmt;

/// The values are those of `enum ibv_qp_state`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    /// Send queue drained: started requests finish, later ones wait.
    Sqd,
    /// Send queue error: a UC or UD queue pair that still receives.
    Sqe,
    Error,
}

impl QpState {
    pub const ALL: [Self; 7] = [Self::Reset, Self::Init, Self::Rtr, Self::Rts, Self::Sqd, Self::Sqe, Self::Error];

    pub fn from_code(code: u32) -> Option<Self> {
        Self::ALL.get(code as usize).copied()
    }

    /// Whether arriving requests are served.
    #[inline]
    pub fn receives(self) -> bool {
        matches!(self, Self::Rtr | Self::Rts | Self::Sqd | Self::Sqe)
    }

    /// Whether started requests go on.
    #[inline]
    pub fn sends(self) -> bool {
        matches!(self, Self::Rts | Self::Sqd)
    }
}

impl fmt::Display for QpState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"][*self as usize])
    }
}
