//! The wire between two hosts, and the transport that puts an engine on it.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nicless_core::{Address, Caller, Fault, Notice, QpId, Qpn, Refusal, Transport, Verbs};
use nicless_roce::engine::{Engine, Link, World};
use nicless_roce::wire::{Encoded, Envelope, Header, Path, UDP_PORT, icrc};

use crate::random::Random;

const LATENCY: Duration = Duration::from_micros(10);
const PACKETS_PER_RECEIVE: usize = 16;

/// The packets for one host, by time of arrival and order of sending.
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
    random: Random,
    queues: [Queue; 2],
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
            random,
            queues: Default::default(),
            queued: 0,
            wakes: [None; 2],
            backed_up: false,
        }
    }

    /// Jumps to the next moment at which anything happens, if that is before `limit`.
    pub fn jump(&mut self, limit: Instant) {
        let arrivals = self.queues.iter().filter_map(|queue| Some(queue.first_key_value()?.0.0));
        self.now = arrivals.chain(self.wakes.into_iter().flatten()).fold(limit, Instant::min).max(self.now);
    }

    pub fn path_to(&self, side: usize) -> Path {
        Path { source: self.addresses[1 - side], destination: self.addresses[side], traffic_class: 0 }
    }

    /// Seals `packet` under an IP ID that the receiver is not told, unless `spoil` changes it after.
    pub fn carry(&mut self, path: Path, mut packet: Vec<u8>, spoil: impl FnOnce(&mut Vec<u8>)) {
        let envelope = Envelope { path, source_port: 0xc000, destination_port: UDP_PORT, ..Envelope::default() };
        icrc::seal(&Envelope { id: self.random.pick(&[0, 0, 0, 0xbeef]), ..envelope }, &mut packet);
        spoil(&mut packet);
        let side = usize::from(path.destination == self.addresses[1]);
        for _ in 0..1 + u32::from(self.random.percent(self.weather.duplication)) {
            let late =
                if self.random.percent(self.weather.reordering) { self.random.pick(&[1, 3, 20, 500]) } else { 0 };
            if !self.random.percent(self.weather.loss) {
                self.queued += 1;
                self.queues[side].insert((self.now + LATENCY * (1 + late), self.queued), (envelope, packet.clone()));
            }
        }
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
        self.carry(*path, encode(header, &payload), |_| ());
        Ok(())
    }

    fn is_backed_up(&self) -> bool {
        self.backed_up
    }

    fn is_overrun(&self) -> bool {
        false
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
        network.backed_up = network.random.percent(network.weather.back_pressure);
        let result = work(&mut self.engine, &mut World { verbs, link: network, now });
        let soon = (self.engine.has_work() || self.engine.holds_acks()).then_some(now + LATENCY);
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

    fn progress(&mut self, verbs: &mut Verbs, caller: Caller) -> bool {
        let side = self.side;
        self.drive(verbs, |engine, world| {
            for _ in 0..PACKETS_PER_RECEIVE {
                let due = world.link.queues[side].first_entry().filter(|entry| entry.key().0 <= world.now);
                let Some((envelope, packet)) = due.map(|entry| entry.remove()) else { break };
                engine.handle_packet(world, envelope, &packet);
            }
            engine.advance(world, caller)
        })
    }

    fn descriptor_ready(&mut self, _: &mut Verbs, _: u64) {}

    fn watch(&mut self, _: bool) {}
}
