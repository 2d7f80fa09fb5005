use std::collections::VecDeque;

use nicless_host::memory::mapping::Mapping;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{Consumer, Corrupt, Producer, Ring};

const CAPACITY: usize = 1024;

fn memory() -> Mapping {
    Mapping::private(Ring::footprint(CAPACITY)).unwrap()
}

fn send(producer: &mut Producer, ring: Ring<'_>, bytes: &[u8]) -> bool {
    let room = producer.reserve(ring, bytes.len());
    room.map(|room| room.copy_from(bytes.into())).inspect(|_| producer.push(bytes.len())).is_some()
}

fn receive(consumer: &mut Consumer, ring: Ring<'_>) -> Result<Option<Vec<u8>>, Corrupt> {
    if !consumer.open(ring)? {
        return Ok(None);
    }
    let record = consumer.peek(ring)?;
    let bytes = record.to_vec();
    consumer.pop(ring, record);
    Ok(Some(bytes))
}

#[derive(Clone, Debug)]
enum Step {
    Send(Vec<u8>),
    ReceiveUpTo(usize),
    Abandon(usize),
    Publish,
    Receive,
    Drain,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => prop::collection::vec(any::<u8>(), 0..40).prop_map(Step::Send),
        2 => prop::collection::vec(any::<u8>(), 0..=CAPACITY / 4).prop_map(Step::Send),
        1 => (0..=CAPACITY / 4).prop_map(Step::Abandon),
        2 => (0..8usize).prop_map(Step::ReceiveUpTo),
        3 => Just(Step::Publish),
        3 => Just(Step::Receive),
        1 => Just(Step::Drain),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn records_arrive_once_whole_and_in_order(steps in prop::collection::vec(step(), 0..300)) {
        let memory = memory();
        let ring = Ring::new(memory.bytes()).unwrap();
        let (mut producer, mut consumer, mut model) = (Producer::default(), Consumer::default(), VecDeque::new());
        for step in steps.into_iter().chain([Step::Drain]) {
            match step {
                Step::Send(bytes) => {
                    let promised = producer.has_room(ring, bytes.len());
                    if send(&mut producer, ring, &bytes) {
                        model.push_back(bytes);
                    } else {
                        prop_assert!(!promised && !model.is_empty());
                    }
                }
                Step::ReceiveUpTo(most) => {
                    let is_open = consumer.open(ring).unwrap();
                    let taken: Vec<_> = consumer.with_records(ring, |records| {
                        (0..most).map_while(|_| records.take_if(|record| Some(record.to_vec()))).collect()
                    });
                    prop_assert_eq!(taken.is_empty(), !is_open || most == 0);
                    prop_assert!(model.drain(..taken.len()).eq(taken));
                }
                Step::Abandon(length) => _ = producer.reserve(ring, length).map(|room| room.copy_from([0xee; CAPACITY][..].into())),
                Step::Publish => _ = producer.publish(ring),
                Step::Receive => {
                    if let Some(record) = receive(&mut consumer, ring).unwrap() {
                        prop_assert_eq!(Some(record), model.pop_front());
                    }
                }
                Step::Drain => {
                    producer.publish(ring);
                    let records: Vec<_> = std::iter::from_fn(|| receive(&mut consumer, ring).unwrap()).collect();
                    prop_assert_eq!(records, Vec::from(std::mem::take(&mut model)));
                }
            }
        }
    }

    #[test]
    fn garbage_yields_errors_or_records_within_the_ring(words in prop::collection::vec(prop_oneof![0..300u32, any::<u32>(), Just(u32::MAX)], 288)) {
        let memory = memory();
        let ring = Ring::new(memory.bytes()).unwrap();
        memory.bytes().copy_from(words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>()[..].into());
        let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
        for _ in 0..100 {
            if let Ok(Some(record)) = receive(&mut consumer, ring) {
                prop_assert!(record.len() < CAPACITY);
            }
            let length = consumer.with_records(ring, |records| records.take_if(|record| Some(record.len())));
            prop_assert!(length < Some(CAPACITY));
        }
        let sent = (0..100).filter(|_| send(&mut producer, ring, &[1; 100])).count();
        prop_assert!(sent > 0);
    }
}

#[test]
fn nothing_shows_before_it_is_published() {
    let memory = memory();
    let ring = Ring::new(memory.bytes()).unwrap();
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    assert!(send(&mut producer, ring, b"one"));
    assert_eq!(receive(&mut consumer, ring), Ok(None));
    producer.publish(ring);
    assert_eq!(receive(&mut consumer, ring), Ok(Some(b"one".to_vec())));
}

#[test]
fn only_the_block_that_announces_more_says_so() {
    let memory = memory();
    let ring = Ring::new(memory.bytes()).unwrap();
    let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
    for announces in [false, true, false].repeat(100) {
        assert!(send(&mut producer, ring, b"one"));
        if announces {
            producer.announce_more(ring);
        }
        producer.publish(ring);
        assert_eq!((receive(&mut consumer, ring), consumer.expects_more()), (Ok(Some(b"one".to_vec())), announces));
    }
}

#[test]
fn a_stream_between_threads_keeps_its_order() {
    const RECORDS: u32 = 20_000;
    let memory = memory();
    let record = |number: u32| number.to_ne_bytes().repeat(number as usize % 30 + 1);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (ring, mut producer) = (Ring::new(memory.bytes()).unwrap(), Producer::default());
            for number in 0..RECORDS {
                while !send(&mut producer, ring, &record(number)) {
                    std::thread::sleep(std::time::Duration::from_micros(1));
                }
                producer.publish(ring);
            }
        });
        let (ring, mut consumer) = (Ring::new(memory.bytes()).unwrap(), Consumer::default());
        let arrivals = std::iter::repeat_with(|| receive(&mut consumer, ring).unwrap()).flatten();
        assert!(arrivals.take(RECORDS as usize).eq((0..RECORDS).map(record)));
    });
}
