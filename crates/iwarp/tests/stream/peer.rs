//! One device in the simulator, with the test at the other end of its TCP connection.

use std::net::SocketAddr;
use std::ops::Deref;
use std::time::Duration;

use nicless_core::{CmEventKind, Fault, Operation, QpId, Sge};
use nicless_iwarp::wire::{self, Enhanced, Header, ReadyKinds, Role, Setup};
use nicless_sim::iwarp::{Tcp, TcpConditions, TcpSocket};
use nicless_sim::{Backend, Cluster, Conditions, Host, World, split};

pub const PORT: u16 = 7471;
pub const READ_DEPTH: u8 = 4;
/// Longer than a delayed ACK and the pause after a reply, and shorter than any time-out.
const A_WHILE: Duration = Duration::from_millis(150);

pub fn create_cluster(seed: u64, conditions: TcpConditions, hosts: usize) -> Cluster<Tcp> {
    let world = World::new(seed, Conditions::default());
    Cluster::with_backend(Tcp::with(&world, conditions), world, hosts)
}

/// It stands for the device's host too.
pub struct Dialogue {
    pub cluster: Cluster<Tcp>,
    qp: QpId,
    /// The device's side of the connection.
    side: usize,
    _our_socket: TcpSocket,
}

impl Dialogue {
    /// The device has `role`, and the test's half of the handshake has `ready` and `crc`.
    pub fn new(role: Role, ready: Option<ReadyKinds>, crc: bool) -> Self {
        let mut cluster = create_cluster(0, TcpConditions::CLEAR, 1);
        let tcp = cluster.backend.clone();
        let [theirs, ours] = [0, 1].map(|host| SocketAddr::new(tcp.address(host), PORT));
        let enhanced = Some(Enhanced { ird: READ_DEPTH.into(), ord: READ_DEPTH.into(), ready });
        let setup = Setup { revision: 2, markers: false, crc, rejected: false, enhanced, private_data: Vec::new() };
        let (side, connection, socket) = if role == Role::Initiator {
            tcp.listen(1, ours);
            let connection = cluster.hosts[0].connect(ours);
            cluster.run_for(A_WHILE);
            tcp.intercept(1);
            tcp.inject(0, &setup.encode(Role::Responder));
            cluster.await_event(0, |event| event.kind == CmEventKind::Established);
            (0, connection, tcp.accept(ours).unwrap().socket)
        } else {
            cluster.hosts[0].listen(PORT);
            let socket = tcp.connect(1, ours, theirs);
            tcp.inject(1, &setup.encode(Role::Initiator));
            let request = cluster.await_event(0, |event| event.kind == CmEventKind::ConnectRequest);
            let connection = cluster.hosts[0].accept(request.id);
            tcp.intercept(0);
            (1, connection, socket)
        };
        Self { cluster, qp: connection.qp, side, _our_socket: socket }
    }

    /// With no ready-to-receive and no CRC.
    pub fn plain(role: Role) -> Self {
        Self::new(role, None, false)
    }

    pub fn tcp(&self) -> &Tcp {
        &self.cluster.backend
    }

    pub fn post(&self, operation: Operation, local: Sge) {
        let list = if operation.fetches() { vec![local] } else { split(local).to_vec() };
        self.deref().post(self.qp, 0, operation, &list);
    }

    pub fn post_receive(&self, length: u32) -> Sge {
        let room = self.blank(length);
        self.deref().post_receive(self.qp, 0, &split(room));
        room
    }

    pub fn deregister(&self) {
        self.device().control().deregister(self.region).unwrap();
    }

    pub fn wait(&mut self) {
        self.cluster.run_for(A_WHILE);
    }

    /// Runs until the device has sent more than `bytes` that the test has not read.
    pub fn await_bytes(&mut self, bytes: usize) {
        let tcp = self.tcp().clone();
        assert!(self.cluster.run_until(A_WHILE, |_| tcp.flow(1 - self.side, |flow| flow.unread.len() > bytes)));
    }

    /// Gives the device these bytes, and returns the frames that it sends.
    pub fn tell(&mut self, bytes: &[u8]) -> Vec<(Header, Vec<u8>)> {
        self.tcp().inject(self.side, bytes);
        self.wait();
        frames(&self.tcp().intercept(1 - self.side))
    }

    pub fn cause(&self) -> Option<Fault> {
        self.deref().cause(self.qp)
    }
}

impl Deref for Dialogue {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.cluster.hosts[0]
    }
}

/// The header and payload of each FPDU in `bytes`, which must hold nothing else.
pub fn frames(mut bytes: &[u8]) -> Vec<(Header, Vec<u8>)> {
    std::iter::from_fn(|| {
        let frame = bytes.split_off(..wire::frame_length(*bytes.first_chunk()?)).unwrap();
        let header = Header::parse(frame).unwrap().unwrap();
        Some((header, frame[header.size()..frame.len() - header.trailer()].to_vec()))
    })
    .collect()
}
