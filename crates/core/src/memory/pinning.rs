//! Finding the regions that have pages at some addresses, when the program changes its mappings.

use std::collections::BTreeMap;
use std::ops::Range;

use nicless_host::memory::pages::{Change, Pages, Span};

use super::{Memory, MrId};
use crate::Nic;
use crate::transport::Notice;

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

impl Memory {
    fn spans_of(&self, id: MrId, range: &Range<usize>) -> impl Iterator<Item = Span> {
        let range = range.clone();
        self.regions[id].pages().into_iter().flat_map(move |pages| pages.spans(range.clone()))
    }
}

impl Nic {
    /// Each region's pages within `range`. Those of different regions may overlap.
    pub fn pinned_within(&self, range: &Range<usize>) -> impl Iterator<Item = Span> {
        let memory = &self.verbs.memory;
        memory.pins.near(range.clone()).flat_map(|id| memory.spans_of(id, range))
    }

    /// Has the transport, and through it any peer, stop reading these addresses.
    pub fn withdraw_pages(&mut self, range: &Range<usize>) {
        let memory = &self.verbs.memory;
        let ids = memory.pins.near(range.clone()).filter(|&id| memory.spans_of(id, range).next().is_some());
        self.revoke_regions(ids.collect());
    }

    fn revoke_regions(&mut self, ids: Vec<MrId>) {
        let (memory, notices) = (&self.verbs.memory, &mut self.verbs.notices);
        notices.extend(ids.into_iter().flat_map(|id| memory.keys_to(id)).map(|key| Notice::Revoked { key }));
        self.settle();
    }

    /// Tells the regions what has become of their pages at `range`.
    pub fn follow_pages(&mut self, range: &Range<usize>, change: &Change) {
        let memory = &mut self.verbs.memory;
        let mut ids = match change {
            // The index holds only pages that the program has.
            Change::PutBack { .. } => memory.regions.ids_where(|region| region.is_disturbed()),
            _ => memory.pins.near(range.clone()).collect(),
        };
        ids.retain(|&id| {
            let region = &mut memory.regions[id];
            memory.pins.remove(id, region.pages());
            let is_changed = region.undergo(range, change);
            memory.pins.insert(id, region.pages());
            is_changed
        });
        self.revoke_regions(ids);
    }
}
