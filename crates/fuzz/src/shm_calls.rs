//! The messages on shm's sockets: a stranger calls a process of its own fabric, and its listener.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use nicless_core::*;
use nicless_host::wait::reactor::Reactor;
use nicless_shm::{CopyMode, Shm};
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};

use crate::end::End;
use crate::script::{Bytes, step};
use crate::shm::{attend, own_fabric};

const PORT: u16 = 7471;
const TO_LISTENER: u8 = 0;
const TO_PROCESS: u8 = 1;
const DECIDE: u8 = 2;

/// That of a listener on every IPv4 address.
fn port_name() -> String {
    format!("p06{PORT:04x}ffff00000000")
}

fn call(name: &str) -> OwnedFd {
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    let address = format!("nicless/{}/{}\t{name}", rustix::process::geteuid().as_raw(), own_fabric());
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(address.as_bytes()).unwrap()).unwrap();
    socket
}

pub fn run(input: &[u8]) {
    let reactor = Arc::new(Reactor::new().unwrap());
    let transport = Shm::new(own_fabric(), CopyMode::Auto, Arc::clone(&reactor));
    let end = End::new(nicless_shm::describe(), transport, Service::Rc);
    let (channel, number) = (CmChannel::new().unwrap(), end.number());
    let listener = end.host.device().connections().create_cm_id(PortSpace::Tcp, Arc::clone(&channel)).unwrap();
    end.host.device().connections().bind(listener, ([0, 0, 0, 0], PORT).into()).unwrap();
    end.host.device().connections().listen(listener).unwrap();
    let sockets = [call(&port_name()), call(&(number.get() >> 14).to_string())];

    let mut ids = vec![listener];
    for (kind, mut choices) in Bytes(input).steps() {
        match (kind % (DECIDE + 1), ids[ids.len() - 1]) {
            (DECIDE, id) => match choices.u8() % 4 {
                0 => {
                    _ = end
                        .host
                        .device()
                        .connections()
                        .accept(id, ConnectOptions { qp: number, ..ConnectOptions::default() })
                }
                1 => _ = end.host.device().connections().reject(id, vec![1]),
                2 => _ = end.host.device().connections().disconnect(id),
                _ => _ = end.host.device().connections().destroy_cm_id(id),
            },
            (to, _) => _ = net::send(&sockets[usize::from(to)], choices.0, SendFlags::DONTWAIT | SendFlags::NOSIGNAL),
        }
        (0..2).for_each(|_| attend(&mut end.host.device().worker(), &reactor));
        while !channel.is_empty() {
            let event = channel.take().unwrap();
            event.reason.as_deref().inspect(|reason| crate::expect_plain(reason));
            ids.extend(event.listener.map(|_| event.id));
        }
    }
    drop(sockets);
    attend(&mut end.host.device().worker(), &reactor);
}

/// What a device says when it connects, as a socket in the listener's place hears it.
fn greeting_and_request() -> [Vec<u8>; 2] {
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    let address = format!("nicless/{}/{}\t{}", rustix::process::geteuid().as_raw(), own_fabric(), port_name());
    net::bind(&socket, &SocketAddrUnix::new_abstract_name(address.as_bytes()).unwrap()).unwrap();
    net::listen(&socket, 1).unwrap();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(std::time::Duration::from_secs(10)))
        .unwrap();
    let transport = Shm::new(own_fabric(), CopyMode::Auto, Arc::new(Reactor::new().unwrap()));
    let end = End::new(nicless_shm::describe(), transport, Service::Rc);
    let options = ConnectOptions { qp: end.number(), ..ConnectOptions::default() };
    let id = end.host.device().connections().create_cm_id(PortSpace::Tcp, CmChannel::new().unwrap()).unwrap();
    end.host.device().connections().resolve_address(id, None, ([127, 0, 0, 1], PORT).into()).unwrap();
    end.host.device().connections().resolve_route(id).unwrap();
    end.host.device().connections().connect(id, options).unwrap();
    let caller = net::accept(&socket).unwrap();
    [(); 2].map(|()| {
        let mut message = vec![0; 512];
        let length = rustix::io::read(&caller, &mut message).unwrap();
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
