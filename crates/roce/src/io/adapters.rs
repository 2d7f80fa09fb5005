//! Hardware adapters that keep RoCE's UDP port for themselves.
//!
//! With RoCE enabled, a ConnectX takes every packet to port 4791 before the kernel sees it. A socket
//! still binds the port, and then hears only this host.
//!
//! Sysfs is read with raw system calls, since libc's lead to our own tree in `/sys/class/infiniband`.

use nicless_core::Code;
use nicless_host::explain;
use nicless_host::interface::Link;
use rustix::fs::{self, Dir, Mode, OFlags};

const DEVICES: &str = "/sys/class/infiniband";

fn entries(directory: &str) -> Vec<String> {
    let directory = fs::open(directory, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).and_then(Dir::new);
    let names =
        directory.into_iter().flatten().map_while(|entry| entry.ok()?.file_name().to_str().ok().map(String::from));
    names.filter(|name| !name.starts_with('.')).collect()
}

fn text(path: &str) -> Option<String> {
    let (file, mut bytes) = (fs::open(path, OFlags::CLOEXEC, Mode::empty()).ok()?, [0; 64]);
    let length = rustix::io::read(file, &mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes[..length]).trim_end().into())
}

/// Whether `device` is a card that does RoCE on the interface `name`.
fn serves(device: &str, name: &str) -> bool {
    let root = format!("{DEVICES}/{device}");
    // Only rxe and siw have a parent, and the bind fails if rxe has the port.
    let is_software = text(&format!("{root}/parent")).is_some();
    if is_software || text(&format!("{root}/node_type")).is_some_and(|kind| kind.ends_with("RNIC")) {
        return false;
    }
    let is_its_own = entries(&format!("{root}/device/net")).iter().any(|own| own == name)
        || entries(&format!("/sys/class/net/{name}/device/infiniband")).iter().any(|own| own == device);
    entries(&format!("{root}/ports")).iter().any(|port| {
        let port = format!("{root}/ports/{port}");
        // Without RoCE the port has no GID table. With it, the table also names the VLANs and bonds above the card.
        let gids = entries(&format!("{port}/gids"));
        let is_ours = |index: &String| text(&format!("{port}/gid_attrs/ndevs/{index}")).as_deref() == Some(name);
        text(&format!("{port}/link_layer")).as_deref() == Some("Ethernet")
            && !gids.is_empty()
            && (is_its_own || gids.iter().any(is_ours))
    })
}

/// The card that does RoCE on `link`, if there is one.
pub(super) fn find(link: &Link) -> Option<String> {
    let name = link.name.to_string();
    // Sysfs may show another network namespace, with another interface of that name.
    if text(&format!("/sys/class/net/{name}/ifindex")).is_some_and(|index| index != link.index.to_string()) {
        return None;
    }
    entries(DEVICES).into_iter().find(|device| serves(device, &name))
}

pub(super) fn explain(card: &str, local: &super::LocalPort) {
    let (interface, port) = (&local.interface, local.port);
    explain!(
        Warn,
        Code::PortTaken,
        "{interface} belongs to the RoCE adapter {card}, which takes the packets to UDP port {port} for itself, so \
         requests to and from other hosts will time out. Give both ends another --udp-port, or use --transport iwarp, \
         or run the program on {card} without nicless. To reach other adapters, turn RoCE off on {card} (on a \
         ConnectX: `devlink dev param set DEVICE name enable_roce value false cmode driverinit`, then `devlink dev \
         reload DEVICE`)"
    );
}
