//! Sending to a multicast group: one copy over a link to each process that is a member.

use std::time::Instant;

use nicless_core::{Gid, QpId, Verbs};

use super::{OutboundId, Requester};
use crate::engine::Port;
use crate::engine::pair::LinkPair;
use crate::wire::fabric::{GROUP_MEMBERS, MEMBER_SCAN, Name, Slot};

pub(super) struct Group {
    links: [Option<OutboundId>; GROUP_MEMBERS as usize],
    /// When the search for new members last began.
    called: Option<Instant>,
}

impl Requester {
    /// Sends request `number` to every member, or lines the flow up behind one that has no room.
    pub(super) fn multicast(&mut self, port: &Port, verbs: &mut Verbs, id: QpId, number: u64, gid: Gid) {
        let links = self.scan_members(port, verbs, gid);
        let Some(flow) = self.flows.table.get_mut(id) else { return };
        for link in links.into_iter().flatten() {
            if self.links[link].holds_up_multicast(port, verbs, id) {
                flow.in_line = true;
                return;
            }
        }
        for link in links.into_iter().flatten() {
            if let Err(fault) = self.links[link].send_to_member(verbs, id, number) {
                return verbs.fail_send(id, number, fault);
            }
        }
        flow.skip(verbs, id);
    }

    /// The links to the group's members.
    fn scan_members(
        &mut self,
        port: &Port,
        verbs: &mut Verbs,
        gid: Gid,
    ) -> [Option<OutboundId>; GROUP_MEMBERS as usize] {
        let mut group = self.groups.remove(&gid).unwrap_or(Group { links: [None; _], called: None });
        let now = verbs.now();
        let due = group.called.is_none_or(|called| now - called >= MEMBER_SCAN);
        for (index, link) in (0..).zip(&mut group.links) {
            if let Some(id) = link.filter(|&id| due && self.links.get(id).is_some()) {
                // The index may have changed hands.
                self.links[id].link.control.socket.receive_early();
                if self.links[id].link.control.socket.is_closed() {
                    self.close(port, verbs, id);
                }
            }
            *link = link.filter(|&id| self.links.get(id).is_some());
            if due && link.is_none() {
                *link = LinkPair::connect(port, verbs, Name::Member { group: gid, index }, Slot::default())
                    .and_then(|pair| self.add_link(port, pair.outbound))
                    .ok();
            }
        }
        group.called = if due { Some(now) } else { group.called };
        if self.groups.len() >= verbs.profile().limits.max_groups {
            self.groups.retain(|_, group| group.links.iter().flatten().any(|&id| self.links.get(id).is_some()));
        }
        self.groups.entry(gid).or_insert(group).links
    }
}
