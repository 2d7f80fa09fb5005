//! One machine's kernel, as far as shm needs it.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nicless_host::memory::bytes::Sink;
use nicless_host::memory::mapping::Mapping;
use nicless_host::ports::PortRules;
use nicless_host::process::fork::PrivateFd;
use nicless_shm::os::{BOUNCE, Claim, Fill, Os, Socket};
use nicless_shm::wire::layout::Memory;
use rustix::io::Errno;

use super::socket::Sockets;
use crate::{Random, World};

/// What the kernel allows a host. A test may change it at any time.
#[derive(Clone, Copy, Debug)]
pub struct Circumstances {
    pub user: u32,
    /// Hosts with the same one are workers of one process.
    pub process: i32,
    pub descriptor_budget: u64,
    pub is_sandboxed: bool,
    /// Otherwise its links are System V segments.
    pub has_memfds: bool,
    /// The chance in percent that `process_vm_readv` fails, and how.
    pub refused_pulls: (u32, Errno),
    /// How many packets each of its sockets holds, and how many callers each of its listeners.
    pub socket_room: usize,
    pub backlog: usize,
}

pub(super) struct State {
    pub(super) sockets: Sockets,
    hosts: BTreeMap<usize, Circumstances>,
    killed: Vec<i32>,
    /// The memory of each pair of links that is in a memfd, oldest first.
    link_pairs: Vec<Mapping>,
    pulls: u64,
    random: Random,
}

impl State {
    pub(super) fn of(&mut self, host: usize) -> &mut Circumstances {
        self.hosts.entry(host).or_insert(Circumstances {
            user: 1000,
            process: 1 + host as i32,
            descriptor_budget: 512,
            is_sandboxed: false,
            has_memfds: true,
            refused_pulls: (0, Errno::PERM),
            socket_room: 256,
            backlog: 4096,
        })
    }
}

#[derive(Clone)]
pub struct Kernel {
    pub(super) world: World,
    state: Arc<Mutex<State>>,
}

impl Kernel {
    pub fn new(world: &World) -> Self {
        let ((sockets, hosts, killed, link_pairs), random) = (Default::default(), world.fork_random());
        let state = State { sockets, hosts, killed, link_pairs, pulls: 0, random };
        Self { world: world.clone(), state: Arc::new(Mutex::new(state)) }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The view of a host. A test that plays a peer itself takes a number that no device has.
    pub fn os(&self, host: usize) -> Arc<dyn Os> {
        Arc::new(View { kernel: self.clone(), host })
    }

    pub fn change(&self, host: usize, change: impl FnOnce(&mut Circumstances)) {
        change(self.state().of(host));
    }

    /// How many calls of `process_vm_readv` there have been.
    pub fn pulls(&self) -> u64 {
        self.state().pulls
    }

    /// Shows the memory of a link. The two of the oldest pair are 0 and 1.
    pub fn visit_link(&self, link: usize, visit: impl FnOnce(Sink<'_>)) {
        if let Some(pair) = self.state().link_pairs.get(link / 2).map(Mapping::bytes) {
            visit(<[_; 2]>::from(pair.split_at(pair.len() / 2))[link % 2]);
        }
    }

    /// The tokens that the host's reactor would report.
    pub(super) fn ready(&self, host: usize) -> Vec<u64> {
        self.state().sockets.ready(host)
    }

    pub(super) fn kill(&self, host: usize) {
        let state = &mut *self.state();
        let process = state.of(host).process;
        state.killed.push(process);
        state.sockets.close_all(&self.world, host);
    }
}

struct View {
    kernel: Kernel,
    host: usize,
}

impl View {
    fn circumstances(&self) -> Circumstances {
        *self.kernel.state().of(self.host)
    }
}

impl Os for View {
    fn user(&self) -> u32 {
        self.circumstances().user
    }

    fn process(&self) -> i32 {
        self.circumstances().process
    }

    fn processor(&self) -> usize {
        self.host
    }

    fn descriptor_budget(&self) -> u64 {
        self.circumstances().descriptor_budget
    }

    fn is_newly_sandboxed(&self) -> bool {
        self.circumstances().is_sandboxed
    }

    fn wake_by(&self, due: Instant) {
        self.kernel.world.wake_by(self.host, due);
    }

    fn wake_within(&self, span: Duration) {
        self.wake_by(self.kernel.world.now() + span);
    }

    fn listen(&self, name: &[u8]) -> Result<Box<dyn Socket>, Errno> {
        self.kernel.listen(self.host, name)
    }

    fn connect(&self, name: &[u8]) -> Result<Box<dyn Socket>, Errno> {
        self.kernel.connect(self.host, name)
    }

    /// The machine has only its loopback addresses, about which nobody asks.
    fn is_local(&self, _: IpAddr) -> bool {
        false
    }

    /// Here two claims clash only if their addresses are equal.
    fn claim_port(
        &self,
        scope: &str,
        rules: PortRules,
        mut address: SocketAddr,
        _implicit: bool,
    ) -> Result<Box<dyn Claim>, Errno> {
        let take = |address: SocketAddr| {
            let _name = self.listen(format!("{scope}/{}/{address}", rules.space).as_bytes())?;
            Ok(Box::new(Port { address, _name }) as Box<dyn Claim>)
        };
        if address.port() != 0 {
            return take(address);
        }
        let free = (32768..=u16::MAX).find_map(|port| {
            address.set_port(port);
            take(address).ok()
        });
        free.ok_or(Errno::ADDRINUSE)
    }

    /// All hosts lie in this process. The real call checks the addresses, which a hostile peer may have chosen.
    fn read_process(&self, process: i32, parts: [(Sink<'_>, u64); 2]) -> io::Result<()> {
        let (Circumstances { refused_pulls: (chance, errno), is_sandboxed, .. }, mut state) =
            (self.circumstances(), self.kernel.state());
        assert!(!is_sandboxed, "the sandbox kills host {} for process_vm_readv", self.host);
        state.pulls += 1;
        let refusal = state.killed.contains(&process).then_some(Errno::SRCH);
        let refusal = refusal.or_else(|| state.random.percent(chance).then_some(errno));
        self.kernel.world.trace(self.host, format_args!("pulls {} bytes, refused: {refusal:?}", parts[1].0.len()));
        refusal.map_or_else(|| nicless_shm::read_process(std::process::id().cast_signed(), parts), |it| Err(it.into()))
    }

    fn copy(&self, sink: Sink<'_>, fill: &Fill<'_>) -> bool {
        fill(0, sink, (&mut vec![0; BOUNCE][..]).into())
    }

    /// Most runs touch few pages.
    fn prefault(&self, _: &Memory) {}

    fn create_memfd(&self, length: usize) -> io::Result<(Mapping, PrivateFd)> {
        if !self.circumstances().has_memfds {
            return Err(Errno::FBIG.into());
        }
        let (mapping, file) = Mapping::shared("nicless-link", length)?;
        self.kernel.state().link_pairs.push(Mapping::of_peer(file.as_fd())?);
        Ok((mapping, file))
    }
}

struct Port {
    address: SocketAddr,
    _name: Box<dyn Socket>,
}

impl Claim for Port {
    fn port(&self) -> u16 {
        self.address.port()
    }

    fn keep_to_itself(&mut self) -> Result<Vec<SocketAddr>, Errno> {
        Ok(vec![self.address])
    }
}
