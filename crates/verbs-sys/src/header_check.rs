//! Has the C compiler compare this crate with the installed headers. `CPATH` selects others.

use std::collections::HashSet;
use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

pub(crate) struct Layout {
    pub c_type: &'static str,
    pub size: usize,
    /// Name, offset and size; no name where C has no single member.
    pub members: &'static [(&'static str, usize, usize)],
}

/// What came after rdma-core 39, and may be missing from the headers.
const RECENT: &str = "ibv_mr_init_attr active_speed_ex wr_atomic_write wr_flush free_buf alloc_buf dm_export_dmabuf_fd reg_mr_ex \
    dealloc_dmah alloc_dmah IBV_REG_MR_MASK_ _FLUSH _ATOMIC_WRITE _CC_UNPROTECTED_";

const INCLUDE: &str = "#include <infiniband/verbs.h>\n#include <rdma/rdma_cma.h>\n";

fn compile(options: &[&str], source: &str) -> Result<String, String> {
    let mut cc = Command::new("cc");
    cc.args(options).args(["-xc", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut cc = cc.spawn().map_err(|error| format!("cc: {error}"))?;
    cc.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = cc.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

#[test]
fn every_size_offset_and_constant_matches_the_headers() {
    let header = match compile(&["-E", "-dD"], INCLUDE) {
        Ok(header) => header,
        Err(why) if std::env::var_os("CI").is_some_and(|ci| ci == "true") => panic!("{why}"),
        Err(why) => {
            let _ = writeln!(std::io::stderr(), "skipped: install gcc, libibverbs-dev and librdmacm-dev ({why})");
            return;
        }
    };
    let words: HashSet<_> = header.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let too_recent = |name: &str| !words.contains(name) && RECENT.split(' ').any(|recent| name.contains(recent));

    let mut source = String::from(INCLUDE);
    let mut require = |claim: String| writeln!(source, "_Static_assert({claim}, \"{claim}\");").unwrap();
    for (name, value) in crate::constants::VALUES.iter().chain(crate::cm::VALUES).filter(|(name, _)| !too_recent(name))
    {
        require(format!("{name} == {value}"));
    }
    let layouts = [
        crate::cm::LAYOUTS,
        crate::context::LAYOUTS,
        crate::device::LAYOUTS,
        crate::objects::LAYOUTS,
        crate::work::LAYOUTS,
    ];
    for &Layout { c_type, size, members } in layouts.into_iter().flatten() {
        if too_recent(c_type.trim_start_matches("struct ")) {
            continue;
        }
        let has_grown = members.iter().any(|(name, ..)| too_recent(name));
        require(format!("sizeof({c_type}) {} {size}", if has_grown { "<=" } else { "==" }));
        let shift = if c_type == "struct verbs_context" { format!("{size} - sizeof({c_type})") } else { "0".into() };
        for (name, offset, width) in members.iter().filter(|(name, ..)| !name.is_empty() && !too_recent(name)) {
            require(format!("offsetof({c_type}, {name}) + {shift} == {offset}"));
            require(format!("sizeof((({c_type} *)0)->{name}) == {width}"));
        }
    }
    assert!(source.lines().count() > 900, "the tables are incomplete");
    if let Err(mismatches) = compile(&["-fsyntax-only"], &source) {
        panic!("{mismatches}");
    }
}
