//! Under `--strict`: noticing that a region's memory has been unmapped, before touching it.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use nicless_host::finding;
use nicless_host::memory::address_space;
use nicless_host::memory::watermark::Watermark;
use nicless_host::report::code::Code;
use nicless_host::report::findings;

#[derive(Debug)]
pub(super) struct Audit {
    key: u32,
    range: Range<usize>,
    mark: Option<Watermark>,
    reported: AtomicBool,
}

impl Audit {
    pub(super) fn begin(key: u32, range: Range<usize>) -> Option<Arc<Self>> {
        findings::are_wanted()
            .then(|| Arc::new(Self { key, mark: Watermark::put(range.start), range, reported: false.into() }))
    }

    fn is_intact(&self) -> bool {
        address_space::is_mapped(self.range.clone()) && self.mark.as_ref().is_none_or(Watermark::is_there)
    }

    /// Whether the memory is still what was registered. The caller may know that it `has_left`.
    #[cold]
    pub(super) fn allows_use(&self, has_left: bool) -> bool {
        let intact = !has_left && self.is_intact();
        if !intact && !self.reported.swap(true, Ordering::Relaxed) {
            let Self { key, range: Range { start, end }, .. } = self;
            finding!(
                Error,
                Code::MemoryUnmapped,
                "the memory at {start:#x}..{end:#x} was unmapped or freed while its region (key {key:#x}) is in use. A \
                 card would go on using the old pages, unseen by the program; call ibv_dereg_mr first"
            );
        }
        intact
    }

    pub(super) fn end(&self, has_left: bool) {
        if !self.reported.load(Ordering::Relaxed) && (has_left || !self.is_intact()) {
            let Self { key, range: Range { start, end }, .. } = self;
            finding!(
                Warn,
                Code::MemoryUnmapped,
                "the memory at {start:#x}..{end:#x} was unmapped or freed before its region (key {key:#x}) was \
                 deregistered; call ibv_dereg_mr first"
            );
        }
    }
}
