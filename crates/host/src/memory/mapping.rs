//! Memory that we map ourselves: private, or shared with a peer through a sealed memfd or a System V segment.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use crate::memory::bytes::{Sink, Source};
use crate::process::fork::{PrivateFd, Process};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Page-aligned memory that is unmapped on drop.
#[derive(Debug)]
struct Pages {
    start: *mut u8,
    len: usize,
    /// Set if a forked child does not get these pages.
    only_in: Option<Process>,
}

// SAFETY: the pages belong to no thread, and are only reached through racy views.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    fn of_file(file: BorrowedFd<'_>, len: usize, protection: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) }?;
        Ok(Self { start: start.cast(), len, only_in: None })
    }

    /// Maps a peer's memfd. A file that could shrink would let the peer fault us.
    fn of_peer(file: BorrowedFd<'_>, protection: ProtFlags) -> io::Result<Self> {
        if !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared memory is not sealed against shrinking"));
        }
        let len = usize::try_from(fs::fstat(file)?.st_size).map_err(io::Error::other)?;
        Ok(Self::of_file(file, len, protection)?.hidden_from_children())
    }

    /// Attaches a System V segment of `len` bytes. `munmap` detaches it as well as `shmdt` does.
    fn of_segment(id: i32, len: usize) -> io::Result<Self> {
        let wrong_size = || io::Error::other("the shared memory has the wrong size");
        segment_size(id).filter(|&size| size == len).ok_or_else(wrong_size)?;
        let start = attach(id)?;
        // Only now is it certain that the id stays with one segment.
        let pages = Self { start, len: segment_size(id).unwrap_or_default(), only_in: None };
        if pages.len == len { Ok(pages.hidden_from_children()) } else { Err(wrong_size()) }
    }

    fn hidden_from_children(mut self) -> Self {
        let process = Process::current();
        // SAFETY: the range is ours, and `source` refuses a child that lacks it.
        if unsafe { mm::madvise(self.start.cast(), self.len, Advice::LinuxDontFork) }.is_ok() {
            self.only_in = Some(process);
        }
        self
    }

    #[inline]
    fn mapped(&self) -> bool {
        self.only_in.is_none_or(Process::is_current)
    }

    #[inline]
    fn source(&self) -> Source<'_> {
        // SAFETY: the pages are readable until `self` drops; where they are absent the view is empty.
        unsafe { Source::from_raw(self.start, if self.mapped() { self.len } else { 0 }) }
    }
}

/// Not through libc, where memory hooks (ours, and UCX's) could ask for the device's lock that our caller holds.
fn attach(segment: i32) -> io::Result<*mut u8> {
    let id = segment as isize;
    let result: isize;
    // SAFETY: `shmat(id, NULL, 0)` lets the kernel pick the address, so nothing is replaced, and
    // it changes no register but those named.
    unsafe {
        std::cfg_select! {
            target_arch = "x86_64" => {
                std::arch::asm!("syscall", inlateout("rax") libc::SYS_shmat as isize => result, in("rdi") id,
                    in("rsi") 0usize, in("rdx") 0usize, lateout("rcx") _, lateout("r11") _, options(nostack));
            }
            target_arch = "aarch64" => {
                std::arch::asm!("svc 0", in("x8") libc::SYS_shmat, inlateout("x0") id => result,
                    in("x1") 0usize, in("x2") 0usize, options(nostack));
            }
        }
    }
    match usize::try_from(result) {
        Ok(start) => Ok(ptr::with_exposed_provenance_mut(start)),
        Err(_) => Err(io::Error::from_raw_os_error(-result as i32)),
    }
}

fn segment_size(id: i32) -> Option<usize> {
    // SAFETY: all zeros is a valid `shmid_ds`, and the kernel writes no more than one.
    unsafe {
        let mut status: libc::shmid_ds = std::mem::zeroed();
        (libc::shmctl(id, libc::IPC_STAT, &raw mut status) == 0).then_some(status.shm_segsz)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.mapped() {
            // SAFETY: we mapped the range, and every view of it borrowed `self`.
            let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        }
    }
}

/// Zeroed, page-aligned, writable memory.
#[derive(Debug)]
pub struct Mapping(Pages);

impl Mapping {
    /// Memory that no other process sees.
    pub fn private(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE) }?;
        Ok(Self(Pages { start: start.cast(), len, only_in: None }))
    }

    /// Memory that whoever gets the descriptor can read and write, but not resize.
    pub fn shared(name: &str, len: usize) -> io::Result<(Self, PrivateFd)> {
        let (pages, file) = Self::sealed(name, len, SealFlags::empty())?;
        Ok((Self(pages.hidden_from_children()), file))
    }

    /// Memory that this user's processes can attach by the id beside it, while one of them has it attached.
    /// Unlike a memfd it takes no descriptor, and `ulimit -f` does not apply; but it stays in one IPC namespace.
    pub fn segment(len: usize) -> io::Result<(Self, i32)> {
        // SAFETY: the call takes no pointer.
        let id = unsafe { libc::shmget(libc::IPC_PRIVATE, len, libc::SHM_NORESERVE | 0o600) };
        if id < 0 {
            return Err(io::Error::last_os_error());
        }
        let attached = Self::of_segment(id, len);
        // SAFETY: the command needs no buffer. Linux removes the segment when it is last detached.
        unsafe { libc::shmctl(id, libc::IPC_RMID, ptr::null_mut()) };
        Ok((attached?, id))
    }

    /// Attaches a peer's [`Mapping::segment`], if it has this length.
    pub fn of_segment(id: i32, len: usize) -> io::Result<Self> {
        Pages::of_segment(id, len).map(Self)
    }

    /// Two mappings that go their own ways, unless a half would not be whole pages.
    pub fn into_halves(self) -> Option<[Self; 2]> {
        let len = self.0.len / 2;
        self.0.len.is_multiple_of(2 * rustix::param::page_size()).then(|| {
            let whole = std::mem::ManuallyDrop::new(self.0);
            [0, len].map(|offset| Self(Pages { start: whole.start.wrapping_add(offset), len, only_in: whole.only_in }))
        })
    }

    /// Memory that whoever gets the descriptor can only read.
    pub fn published(name: &str, len: usize) -> io::Result<(Self, PrivateFd)> {
        let (pages, file) = Self::sealed(name, len, SealFlags::FUTURE_WRITE)?;
        Ok((Self(pages), file))
    }

    fn sealed(name: &str, len: usize, seals: SealFlags) -> io::Result<(Pages, PrivateFd)> {
        // Past this limit `ftruncate` would raise SIGXFSZ in our host.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if limit.is_some_and(|limit| len as u64 > limit) {
            return Err(io::Error::other(format!("{len} bytes exceed the file size limit; raise `ulimit -f`")));
        }
        let file = PrivateFd::open(|| fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING))?;
        fs::ftruncate(&file, len as u64)?;
        let pages = Pages::of_file(file.as_fd(), len, READ_WRITE)?;
        fs::fcntl_add_seals(&file, seals | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((pages, file))
    }

    /// Maps the whole of a peer's [`Mapping::shared`].
    pub fn of_peer(file: BorrowedFd<'_>) -> io::Result<Self> {
        Pages::of_peer(file, READ_WRITE).map(Self)
    }

    #[inline]
    pub fn bytes(&self) -> Sink<'_> {
        let all = self.0.source();
        // SAFETY: the pages are writable too, and we hand out no reference to them.
        unsafe { Sink::from_raw(all.as_ptr().cast_mut(), all.len()) }
    }

    /// Takes the page faults of the first `len` bytes now, where the kernel can.
    pub fn prefault(&self, len: usize) {
        let (part, _) = self.bytes().split_at(len);
        // SAFETY: the range is ours, and populating it changes no byte.
        let _ = unsafe { mm::madvise(part.as_ptr().cast(), part.len(), Advice::LinuxPopulateWrite) };
    }
}

/// A mapping of `SIZE` bytes. The compiler knows its length and alignment, and drops checks on them.
#[derive(Debug)]
pub struct Fixed<const SIZE: usize> {
    mapping: Mapping,
    owner: Process,
}

impl<const SIZE: usize> Fixed<SIZE> {
    /// `None` if it has another size.
    pub fn new(mapping: Mapping) -> Option<Self> {
        (SIZE > 0 && mapping.bytes().len() == SIZE).then(|| Self { mapping, owner: Process::current() })
    }

    pub fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    /// Panics in a forked child.
    #[inline(always)]
    pub fn bytes(&self) -> Sink<'_> {
        assert!(self.owner.is_current());
        let start = self.mapping.0.start;
        // SAFETY: `new` saw these pages in this process, and mmap returns the start of one.
        unsafe {
            std::hint::assert_unchecked(start.addr().is_multiple_of(4096));
            Sink::from_raw(start, SIZE)
        }
    }
}

/// A peer's [`Mapping::published`].
#[derive(Debug)]
pub struct ReadOnlyMapping(Pages);

impl ReadOnlyMapping {
    pub fn of_peer(file: BorrowedFd<'_>) -> io::Result<Self> {
        Pages::of_peer(file, ProtFlags::READ).map(Self)
    }

    #[inline]
    pub fn bytes(&self) -> Source<'_> {
        self.0.source()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn published_memory_is_readable_but_not_writable_by_a_peer() {
        let (mine, file) = Mapping::published("test", 8192).unwrap();
        let theirs = ReadOnlyMapping::of_peer(file.as_fd()).unwrap();
        mine.bytes().copy_from(b"hello"[..].into());
        assert_eq!(theirs.bytes().get(0, 5).unwrap().to_vec(), b"hello");
        assert!(Mapping::of_peer(file.as_fd()).is_err());
        assert!(fs::ftruncate(&file, 0).is_err());
    }

    #[test]
    fn a_segment_is_shared_and_ends_with_its_last_mapping() {
        const LEN: usize = 128 << 10;
        let (mine, id) = Mapping::segment(LEN).unwrap();
        assert!(Mapping::of_segment(id, 2 * LEN).is_err());
        let [front, back] = Mapping::of_segment(id, LEN).unwrap().into_halves().unwrap();
        mine.bytes().split_at(LEN / 2).1.copy_from(b"hello"[..].into());
        drop((mine, front));
        assert_eq!(back.bytes().as_source().get(0, 5).unwrap().to_vec(), b"hello");
        drop(back);
        assert_eq!(segment_size(id), None);
    }

    #[test]
    fn memory_that_could_shrink_is_refused() {
        let file = fs::memfd_create("test", MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&file, 4096).unwrap();
        assert!(Mapping::of_peer(file.as_fd()).is_err());
    }
}
