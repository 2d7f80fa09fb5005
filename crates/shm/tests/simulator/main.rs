//! Whole shm devices in the seeded simulator.

mod hostile;
mod seeds;
mod workers;

use std::time::Duration;

use nicless_core::{Destination, Operation, Payload, QpId, Qpn, SendFlags, SendRequest, Service, Sge, Status, Tag};
use nicless_sim::{Conditions, Host, QKEY, World, attributes};

type Cluster = nicless_sim::Cluster<nicless_sim::shm::Shm>;

const SEND: Operation = Operation::Send { tag: Tag::None };

fn calm(hosts: usize) -> Cluster {
    Cluster::new(World::new(0, Conditions::default()), hosts)
}

/// An RC queue pair on each of two hosts, which may be the same.
fn join(cluster: &Cluster, hosts: [usize; 2]) -> [(usize, QpId); 2] {
    let ends = hosts.map(|host| (host, cluster.hosts[host].create_qp(Service::Rc)));
    cluster.join(ends, [attributes(); 2]);
    ends
}

/// Runs until host 0 has `count` send completions, and takes their statuses.
#[track_caller]
fn statuses(cluster: &mut Cluster, count: usize) -> Vec<Status> {
    let has_all = cluster.run_until(Duration::from_secs(20), |hosts| hosts[0].sent.len() >= count);
    assert!(has_all, "only {:?}", cluster.hosts[0].sent);
    cluster.hosts[0].sent.drain(..).map(|done| done.status).collect()
}

fn datagram_qp(host: &Host) -> QpId {
    let qp = host.create_qp(Service::Ud);
    host.make_ready(qp, attributes());
    qp
}

fn send_datagrams(host: &Host, to: Qpn, payload: &[Sge], count: usize) {
    let (qp, address) = (datagram_qp(host), host.path());
    let (payload, destination) = (Payload::Registered(payload), Some(Destination { address, qp: to, qkey: QKEY }));
    let request = SendRequest { wr_id: 0, operation: SEND, flags: SendFlags::empty(), payload, destination };
    (0..count).for_each(|_| host.try_post(qp, &request).unwrap());
}
