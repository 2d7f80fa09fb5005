//! A forked child has its own copy of each buffer.
#![allow(unsafe_code)]

#[expect(unused_macros, reason = "one test forks, lest it inherit from another")]
mod support;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use nicless::DeviceBuilder;

#[test]
fn neither_process_sees_what_the_other_writes_after_a_fork() {
    for transport in ["shm", "roce", "iwarp"] {
        for len in [100, 64 << 10, (4 << 20) + 1] {
            fork_with_a_buffer(&support::builder(&support::private_options(transport)), len);
        }
    }
}

fn fork_with_a_buffer(network: &DeviceBuilder, len: usize) {
    let mut buffer = network.open().unwrap().buffer(len).unwrap();
    let places = [0, len / 2, len - 1];
    (buffer[0], buffer[len - 1]) = (1, 2);
    let (mut parent, mut child) = UnixStream::pair().unwrap();
    // SAFETY: the child only uses the buffer and the socket, and then leaves without unwinding.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        let _ = child.read_exact(&mut [0]);
        let seen = places.map(|place| std::mem::replace(&mut buffer[place], 9));
        let _ = child.write_all(&seen);
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(0) };
    }
    drop(child);
    places.iter().for_each(|&place| buffer[place] = 7);
    let mut seen = [0; 3];
    parent.write_all(&[0]).and_then(|()| parent.read_exact(&mut seen)).unwrap();
    rustix::process::waitpid(rustix::process::Pid::from_raw(pid), rustix::process::WaitOptions::empty()).unwrap();
    assert_eq!((seen, places.map(|place| buffer[place])), ([1, 0, 2], [7; 3]), "{len} bytes");
}
