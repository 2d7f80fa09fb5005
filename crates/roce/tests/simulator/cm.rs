//! Two connection managers, on a link that loses, repeats and reorders.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use nicless_core::{CmIndication, CmMessage, CmParams, PortSpace};
use nicless_roce::cm::{IcmpError, Manager, Output, HANDSHAKE_TIMEOUT};
use nicless_roce::wire::Path;
use nicless_roce::wire::mad::{Mad, Message, Request, ServiceId, Terms, reason};

use crate::random::Random;

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Program {
    ids: Vec<u32>,
    cm_indications: Vec<CmIndication>,
    is_stopped: bool,
    has_data: bool,
}

struct Pair {
    now: Instant,
    random: Random,
    /// The chance, in percent, of a loss and of a copy.
    trouble: u32,
    loses: fn(&Message) -> bool,
    listens: bool,
    managers: [Manager<()>; 2],
    programs: [Program; 2],
    in_flight: Vec<(Instant, usize, Mad)>,
    sent: usize,
}

fn address(side: usize) -> IpAddr {
    [10, 0, 0, 1 + side as u8].into()
}

fn path_from(side: usize) -> Path {
    Path { source: address(side), destination: address(1 - side), traffic_class: 0 }
}

impl Pair {
    fn new(seed: u64, trouble: u32) -> Self {
        let (managers, (programs, in_flight)) = ([1, 2].map(|prefix| Manager::new(prefix, 7, 0)), Default::default());
        let (now, random) = (Instant::now(), Random::new(seed));
        Self { now, random, trouble, loses: |_| false, listens: true, managers, programs, in_flight, sent: 0 }
    }

    fn new_id(&mut self, side: usize) -> u32 {
        let id = self.managers[side].free_id(|| self.random.next() as u32);
        self.programs[side].ids.push(id);
        id
    }

    fn request(&mut self, space: PortSpace) {
        let (gids, timeouts) = Default::default();
        let terms = Terms {
            guid: 7,
            is_reliable: true,
            timeouts,
            retries: 15,
            gids,
            flow_label: 0,
            traffic_class: 0,
            hop_limit: 1,
        };
        let terms = (space == PortSpace::Tcp).then_some(terms);
        let request =
            Request { service: ServiceId::new(space, 1), addresses: None, params: CmParams::default(), terms };
        let id = self.new_id(CLIENT);
        self.managers[CLIENT].request(self.now, id, (), path_from(CLIENT), request);
    }

    fn send_cm(&mut self, side: usize, message: CmMessage) {
        self.managers[side].send_cm(self.now, *self.programs[side].ids.last().unwrap(), message);
    }

    fn deliver(&mut self, side: usize, mad: &Mad) {
        if self.programs[side].is_stopped || self.managers[side].handle(self.now, address(1 - side), mad) {
            return;
        }
        if self.listens && matches!(mad.message, Message::Request(_)) {
            let id = self.new_id(side);
            self.managers[side].admit(self.now, id, (), path_from(side), mad);
        } else {
            self.managers[side].refuse(path_from(side), mad, reason::NO_LISTENER);
        }
    }

    fn advance(&mut self, side: usize) {
        let has_data = self.programs[side].has_data;
        for output in self.managers[side].advance(self.now, |()| has_data) {
            match output {
                Output::Send(_, mad) if !(self.loses)(&mad.message) => {
                    self.sent += 1;
                    let copies = [!self.random.percent(self.trouble), self.random.percent(self.trouble)];
                    for _ in copies.into_iter().filter(|&goes| goes) {
                        let delay = Duration::from_millis((1 + self.random.below(1 + 10 * self.trouble)).into());
                        self.in_flight.push((self.now + delay, 1 - side, Mad::decode(&mad.encode()).unwrap()));
                    }
                }
                Output::Indication((), indication) => self.programs[side].cm_indications.push(indication),
                _ => {}
            }
        }
    }

    /// Runs until `done` or for `limit`, and returns which.
    fn run(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.now + limit;
        loop {
            let running: Vec<_> = (0..2).filter(|&side| !self.programs[side].is_stopped).collect();
            running.iter().for_each(|&side| self.advance(side));
            if done(self) || self.now >= end {
                return done(self);
            }
            let timers = running.iter().filter_map(|&side| self.managers[side].deadline());
            let now = timers.chain(self.in_flight.iter().map(|flight| flight.0)).fold(end, Instant::min);
            self.now = now;
            let arrived: Vec<_> = self.in_flight.extract_if(.., |flight| flight.0 <= now).collect();
            arrived.into_iter().for_each(|(_, side, mad)| self.deliver(side, &mad));
        }
    }

    fn wait(&mut self, time: Duration) {
        self.run(time, |_| false);
    }

    #[track_caller]
    fn next_indication(&mut self, side: usize, limit: Duration) -> CmIndication {
        assert!(self.run(limit, |pair| !pair.programs[side].cm_indications.is_empty()), "side {side} heard nothing");
        self.programs[side].cm_indications.remove(0)
    }

    /// Takes a connection through the request (step 0), the reply (1) and the RTU (2).
    fn shake_hands(&mut self, steps: std::ops::Range<usize>) {
        for step in steps {
            match step {
                0 => {
                    let before = self.programs[SERVER].ids.len();
                    self.request(PortSpace::Tcp);
                    assert!(self.run(HANDSHAKE_TIMEOUT, |pair| pair.programs[SERVER].ids.len() > before));
                }
                1 => {
                    self.send_cm(SERVER, CmMessage::Reply(CmParams::default()));
                    assert!(matches!(self.next_indication(CLIENT, HANDSHAKE_TIMEOUT), CmIndication::Reply(_)));
                }
                _ => {
                    self.send_cm(CLIENT, CmMessage::Ready);
                    assert_eq!(self.next_indication(SERVER, HANDSHAKE_TIMEOUT), CmIndication::Ready);
                }
            }
        }
    }

    fn release(&mut self, side: usize) {
        self.programs[side].ids.iter().for_each(|&id| self.managers[side].release(self.now, id));
    }

    /// No news is left over, the server saw one request, and everything is forgotten in time.
    fn expect_clean_end(&mut self) {
        self.wait(SECOND);
        assert_eq!((&self.programs[CLIENT].cm_indications, &self.programs[SERVER].cm_indications), (&vec![], &vec![]));
        (0..2).for_each(|side| self.release(side));
        self.wait(HANDSHAKE_TIMEOUT + SECOND);
        assert_eq!(self.programs[SERVER].ids.len(), 1);
        assert!(self.managers.iter().all(|manager| manager.is_empty() && manager.deadline().is_none()));
    }
}

fn ends_it(indication: &CmIndication) -> bool {
    matches!(indication, CmIndication::Disconnected | CmIndication::Rejected { .. })
}

#[test]
fn each_event_comes_once_whatever_is_lost_or_repeated() {
    for seed in 0..2000 {
        println!("seed {seed}");
        let mut pair = Pair::new(seed, 15);
        for step in 0..3 {
            pair.shake_hands(step..step + 1);
            let hesitation = pair.random.pick(&[0, 1, 5]);
            pair.wait(hesitation * SECOND);
        }
        let leavers = pair.random.pick::<&[usize]>(&[&[CLIENT], &[SERVER], &[CLIENT, SERVER]]);
        leavers.iter().for_each(|&side| pair.send_cm(side, CmMessage::Disconnect));
        (0..2).for_each(|side| assert!(ends_it(&pair.next_indication(side, HANDSHAKE_TIMEOUT))));
        pair.expect_clean_end();
    }
}

#[test]
fn last_words_reach_the_peer_after_their_id_is_released() {
    for seed in 0..600 {
        println!("seed {seed}");
        let mut pair = Pair::new(seed, 15);
        let (space, accepts) =
            pair.random.pick(&[(PortSpace::Tcp, false), (PortSpace::Udp, false), (PortSpace::Udp, true)]);
        pair.request(space);
        assert!(pair.run(HANDSHAKE_TIMEOUT, |pair| !pair.programs[SERVER].ids.is_empty()));
        let params = CmParams { private_data: vec![9], qkey: 5, ..CmParams::default() };
        pair.send_cm(SERVER, if accepts { CmMessage::Reply(params) } else { CmMessage::Reject(params.private_data) });
        pair.release(SERVER);
        match pair.next_indication(CLIENT, HANDSHAKE_TIMEOUT) {
            CmIndication::Reply(params) => assert!(accepts && (params.private_data[0], params.qkey) == (9, 5)),
            CmIndication::Rejected { status: CmIndication::BY_PROGRAM, private_data, .. } => {
                assert!(!accepts && private_data[0] == 9)
            }
            other => panic!("{other:?}"),
        }
        pair.expect_clean_end();
    }
}

#[test]
fn a_program_may_take_minutes_over_each_step() {
    let mut pair = Pair::new(1, 0);
    for step in 0..3 {
        pair.shake_hands(step..step + 1);
        pair.wait(300 * SECOND);
    }
    assert!(pair.programs.iter().all(|program| program.cm_indications.is_empty()));
}

#[test]
fn silence_and_a_missing_listener_end_a_request() {
    let mut pair = Pair::new(1, 0);
    pair.listens = false;
    pair.request(PortSpace::Tcp);
    assert!(matches!(
        pair.next_indication(CLIENT, SECOND),
        CmIndication::NoListener { status: CmIndication::NO_LISTENER, .. }
    ));
    (pair.programs[SERVER].is_stopped, pair.sent) = (true, 0);
    pair.request(PortSpace::Tcp);
    let indication = pair.next_indication(CLIENT, HANDSHAKE_TIMEOUT + SECOND);
    assert!(matches!(indication, CmIndication::Unreachable { status, .. } if status == -libc::ETIMEDOUT));
    assert_eq!(pair.sent, 1 + 15 + 1, "the REQ, the repeats that it announces, and a REJ");
}

#[test]
fn data_stands_in_for_a_lost_rtu() {
    let mut pair = Pair::new(1, 0);
    pair.loses = |message| *message == Message::Ready;
    pair.programs[SERVER].has_data = true;
    pair.shake_hands(0..3);
}

#[test]
fn a_peer_that_has_forgotten_everything_is_noticed_at_any_step() {
    for (steps, dead) in (1..=3).flat_map(|steps| [(steps, CLIENT), (steps, SERVER)]) {
        let mut pair = Pair::new(1, 0);
        pair.shake_hands(0..steps);
        pair.wait(SECOND);
        pair.managers[dead] = Manager::new(3, 7, 0);
        assert!(ends_it(&pair.next_indication(1 - dead, 2 * SECOND)));
    }
}

#[test]
fn a_thousand_connections_take_one_probe_a_second_outlast_a_stop_and_end_together() {
    for has_successor in [false, true] {
        let mut pair = Pair::new(1, 0);
        (0..1000).for_each(|_| pair.shake_hands(0..3));
        (pair.programs[SERVER].is_stopped, pair.sent) = (true, 0);
        pair.wait(100 * SECOND);
        assert_eq!((pair.sent, pair.programs[CLIENT].cm_indications.len()), (100, 0));
        if has_successor {
            (pair.managers[SERVER], pair.programs[SERVER].is_stopped) = (Manager::new(2, 7, 0), false);
        } else {
            let probes = pair.managers[CLIENT].advance(pair.now + SECOND, |()| false);
            let [Output::Send(_, probe)] = &probes[..] else { panic!("{probes:?}") };
            pair.managers[CLIENT].handle_icmp_error(pair.now, probe.sender, IcmpError::NoProcess);
        }
        assert!(pair.run(2 * SECOND, |pair| pair.programs[CLIENT].cm_indications.len() == 1000));
    }
}

#[test]
fn a_stranger_needs_the_address_and_both_ids() {
    let mut pair = Pair::new(1, 0);
    pair.shake_hands(0..3);
    let [sender, receiver] = [CLIENT, SERVER].map(|side| pair.programs[side].ids[0]);
    let mut end = |source, sender, receiver| {
        let mad = Mad { transaction: 0, sender, receiver, message: Message::Disconnect { qp: Default::default() } };
        pair.managers[SERVER].handle(pair.now, address(source), &mad)
    };
    assert!(!end(5, sender, receiver) && !end(CLIENT, sender ^ 1, receiver) && !end(CLIENT, sender, receiver ^ 1));
    assert!(!end(CLIENT, sender, 0) && end(CLIENT, sender, receiver));
}

/// Makes the client draw the id that it drew first.
fn rewind_ids(pair: &mut Pair) {
    pair.random = Random::new(1);
}

#[test]
fn a_request_under_an_id_that_the_server_remembers_is_a_new_one() {
    for (space, restarts) in [PortSpace::Tcp, PortSpace::Udp].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut pair = Pair::new(1, 0);
        for round in 0..3 {
            rewind_ids(&mut pair);
            pair.request(space);
            assert_eq!(pair.programs[CLIENT].ids[0], pair.programs[CLIENT].ids[round]);
            pair.random = Random::new(2 + round as u64);
            assert!(
                pair.run(SECOND, |pair| pair.programs[SERVER].ids.len() > round),
                "{:?}",
                pair.programs[0].cm_indications
            );
            pair.send_cm(SERVER, CmMessage::Reject(vec![round as u8]));
            let indication = pair.next_indication(CLIENT, SECOND);
            assert!(
                matches!(&indication, CmIndication::Rejected { private_data, .. } if private_data[0] == round as u8)
            );
            (0..2).for_each(|side| pair.release(side));
            if restarts {
                pair.managers[CLIENT] = Manager::new(1, 7, 1000 << round);
            }
        }
    }
}

#[test]
fn a_successor_with_the_same_id_does_not_get_the_reply_to_the_dead() {
    let mut pair = Pair::new(1, 0);
    pair.shake_hands(0..1);
    pair.send_cm(SERVER, CmMessage::Reply(CmParams { private_data: vec![1], ..CmParams::default() }));
    pair.managers[CLIENT] = Manager::new(1, 7, 1000);
    rewind_ids(&mut pair);
    pair.request(PortSpace::Tcp);
    pair.random = Random::new(2);
    assert!(ends_it(&pair.next_indication(SERVER, SECOND)));
    assert_eq!((pair.programs[SERVER].ids.len(), &pair.programs[CLIENT].cm_indications), (2, &vec![]));
    pair.send_cm(SERVER, CmMessage::Reply(CmParams { private_data: vec![2], ..CmParams::default() }));
    assert!(matches!(pair.next_indication(CLIENT, SECOND), CmIndication::Reply(params) if params.private_data[0] == 2));
}

#[test]
fn a_lost_rejection_is_repeated_however_many_came_before() {
    let mut pair = Pair::new(1, 0);
    for _ in 0..100 {
        (0..100).for_each(|_| pair.request(PortSpace::Tcp));
        pair.wait(Duration::from_millis(2));
        pair.release(SERVER);
        pair.programs[SERVER].ids.clear();
    }
    pair.wait(SECOND);
    pair.programs[CLIENT].cm_indications.clear();
    pair.shake_hands(0..1);
    pair.loses = |message| matches!(message, Message::Reject { .. });
    pair.send_cm(SERVER, CmMessage::Reject(vec![9]));
    pair.release(SERVER);
    pair.wait(Duration::from_millis(10));
    pair.loses = |_| false;
    let indication = pair.next_indication(CLIENT, HANDSHAKE_TIMEOUT);
    assert!(
        matches!(&indication, CmIndication::Rejected { private_data, .. } if private_data[0] == 9),
        "{indication:?}"
    );
}
