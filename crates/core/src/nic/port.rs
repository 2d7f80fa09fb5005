//! The port, as it follows its network interface and `--fault port-down`.

use rustix::io::Errno;

use super::Nic;
use crate::cm::CmEventKind;
use crate::events::{AsyncEvent, EventKind};
use crate::limits;
use crate::profile::{Profile, Protocol};
use crate::refusal::{Refusal, RefusalKind};
use crate::transport::Notice;
use crate::verbs::Verbs;

/// What decides the port's state. It is active only with a carrier and without the fault.
pub(crate) struct Port {
    has_carrier: bool,
    is_cut_off: bool,
    is_removed: bool,
    has_failed: bool,
}

impl Port {
    pub(crate) fn new(device: &Profile) -> Self {
        Self { has_carrier: device.port_active, is_cut_off: false, is_removed: false, has_failed: false }
    }
}

impl Verbs {
    /// Whether `--fault` has taken the port down, so that the transport itself must stop the traffic.
    #[inline]
    pub fn is_cut_off(&self) -> bool {
        self.port.is_cut_off
    }

    /// Refuses with EIO, as Linux does, once the device's interface is gone or the device has failed.
    pub fn check_present(&self) -> Result<(), Refusal> {
        if self.port.has_failed {
            return Err(super::fatal::refusal());
        }
        if self.port.is_removed {
            let reason = "the device has gone with its interface; destroy its objects and close it";
            let refusal = Refusal::new(RefusalKind::System(Errno::IO.raw_os_error()), reason);
            return Err(refusal.coded(crate::Code::InterfaceChanged));
        }
        Ok(())
    }

    pub(super) fn has_failed(&self) -> bool {
        self.port.has_failed
    }

    pub(super) fn note_failure(&mut self) {
        (self.port.has_failed, self.port.has_carrier, self.profile.port_active) = (true, false, false);
        self.tell_contexts(EventKind::DeviceFatal);
    }

    fn tell_contexts(&self, kind: EventKind) {
        let cookie = if kind == EventKind::DeviceFatal { 0 } else { limits::PORT.into() };
        self.contexts.values().for_each(|context| context.events.push(AsyncEvent { kind, cookie }));
    }

    fn update_port_state(&mut self) {
        let active = self.port.has_carrier && !self.port.is_cut_off;
        if std::mem::replace(&mut self.profile.port_active, active) != active {
            self.tell_contexts(if active { EventKind::PortActive } else { EventKind::PortError });
        }
    }
}

impl Nic {
    /// `--fault` takes the port down, or lets it up again.
    pub fn set_port_active(&mut self, active: bool) {
        self.verbs.port.is_cut_off = !active;
        self.verbs.update_port_state();
        self.verbs.notices.push(Notice::Port { active });
        self.settle();
    }

    /// Takes over carrier, MTU and GIDs from a new description of the device.
    pub fn follow_interface(&mut self, current: Profile) {
        let verbs = &mut self.verbs;
        (verbs.port.has_carrier, verbs.profile.active_mtu) = (current.port_active, current.active_mtu);
        verbs.update_port_state();
        if verbs.profile.gids != current.gids {
            verbs.profile.gids = current.gids;
            // An iWARP program names no GID, and siw has no such event.
            if verbs.profile.protocol == Protocol::InfiniBand {
                verbs.tell_contexts(EventKind::GidChange);
            }
            self.transport.addresses_changed(verbs);
        }
        self.settle();
    }

    /// The interface is a bond, and has changed to another of its links.
    pub fn report_failover(&mut self) {
        self.report_to_bound_cm_ids(CmEventKind::AddressChange);
    }

    /// The interface is gone for good. Every request is flushed, so that nobody waits for one.
    pub fn remove_device(&mut self) {
        (self.verbs.port.has_carrier, self.verbs.port.is_removed) = (false, true);
        self.verbs.update_port_state();
        self.verbs.tell_contexts(EventKind::DeviceFatal);
        self.report_to_bound_cm_ids(CmEventKind::DeviceRemoval);
        for qp in self.verbs.qps.ids_where(|_| true) {
            self.verbs.close_qp(qp);
        }
        self.settle();
    }
}
