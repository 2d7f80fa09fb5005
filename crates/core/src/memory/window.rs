//! Memory windows: a second, revocable key to part of a region.

use super::region::Region;
use super::{Extent, Users};
use super::{keys::Holder, keys::Keys};
use crate::access::Access;
use crate::fault::{Fault, KeyFault};
use crate::ids::{MrId, MwId, PdId, QpId};
use crate::refusal::{Refusal, existing};
use crate::work::Binding;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowKind {
    /// Serves every queue pair of its domain. Rebinding replaces it; an empty bind revokes it.
    Type1,
    /// Serves the queue pair that bound it, until it is invalidated.
    Type2,
}

struct Bound {
    extent: Extent,
    region: MrId,
    offset_in_region: u64,
    only_for: Option<QpId>,
}

pub struct Window {
    pub(crate) pd: PdId,
    pub(crate) key: u32,
    pub(crate) kind: WindowKind,
    pub(crate) users: Users,
    bound: Option<Bound>,
}

impl Keys {
    pub(crate) fn allocate_window(&mut self, pd: PdId, kind: WindowKind) -> MwId {
        let key = self.issue(Holder::Window(self.windows.next_id()));
        self.windows.insert(Window { pd, key, kind, users: 0, bound: None })
    }

    pub(crate) fn free_window(&mut self, id: MwId) -> Result<Window, Refusal> {
        self.holders.remove(existing("memory window", self.windows.get(id))?.key >> 8);
        self.unbind(id);
        existing("memory window", self.windows.remove(id))
    }

    /// The region's own key, and those of the windows that are bound to it, each with its users.
    pub(super) fn keys_to(&self, id: MrId) -> impl Iterator<Item = (u32, Users)> {
        let mr = &self.regions[id];
        let windows =
            self.windows.values().filter(move |window| window.bound.as_ref().is_some_and(|bound| bound.region == id));
        windows.take(mr.bound_windows as usize).map(|window| (window.key, window.users)).chain([(mr.key(), mr.users)])
    }

    fn unbind(&mut self, id: MwId) {
        if let Some(bound) = self.windows[id].bound.take() {
            self.regions[bound.region].bound_windows -= 1;
        }
    }

    /// Binds a window through `qp`, and returns the key that it had before.
    pub(super) fn bind(&mut self, pd: PdId, qp: QpId, binding: &Binding) -> Result<u32, Fault> {
        let bound = self.check_binding(pd, qp, binding).map_err(Fault::Bind)?;
        self.unbind(binding.window);
        if let Some(bound) = &bound {
            self.regions[bound.region].bound_windows += 1;
        }
        let window = &mut self.windows[binding.window];
        window.bound = bound;
        let key = retagged(window.key, binding.key_tag);
        Ok(std::mem::replace(&mut window.key, key))
    }

    fn check_binding(&self, pd: PdId, qp: QpId, binding: &Binding) -> Result<Option<Bound>, String> {
        let Binding { address, length, access, .. } = *binding;
        let window = self.windows.get(binding.window).ok_or("it has been deallocated")?;
        let zero_based = access.contains(Access::ZERO_BASED);
        match window.kind {
            _ if window.pd != pd => return Err("it belongs to another protection domain than the queue pair".into()),
            WindowKind::Type1 if zero_based => return Err("only a type 2 window can be zero-based".into()),
            WindowKind::Type1 if length == 0 => return Ok(None),
            WindowKind::Type2 if length == 0 => {
                return Err("a type 2 window cannot be empty; invalidate it instead".into());
            }
            WindowKind::Type2 if window.bound.is_some() => {
                return Err("it is bound already; invalidate it first".into());
            }
            _ => {}
        }
        let region =
            binding.region.filter(|&region| self.regions.get(region).is_some()).ok_or("its region is missing")?;
        let mut needed = Access::MW_BIND;
        needed.set(Access::LOCAL_WRITE, access.intersects(Access::REMOTE_CHANGE));
        let offset_in_region =
            self.regions[region].region.extent.admit(pd, address, length, needed).map_err(|fault| fault.to_string())?;
        let (key, start) = (retagged(window.key, binding.key_tag), if zero_based { 0 } else { address });
        let extent = Extent { key, pd, start, size: length, access };
        Ok(Some(Bound { extent, region, offset_in_region, only_for: (window.kind == WindowKind::Type2).then_some(qp) }))
    }

    /// Invalidates a type 2 window. Its owner and a peer alike may do so only through the queue pair that bound it.
    pub(super) fn invalidate(&mut self, pd: PdId, key: u32, through: QpId) -> Result<(), KeyFault> {
        let Holder::Window(id) = self.holder(key)? else { return Err(KeyFault::NotInvalidatable { key }) };
        let window = &self.windows[id];
        if window.kind != WindowKind::Type2 {
            return Err(KeyFault::NotInvalidatable { key });
        }
        if window.pd != pd {
            return Err(KeyFault::OtherDomain { key });
        }
        if window.bound.as_ref().is_some_and(|bound| bound.only_for != Some(through)) {
            return Err(KeyFault::OtherQueuePair { key });
        }
        self.unbind(id);
        Ok(())
    }

    /// `None` unless the window is bound.
    pub(super) fn behind_window(&self, id: MwId) -> Option<Region> {
        let &Bound { extent, region, offset_in_region, only_for } = self.windows[id].bound.as_ref()?;
        let mr = &self.regions[region];
        Some(mr.region.copy(mr.disturbed_pages()).behind_window(extent, offset_in_region, only_for))
    }
}

fn retagged(key: u32, tag: u8) -> u32 {
    key & !0xff | u32::from(tag)
}
