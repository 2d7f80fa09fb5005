//! Measures the ways to move a transfer's bytes that Linux offers, each beside plain system calls,
//! on loopback and in `/dev/shm`. `docs/transfer.md` says which are kept.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
fn main() {
    linux::main();
}

#[cfg(not(target_os = "linux"))]
fn main() {}

#[cfg(target_os = "linux")]
mod linux {
    use std::ffi::CString;
    use std::fs::File;
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;
    use std::time::{Duration, Instant};

    use io_uring::{IoUring, cqueue, opcode, squeue, types};
    use rustix::time::{ClockId, clock_gettime};

    const BLOCK: usize = 512 << 10;
    const BLOCKS: usize = 512;
    const FILES: usize = 25_600;
    const BATCH: usize = 128;
    const ROUNDS: usize = 7;

    /// As in a transfer: copies into memory that starts just past a page can be far slower.
    #[repr(align(4096))]
    struct Block([u8; BLOCK]);

    #[derive(Clone, Copy, PartialEq)]
    enum Way {
        Calls,
        Sendfile,
        Ring,
        RingZeroCopy,
    }

    /// Submits the requests, and waits until the kernel is done with their memory.
    ///
    /// # Safety
    ///
    /// What they point to must be valid during the call.
    unsafe fn perform(ring: &mut IoUring, requests: &[squeue::Entry]) -> i32 {
        // SAFETY: the caller's promise; the loop below outlasts every request.
        unsafe { ring.submission().push_multiple(requests) }.unwrap();
        let (mut left, mut sum) = (requests.len(), 0);
        while left > 0 {
            ring.submit_and_wait(left).unwrap();
            for completion in ring.completion() {
                assert!(completion.result() >= 0, "errno {}", -completion.result());
                left -= usize::from(!cqueue::more(completion.flags()));
                sum += completion.result();
            }
        }
        sum
    }

    fn send(way: Way, mut socket: &TcpStream, source: &File) {
        let (mut memory, mut ring) = (Box::new(Block([0; BLOCK])), IoUring::new(4).unwrap());
        let block = &mut memory.0[..];
        for mut offset in (0..BLOCKS).map(|number| (number * BLOCK) as u64) {
            source.read_exact_at(block, offset).unwrap();
            std::hint::black_box(blake3::hash(block));
            let (fd, start, len) = (types::Fd(socket.as_raw_fd()), block.as_ptr(), BLOCK as u32);
            let mut by_ring = |request| {
                // SAFETY: `block` outlives the call.
                unsafe { perform(&mut ring, &[request]) as usize }
            };
            let sent = match way {
                Way::Calls => socket.write(block).unwrap(),
                Way::Sendfile => rustix::fs::sendfile(socket, source, Some(&mut offset), BLOCK).unwrap(),
                Way::Ring => by_ring(opcode::Send::new(fd, start, len).flags(libc::MSG_WAITALL).build()),
                Way::RingZeroCopy => by_ring(opcode::SendZc::new(fd, start, len).flags(libc::MSG_WAITALL).build()),
            };
            socket.write_all(&block[sent..]).unwrap();
        }
    }

    fn receive(way: Way, mut socket: &TcpStream, target: &File) {
        let (mut memory, mut ring) = (Box::new(Block([0; BLOCK])), IoUring::new(4).unwrap());
        let block = &mut memory.0[..];
        for offset in (0..BLOCKS).map(|number| (number * BLOCK) as u64) {
            let mut filled = 0;
            if matches!(way, Way::Ring | Way::RingZeroCopy) {
                let request = opcode::Recv::new(types::Fd(socket.as_raw_fd()), block.as_mut_ptr(), BLOCK as u32);
                // SAFETY: `block` outlives the call, and is not used meanwhile.
                filled = unsafe { perform(&mut ring, &[request.flags(libc::MSG_WAITALL).build()]) } as usize;
            }
            socket.read_exact(&mut block[filled..]).unwrap();
            std::hint::black_box(blake3::hash(block));
            target.write_all_at(block, offset).unwrap();
        }
    }

    /// Returns the seconds that it took, and those of the sender's processor.
    fn large_file(way: Way, source: &File) -> (f64, f64) {
        let (listener, target) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), tempfile::tempfile_in("/dev/shm").unwrap());
        let (near, began) = (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), Instant::now());
        std::thread::scope(|scope| {
            let sender = scope.spawn(|| {
                send(way, &listener.accept().unwrap().0, source);
                Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap()
            });
            receive(way, &near, &target);
            (began.elapsed().as_secs_f64(), sender.join().unwrap().as_secs_f64())
        })
    }

    /// The ring takes a block's worth of files in one call: open, write and close, linked.
    fn small_files(way: Way) -> f64 {
        let (folder, data) = (tempfile::tempdir_in("/dev/shm").unwrap(), [7; 4096]);
        let names: Vec<_> = (0..FILES).map(|number| CString::new(number.to_string()).unwrap()).collect();
        let (open, mut ring) = (File::open(&folder).unwrap(), IoUring::new(4 * BATCH as u32).unwrap());
        ring.submitter().register_files_sparse(BATCH as u32).unwrap();
        let (flags, began) = (rustix::fs::OFlags::CREATE | rustix::fs::OFlags::WRONLY, Instant::now());
        for batch in names.chunks(BATCH) {
            if way == Way::Calls {
                for name in batch {
                    let file = rustix::fs::openat(&open, name, flags, rustix::fs::Mode::RUSR).unwrap();
                    File::from(file).write_all(&data).unwrap();
                }
                continue;
            }
            let chain = |(slot, name): (u32, &CString)| {
                let create = opcode::OpenAt::new(types::Fd(open.as_raw_fd()), name.as_ptr()).flags(flags.bits() as i32);
                let create = create.mode(0o400).file_index(types::DestinationSlot::try_from_slot_target(slot).ok());
                let write = opcode::Write::new(types::Fixed(slot), data.as_ptr(), data.len() as u32);
                let [create, write] = [create.build(), write.build()].map(|step| step.flags(squeue::Flags::IO_LINK));
                [create, write, opcode::Close::new(types::Fixed(slot)).build()]
            };
            // SAFETY: `names` and `data` outlive the call.
            unsafe { perform(&mut ring, &(0..).zip(batch).flat_map(chain).collect::<Vec<_>>()) };
        }
        began.elapsed().as_secs_f64()
    }

    /// Prints the median of each way's speed, as a ratio to that of plain calls in the same round.
    fn compare(load: &str, ways: &[(Way, &str)], seconds: impl Fn(Way) -> f64) {
        let mut ratios = vec![Vec::new(); ways.len()];
        for _ in 0..ROUNDS {
            let plain = seconds(Way::Calls);
            ways.iter().zip(&mut ratios).for_each(|(way, ratios)| ratios.push(plain / seconds(way.0)));
        }
        for ((_, name), mut ratios) in ways.iter().zip(ratios) {
            ratios.sort_by(f64::total_cmp);
            println!("{load}, {name}: {:.2} ({:.2} to {:.2})", ratios[ROUNDS / 2], ratios[0], ratios[ROUNDS - 1]);
        }
    }

    pub fn main() {
        if let Err(error) = IoUring::new(4) {
            return println!("io_uring is not allowed here: {error}");
        }
        let mut source = tempfile::tempfile_in("/dev/shm").unwrap();
        (0..BLOCKS).for_each(|number| source.write_all(&vec![number as u8; BLOCK]).unwrap());
        let ways = [(Way::Sendfile, "sendfile"), (Way::Ring, "io_uring"), (Way::RingZeroCopy, "io_uring SEND_ZC")];
        compare("a large file", &ways, |way| large_file(way, &source).0);
        compare("a large file, by the sender's processor time", &ways, |way| large_file(way, &source).1);
        compare("small files", &[(Way::Ring, "io_uring")], small_files);
    }
}
