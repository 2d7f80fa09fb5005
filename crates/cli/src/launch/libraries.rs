//! The libraries that the executable carries, and unpacking them where a loader can use them.
//!
//! Whoever can change these files runs code in every program that we start, so they go only where
//! no other user can, and are compared with our own copy before each use.

use std::env;
use std::fs::{self, DirBuilder, Metadata, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, StatVfsMountFlags};
use rustix::process::geteuid;

pub struct Library {
    pub soname: &'static str,
    /// The unnumbered name, which some programs pass to `dlopen`.
    pub link: &'static str,
    contents: &'static [u8],
}

pub static LIBRARIES: [Library; 2] = [
    Library {
        soname: "libibverbs.so.1",
        link: "libibverbs.so",
        contents: include_bytes!(concat!(env!("OUT_DIR"), "/libibverbs.so.1")),
    },
    Library {
        soname: "librdmacm.so.1",
        link: "librdmacm.so",
        contents: include_bytes!(concat!(env!("OUT_DIR"), "/librdmacm.so.1")),
    },
];

const _: () =
    assert!(cfg!(clippy) || !LIBRARIES[0].contents.is_empty(), "the libraries were not built: unset CLIPPY_ARGS");

const VERSION_DIR: &str = concat!(env!("CARGO_PKG_VERSION"), "-", env!("LIBRARIES_HASH"));

/// Readable by all, for a child that changes user.
const PUBLIC: u32 = 0o755;

fn is_ours_or_roots(metadata: &Metadata) -> bool {
    metadata.uid() == geteuid().as_raw() || metadata.uid() == 0
}

fn is_settled(metadata: &Metadata) -> bool {
    is_ours_or_roots(metadata) && metadata.mode() & 0o777 == PUBLIC
}

impl Library {
    fn is_intact(&self, file: &Path) -> bool {
        let looks_right =
            |found: Metadata| found.is_file() && is_settled(&found) && found.len() == self.contents.len() as u64;
        file.symlink_metadata().is_ok_and(looks_right) && fs::read(file).is_ok_and(|found| found == self.contents)
    }

    /// Each name appears by a rename, so that no concurrent `run` sees half a file.
    fn install(&self, dir: &Path) -> io::Result<()> {
        let file = dir.join(self.soname);
        if !self.is_intact(&file) {
            let mut draft = tempfile::NamedTempFile::new_in(dir)?;
            draft.write_all(self.contents)?;
            draft.as_file().set_permissions(Permissions::from_mode(PUBLIC))?;
            // Another run may have won, and a debugger would not find a library that we replaced.
            if let Err(lost) = draft.persist_noclobber(&file)
                && !self.is_intact(&file)
            {
                lost.file.persist(file)?;
            }
        }
        let link = dir.join(self.link);
        if !link.read_link().is_ok_and(|target| target == Path::new(self.soname)) {
            tempfile::Builder::new().make_in(dir, |draft| symlink(self.soname, draft))?.persist(link)?;
        }
        Ok(())
    }
}

/// Makes or adopts a directory that only we and root can write.
fn claim(dir: &Path) -> Result<()> {
    match DirBuilder::new().mode(PUBLIC).create(dir) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
        _ => {}
    }
    let found = dir.symlink_metadata()?;
    ensure!(found.is_dir() && is_ours_or_roots(&found), "'{}' is not a directory of this user's", dir.display());
    if !is_settled(&found) {
        fs::set_permissions(dir, Permissions::from_mode(PUBLIC))?;
    }
    Ok(())
}

fn unpack_under(parent: &Path) -> Result<PathBuf> {
    let dir = parent.join(VERSION_DIR);
    claim(&dir)?;
    LIBRARIES.iter().try_for_each(|library| library.install(&dir))?;
    Ok(dir)
}

fn check_loadable(dir: &Path, forbidden: &[u8]) -> Result<()> {
    if let Some(&byte) = dir.as_os_str().as_bytes().iter().find(|byte| forbidden.contains(byte)) {
        bail!("the loader's variables cannot hold a path with '{}' in it", char::from(byte));
    }
    ensure!(
        !rustix::fs::statvfs(dir).map_err(io::Error::from)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
        "it is mounted noexec"
    );
    Ok(())
}

/// Checks that no other user can put something else in the place of `dir` or of our entry in it.
fn check_ancestors(dir: &Path) -> Result<()> {
    // In a user namespace, root's directories belong to the overflow user, as `/` then does.
    let system = Path::new("/").metadata()?.uid();
    for ancestor in dir.ancestors() {
        let found = ancestor.metadata()?;
        let mode = Mode::from_raw_mode(found.mode());
        let is_shared = mode.intersects(Mode::WGRP | Mode::WOTH) && !mode.contains(Mode::SVTX);
        ensure!(
            (is_ours_or_roots(&found) || found.uid() == system) && !is_shared,
            "other users can write '{}'",
            ancestor.display()
        );
    }
    Ok(())
}

fn unpack_in_default(base: &Path) -> Result<PathBuf> {
    let base = base.canonicalize()?;
    check_loadable(&base, b":;$ ")?;
    check_ancestors(&base)?;
    let own = base.join(format!("nicless-{}", geteuid().as_raw()));
    claim(&own)?;
    unpack_under(&own)
}

/// The user vouches for this directory and those above it.
fn unpack_in_chosen(dir: &Path) -> Result<PathBuf> {
    let missing: Vec<_> = dir.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    missing.into_iter().rev().try_for_each(claim)?;
    let dir = dir.canonicalize()?;
    check_loadable(&dir, b":;$")?;
    unpack_under(&dir)
}

/// The longest-lived first, since `nicless env` hands out the path; but before all others, those
/// that a child can still reach after changing user.
fn default_bases() -> Vec<PathBuf> {
    let named = |variable| env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let fixed = |path| Some(PathBuf::from(path));
    let cache = named("XDG_CACHE_HOME").or_else(|| Some(named("HOME")?.join(".cache")));
    let bases = [
        cache,
        named("TMPDIR"),
        fixed("/var/tmp"),
        fixed("/tmp"),
        fixed("/dev/shm"),
        named("XDG_RUNTIME_DIR"),
        named("HOME"),
    ];
    let mut bases: Vec<_> = bases.into_iter().flatten().collect();
    let is_open = |dir: &Path| dir.metadata().is_ok_and(|found| Mode::from_raw_mode(found.mode()).contains(Mode::XOTH));
    bases.sort_by_cached_key(|base| !base.canonicalize().is_ok_and(|base| base.ancestors().all(is_open)));
    bases
}

/// Returns the directory that holds the libraries.
pub fn unpack(chosen: Option<&Path>) -> Result<PathBuf> {
    if let Some(dir) = chosen {
        return unpack_in_chosen(dir)
            .with_context(|| format!("cannot use '{}' for the libraries (choose another --lib-dir)", dir.display()));
    }
    let mut reasons = String::new();
    for base in default_bases() {
        match unpack_in_default(&base) {
            Ok(dir) => return Ok(dir),
            Err(reason) => reasons += &format!("\n  {}: {reason:#}", base.display()),
        }
    }
    bail!("found no directory for the libraries; name a writable one with --lib-dir or NICLESS_LIB_DIR{reasons}")
}
