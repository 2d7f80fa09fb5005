//! Every wait ends when the adapter is removed.

use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use nicless::{Device, ErrorKind};
use tokio::task::JoinSet;

const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::test]
#[ignore = "it deletes the kernel's software device that NICLESS_REMOVABLE_DEVICE names"]
async fn waits_fail_when_the_adapter_is_removed() {
    let name = std::env::var("NICLESS_REMOVABLE_DEVICE").expect("a device is named");
    let device = Device::builder().transport("system").device(&name).open().unwrap();
    let mut waits = JoinSet::new();
    for ip in [device.info().addresses[0], Ipv4Addr::UNSPECIFIED.into()] {
        let [one, other] = [(); 2].map(|()| device.listen((ip, 0).into()).unwrap());
        waits.spawn(async move { one.incoming_async().await.map(drop) });
        waits.spawn_blocking(move || other.incoming(PATIENCE).map(drop));
    }
    let [one, other] = [(); 2].map(|()| device.completion_queue(1).unwrap());
    waits.spawn(async move { one.wait_async().await.map(drop) });
    waits.spawn_blocking(move || other.wait(PATIENCE).map(drop));
    drop(device);
    // Lets the tasks fall asleep.
    tokio::task::yield_now().await;

    // A driver that cannot take the device from us waits until we have let go of it.
    let mut removal = Command::new("rdma").args(["link", "delete", &name]).spawn().unwrap();
    for outcome in tokio::time::timeout(PATIENCE, waits.join_all()).await.expect("a wait hangs") {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::System);
    }
    assert!(removal.wait().unwrap().success());
}
