//! Programs that gain privilege, and with it lose our libraries without a word.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, StatVfsMountFlags};
use rustix::process::{getgid, getuid};

/// These clear the loader's variables even when root starts them.
const USER_SWITCHERS: [&str; 5] = ["sudo", "sudo-rs", "doas", "pkexec", "run0"];

/// The file that `execvp` will choose.
fn locate(program: &OsStr) -> Option<PathBuf> {
    if program.as_bytes().contains(&b'/') {
        return Some(program.into());
    }
    let path = std::env::var_os("PATH").unwrap_or("/bin:/usr/bin".into());
    std::env::split_paths(&path)
        .map(|dir| dir.join(program))
        .find(|file| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok())
}

/// Why the kernel will start `file` in secure-execution mode (ld.so(8)), if it will.
fn privilege_of(file: &Path) -> Option<&'static str> {
    let metadata = file.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let mode = Mode::from_raw_mode(metadata.mode());
    if rustix::fs::statvfs(file).ok()?.f_flag.contains(StatVfsMountFlags::NOSUID) {
        None
    } else if mode.contains(Mode::SUID) && metadata.uid() != getuid().as_raw() {
        Some("is setuid")
    } else if mode.contains(Mode::SGID | Mode::XGRP) && metadata.gid() != getgid().as_raw() {
        Some("is setgid")
    } else if !getuid().is_root() && rustix::fs::getxattr(file, "security.capability", &mut [0u8; 64]).is_ok() {
        Some("has file capabilities")
    } else {
        None
    }
}

pub fn warning(program: &OsStr) -> Option<String> {
    let file = locate(program)?;
    if let Some(name) = USER_SWITCHERS.into_iter().find(|name| file.ends_with(name)) {
        return Some(format!(
            "{name} drops LD_PRELOAD, so what it starts will see no nicless device; put it first: {name} nicless run PROGRAM"
        ));
    }
    Some(format!(
        "'{}' {}, so the loader will drop our libraries and it will see no nicless device; \
         run a plain copy of it (nicless needs no privilege), or start nicless with the privilege already held",
        file.display(),
        privilege_of(&file)?
    ))
}
