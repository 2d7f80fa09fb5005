//! Accepting connections, also when descriptors have run out.

use std::io;
use std::time::{Duration, Instant};

use nicless_core::Code;
use nicless_host::explain;
use nicless_host::process::fork::PrivateFd;
use nicless_host::wait::reactor::Interest;
use rustix::io::Errno;

use crate::engine::port::Directory;
use crate::engine::token::Token;
use crate::os::Socket;
use crate::wire::control::Message;

/// Edge-triggered, or a caller that cannot be accepted would keep the thread spinning.
const CALLERS: Interest = Interest::IN.union(Interest::ET);
const BETWEEN_ACCEPTS: Duration = Duration::from_millis(20);

pub(crate) struct Listener {
    socket: Box<dyn Socket>,
    /// Given up when descriptors run out, so that a caller can be told, and does not wait.
    spare: Option<PrivateFd>,
    token: u64,
    /// When to try again for callers that could be neither accepted nor told.
    retry_at: Option<Instant>,
}

impl Listener {
    pub(crate) fn new(socket: Box<dyn Socket>) -> Self {
        Self { spare: socket.spare_descriptor(), socket, token: 0, retry_at: None }
    }

    pub(crate) fn watch(&mut self, token: Token) -> io::Result<()> {
        self.token = token.into();
        self.socket.watch(self.token, CALLERS)
    }

    /// For the progress thread: has the reactor report callers that are left over, since no new edge will.
    /// Returns whether it must be called again.
    pub(crate) fn retry(&mut self, fabric: &Directory, now: Instant) -> bool {
        if self.retry_at.take_if(|due| *due <= now).is_some() {
            let _ = self.socket.watch(self.token, CALLERS);
        }
        self.retry_at.inspect(|&due| fabric.os.wake_by(due)).is_some()
    }

    /// The next caller that is this user's. Call it until there is none.
    pub(crate) fn accept(&mut self, fabric: &Directory, now: Instant) -> Option<Box<dyn Socket>> {
        let refuse = |socket: Box<dyn Socket>, reason: &str| _ = socket.send(&Message::Goodbye(reason.into()), None);
        let error = loop {
            match self.socket.accept() {
                Ok(socket) if fabric.same_user(&*socket).is_ok() => return Some(socket),
                Ok(socket) => refuse(socket, "it runs as another user, and shm does not cross users"),
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {
                    let turned_away = self.socket.accept().map(|socket| {
                        explain!(
                            Error,
                            Code::SystemError,
                            "turning a peer away, because this process is out of descriptors; raise `ulimit -n`"
                        );
                        refuse(socket, "its process is out of descriptors; raise `ulimit -n`");
                    });
                    self.spare = self.socket.spare_descriptor();
                    if let Err(error) = turned_away {
                        break error;
                    }
                }
                Err(error) => break error,
            }
        };
        self.retry_at = (error != Errno::AGAIN).then(|| now + BETWEEN_ACCEPTS);
        None
    }
}
