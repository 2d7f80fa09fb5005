//! The connection manager's datagrams, on a network that loses, repeats and reorders them. Most ids have no
//! queue pair, so that their programs take each step themselves.

use std::ops::Range;
use std::time::Duration;

use nicless_core::{
    CM_QKEY, CmEvent, CmEventKind as Kind, CmId, CmIndication, ConnectOptions, Operation, PortSpace, Psn,
};
use nicless_roce::cm::HANDSHAKE_TIMEOUT;
use nicless_roce::wire::mad::{Mad, Message};
use nicless_sim::roce::Roce;
use nicless_sim::{Cluster, Conditions, Random, World, for_seeds, remote};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const PORT: u16 = 1;
const SECOND: Duration = Duration::from_secs(1);

struct Programs {
    cluster: Cluster<Roce>,
    ids: [Vec<CmId>; 2],
}

fn with_data(byte: u8) -> ConnectOptions {
    ConnectOptions { private_data: vec![byte], ..ConnectOptions::default() }
}

impl Programs {
    /// `trouble` is the chance, in percent, of a loss and of a copy.
    fn new(seed: u64, trouble: u32) -> Self {
        let jitter = Duration::from_millis(10) * trouble;
        let conditions = Conditions { loss: trouble, duplication: trouble, jitter, ..Conditions::default() };
        let programs = Self { cluster: Cluster::new(World::new(seed, conditions), 2), ids: Default::default() };
        [PortSpace::Tcp, PortSpace::Udp]
            .into_iter()
            .for_each(|it| _ = programs.cluster.hosts[SERVER].listen_in(it, PORT));
        programs
    }

    fn last(&self, side: usize) -> CmId {
        *self.ids[side].last().unwrap()
    }

    fn request_to(&mut self, space: PortSpace, port: u16) {
        let to = (self.cluster.hosts[SERVER].address, port).into();
        let client = &self.cluster.hosts[CLIENT];
        let id = client.resolve(space, to);
        client.device().connections().connect(id, ConnectOptions::default()).unwrap();
        self.ids[CLIENT].push(id);
    }

    /// Returns once the server's program has it.
    fn request(&mut self, space: PortSpace) {
        self.request_to(space, PORT);
        self.take_request();
    }

    #[track_caller]
    fn take_request(&mut self) {
        let request = self.expect(SERVER, Kind::ConnectRequest);
        self.ids[SERVER].push(request.id);
    }

    fn accept(&self, byte: u8) {
        self.cluster.hosts[SERVER].device().connections().accept(self.last(SERVER), with_data(byte)).unwrap();
    }

    fn reject(&self, byte: u8) {
        self.cluster.hosts[SERVER].device().connections().reject(self.last(SERVER), vec![byte]).unwrap();
    }

    /// The events that wait, but for those that the peer has no part in.
    fn events(&mut self, side: usize) -> &mut Vec<CmEvent> {
        let events = &mut self.cluster.hosts[side].cm_events;
        events.retain(is_news);
        events
    }

    #[track_caller]
    fn next_event(&mut self, side: usize, limit: Duration) -> CmEvent {
        let has_come = self.cluster.run_until(limit, |hosts| hosts[side].cm_events.iter().any(is_news));
        assert!(has_come, "side {side} heard nothing");
        self.events(side).remove(0)
    }

    #[track_caller]
    fn expect(&mut self, side: usize, kind: Kind) -> CmEvent {
        let event = self.next_event(side, HANDSHAKE_TIMEOUT);
        assert_eq!(event.kind, kind, "{event:?}");
        event
    }

    /// Takes a connection through the request (step 0), the reply (1) and the RTU (2).
    fn shake_hands(&mut self, steps: Range<usize>) {
        for step in steps {
            match step {
                0 => self.request(PortSpace::Tcp),
                1 => {
                    self.accept(0);
                    self.expect(CLIENT, Kind::ConnectResponse);
                }
                _ => {
                    self.cluster.hosts[CLIENT].device().connections().establish(self.last(CLIENT)).unwrap();
                    self.expect(SERVER, Kind::Established);
                }
            }
        }
    }

    fn release(&mut self, side: usize) {
        for id in self.ids[side].drain(..) {
            self.cluster.hosts[side].device().connections().destroy_cm_id(id).unwrap();
        }
    }

    /// Kills a side's process, and starts another in `slot`.
    fn restart(&mut self, side: usize, slot: u8) {
        self.cluster.backend.network().machine(side).slot = slot;
        self.cluster.restart(side);
        self.ids[side].clear();
    }

    fn take_mads(&self) -> Vec<Mad> {
        std::mem::take(&mut self.cluster.backend.network().mads)
    }

    /// Sends a request under the same communication id as each other one that is sent this way.
    fn request_under_one_id(&mut self, space: PortSpace) -> u32 {
        self.cluster.world.reseed(1);
        self.request_to(space, PORT);
        self.take_mads().pop().unwrap().sender
    }

    /// No event is left over, such as a second request, and everything is forgotten in time.
    fn expect_clean_end(&mut self) {
        self.cluster.run_for(SECOND);
        (0..2).for_each(|side| self.release(side));
        self.cluster.run_for(HANDSHAKE_TIMEOUT + SECOND);
        for side in 0..2 {
            assert_eq!(self.events(side), &[]);
            assert!(self.cluster.backend.network().machine(side).is_cm_empty);
        }
    }
}

fn is_news(event: &CmEvent) -> bool {
    !matches!(event.kind, Kind::AddressResolved | Kind::RouteResolved | Kind::TimeWaitExit)
}

fn ends_it(event: &CmEvent) -> bool {
    matches!(event.kind, Kind::Disconnected | Kind::Rejected)
}

#[test]
fn each_event_comes_once_whatever_is_lost_or_repeated() {
    for_seeds(2000, |seed| {
        let (mut programs, mut random) = (Programs::new(seed, 15), Random::new(seed));
        for step in 0..3 {
            programs.shake_hands(step..step + 1);
            programs.cluster.run_for(random.pick(&[0, 1, 5]) * SECOND);
        }
        let leavers = random.pick::<&[usize]>(&[&[CLIENT], &[SERVER], &[CLIENT, SERVER]]);
        leavers.iter().for_each(|&side| programs.cluster.hosts[side].disconnect(programs.last(side)));
        (0..2).for_each(|side| _ = programs.expect(side, Kind::Disconnected));
        programs.expect_clean_end();
    });
}

#[test]
fn the_last_message_reaches_the_peer_after_its_id_is_released() {
    for_seeds(600, |seed| {
        let mut programs = Programs::new(seed, 15);
        let cases = [
            (PortSpace::Tcp, Kind::Rejected, 28),
            (PortSpace::Udp, Kind::Unreachable, 2),
            (PortSpace::Udp, Kind::Established, 0),
        ];
        let (space, outcome, status) = Random::new(seed).pick(&cases);
        programs.request(space);
        if outcome == Kind::Established {
            programs.accept(9)
        } else {
            programs.reject(9)
        }
        programs.release(SERVER);
        let event = programs.expect(CLIENT, outcome);
        assert_eq!((event.status, event.params.private_data[0]), (status, 9));
        assert!(outcome != Kind::Established || event.params.qkey == CM_QKEY);
        programs.expect_clean_end();
    });
}

#[test]
fn a_program_may_take_minutes_over_each_step() {
    let mut programs = Programs::new(1, 0);
    for step in 0..3 {
        programs.shake_hands(step..step + 1);
        programs.cluster.run_for(300 * SECOND);
    }
    assert!((0..2).all(|side| programs.events(side).is_empty()));
}

#[test]
fn silence_and_a_missing_listener_end_a_request() {
    let mut programs = Programs::new(1, 0);
    programs.request_to(PortSpace::Tcp, PORT + 1);
    let event = programs.next_event(CLIENT, SECOND);
    assert_eq!((event.kind, event.status), (Kind::Rejected, CmIndication::NO_LISTENER));
    programs.cluster.set_paused(SERVER, true);
    programs.take_mads();
    programs.request_to(PortSpace::Tcp, PORT);
    let event = programs.next_event(CLIENT, HANDSHAKE_TIMEOUT + SECOND);
    assert_eq!((event.kind, event.status), (Kind::Unreachable, -libc::ETIMEDOUT));
    assert_eq!(programs.take_mads().len(), 1 + 15 + 1, "the REQ, the repeats that it announces, and a REJ");
}

#[test]
fn data_stands_in_for_a_lost_rtu() {
    let mut programs = Programs::new(1, 0);
    programs.cluster.backend.network().loses_mad = |message| *message == Message::Ready;
    let client = programs.cluster.hosts[CLIENT].connect((programs.cluster.hosts[SERVER].address, PORT).into());
    programs.take_request();
    programs.cluster.hosts[SERVER].accept(programs.last(SERVER));
    programs.expect(CLIENT, Kind::Established);
    programs.cluster.run_for(SECOND);
    assert_eq!(programs.events(SERVER), &[]);
    let to = remote(programs.cluster.hosts[SERVER].blank(0));
    programs.cluster.hosts[CLIENT].post(client.qp, 0, Operation::Write { to, immediate: None }, &[]);
    programs.expect(SERVER, Kind::Established);
}

#[test]
fn a_peer_that_has_forgotten_everything_is_noticed_at_any_step() {
    for (steps, dead) in (1..=3).flat_map(|steps| [(steps, CLIENT), (steps, SERVER)]) {
        let mut programs = Programs::new(1, 0);
        programs.shake_hands(0..steps);
        programs.cluster.run_for(SECOND);
        programs.restart(dead, 3);
        if (steps, dead) == (1, CLIENT) {
            // An id has no events until it is accepted.
            programs.cluster.run_for(2 * SECOND);
            let server = &programs.cluster.hosts[SERVER];
            assert!(server.device().connections().accept(programs.last(SERVER), with_data(0)).is_err());
        } else {
            assert!(ends_it(&programs.next_event(1 - dead, 2 * SECOND)));
        }
    }
}

#[test]
fn a_thousand_connections_take_one_probe_a_second_outlast_a_stop_and_end_together() {
    for has_successor in [false, true] {
        let mut programs = Programs::new(1, 0);
        (0..1000).for_each(|_| programs.shake_hands(0..3));
        programs.cluster.set_paused(SERVER, true);
        programs.take_mads();
        programs.cluster.run_for(100 * SECOND);
        assert_eq!((programs.take_mads().len(), programs.events(CLIENT).len()), (100, 0));
        if has_successor {
            programs.restart(SERVER, 2);
        } else {
            programs.cluster.backend.network().machine(SERVER).is_closed = true;
        }
        programs.cluster.run_for(2 * SECOND);
        assert_eq!(programs.events(CLIENT).iter().filter(|event| ends_it(event)).count(), 1000);
    }
}

#[test]
fn a_third_host_needs_the_address_and_both_ids() {
    let mut programs = Programs::new(1, 0);
    programs.cluster.add_host();
    programs.shake_hands(0..3);
    let Mad { sender, receiver, .. } = programs.take_mads().pop().unwrap();
    let mut ends = |from, sender, receiver| {
        let mad = Mad { transaction: 0, sender, receiver, message: Message::Disconnect { qp: Default::default() } };
        let path = programs.cluster.backend.network().path(from, SERVER);
        programs.cluster.backend.network().carry(path, mad.to_packet(Psn::new(0)));
        programs.cluster.run_for(Duration::from_millis(1));
        !programs.events(SERVER).is_empty()
    };
    assert!(!ends(2, sender, receiver) && !ends(CLIENT, sender ^ 1, receiver) && !ends(CLIENT, sender, receiver ^ 1));
    assert!(!ends(CLIENT, sender, 0) && ends(CLIENT, sender, receiver));
}

#[test]
fn a_request_under_an_id_that_the_server_remembers_is_a_new_one() {
    for (space, restarts) in [PortSpace::Tcp, PortSpace::Udp].into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut programs = Programs::new(1, 0);
        let ids = [0, 1, 2].map(|round| {
            let id = programs.request_under_one_id(space);
            programs.take_request();
            programs.reject(round);
            assert_eq!(programs.next_event(CLIENT, SECOND).params.private_data[0], round);
            (0..2).for_each(|side| programs.release(side));
            if restarts {
                programs.restart(CLIENT, 1);
            }
            id
        });
        assert_eq!(ids, [ids[0]; 3]);
    }
}

#[test]
fn a_successor_with_the_same_id_does_not_get_the_reply_to_the_dead() {
    let mut programs = Programs::new(1, 0);
    let id = programs.request_under_one_id(PortSpace::Tcp);
    programs.take_request();
    programs.accept(1);
    programs.restart(CLIENT, 1);
    assert_eq!(programs.request_under_one_id(PortSpace::Tcp), id);
    programs.take_request();
    assert!(ends_it(&programs.next_event(SERVER, SECOND)));
    assert_eq!(programs.events(CLIENT), &[]);
    programs.accept(2);
    assert_eq!(programs.expect(CLIENT, Kind::ConnectResponse).params.private_data[0], 2);
}

#[test]
fn a_lost_rejection_is_repeated_however_many_came_before() {
    let mut programs = Programs::new(1, 0);
    for _ in 0..10_000 {
        programs.request(PortSpace::Tcp);
        programs.release(SERVER);
        programs.expect(CLIENT, Kind::Rejected);
        programs.release(CLIENT);
    }
    programs.request(PortSpace::Tcp);
    // The MRA has come, so the client does not repeat its request.
    programs.cluster.run_for(Duration::from_millis(1));
    programs.cluster.backend.network().loses_mad = |message| matches!(message, Message::Reject { .. });
    programs.reject(9);
    programs.release(SERVER);
    programs.cluster.run_for(Duration::from_millis(10));
    programs.cluster.backend.network().loses_mad = |_| false;
    assert_eq!(programs.expect(CLIENT, Kind::Rejected).params.private_data[0], 9);
}
