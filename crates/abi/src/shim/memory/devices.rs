//! All of the process's devices, locked while their regions follow a change of the address space.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use nicless_core::Paused;
use nicless_devices::Entered;
use nicless_host::memory::pages::{self, Change, Epoch, Kept, Loss, Release, Span};

use crate::deferral::{is_in_allocator, is_in_verb, without_handlers};
use crate::error::{errno, set_errno};

/// Whether a call that changes `range` is the program's, and concerns a region.
#[inline]
pub fn concern(range: &Range<usize>) -> bool {
    Epoch::now().has_pins() && !is_in_verb() && !is_in_allocator() && pages::is_pinned(range.clone())
}

pub struct Devices<'a>(Vec<Entered<Box<Paused<'a>>>>);

/// Runs `work` while no device touches memory, and leaves `errno` as it was. `None` after a panic.
#[cold]
pub fn with_devices<T>(work: impl FnOnce(&mut Devices<'_>) -> T) -> Option<T> {
    without_handlers(|| {
        let before = errno();
        let result = catch_unwind(AssertUnwindSafe(|| {
            let adapters = nicless_devices::open_adapters();
            work(&mut Devices(adapters.iter().filter_map(|adapter| adapter.pause().ok()).collect()))
        }));
        set_errno(before);
        result.ok()
    })
}

/// Makes `call`, which is libc's, between two steps of `work`, so that no device ever looks for
/// pages where they no longer are. Returns its result and its `errno`.
pub fn around_call(call: impl Fn() -> isize, work: impl FnOnce(&mut Devices<'_>, &mut dyn FnMut() -> isize)) -> isize {
    let (before, mut outcome) = (errno(), None);
    with_devices(|devices| {
        work(devices, &mut || {
            set_errno(before);
            outcome.insert((call(), errno())).0
        });
    });
    let Some((result, errno)) = outcome else { return call() };
    set_errno(errno);
    result
}

impl Devices<'_> {
    /// The pinned pages within `range`, each once.
    pub fn spans(&self, range: &Range<usize>) -> Vec<Span> {
        let mut spans: Vec<_> = self.0.iter().flat_map(|device| device.pinned_within(range)).collect();
        spans.sort_unstable_by_key(|span| span.range.start);
        let mut end = 0;
        spans.retain_mut(|span| {
            span.range.start = span.range.start.max(end);
            end = end.max(span.range.end);
            !span.range.is_empty()
        });
        spans
    }

    pub fn withdraw(&mut self, range: &Range<usize>) {
        self.0.iter_mut().for_each(|device| device.withdraw_pages(range));
    }

    pub fn follow(&mut self, range: &Range<usize>, change: &Change) {
        self.0.iter_mut().for_each(|device| device.follow_pages(range, change));
    }

    /// Keeps the pinned pages within `range` alive, and returns what [`Self::put_back`] takes.
    ///
    /// # Safety
    /// The program is about to release `range` in this way.
    pub unsafe fn keep(&mut self, range: &Range<usize>, release: Release) -> Vec<Arc<Kept>> {
        let spans = self.spans(range).into_iter().filter(|span| release.affects(span));
        let keep = |span: Span| {
            self.withdraw(&span.range);
            // SAFETY: as the caller promises; the devices are locked, and their peers have let go.
            let change = unsafe { span.keep(release) };
            self.follow(&span.range, &change);
            if let Change::Kept { kept, .. } = change { Some(kept) } else { None }
        };
        spans.filter_map(keep).collect()
    }

    /// # Safety
    /// The call that was to release these pages has failed.
    pub unsafe fn put_back(&mut self, kept: &[Arc<Kept>]) {
        for kept in kept {
            // SAFETY: as the caller promises.
            if unsafe { kept.put_back() }.is_ok() {
                self.follow(&kept.range(), &Change::PutBack { to: kept.origin().start });
            }
        }
    }

    /// The pages at `range` have gone unseen, some time after `by`.
    pub fn lose(&mut self, range: &Range<usize>, by: Epoch, loss: Loss) {
        self.follow(range, &Change::Lost { by, loss });
    }
}

/// The same, where that concerns any region.
#[inline]
pub fn lose(range: Range<usize>, by: Epoch, loss: Loss) {
    if concern(&range) {
        with_devices(|devices| devices.lose(&range, by, loss));
    }
}
