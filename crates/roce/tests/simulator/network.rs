//! The wire between two hosts, and the transport that puts an engine on it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nicless_core::{Address, Caller, Fault, Notice, QpId, Qpn, Refusal, Transport, Verbs};
use nicless_host::memory::bytes::Source;
use nicless_roce::engine::{Engine, FlowSocket, FlowDatagram, Link, MOST_FLOWS, World};
use nicless_roce::wire::{Encoded, Envelope, Header, Path, UDP_PORT, icrc};

use crate::random::Random;

const LATENCY: Duration = Duration::from_micros(10);
const PACKETS_PER_RECEIVE: usize = 16;
/// Flow `n` has the port `FIRST_FLOW_PORT + n`.
pub const FIRST_FLOW_PORT: u16 = 50_000;

/// The packets for one socket, by time of arrival and order of sending.
type Queue = BTreeMap<(Instant, usize), (Envelope, Vec<u8>)>;

/// Chances, in percent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Weather {
    pub loss: u32,
    pub duplication: u32,
    pub reordering: u32,
    /// That a link is backed up for the length of a call.
    pub back_pressure: u32,
}

impl Weather {
    pub fn draw(random: &mut Random) -> Self {
        let mut chance = || if random.percent(25) { 0 } else { random.below(21) };
        Self { loss: chance(), duplication: chance(), reordering: chance(), back_pressure: chance() }
    }
}

pub struct Network {
    pub now: Instant,
    pub weather: Weather,
    pub addresses: [IpAddr; 2],
    /// The headers of all that was sent, lost or not.
    pub sent: Vec<Header>,
    /// The longest packet that gets through to a flow.
    pub flow_mtu: usize,
    /// Responses carry the reserved bit of our requests, as those of older rxe drivers do.
    pub echoes: bool,
    /// Whether the packets for a flow may arrive as one datagram.
    pub merges: bool,
    /// What a flow's socket holds, or `None` if none can be opened.
    pub flow_capacity: Option<usize>,
    /// The hosts have packets left to read.
    pub behind: bool,
    /// The hosts' sockets are nearly full.
    pub overrun: bool,
    /// The IP ID of the next packet to each side's RoCE port, where they run on as a card's do.
    next_ids: [Option<u16>; 2],
    random: Random,
    /// By side and port.
    queues: BTreeMap<(usize, u16), Queue>,
    /// The side whose engine is running, and the flows that each side reads.
    side: usize,
    busy_flows: [u32; 2],
    queued: usize,
    wakes: [Option<Instant>; 2],
    backed_up: bool,
}

impl Network {
    pub fn new(seed: u64, weather: Weather) -> Self {
        let mut random = Random::new(!seed);
        let names = random.pick(&[["192.0.2.1", "192.0.2.2"], ["2001:db8::1", "2001:db8::2"]]);
        Self {
            now: Instant::now(),
            weather,
            addresses: names.map(|name| name.parse().unwrap()),
            sent: Vec::new(),
            flow_mtu: usize::MAX,
            flow_capacity: Some(8 << 20),
            behind: false,
            overrun: false,
            next_ids: [(); 2].map(|()| random.pick(&[None, Some(0xffe0)])),
            echoes: false,
            merges: true,
            side: 0,
            busy_flows: [0; 2],
            random,
            queues: Default::default(),
            queued: 0,
            wakes: [None; 2],
            backed_up: false,
        }
    }

    /// Jumps to the next moment at which anything happens, if that is before `limit`.
    pub fn jump(&mut self, limit: Instant) {
        let is_read = |&(side, port): &(usize, u16)| {
            port == UDP_PORT || self.busy_flows[side] >> (port - FIRST_FLOW_PORT) & 1 == 1
        };
        let read = self.queues.iter().filter(|(socket, _)| is_read(socket));
        let arrivals = read.filter_map(|(_, queue)| Some(queue.first_key_value()?.0.0));
        self.now = arrivals.chain(self.wakes.into_iter().flatten()).fold(limit, Instant::min).max(self.now);
    }

    pub fn path_to(&self, side: usize) -> Path {
        Path { source: self.addresses[1 - side], destination: self.addresses[side], traffic_class: 0 }
    }

    /// Seals `packet` under an IP ID that the receiver is not told, unless `spoil` changes it after.
    pub fn carry(&mut self, path: Path, packet: Vec<u8>, spoil: impl FnOnce(&mut Vec<u8>)) {
        self.carry_to(path, UDP_PORT, packet, spoil);
    }

    pub fn carry_to(&mut self, path: Path, port: u16, mut packet: Vec<u8>, spoil: impl FnOnce(&mut Vec<u8>)) {
        let envelope = Envelope { path, source_port: 0xc000, destination_port: port, ..Envelope::default() };
        let side = usize::from(path.destination == self.addresses[1]);
        let id = self.next_ids[side].as_mut().filter(|_| port == UDP_PORT);
        let id = id.map_or(0, |next| std::mem::replace(next, next.wrapping_add(1)));
        icrc::seal(&Envelope { id, ..envelope }, &mut packet);
        spoil(&mut packet);
        for _ in 0..1 + u32::from(self.random.percent(self.weather.duplication)) {
            let late =
                if self.random.percent(self.weather.reordering) { self.random.pick(&[1, 3, 20, 500]) } else { 0 };
            if !self.random.percent(self.weather.loss) {
                self.queued += 1;
                let arrival = (self.now + LATENCY * (1 + late), self.queued);
                self.queues.entry((side, port)).or_default().insert(arrival, (envelope, packet.clone()));
            }
        }
    }

    /// The next packet at one of the running side's ports, if it has arrived and is `wanted`.
    fn take(&mut self, port: u16, wanted: impl FnOnce(&Envelope, usize) -> bool) -> Option<(Envelope, Vec<u8>)> {
        let next = self.queues.get_mut(&(self.side, port))?.first_entry()?;
        (next.key().0 <= self.now && wanted(&next.get().0, next.get().1.len())).then(|| next.remove())
    }

    pub fn busy_flows(&self, side: usize) -> u32 {
        self.busy_flows[side]
    }
}

pub fn encode(header: &Header, payload: &[u8]) -> Vec<u8> {
    let encoded = Encoded::new(header, payload.len());
    let mut packet = vec![0; encoded.packet_length()];
    encoded.lay_out(&mut packet).copy_from_slice(payload);
    packet
}

impl Link for Network {
    fn send(
        &mut self,
        path: &Path,
        header: &Header,
        length: u32,
        fill: impl FnOnce(&mut [u8]) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let mut payload = vec![0; length as usize];
        fill(&mut payload)?;
        self.sent.push(*header);
        let mut packet = encode(header, &payload);
        packet[4] |= u8::from(self.echoes && !header.body.is_request());
        self.carry(*path, packet, |_| ());
        Ok(())
    }

    fn send_to_flow(&mut self, path: &Path, port: u16, header: &Header, payload: Source<'_>) {
        self.sent.push(*header);
        let packet = encode(header, &payload.to_vec());
        if packet.len() <= self.flow_mtu {
            self.carry_to(*path, port, packet, |_| ());
        }
    }

    fn open_flow(&mut self, flow: u8) -> Option<FlowSocket> {
        self.flow_capacity.map(|capacity| FlowSocket { port: FIRST_FLOW_PORT + u16::from(flow), capacity })
    }

    /// Merges packets by Linux's rules, as far as chance has it.
    fn receive_on_flow(&mut self, flow: u8, buffer: &mut [u8]) -> Option<FlowDatagram> {
        let port = FIRST_FLOW_PORT + u16::from(flow);
        let (envelope, mut datagram) = self.take(port, |_, _| true)?;
        let segment = datagram.len();
        for _ in 1..if self.merges { self.random.pick(&[1, 3, 64, 64]) } else { 1 } {
            let room = if datagram.len().is_multiple_of(segment) { segment.min(65_507 - datagram.len()) } else { 0 };
            let fits = |next: &Envelope, length| next.path == envelope.path && (1..=room).contains(&length);
            datagram.extend(self.take(port, fits).map(|(_, packet)| packet).unwrap_or_default());
        }
        buffer[..datagram.len()].copy_from_slice(&datagram);
        Some(FlowDatagram { envelope, segment, length: datagram.len() })
    }

    fn is_backed_up(&self) -> bool {
        self.backed_up
    }

    fn is_overrun(&self) -> bool {
        self.overrun
    }

    fn is_behind(&self) -> bool {
        self.behind
    }
}

pub struct Simulated {
    pub engine: Engine,
    pub side: usize,
    pub network: Arc<Mutex<Network>>,
}

impl Simulated {
    fn drive<T>(&mut self, verbs: &mut Verbs, work: impl FnOnce(&mut Engine, &mut World<'_, Network>) -> T) -> T {
        let network = &mut *self.network.lock().unwrap();
        let now = network.now;
        network.side = self.side;
        network.backed_up = network.random.percent(network.weather.back_pressure);
        let result = work(&mut self.engine, &mut World { verbs, link: network, now });
        network.busy_flows[self.side] = self.engine.busy_flows();
        let soon = (self.engine.has_work() || self.engine.holds_receipts()).then_some(now + LATENCY);
        network.wakes[self.side] = soon.into_iter().chain(self.engine.next_deadline()).min();
        result
    }
}

impl Transport for Simulated {
    fn add_qp(&mut self, verbs: &Verbs, qp: QpId) -> Result<Qpn, Refusal> {
        let random = &mut self.network.lock().unwrap().random;
        Ok(self.engine.add_qp(qp, verbs.qp(qp).service(), || random.next() as u16))
    }

    fn check_address(&self, _: &Verbs, _: &Address) -> Result<(), Refusal> {
        Ok(())
    }

    fn notice(&mut self, verbs: &mut Verbs, notice: Notice) {
        self.drive(verbs, |engine, world| engine.handle_notice(world, notice));
    }

    fn transmit(&mut self, verbs: &mut Verbs, qp: QpId) {
        self.drive(verbs, |engine, world| engine.handle_doorbell(world, qp));
    }

    fn progress(&mut self, verbs: &mut Verbs, _: Caller) -> bool {
        self.drive(verbs, |engine, world| {
            for _ in 0..PACKETS_PER_RECEIVE {
                let Some((envelope, packet)) = world.link.take(UDP_PORT, |_, _| true) else { break };
                // As a socket's batches end anywhere.
                let is_followed = world.link.random.percent(75);
                engine.handle_packet(world, Envelope { is_followed, ..envelope }, &packet);
            }
            for flow in 0..MOST_FLOWS - engine.busy_flows().leading_zeros() as u8 {
                (0..PACKETS_PER_RECEIVE).take_while(|_| engine.handle_flow(world, flow)).count();
            }
            engine.advance(world)
        })
    }

    fn descriptor_ready(&mut self, _: &mut Verbs, _: u64) {}

    fn watch(&mut self, _: bool) {}
}
