//! A message from one queue pair to another.

use std::time::Duration;

use nicless::{Device, Request, Service};

fn main() -> nicless::Result<()> {
    let device = Device::open()?;
    let (sent, received) = (device.completion_queue(16)?, device.completion_queue(16)?);
    let sender = device.queue_pair(Service::Rc, &sent)?;
    let receiver = device.queue_pair(Service::Rc, &received)?;

    // Between processes, this word would travel over a socket, a pipe or a command line.
    let word = receiver.endpoint().to_string();
    sender.connect(&word.parse()?)?;
    receiver.connect(&sender.endpoint())?;

    receiver.post(Request::receive(device.buffer(4096)?))?;
    sender.post(Request::send(device.buffer_from(b"hello")?))?;
    sent.wait(Duration::from_secs(10))?.check()?;

    let message = received.wait(Duration::from_secs(10))?;
    message.check()?;
    assert_eq!(message.bytes(), b"hello");
    println!("received {:?} over {}", String::from_utf8_lossy(message.bytes()), device.info().name);
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
