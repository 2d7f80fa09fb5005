//! RoCE's connection manager: its datagrams, heard by a manager whose program does anything.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use nicless_core::{CmIndication, CmMessage, CmParams};
use nicless_roce::cm::{IcmpError, Manager, Output};
use nicless_roce::wire::mad::{self, Mad, Message, reason};
use nicless_roce::wire::{Path, decode};

use crate::captures;
use crate::script::{Bytes, step};

const HEAR: u8 = 0;
const REQUEST: u8 = 1;
const SAY: u8 = 2;
const WAIT: u8 = 3;
const RELEASE: u8 = 4;
const MISS: u8 = 5;

struct Process {
    manager: Manager<()>,
    now: Instant,
    path: Path,
    ids: Vec<u32>,
    last_sent: Option<Mad>,
}

pub fn run(input: &[u8]) {
    let [source, destination] = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
    let path = Path { source, destination, traffic_class: 0 };
    let mut process =
        Process { manager: Manager::new(1, 7, 0), now: Instant::now(), path, ids: vec![], last_sent: None };
    Bytes(input).steps().for_each(|(kind, choices)| process.act(kind % (MISS + 1), choices));

    // Once the program has let go, nothing that a peer said is remembered for ever.
    process.manager.close_all(process.now);
    process.ids.iter().for_each(|&id| process.manager.release(process.now, id));
    for _ in 0..10_000 {
        process.advance();
        let Some(deadline) = process.manager.deadline() else { break };
        process.now = process.now.max(deadline);
    }
    assert!(process.manager.is_empty(), "a connection is never forgotten");
}

impl Process {
    fn act(&mut self, kind: u8, mut choices: Bytes<'_>) {
        let (which, now) = (choices.u8(), self.now);
        let id = self.ids.iter().rev().nth(usize::from(which & 3)).copied().unwrap_or(0);
        match (kind, Mad::decode(choices.0)) {
            (HEAR, Some(mut mad)) => {
                assert_eq!(Mad::decode(&mad.encode()).as_ref(), Some(&mad));
                if let Some(sent) = self.last_sent.as_ref().filter(|_| which & 4 != 0) {
                    (mad.receiver, mad.transaction) = (id, sent.transaction);
                }
                self.hear(&mad, which & 8 == 0);
            }
            (REQUEST, Some(Mad { message: Message::Request(request), .. })) => {
                let id = self.new_id();
                self.manager.request(now, id, (), self.path, *request);
            }
            (SAY, _) => {
                let messages = [
                    CmMessage::Reply(CmParams::default()),
                    CmMessage::Ready,
                    CmMessage::Reject(vec![1]),
                    CmMessage::Disconnect,
                ];
                self.manager.send_cm(now, id, messages[usize::from(choices.u8()) % messages.len()].clone());
            }
            (WAIT, _) => self.now += Duration::from_millis(choices.u16().into()),
            (RELEASE, _) => self.manager.release(now, id),
            (MISS, _) => {
                let error = choices.pick(&[IcmpError::NoProcess, IcmpError::NoRoute(rustix::io::Errno::HOSTUNREACH)]);
                self.manager.handle_icmp_error(now, id, error);
            }
            _ => {}
        }
        self.advance();
    }

    fn new_id(&mut self) -> u32 {
        self.ids.push(1 << 24 | self.ids.len() as u32);
        self.ids[self.ids.len() - 1]
    }

    fn hear(&mut self, mad: &Mad, listens: bool) {
        if self.manager.handle(self.now, self.path.destination, mad) {
            return;
        }
        if listens && matches!(mad.message, Message::Request(_)) {
            let id = self.new_id();
            self.manager.admit(self.now, id, (), self.path, mad);
        } else {
            self.manager.refuse(self.path, mad, reason::NO_LISTENER);
        }
    }

    fn advance(&mut self) {
        for output in self.manager.advance(self.now, |()| false, |(), _, _| false) {
            match output {
                Output::Send(_, mad) => self.last_sent = Some(Mad::decode(&mad.encode()).expect("we sent nonsense")),
                Output::Indication(
                    (),
                    CmIndication::Unreachable { reason, .. } | CmIndication::Rejected { reason: Some(reason), .. },
                ) => {
                    crate::expect_plain(&reason);
                }
                _ => {}
            }
        }
    }
}

/// Each captured conversation, from either end.
pub fn seeds() -> Vec<Vec<u8>> {
    let script = |capture: &[(bool, Vec<u8>)], calls: bool| {
        let steps = capture.iter().filter_map(|(is_first, packet)| {
            let datagram = decode(packet).ok().filter(|(header, _)| header.destination == mad::QP)?.1;
            Some(match (Mad::decode(datagram)?.message, *is_first == calls) {
                (Message::Request(_), is_ours) => step(if is_ours { REQUEST } else { HEAR }, &[&[0], datagram]),
                (_, false) => step(HEAR, &[&[4], datagram]),
                (Message::Reply { .. }, true) => step(SAY, &[&[0, 0]]),
                (Message::Ready, true) => step(SAY, &[&[0, 1]]),
                (Message::Disconnect { .. }, true) => step(SAY, &[&[0, 3]]),
                (_, true) => step(SAY, &[&[0, 2]]),
            })
        });
        steps.flat_map(|step_taken| [step_taken, step(WAIT, &[&[0, 10, 0]])].concat()).collect::<Vec<u8>>()
    };
    let scripts =
        captures::of("roce").into_iter().flat_map(|capture| [true, false].map(|calls| script(&capture, calls)));
    scripts.filter(|script| !script.is_empty()).collect()
}
