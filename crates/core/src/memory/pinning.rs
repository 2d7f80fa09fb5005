//! Finding the regions that have pages at some addresses, when the program changes its mappings.

use std::collections::BTreeMap;
use std::ops::Range;

use nicless_host::memory::pages::{Change, Pages, Span};

use super::Users;
use super::keys::Keys;
use crate::ids::MrId;

/// Regions by where their pages are. Those of like size stand together, so that a search knows how
/// far before an address a region can begin and still reach it.
#[derive(Default)]
pub(super) struct PinIndex(BTreeMap<Place, MrId>);

/// The size's logarithm, the first address and the region's index.
type Place = (u32, usize, u32);

fn place(id: MrId, pages: Option<&Pages>) -> Option<Place> {
    pages?.hull().map(|hull| (hull.len().ilog2(), hull.start, id.index()))
}

impl PinIndex {
    pub(super) fn insert(&mut self, id: MrId, pages: Option<&Pages>) {
        self.0.extend(place(id, pages).map(|place| (place, id)));
    }

    pub(super) fn remove(&mut self, id: MrId, pages: Option<&Pages>) {
        place(id, pages).and_then(|place| self.0.remove(&place));
    }

    /// All that have pages within `range`, and some that come close.
    fn near(&self, range: Range<usize>) -> impl Iterator<Item = MrId> {
        let class_from = |least: u32| self.0.range((least, 0, 0)..).next().map(|(place, _)| place.0);
        std::iter::successors(class_from(0), move |class| class_from(class + 1)).flat_map(move |class| {
            self.0.range((class, range.start.saturating_sub(2 << class), 0)..(class, range.end, 0)).map(|(_, &id)| id)
        })
    }
}

impl Keys {
    fn spans_of(&self, id: MrId, range: &Range<usize>) -> impl Iterator<Item = Span> {
        let range = range.clone();
        self.regions[id].pages.iter().flat_map(move |pages| pages.spans(range.clone()))
    }

    /// Each region's pages within `range`. Those of different regions may overlap.
    pub(crate) fn pinned_within(&self, range: &Range<usize>) -> Vec<Span> {
        self.pins.near(range.clone()).flat_map(|id| self.spans_of(id, range)).collect()
    }

    /// The keys that open pages within `range`.
    pub(crate) fn keys_within(&self, range: &Range<usize>) -> Vec<(u32, Users)> {
        let ids = self.pins.near(range.clone()).filter(|&id| self.spans_of(id, range).next().is_some());
        ids.flat_map(|id| self.keys_to(id)).collect()
    }

    /// Tells the regions what has become of their pages at `range`, and returns the keys to evict.
    pub(crate) fn follow_pages(&mut self, range: &Range<usize>, change: &Change) -> Vec<(u32, Users)> {
        let mut ids = match change {
            // The index holds only pages that the program has.
            Change::PutBack { .. } => self.regions.ids_where(|mr| mr.disturbed_pages().is_some()),
            _ => self.pins.near(range.clone()).collect(),
        };
        ids.retain(|&id| {
            let pages = &mut self.regions[id].pages;
            self.pins.remove(id, pages.as_ref());
            let is_changed = pages.as_mut().is_some_and(|pages| pages.undergo(range, change));
            self.pins.insert(id, pages.as_ref());
            is_changed
        });
        ids.into_iter().flat_map(|id| self.keys_to(id)).collect()
    }
}
