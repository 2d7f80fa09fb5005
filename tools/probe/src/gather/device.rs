//! Opening one device, registering memory with it, and moving data through each active port.

use std::time::Duration;

use nicless::{Access, Capability, CompletionQueue, Device, ErrorKind, QueuePair, Request, Service};
use nicless_system::{Failure, Family, Library, MemoryRegion, PortState, ProtectionDomain};
use nicless_verbs_sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_REMOTE_READ, IBV_ACCESS_REMOTE_WRITE};

use super::{Note, tell};
use crate::facts::{Transfer, Trial};

/// Several packets at any MTU, in little enough memory for the oldest limit of 64 KiB.
const MESSAGE: usize = 8192;
/// The parent decides when to give up.
const PATIENCE: Duration = Duration::from_secs(600);

/// As `NICLESS_WITHOUT` names them.
const OFFERS: [(Capability, &str); 12] = [
    (Capability::Rc, "rc"),
    (Capability::Uc, "uc"),
    (Capability::Ud, "ud"),
    (Capability::Write, "write"),
    (Capability::Read, "read"),
    (Capability::Atomics, "atomics"),
    (Capability::Immediate, "immediate"),
    (Capability::RnrRetry, "rnr-retry"),
    (Capability::Acknowledgements, "acknowledgements"),
    (Capability::ConnectByAddress, "connect-by-address"),
    (Capability::ConnectByEndpoint, "connect-by-endpoint"),
    (Capability::Loopback, "loopback"),
];

/// Tells each result as it comes, since the next step may be the gatherer's last.
pub fn examine(name: &str) {
    let opened = Library::get().and_then(Library::devices).and_then(|devices| {
        let gone = || Failure { errno: 0, text: "it is no longer listed".into() };
        let context = devices.iter().find(|device| device.0 == name).ok_or_else(gone)?.1()?;
        Ok((context.survey()?, context))
    });
    tell(&Note::Adapter(opened.as_ref().map(|opened| opened.0.clone()).map_err(Failure::clone)));
    let Ok((adapter, context)) = opened else { return };

    let is_one_sided = adapter.ports.iter().all(|port| !matches!(port.family, Family::Thunderbolt | Family::Other));
    let access =
        IBV_ACCESS_LOCAL_WRITE | if is_one_sided { IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE } else { 0 };
    let page = rustix::param::page_size();
    tell(&Note::Registration(ProtectionDomain::new(&context).and_then(|pd| MemoryRegion::try_out(&pd, page, access))));
    drop(context);

    for port in adapter.ports.iter().filter(|port| port.state == PortState::Active) {
        let device = Device::builder().transport("system").device(&format!("{name}:{}", port.number)).open();
        let offers = OFFERS.iter().filter(|offer| device.as_ref().is_ok_and(|device| device.supports(offer.0)));
        let offers = offers.map(|offer| offer.1.into()).collect();
        let transfer = device.and_then(|device| loop_back(&device)).unwrap_or_else(|error| match error.kind() {
            ErrorKind::Limit => Transfer::Starved(error.to_string()),
            _ => Transfer::Failed(error.to_string()),
        });
        tell(&Note::Trial(Trial { port: port.number, offers, transfer }));
    }
}

/// Two queue pairs of `device` that are each other's peers, if it has a way to make them so.
fn connected(device: &Device, cq: &CompletionQueue) -> nicless::Result<Option<[QueuePair; 2]>> {
    let service = if device.supports(Capability::Rc) { Service::Rc } else { Service::Uc };
    let builder = QueuePair::builder(service).send_depth(1).receive_depth(1);
    let [client, server] = if device.supports(Capability::ConnectByEndpoint) {
        let [client, server] = [builder.build(cq)?, builder.build(cq)?];
        client.connect(&server.endpoint())?;
        server.connect(&client.endpoint())?;
        [client, server]
    } else if device.supports(Capability::ConnectByAddress) {
        let [client, server] = [builder.build(cq)?, builder.build(cq)?];
        let listener = device.listen((device.info().addresses[0], 0).into())?;
        let incoming = loop {
            // Each call carries the same attempt on, and reports its failure.
            match client.connect_to(listener.local_addr(), &[], Duration::ZERO) {
                Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error),
                _ => {}
            }
            if let Ok(incoming) = listener.incoming(Duration::from_millis(20)) {
                break incoming;
            }
        };
        incoming.accept(&server, &[], PATIENCE)?;
        client.connect_to(listener.local_addr(), &[], PATIENCE)?;
        [client, server]
    } else {
        return Ok(None);
    };
    Ok(Some([client, server]))
}

fn loop_back(device: &Device) -> nicless::Result<Transfer> {
    if !device.supports(Capability::Loopback) {
        return Ok(Transfer::NoLoopback);
    }
    let cq = device.completion_queue(4)?;
    let Some([client, server]) = connected(device, &cq)? else { return Ok(Transfer::NoWayToConnect) };
    let pattern = |seed: usize| (0..MESSAGE).map(|index| ((index + seed) % 251) as u8).collect::<Vec<_>>();
    let next = || cq.wait(PATIENCE).and_then(|completion| completion.check().map(|()| completion));
    let damaged = |operation| Ok(Transfer::Failed(format!("the data of a {operation} arrived damaged")));

    server.post(Request::receive(device.buffer(MESSAGE)?))?;
    client.post(Request::send(device.buffer_from(&pattern(1))?))?;
    if [next()?, next()?].iter().any(|completion| completion.bytes() != pattern(1)) {
        return damaged("SEND");
    }
    if !device.supports(Capability::Read) || !device.supports(Capability::Write) {
        return Ok(Transfer::Checked(vec!["SEND".into()]));
    }
    let region = device.region(MESSAGE, Access::READ | Access::WRITE)?;
    client.post(Request::write(device.buffer_from(&pattern(2))?, region.remote()))?;
    drop(next()?);
    client.post(Request::read(device.buffer(MESSAGE)?, region.remote()))?;
    if next()?.bytes() != pattern(2) || region.revoke()?[..] != pattern(2) {
        return damaged("WRITE or READ");
    }
    Ok(Transfer::Checked(["SEND", "WRITE", "READ"].map(Into::into).into()))
}
