//! One end of the connection, as both processes have it.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nicless::{
    Access, Capability, Completion, CompletionQueue, Device, Operation, QueuePair, Region, RemoteRegion, Request,
    Service,
};
use serde::{Deserialize, Serialize};

use super::pattern::{Burst, REGION};

pub const SEND_DEPTH: usize = 128;
const RECEIVE_DEPTH: usize = 512;
/// With no completion for this long, the other end is stuck.
const PATIENCE: Duration = Duration::from_secs(20);
const POLLS_BETWEEN_LOOKS_AT_THE_CLOCK: u32 = 1024;

/// What one end tells the other about itself.
#[derive(Debug, Serialize, Deserialize)]
pub struct Card {
    endpoint: String,
    source: String,
    sink: String,
}

pub struct Remote {
    pub source: RemoteRegion,
    pub sink: RemoteRegion,
}

/// How far the current burst has come.
#[derive(Default)]
pub struct Counts {
    pub sends_posted: usize,
    pub sent: usize,
    receives_posted: usize,
    pub received: usize,
}

pub struct Side {
    pub source: Region,
    pub sink: Region,
    pub counts: Counts,
    qp: QueuePair,
    cq: CompletionQueue,
    requests: Vec<Request>,
    completions: Vec<Completion>,
    /// With one processor, the other end runs only while this one does not.
    shares_processor: bool,
    polls_in_vain: u32,
    idle_since: Instant,
}

impl Side {
    pub fn new(device: &Device) -> Result<Self> {
        let service = if device.supports(Capability::Rc) { Service::Rc } else { Service::Uc };
        let access = |capability, right| if device.supports(capability) { right } else { Access::empty() };
        let cq = device.completion_queue(SEND_DEPTH + RECEIVE_DEPTH)?;
        Ok(Self {
            source: device.region(REGION, access(Capability::Read, Access::READ))?,
            sink: device.region(REGION, access(Capability::Write, Access::WRITE))?,
            counts: Counts::default(),
            qp: QueuePair::builder(service).send_depth(SEND_DEPTH).receive_depth(RECEIVE_DEPTH).build(&cq)?,
            cq,
            requests: Vec::with_capacity(RECEIVE_DEPTH),
            completions: Vec::with_capacity(SEND_DEPTH),
            shares_processor: thread::available_parallelism().is_ok_and(|processors| processors.get() == 1),
            polls_in_vain: 0,
            idle_since: Instant::now(),
        })
    }

    pub fn card(&self) -> Card {
        let [source, sink] = [&self.source, &self.sink].map(|region| region.remote().to_string());
        Card { endpoint: self.qp.endpoint().to_string(), source, sink }
    }

    pub fn connect(&self, other: &Card) -> Result<Remote> {
        self.qp.connect(&other.endpoint.parse()?)?;
        Ok(Remote { source: other.source.parse()?, sink: other.sink.parse()? })
    }

    pub fn begin_burst(&mut self) {
        (self.counts, self.polls_in_vain) = (Counts::default(), 0);
    }

    /// Posts the next `count` requests as one list; `make` is given each one's index.
    #[inline]
    pub fn post(&mut self, count: usize, make: impl Fn(&Self, usize) -> nicless::Result<Request>) -> Result<()> {
        for index in self.counts.sends_posted..self.counts.sends_posted + count {
            self.requests.push(make(self, index)?);
        }
        self.counts.sends_posted += count;
        Ok(self.qp.post_all(&mut self.requests)?)
    }

    /// Fills the receive queue with the burst's next messages.
    #[inline]
    pub fn post_receives(&mut self, burst: &Burst) -> Result<()> {
        let wanted = burst.count.min(self.counts.received + RECEIVE_DEPTH);
        for index in std::mem::replace(&mut self.counts.receives_posted, wanted)..wanted {
            self.requests.push(Request::receive(self.sink.span(burst.sink(index))?));
        }
        Ok(self.qp.post_all(&mut self.requests)?)
    }

    /// Counts what has completed, and says whether anything had.
    #[inline]
    pub fn poll(&mut self) -> Result<bool> {
        if self.cq.poll_into(&mut self.completions, SEND_DEPTH)? == 0 {
            if self.shares_processor {
                thread::yield_now();
            }
            return Ok(false);
        }
        for completion in self.completions.drain(..) {
            completion.check()?;
            match completion.operation() {
                Operation::Receive => self.counts.received += 1,
                _ => self.counts.sent += 1,
            }
        }
        self.polls_in_vain = 0;
        Ok(true)
    }

    /// Notes a poll in vain, and fails once they have gone on for too long.
    #[inline]
    pub fn be_patient(&mut self) -> Result<()> {
        self.polls_in_vain += 1;
        if self.polls_in_vain == POLLS_BETWEEN_LOOKS_AT_THE_CLOCK {
            self.idle_since = Instant::now();
        } else if self.polls_in_vain.is_multiple_of(POLLS_BETWEEN_LOOKS_AT_THE_CLOCK)
            && self.idle_since.elapsed() > PATIENCE
        {
            bail!("the peer process has not answered for {PATIENCE:?}");
        }
        Ok(())
    }
}
