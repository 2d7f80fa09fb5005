//! What Linux's files say about the machine and its RDMA devices.

use std::path::{Path, PathBuf};

use crate::facts::{KernelDevice, Linux};

const CAP_IPC_LOCK: u32 = 14;
const MELLANOX: &str = "0x15b3";
const NETWORK_CLASS: &str = "0x02";
const INFINIBAND_CLASSES: [&str; 2] = ["0x0207", "0x0c06"];
const THUNDERBOLT_FILES: [&str; 6] = ["generation", "uevent", "device_name", "rx_speed", "rx_lanes", "tx_lanes"];

/// Empty if it cannot be read.
fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).trim().to_owned()
}

fn entries(dir: &str) -> Vec<(String, PathBuf)> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    let mut entries: Vec<_> =
        entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path())).collect();
    entries.sort();
    entries
}

/// The value on the first line of `file` that has `key` before `separator`.
fn field(file: &str, key: &str, separator: char) -> Option<String> {
    let value =
        |line: &str| line.split_once(separator).filter(|pair| pair.0.trim() == key).map(|pair| pair.1.to_owned());
    read(file).lines().find_map(value).map(|value| value.trim().trim_matches('"').to_owned())
}

pub fn look() -> Linux {
    let kernel = read("/proc/sys/kernel/osrelease");
    let modules = read(format!("/lib/modules/{kernel}/modules.dep"));
    let capabilities = field("/proc/self/status", "CapEff", ':').and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let is_first_user_namespace = read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    let is_adapter = |dir: &Path| {
        let class = read(dir.join("class"));
        INFINIBAND_CLASSES.iter().any(|infiniband| class.starts_with(infiniband))
            || class.starts_with(NETWORK_CLASS) && read(dir.join("vendor")) == MELLANOX
    };
    let files =
        |dir: &Path| THUNDERBOLT_FILES.into_iter().map(|file| (file.to_owned(), read(dir.join(file)))).collect();
    Linux {
        distribution: field("/etc/os-release", "PRETTY_NAME", '=').unwrap_or("Linux".into()),
        processor: field("/proc/cpuinfo", "model name", ':').unwrap_or(std::env::consts::ARCH.into()),
        is_container: ["/.dockerenv", "/run/.containerenv"].iter().any(|path| Path::new(path).exists())
            || ["container", "KUBERNETES_SERVICE_HOST"].iter().any(|name| std::env::var_os(name).is_some()),
        may_lock_any_memory: is_first_user_namespace && capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1),
        has_sysfs: Path::new("/sys/class").is_dir(),
        has_user_verbs: Path::new("/sys/class/infiniband_verbs").is_dir(),
        has_module: (!modules.is_empty()).then(|| modules.contains("/ib_uverbs.ko")),
        devices: entries("/sys/class/infiniband").into_iter().map(|entry| kernel_device(entry.0)).collect(),
        adapters: entries("/sys/bus/pci/devices")
            .into_iter()
            .filter(|entry| is_adapter(&entry.1))
            .map(|entry| entry.0)
            .collect(),
        thunderbolt: entries("/sys/bus/thunderbolt/devices")
            .into_iter()
            .map(|(name, dir)| (name, files(&dir)))
            .collect(),
        kernel,
    }
}

fn kernel_device(name: String) -> KernelDevice {
    let node = entries("/sys/class/infiniband_verbs").into_iter().find(|entry| read(entry.1.join("ibdev")) == name);
    let path = node.map(|node| format!("/dev/infiniband/{}", node.0));
    KernelDevice { name, node: path.map(|path| (path.clone(), Path::new(&path).exists())) }
}
