//! The tests, and choosing among them.

use anyhow::{Result, bail};
use nicless::{Capability, Device};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verb {
    Send,
    Write,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Metric {
    Latency,
    Rate,
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Test {
    pub verb: Verb,
    pub metric: Metric,
}

impl Test {
    fn all() -> impl Iterator<Item = Self> {
        let each_verb = |metric| [Verb::Send, Verb::Write, Verb::Read].map(|verb| Self { verb, metric });
        [Metric::Latency, Metric::Rate, Metric::Bandwidth].into_iter().flat_map(each_verb)
    }

    pub fn name(self) -> String {
        format!("{:?}-{:?}", self.verb, self.metric).to_lowercase()
    }

    /// The bytes in one message.
    pub fn size(self) -> usize {
        match self.metric {
            Metric::Latency => 8,
            Metric::Rate => 64,
            Metric::Bandwidth => 1 << 20,
        }
    }

    /// Whether the peer sends each message back.
    pub fn echoes(self) -> bool {
        self == Self { verb: Verb::Send, metric: Metric::Latency }
    }

    pub fn runs_on(self, device: &Device) -> bool {
        match self.verb {
            Verb::Send => true,
            Verb::Write => device.supports(Capability::Write) && device.supports(Capability::Rc),
            Verb::Read => device.supports(Capability::Read),
        }
    }
}

/// The tests that `words` name, in that order; all if there are no words.
pub fn select(words: &[String]) -> Result<Vec<Test>> {
    let mut chosen = Vec::new();
    for word in words {
        let named = |test: &Test| test.name() == *word || test.name().split('-').any(|half| half == word);
        if !Test::all().any(|test| named(&test)) {
            bail!(
                "there is no test {word:?}; there are {}",
                Test::all().map(Test::name).collect::<Vec<_>>().join(", ")
            );
        }
        let new: Vec<_> = Test::all().filter(|test| named(test) && !chosen.contains(test)).collect();
        chosen.extend(new);
    }
    Ok(if words.is_empty() { Test::all().collect() } else { chosen })
}

pub fn help() -> &'static str {
    "Tests:
  send-latency                                     8 bytes, one way: half of a ping-pong
  write-latency, read-latency                      8 bytes, from post to completion: a round trip
  send-rate, write-rate, read-rate                 64 bytes, in lists of 32
  send-bandwidth, write-bandwidth, read-bandwidth  1 MiB, 8 in flight

On iwarp a WRITE completes before it has arrived, so its time includes an empty READ that confirms it."
}
