//! The messages on shm's sockets: a stranger calls a process of its own fabric, and its listener.

use std::io::IoSlice;
use std::time::Duration;

use nicless_core::{ConnectOptions, PortSpace, Service};
use nicless_shm::Fabric;
use nicless_shm::os::Os;
use nicless_shm::wire::fabric::{Name, Slot};
use nicless_sim::shm::Shm;
use nicless_sim::{Cluster, Conditions, Host, World};

use crate::script::{Bytes, step};

const PORT: u16 = 7471;
const TO_LISTENER: u8 = 0;
const TO_PROCESS: u8 = 1;
const DECIDE: u8 = 2;
/// The number of the host that the input plays.
const STRANGER: usize = 1;

fn one_host() -> Cluster<Shm> {
    Cluster::new(World::new(0, Conditions::default()), 1)
}

fn address(os: &dyn Os, name: Name) -> Vec<u8> {
    name.address(&Fabric::default(), os.user())
}

fn listener_of(host: &Host) -> Name {
    Name::CmListener { space: PortSpace::Tcp, place: (host.address, PORT).into() }
}

pub fn run(input: &[u8]) {
    let Cluster { hosts, backend, .. } = &mut one_host();
    let (host, os) = (&mut hosts[0], backend.kernel.os(STRANGER));
    let (number, mut latest) = (host.number(host.create_qp(Service::Rc)), host.listen(PORT));
    let sockets = [listener_of(host), Name::Worker(Slot::of(number))].map(|to| os.connect(&address(&*os, to)).unwrap());

    for (kind, mut choices) in Bytes(input).steps() {
        match kind % (DECIDE + 1) {
            DECIDE => {
                let mut manager = host.device().connections();
                match choices.u8() % 4 {
                    0 => _ = manager.accept(latest, ConnectOptions { qp: number, ..ConnectOptions::default() }),
                    1 => _ = manager.reject(latest, vec![1]),
                    2 => _ = manager.disconnect(latest),
                    _ => _ = manager.destroy_cm_id(latest),
                }
            }
            to => _ = sockets[usize::from(to)].send_packet(&[IoSlice::new(choices.0)], None),
        }
        backend.attend(host, Duration::ZERO);
        for event in host.cm_events.drain(..) {
            event.reason.as_deref().inspect(|reason| crate::expect_plain(reason));
            latest = event.listener.map_or(latest, |_| event.id);
        }
    }
    drop(sockets);
    backend.attend(host, Duration::ZERO);
}

/// What a device says when it connects, as a socket in the listener's place hears it.
fn greeting_and_request() -> [Vec<u8>; 2] {
    let cluster = one_host();
    let (host, os) = (&cluster.hosts[0], cluster.backend.kernel.os(STRANGER));
    let listener = os.listen(&address(&*os, listener_of(host))).unwrap();
    host.connect((host.address, PORT).into());
    let caller = listener.accept().unwrap();
    [(); 2].map(|()| {
        let mut message = vec![0; 512];
        let (length, _) = caller.receive_packet(&mut message).unwrap();
        message.truncate(length);
        message
    })
}

pub fn seeds() -> Vec<Vec<u8>> {
    let [greeting, request] = greeting_and_request();
    let (greet, ask) = (|to| step(to, &[&greeting]), step(TO_LISTENER, &[&request]));
    let script =
        |decision| [greet(TO_PROCESS), greet(TO_LISTENER), ask.clone(), step(DECIDE, &[&[decision]]), ask.clone()];
    (0..4).map(|decision| script(decision).concat()).collect()
}
