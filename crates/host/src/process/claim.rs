//! Claims on a file that this user's other processes can see. They end with their process, and
//! neither change the file nor disturb the program's own locks on it.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::process::fork::PrivateFd;

/// Claims on one file at once. Each owns one of this many abstract socket names.
const MOST_CLAIMS: u16 = 1024;

/// What the other claims on a file must be, for a new one to succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    Any,
    None,
    Some,
}

#[derive(Debug)]
pub struct FileClaim {
    /// The file's device and inode numbers.
    identity: (u64, u64),
    _name: PrivateFd,
    /// Keeps the inode's number from passing to another file. Closing an ordinary descriptor
    /// would release the program's record locks.
    _inode: Option<PrivateFd>,
}

impl FileClaim {
    /// Claims `file` for `purpose`, or returns `None` if it lacks that company.
    pub fn new(purpose: &str, file: BorrowedFd<'_>, company: Company) -> io::Result<Option<Self>> {
        let identity = fs::fstat(file).map(|status| (status.st_dev, status.st_ino))?;
        let user = rustix::process::geteuid().as_raw();
        let name = |number: u16| {
            let (device, inode) = identity;
            SocketAddrUnix::new_abstract_name(
                format!("nicless/{user}/{purpose}/1/{device:x}:{inode:x}/{number}").as_bytes(),
            )
        };
        if company != Company::Any {
            let probe = socket()?;
            let is_taken = |number| name(number).and_then(|name| net::connect(&probe, &name)).is_ok();
            if (0..MOST_CLAIMS).any(is_taken) != (company == Company::Some) {
                return Ok(None);
            }
        }
        let holder = socket()?;
        for number in 0..MOST_CLAIMS {
            match net::bind(&holder, &name(number)?) {
                // Of several that want to be alone, whoever gets the first name has won.
                Err(Errno::ADDRINUSE) if company == Company::None => return Ok(None),
                Err(Errno::ADDRINUSE) => {}
                bound => {
                    bound?;
                    let path = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
                    let inode = PrivateFd::open(|| fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()));
                    return Ok(Some(Self { identity, _name: holder, _inode: inode.ok() }));
                }
            }
        }
        Err(Errno::USERS.into())
    }

    pub fn is_on_the_same_file_as(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

fn socket() -> Result<PrivateFd, Errno> {
    PrivateFd::open(|| net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None))
}
