//! Memory that the library allocates, which a peer on this host can map and read directly.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use nicless_host::memory::bytes::Sink;
use nicless_host::memory::mapping::Mapping;
use nicless_host::process::fork::PrivateFd;

use crate::refusal::Refusal;

/// Smaller buffers gain too little from being mapped to be worth a descriptor.
const SMALLEST_PUBLISHED: usize = 64 << 10;
/// Leaves most of the usual 1,024 descriptors to the program.
const MOST_PUBLISHED: usize = 256;

static PUBLISHED: AtomicUsize = AtomicUsize::new(0);

/// Zeroed, page-aligned memory.
#[derive(Debug)]
pub struct Allocation {
    mapping: Mapping,
    file: Option<PrivateFd>,
    id: u64,
}

impl Allocation {
    pub fn new(length: usize) -> Result<Arc<Self>, Refusal> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let worthwhile = length >= SMALLEST_PUBLISHED && PUBLISHED.load(Ordering::Relaxed) < MOST_PUBLISHED;
        // Private memory first: unlike a memfd, it is refused if the machine could never back it.
        let private = Mapping::private(length)
            .map_err(|error| Refusal::system(format_args!("allocate {length} bytes"), error))?;
        let (mapping, file) = match worthwhile.then(|| Mapping::published("nicless-buffer", length)) {
            Some(Ok((mapping, file))) => (mapping, Some(file)),
            _ => (private, None),
        };
        PUBLISHED.fetch_add(file.is_some().into(), Ordering::Relaxed);
        Ok(Arc::new(Self { mapping, file, id: NEXT_ID.fetch_add(1, Ordering::Relaxed) }))
    }

    #[inline]
    pub fn bytes(&self) -> Sink<'_> {
        self.mapping.bytes()
    }

    /// The write-sealed file behind the memory, if it has one.
    pub fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    /// Never 0, and never used twice in a process.
    pub fn id(&self) -> u64 {
        self.id
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        PUBLISHED.fetch_sub(self.file.is_some().into(), Ordering::Relaxed);
    }
}
