//! Awaiting a provider's descriptor on tokio.

use std::io;
use std::os::fd::BorrowedFd;

use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, Ready};

use crate::Result;
use crate::error::fail;

/// Each wait registers a duplicate, so any number of tasks and runtimes can share `descriptor`.
/// Without one it naps on a blocking thread, since the runtime may have no timer.
pub(crate) async fn notified(descriptor: Option<BorrowedFd<'_>>) -> Result<()> {
    let wait = async {
        let Some(descriptor) = descriptor else {
            return Ok(tokio::task::spawn_blocking(|| std::thread::sleep(super::NAP)).await.map(|()| Ready::EMPTY)?);
        };
        let (duplicate, interest) = (descriptor.try_clone_to_owned()?, Interest::READABLE | Interest::ERROR);
        // SAFETY: the `AsyncFd` owns the descriptor, which so stays open and the same until it drops.
        let registered = unsafe { AsyncFd::register_with_interest(duplicate, interest) }?;
        registered.ready(interest).await.map(|guard| guard.ready())
    };
    match wait.await {
        Ok(ready) if ready.is_error() || ready.is_read_closed() => Err(super::removed()),
        Ok(_) => Ok(()),
        Err::<_, io::Error>(error) => fail!(System, "cannot await a descriptor: {error}"),
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::fd::AsFd;

    /// A pipe without a reader reports an error and nothing else, as the channel of a removed adapter does.
    #[tokio::test]
    async fn an_error_on_the_descriptor_ends_the_wait() {
        let (reader, writer) = std::io::pipe().unwrap();
        let wait = tokio::time::timeout(std::time::Duration::from_secs(30), super::notified(Some(writer.as_fd())));
        let (outcome, ()) = tokio::join!(wait, async { drop(reader) });
        assert_eq!(outcome.unwrap(), Err(crate::provider::removed()));
    }
}
