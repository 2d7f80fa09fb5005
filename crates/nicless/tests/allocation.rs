//! Posting and polling allocate nothing.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use nicless::{Access, Device, Request, Service};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: as our caller promises.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as our caller promises.
        unsafe { System.dealloc(start, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_connection_allocates_nothing() -> nicless::Result<()> {
    let device = Device::builder().fabric(&format!("allocation-{}", std::process::id())).open()?;
    let cq = device.completion_queue(16)?;
    let (a, b) = (device.queue_pair(Service::Rc, &cq)?, device.queue_pair(Service::Rc, &cq)?);
    a.connect(&b.endpoint())?;
    b.connect(&a.endpoint())?;
    let region = device.region(64, Access::all())?;
    let (mut batch, mut completions) = (Vec::with_capacity(4), Vec::with_capacity(4));
    let start = Instant::now();
    let mut round = || {
        b.post(Request::receive(region.span(8..16)?))?;
        batch.push(Request::send(region.span(16..24)?));
        batch.push(Request::read(region.span(24..32)?, region.remote()));
        batch.push(Request::fetch_add(region.remote(), 1));
        a.post_all(&mut batch)?;
        while completions.len() < 4 {
            cq.poll_into(&mut completions, 4)?;
            assert!(start.elapsed() < Duration::from_secs(60));
        }
        completions.drain(..).try_for_each(|completion| completion.check())
    };
    (0..200).try_for_each(|_| round())?;
    let before = ALLOCATIONS.get();
    (0..1000).try_for_each(|_| round())?;
    assert_eq!(ALLOCATIONS.get(), before);
    Ok(())
}
