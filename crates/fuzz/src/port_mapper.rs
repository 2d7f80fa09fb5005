//! The datagrams of the iWARP port mapper.

use nicless_iwarp::wire::mapper::{Kind, Message};

const KINDS: [Kind; 4] = [Kind::Request, Kind::Accept, Kind::Ack, Kind::Reject];

pub fn run(input: &[u8]) {
    let message = match Message::parse(input) {
        Ok(message) => message,
        Err(bad) => return crate::expect_plain(&bad.to_string()),
    };
    for message in KINDS.map(|kind| Message { kind, ..message }) {
        let datagram = message.encode();
        assert_eq!(Message::parse(&datagram), Ok(message));
        assert!(message.kind == Kind::Request || datagram.len() <= input.len(), "an answer amplifies");
    }
}

pub fn seeds() -> Vec<Vec<u8>> {
    let pairs = [["192.0.2.1:40000", "192.0.2.2:7471"], ["[2001:db8::1]:40000", "[2001:db8::2]:7471"]];
    let messages =
        |[connecting, accepting]: [_; 2]| KINDS.map(|kind| Message { kind, handle: 7, connecting, accepting });
    pairs.into_iter().flat_map(|pair| messages(pair.map(|end| end.parse().unwrap()))).map(|it| it.encode()).collect()
}
