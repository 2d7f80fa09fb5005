//! The builder's setters, and what it makes of options that do not apply.

use nicless::{Device, ErrorKind, LogLevel, ShmCopy, Transport};

#[test]
fn a_transport_is_named_by_its_type_or_in_any_letter_case() {
    let name = String::from(" iWARP");
    for builder in [Device::builder().transport(Transport::Iwarp), Device::builder().transport(&name)] {
        assert_eq!(builder.log(LogLevel::Off).open().unwrap().info().transport, "iwarp");
    }
}

#[test]
fn an_option_that_does_not_apply_is_passed_over_unless_a_verdict_relies_on_it() {
    let shm = Device::builder().transport(Transport::Shm).shm_copy(ShmCopy::Ring).strict(false).no_tid(false);
    for builder in [shm.clone().udp_port(4792), shm.clone().interface("lo"), shm.clone().tid_flows(2).no_tid(true)] {
        assert_eq!(builder.open().unwrap().info().transport, "shm");
    }
    assert!(shm.tid_flows(33).skip_inapplicable().open().unwrap_err().to_string().contains("from 1 to 32"));
    let error = Device::builder().transport(Transport::System).pcap("unwritten").open().unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(".pcap()"), "{error}");
}
