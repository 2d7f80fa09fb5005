//! WRITE, READ and an atomic on a region whose owner makes no call meanwhile.

use std::time::Duration;

use nicless::{Access, Device, Request, Service};

fn main() -> nicless::Result<()> {
    let device = Device::open()?;
    let cq = device.completion_queue(16)?;
    let (client, server) = (device.queue_pair(Service::Rc, &cq)?, device.queue_pair(Service::Rc, &cq)?);
    client.connect(&server.endpoint())?;
    server.connect(&client.endpoint())?;

    let region = device.region(4096, Access::READ | Access::WRITE | Access::ATOMIC)?;
    let (counter, text) = (region.remote().slice(..8)?, region.remote().slice(8..)?);

    client.post_all(&mut vec![
        Request::write(device.buffer_from(b"hello")?, text),
        Request::read(device.buffer(5)?, text),
        Request::fetch_add(counter, 7),
    ])?;
    let next = || cq.wait(Duration::from_secs(10)).and_then(|done| done.check().map(|()| done));
    let (_written, read, added) = (next()?, next()?, next()?);
    assert_eq!((read.bytes(), added.fetched()), (&b"hello"[..], Some(0)));

    // Only once no peer can reach the memory is it a slice again.
    let memory = region.revoke()?;
    assert_eq!(memory[..8], 7u64.to_ne_bytes());
    println!("the region holds {:?}", String::from_utf8_lossy(&memory[8..13]));
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}
