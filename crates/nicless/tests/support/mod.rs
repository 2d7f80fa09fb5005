//! The transports that tests run on, and devices that meet nobody else's.

use std::net::{Ipv4Addr, UdpSocket};

use nicless::{Device, DeviceBuilder};

/// Makes a test of each named `fn(&DeviceBuilder)` for each transport. Those for `system` are
/// ignored unless asked for, and run on the adapter that `NICLESS_DEVICE` names.
macro_rules! on_every_transport {
    ($($test:ident),+ $(,)?) => {
        on_every_transport!(@each [shm, roce, iwarp] [$($test),+]);
        mod system {
            $(#[test]
            #[ignore = "it needs an RDMA device"]
            fn $test() {
                super::$test(&crate::support::builder(&crate::support::private_options("system")));
            })+
        }
    };
    (@each [$($transport:ident),+] $tests:tt) => {
        $(on_every_transport!(@one $transport $tests);)+
    };
    (@one $transport:ident [$($test:ident),+]) => {
        mod $transport {
            $(#[test]
            fn $test() {
                super::$test(&crate::support::builder(&crate::support::private_options(stringify!($transport))));
            })+
        }
    };
}

/// Devices with these options reach only each other, or on iWARP, ports that they are told of.
pub fn private_options(transport: &str) -> [(&'static str, String); 5] {
    let port = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    [
        ("transport", transport.into()),
        ("interface", if transport == "system" { "" } else { "lo" }.into()),
        ("fabric", format!("test-{}-{port}", std::process::id())),
        ("udp-port", port.to_string()),
        ("log", "off".into()),
    ]
}

pub fn builder(options: &[(&str, String)]) -> DeviceBuilder {
    options.iter().fold(Device::builder().skip_inapplicable(), |builder, (name, value)| builder.option(name, value))
}
