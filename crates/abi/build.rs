//! Turns `symbols.txt` and `shim.txt` into exports with symbol versions.
//!
//! rustc's own version script leaves every `#[no_mangle]` function unversioned, and `dlvsym` finds
//! no such symbol. So each name is an assembly label that jumps to a Rust function, and is listed
//! in a script of ours.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// The `IBVERBS_PRIVATE_` numbers of past releases, and of many to come.
const PRIVATE_RELEASES: RangeInclusive<u32> = 17..=99;

/// Cancellation points that the standard library reaches on the data path: in dropping a
/// descriptor, and in seeding a hash map.
const UNCANCELLABLE: [&str; 2] = ["close", "getrandom"];

#[derive(Default)]
struct Generated {
    rust: String,
    versioned: String,
    unversioned: String,
}

fn entries(table: &str) -> impl Iterator<Item = &str> {
    table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

fn split(line: &str) -> (&str, &str) {
    line.split_once(": ").unwrap_or_else(|| panic!("no `: ` in `{line}`"))
}

/// Without a version, a name stands in for every version of libc's.
fn generate_shim(table: &str, out: &mut Generated) -> std::fmt::Result {
    let is_arm = env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|architecture| architecture == "aarch64");
    let old = if is_arm { "GLIBC_2.17" } else { "GLIBC_2.2.5" };
    let (mut hidden, mut arms) = (String::new(), String::new());
    for (shape, names) in entries(table).map(split) {
        let (kind, shape) = shape.split_once(' ').unwrap_or(("", shape));
        let handler = if shape.contains("::") { shape.into() } else { format!("calls::{shape}.call") };
        for name in names.split(' ') {
            if kind == "hidden" {
                // References to this version bind to it, and a search without a version does not.
                writeln!(out.rust, "interpose!(hidden_{name}, c{name:?}, None, {handler});")?;
                writeln!(out.rust, "global_asm!(\".symver hidden_{name}, {name}@{old}\");")?;
                write!(hidden, "{name}; ")?;
                writeln!(arms, "b{name:?} => Some((libc::{name} as _, hidden_{name} as _)),")?;
                continue;
            }
            match kind {
                "raw" => writeln!(out.rust, "export!({name}, crate::{handler});")?,
                _ => writeln!(out.rust, "interpose!({name}, c{name:?}, None, {handler});")?,
            }
            write!(out.unversioned, "{name}; ")?;
        }
    }
    writeln!(out.rust, "pub fn hidden(name: &[u8]) -> Option<dlsym::Hidden> {{ match name {{ {arms} _ => None }} }}")?;
    // The two versions of `glob` read different fields of their argument, so each leads to its own.
    for (age, version, next) in [("old", old, format!("Some(c{old:?})")), ("new", "GLIBC_2.27", "None".into())] {
        for name in ["glob", "glob64"] {
            writeln!(out.rust, "interpose!({age}_{name}, c{name:?}, {next}, glob::call);")?;
            writeln!(out.rust, "global_asm!(\".symver {age}_{name}, {name}@{version}\");")?;
        }
        writeln!(out.versioned, "{version} {{ global: glob; glob64; {}}};", std::mem::take(&mut hidden))?;
    }
    Ok(())
}

fn generate(table: &str, shim: &str) -> Result<Generated, std::fmt::Error> {
    let mut out = Generated::default();
    generate_shim(shim, &mut out)?;
    let lines: Vec<_> = entries(table).collect();
    for section in lines.chunk_by(|_, next| !next.starts_with('[')) {
        let mut names = String::new();
        for line in &section[1..] {
            let (target, exported) = split(line);
            for name in exported.split(' ') {
                match target.strip_prefix('!') {
                    Some(convention) => writeln!(out.rust, "export_unsupported!({name}, {convention});")?,
                    None => writeln!(out.rust, "export!({name}, crate::{target});")?,
                }
                write!(names, "{name}; ")?;
            }
        }
        match section[0].trim_matches(['[', ']']) {
            "unversioned" => out.unversioned += &names,
            version => writeln!(out.versioned, "{version} {{ global: {names}}};")?,
        }
    }
    for release in PRIVATE_RELEASES {
        writeln!(out.rust, "export!(verbs_register_driver_{release}, register_driver);")?;
        write!(out.unversioned, "verbs_register_driver_{release}; ")?;
        writeln!(out.versioned, "IBVERBS_PRIVATE_{release} {{}};")?;
    }
    out.unversioned = format!("{{ global: {}verbs_allow_disassociate_destroy; }};\n", out.unversioned);
    Ok(out)
}

fn link_with(argument: &str) {
    println!("cargo::rustc-cdylib-link-arg={argument}");
}

/// GNU ld refuses our script beside rustc's. LLD takes both, and comes with the toolchain.
fn choose_lld() {
    let variable = |name| env::var(name).expect("cargo sets this");
    let sysroot = Command::new(variable("RUSTC")).args(["--print", "sysroot"]).output().expect("rustc runs").stdout;
    let bundled = Path::new(String::from_utf8_lossy(&sysroot).trim())
        .join(format!("lib/rustlib/{}/bin/gcc-ld", variable("HOST")));
    if bundled.join("ld.lld").exists() {
        link_with(&format!("-B{}", bundled.display()));
    } else {
        println!("cargo::warning=this Rust toolchain has no linker of its own; if linking fails, install lld");
    }
    link_with("-fuse-ld=lld");
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=symbols.txt");
    println!("cargo::rerun-if-changed=shim.txt");
    let mut generated = generate(&fs::read_to_string("symbols.txt")?, &fs::read_to_string("shim.txt")?)?;
    for call in UNCANCELLABLE {
        writeln!(generated.rust, "uncancellable!(__wrap_{call}, SYS_{call});")?;
        link_with(&format!("-Wl,--wrap={call}"));
    }
    // See `loader.rs`. The second name is a weak one, and nothing stands in for it.
    writeln!(generated.rust, "export!(__wrap_dlsym, crate::loader::look_up);")?;
    println!("cargo::rustc-link-arg=-Wl,--wrap=dlsym,--wrap=__cxa_thread_atexit_impl");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("exports.rs"), generated.rust)?;
    for (name, script) in [("unversioned.map", generated.unversioned), ("versioned.map", generated.versioned)] {
        fs::write(out.join(name), script)?;
        // Not `-Wl,`, which would split a path at its commas.
        link_with("-Xlinker");
        link_with(&format!("--version-script={}", out.join(name).display()));
    }
    link_with("-Wl,-soname,libibverbs.so.1");
    // A `dlclose` must not unmap the code of the progress thread.
    link_with("-Wl,-z,nodelete");
    choose_lld();
    Ok(())
}
