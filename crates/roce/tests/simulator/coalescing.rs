//! Short messages that share a packet, and posts that wait for each other.

use std::time::Duration;

use nicless_core::{
    Caller, Operation, Payload, QpAttributes, Remote, SendFlags, SendRequest, Service, Sge, Status, Tag,
};
use nicless_roce::wire::coalesced::LONGEST_MESSAGE;
use nicless_roce::wire::{Body, Header};
use nicless_sim::{Conditions, Random, attributes, for_seeds, remote};

use crate::pair::{Devices, Pair};

/// A SEND or WRITE by the first host.
struct Message {
    operation: Operation,
    local: Sge,
    target: Sge,
    /// The tag of the receive completion, if it makes one.
    tag: Option<Tag>,
}

impl Message {
    fn draw(pair: &mut Pair, random: &mut Random, length: u32) -> Self {
        let (local, target) = (pair.hosts[0].store(&random.bytes(length)), pair.hosts[1].blank(length));
        let immediate = random.percent(30).then(|| random.u64() as u32);
        let tag = immediate.map(Tag::Immediate);
        if random.percent(50) {
            let tag = tag.unwrap_or(Tag::None);
            Self { operation: Operation::Send { tag }, local, target, tag: Some(tag) }
        } else {
            Self { operation: Operation::Write { to: remote(target), immediate }, local, target, tag }
        }
    }

    fn has_arrived(&self, pair: &Pair) -> bool {
        pair.hosts[1].load(self.target) == pair.hosts[0].load(self.local)
    }
}

/// With one doorbell.
fn post(pair: &mut Pair, list: &[Message]) {
    let posted = pair.hosts[0].device().worker().post_sends(pair.qps[0], |poster| {
        list.iter().try_for_each(|&Message { operation, local, .. }| {
            let (payload, flags) = (Payload::Registered(&[local]), SendFlags::empty());
            poster.push(SendRequest { wr_id: local.address, operation, flags, payload, destination: None })
        })
    });
    posted.unwrap();
}

fn post_receives(pair: &mut Pair, list: &[Message]) {
    for message in list.iter().filter(|message| message.tag.is_some()) {
        pair.post_receive(1, message.target.address, message.target);
    }
}

fn short_messages(pair: &mut Pair, count: u64) -> Vec<Message> {
    let list: Vec<_> = (0..count).map(|seed| Message::draw(pair, &mut Random::new(seed), 8)).collect();
    post_receives(pair, &list);
    list
}

/// A pair that has exchanged one message, and so knows whether it may coalesce.
fn acquainted(seed: u64, devices: Devices) -> Pair {
    let both = [QpAttributes { min_rnr_timer: 1, ..attributes() }; 2];
    let mut pair = Pair::with(seed, Conditions::default(), Service::Rc, both, devices);
    let first = short_messages(&mut pair, 1);
    post(&mut pair, &first);
    assert_eq!(pair.finish(1), Status::Success);
    pair.hosts[0].sent.clear();
    pair.hosts[1].received.clear();
    pair.network().sent.clear();
    pair
}

fn requests(pair: &Pair) -> Vec<Body> {
    pair.network().sent.iter().map(|header| header.body).filter(Body::is_request).collect()
}

#[test]
fn each_message_arrives_once_and_in_order_in_any_conditions() {
    let mut coalesced = 0;
    for_seeds(1000, |seed| {
        let (mut random, mut pair) = (Random::new(seed), acquainted(seed, Devices::default()));
        pair.world.change_conditions(|network| *network = Conditions::draw(&mut random));
        let mut all = Vec::new();
        for _ in 0..1 + random.below(120) {
            let any = random.below(LONGEST_MESSAGE);
            let length = random.pick(&[0, 1, 8, 64, any, any, any, LONGEST_MESSAGE, LONGEST_MESSAGE + 1, 2000]);
            all.push(Message::draw(&mut pair, &mut random, length));
        }
        for list in all.chunks(1 + random.below(40) as usize) {
            post(&mut pair, list);
            // Receives may be late, in the middle of a coalesced packet too.
            for part in list.chunks(7) {
                pair.run_for(Duration::from_micros(random.pick(&[0, 0, 0, 15, 100])));
                post_receives(&mut pair, part);
            }
        }
        assert_eq!(pair.finish(all.len()), Status::Success);
        pair.run_for(Duration::from_millis(10));
        let [us, peer] = pair.both();
        assert!(us.sent.iter().map(|done| done.wr_id).eq(all.iter().map(|message| message.local.address)));
        let announced = all.iter().filter_map(|it| Some((it.target.address, it.tag?, it.target.length)));
        assert!(peer.received.iter().map(|done| (done.wr_id, done.tag(), done.length)).eq(announced));
        assert!(all.iter().all(|message| message.has_arrived(&pair)));
        coalesced += requests(&pair).iter().filter(|&&body| body == Body::Coalesced).count();
    });
    assert!(coalesced > 1000 || std::env::var("SEED").is_ok(), "only {coalesced} coalesced");
}

#[test]
fn a_list_is_one_packet_only_if_both_ends_take_part() {
    for flows in [[Some(1), Some(1)], [None, Some(1)], [Some(1), None]] {
        let mut pair = acquainted(1, Devices { flows, ..Devices::default() });
        let list = short_messages(&mut pair, 10);
        post(&mut pair, &list);
        assert_eq!(pair.finish(10), Status::Success);
        let is_ours = |sent: &Header| sent.body == Body::Coalesced || sent.marks.takes_coalesced;
        let expected = if flows.contains(&None) { (10, false) } else { (1, true) };
        let count = requests(&pair).len();
        assert_eq!((count, pair.network().sent.iter().any(is_ours)), expected);
    }
}

#[test]
fn a_bad_key_in_a_coalesced_packet_fails_that_request_and_none_after_it_is_served() {
    let mut pair = acquainted(1, Devices::default());
    let mut list = short_messages(&mut pair, 5);
    let to = remote(list[2].target);
    list[2].operation = Operation::Write { to: Remote { key: !to.key, ..to }, immediate: None };
    post(&mut pair, &list);
    pair.finish(5);
    assert_eq!(requests(&pair), [Body::Coalesced]);
    let statuses: Vec<_> = pair.hosts[0].sent.iter().map(|done| done.status).collect();
    assert_eq!(statuses, [Status::Success, Status::Success, Status::RemoteAccess, Status::Flushed, Status::Flushed]);
    assert!(list.iter().map(|message| message.has_arrived(&pair)).eq([true, true, false, false, false]));
}

/// Posts 14 WRITEs singly, polls after `pause`, and returns how many packets had left before the poll.
fn burst(pair: &mut Pair, length: u32, pause: Duration) -> usize {
    let (local, to) = (pair.hosts[0].blank(length), remote(pair.hosts[1].blank(length)));
    pair.hosts[0].sent.clear();
    pair.network().sent.clear();
    (0..14).for_each(|_| pair.hosts[0].post(pair.qps[0], 0, Operation::Write { to, immediate: None }, &[local]));
    let at_once = requests(pair).len();
    pair.world.skip(pause);
    pair.hosts[0].poll(Caller::Poller);
    assert_eq!(pair.finish(14), Status::Success);
    at_once
}

#[test]
fn single_posts_behind_eight_packets_leave_together_at_the_next_poll() {
    for (length, after_the_poll) in [(8, 1), (1024, 6), (4096, 48)] {
        let mut pair = acquainted(1, Devices { receive_buffer: Some(8 << 20), ..Devices::default() });
        (0..8).for_each(|_| _ = burst(&mut pair, length, Duration::ZERO));
        assert_eq!(burst(&mut pair, length, Duration::ZERO), 8);
        assert_eq!(requests(&pair).len(), 8 + after_the_poll);
    }
}

#[test]
fn posts_wait_only_for_a_program_that_keeps_polling_promptly() {
    let (mut pair, late) = (acquainted(1, Devices::default()), Duration::from_millis(1));
    assert_eq!([late; 10].map(|pause| burst(&mut pair, 8, pause)), [14; 10]);
    assert_eq!([Duration::ZERO; 8].map(|pause| burst(&mut pair, 8, pause)), [14; 8]);
    assert_eq!([late; 2].map(|pause| burst(&mut pair, 8, pause)), [8, 14]);
}
