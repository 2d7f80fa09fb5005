//! The transports that tests run on, and devices that meet nobody else's.

use std::net::{Ipv4Addr, UdpSocket};

use nicless::{Device, DeviceBuilder};

/// Makes a test of each named `fn(&DeviceBuilder)` for each transport.
macro_rules! on_every_transport {
    ($($test:ident),+ $(,)?) => {
        on_every_transport!(@each [shm, roce, iwarp] [$($test),+]);
    };
    (@each [$($transport:ident),+] $tests:tt) => {
        $(on_every_transport!(@one $transport $tests);)+
    };
    (@one $transport:ident [$($test:ident),+]) => {
        mod $transport {
            $(#[test]
            fn $test() {
                super::$test(&crate::support::private_network(stringify!($transport)));
            })+
        }
    };
}

/// The devices that this opens reach only each other, or on iWARP, ports that they are told of.
pub fn private_network(transport: &str) -> DeviceBuilder {
    let port = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let fabric = format!("test-{}-{port}", std::process::id());
    Device::builder().transport(transport).interface("lo").fabric(&fabric).option("udp-port", port).option("log", "off")
}
