//! Under `--strict`: noticing that a region's memory has been unmapped, before touching it.

use std::cell::Cell;
use std::ops::Range;

use nicless_host::finding;
use nicless_host::memory::address_space;
use nicless_host::memory::watermark::Watermark;
use nicless_host::report::code::Code;
use nicless_host::report::findings;

#[derive(Debug)]
pub(super) struct Audit {
    range: Range<usize>,
    mark: Option<Watermark>,
    reported: Cell<bool>,
}

impl Audit {
    pub(super) fn begin(range: Range<usize>) -> Option<Box<Self>> {
        findings::are_wanted()
            .then(|| Box::new(Self { mark: Watermark::put(range.start), range, reported: Cell::new(false) }))
    }

    fn is_intact(&self) -> bool {
        address_space::is_mapped(self.range.clone()) && self.mark.as_ref().is_none_or(Watermark::is_there)
    }

    /// Whether the memory is still what was registered. The caller may know that it `has_left`.
    #[cold]
    pub(super) fn allows_use(&self, key: u32, has_left: bool) -> bool {
        let intact = !has_left && self.is_intact();
        if !intact && !self.reported.replace(true) {
            let Range { start, end } = self.range;
            finding!(
                Error,
                Code::MemoryUnmapped,
                "the memory at {start:#x}..{end:#x} was unmapped or freed while its region (key {key:#x}) is in use. A \
                 card would go on using the old pages, unseen by the program; call ibv_dereg_mr first"
            );
        }
        intact
    }

    pub(super) fn end(&self, key: u32, has_left: bool) {
        if !self.reported.get() && (has_left || !self.is_intact()) {
            let Range { start, end } = self.range;
            finding!(
                Warn,
                Code::MemoryUnmapped,
                "the memory at {start:#x}..{end:#x} was unmapped or freed before its region (key {key:#x}) was \
                 deregistered; call ibv_dereg_mr first"
            );
        }
    }
}
