//! The block queue: exact while it is left alone, and within its memory whatever is written there.

use std::collections::VecDeque;

use nicless_blockq::{Consumer, Producer, Ring};
use nicless_host::memory::mapping::Mapping;

use crate::script::{Bytes, step};

const WRITE: u8 = 0;
const PUBLISH: u8 = 1;
const READ: u8 = 2;
const SPOIL: u8 = 3;

pub fn run(input: &[u8]) {
    thread_local! {
        static MEMORY: Mapping = Mapping::private(Ring::footprint(4096)).unwrap();
    }
    MEMORY.with(|memory| {
        let memory = memory.bytes().get(0, Ring::footprint(4096)).unwrap();
        memory.copy_from([0; Ring::footprint(4096)][..].into());
        let ring = Ring::new(memory).unwrap();
        let (mut producer, mut consumer) = (Producer::default(), Consumer::default());
        let (mut expected, mut is_spoiled) = (VecDeque::new(), false);
        for (kind, mut choices) in Bytes(input).steps() {
            match kind % (SPOIL + 1) {
                WRITE => {
                    let record = vec![choices.u8(); usize::from(choices.u16()).min(ring.max_record())];
                    if let Some(room) = producer.reserve(ring, record.len()) {
                        room.copy_from(record[..].into());
                        producer.push(record.len());
                        expected.push_back(record);
                    }
                }
                PUBLISH => _ = producer.publish(ring),
                READ => match consumer.open(ring).and_then(|open| open.then(|| consumer.peek(ring)).transpose()) {
                    Ok(Some(record)) => {
                        assert!(is_spoiled || expected.pop_front() == Some(record.to_vec()));
                        consumer.pop(ring, record);
                    }
                    Ok(None) => assert!(is_spoiled || expected.is_empty() || producer.unpublished() > 0),
                    Err(_) => assert!(is_spoiled),
                },
                _ => {
                    let rest = memory.split_at(usize::from(choices.u16()) % memory.len()).1;
                    rest.copy_from(choices.take(rest.len()).into());
                    is_spoiled = true;
                }
            }
        }
    });
}

pub fn seeds() -> Vec<Vec<u8>> {
    let round = [step(WRITE, &[&[7, 0, 3]]), step(PUBLISH, &[]), step(READ, &[])].concat();
    vec![round.repeat(12), [round.clone(), step(SPOIL, &[&[0; 10]]), round].concat()]
}
