//! The list of devices.

use std::ffi::c_char;
use std::ptr;
use std::sync::{Mutex, Once, PoisonError};

use nicless_core::{Code, Profile, Protocol, Refusal, RefusalKind};
use nicless_devices::Settings;
use nicless_host::process::fork;
use nicless_verbs_sys::*;

use crate::allocator::visible;
use crate::argument::Ptr;
use crate::boundary::or_null;
use crate::error::Result;

/// Never freed: programs compare devices by address, and use them after freeing the list.
#[repr(C)]
pub struct Device {
    pub public: ibv_device,
    /// Vendor libraries look here to tell whether a device is theirs.
    driver: [usize; 16],
    guid: u64,
    pub settings: Settings,
}

// SAFETY: nothing changes a device once it is made, and its pointers are NULL.
unsafe impl Sync for Device {}

/// `text` as a C string in an array, cut short if need be.
pub fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|index| text.as_bytes().get(index).filter(|_| index < N - 1).map_or(0, |&byte| byte as c_char))
}

impl Device {
    fn new(settings: Settings, info: &Profile) -> Self {
        let (node_type, transport_type) = match info.protocol {
            Protocol::InfiniBand => (IBV_NODE_CA, IBV_TRANSPORT_IB),
            Protocol::Iwarp => (IBV_NODE_RNIC, IBV_TRANSPORT_IWARP),
        };
        let name = &info.name;
        let public = ibv_device {
            node_type,
            transport_type,
            name: c_array(name),
            dev_name: c_array(&format!("uverbs_{name}")),
            dev_path: c_array(&format!("/sys/class/infiniband_verbs/uverbs_{name}")),
            ibdev_path: c_array(&format!("/sys/class/infiniband/{name}")),
            ..Default::default()
        };
        Self { public, driver: [0; 16], guid: info.guid, settings }
    }

    /// The device that the environment selects.
    pub fn selected() -> Result<&'static Self> {
        let settings = Settings::from_environment()
            .map_err(|bad| Refusal::new(RefusalKind::Invalid, bad).coded(Code::BadOption))?;
        settings.apply_to_process();
        static SPELT: Once = Once::new();
        SPELT.call_once(nicless_devices::explain_ignored_variables);
        let info = nicless_devices::describe(&settings)?;
        Ok(Self::find_or_add(settings, &info))
    }

    fn find_or_add(settings: Settings, info: &Profile) -> &'static Self {
        static KNOWN: Mutex<Vec<&Device>> = Mutex::new(Vec::new());
        fork::without_fork(|| {
            let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
            known.iter().copied().find(|device| device.settings == settings).unwrap_or_else(|| {
                let device = &*Box::leak(Box::new(Self::new(settings, info)));
                known.push(device);
                device
            })
        })
    }
}

/// The device that the settings select, and the closing NULL.
type List = [Option<&'static Device>; 2];

pub extern "C" fn list(length: Ptr<i32>) -> *mut List {
    length.store(0);
    or_null("ibv_get_device_list", || {
        let is_removed = || Settings::from_environment().is_ok_and(|settings| settings.interface.is_removed());
        let device =
            Device::selected().map(Some).or_else(|refusal| if is_removed() { Ok(None) } else { Err(refusal) })?;
        length.store(device.is_some().into());
        visible::in_malloc([device, None])
    })
}

pub extern "C" fn name(device: Option<&Device>) -> *const c_char {
    device.map_or(ptr::null(), |device| device.public.name.as_ptr())
}

pub extern "C" fn guid(device: Option<&Device>) -> u64 {
    device.map_or(0, |device| device.guid.to_be())
}

/// -1 is the documented answer for a device to which the kernel has given no index.
pub extern "C" fn kernel_index() -> i32 {
    -1
}
