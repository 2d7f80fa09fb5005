//! The peer process, and what the two tell each other, as lines of JSON over its standard streams.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::catalog::Medium;
use super::pattern::Burst;
use super::plan::Options;
use super::side::Contact;

/// Raised when a message changes. The executable may be replaced between the two starts.
pub const VERSION: u32 = 5;

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// To the peer, which connects and answers with `Connected`.
    Connect {
        version: u32,
        options: Options,
        contact: Contact,
    },
    Connected(Contact),
    /// To the peer in place of `Connect`. It opens a packet queue, and answers with `Done`.
    Packets {
        version: u32,
        medium: Medium,
        name: String,
    },
    /// To the peer, which answers with `Done` once the burst can begin.
    Prepare(Burst),
    /// To the peer, which answers with `Done` if it got the right data.
    Check,
    Done,
    Failed(String),
}

/// Ends the peer, even one that is stopped or stuck.
pub struct Peer(Child);

impl Peer {
    pub fn start() -> Result<(Self, Control)> {
        let mut command = Command::new(std::env::current_exe().context("cannot find this executable")?);
        command.args(["bench", "--peer"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut peer = Self(command.spawn().context("cannot start the peer process")?);
        let (from, to) = peer.0.stdout.take().zip(peer.0.stdin.take()).context("the peer process has no pipes")?;
        Ok((peer, Control::new(from, to, || ())?))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Control {
    incoming: Receiver<Message>,
    outgoing: Box<dyn Write>,
}

impl Control {
    /// A thread reads `from`, and calls `at_end` when the other process is gone.
    pub fn new(from: impl Read + Send + 'static, to: impl Write + 'static, at_end: fn()) -> Result<Self> {
        let (sender, incoming) = mpsc::channel();
        std::thread::Builder::new().spawn(move || {
            for line in BufReader::new(from).lines().map_while(Result::ok) {
                let unreadable = |error| Message::Failed(format!("its message cannot be read: {error}"));
                let _ = sender.send(serde_json::from_str(&line).unwrap_or_else(unreadable));
            }
            at_end();
        })?;
        Ok(Self { incoming, outgoing: Box::new(to) })
    }

    pub fn send(&mut self, message: &Message) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        self.outgoing.write_all(line.as_bytes()).map_err(|_| self.poll().err().unwrap_or_else(gone))
    }

    /// The next message, if one has come. The other's failure or death is an error.
    pub fn poll(&self) -> Result<Option<Message>> {
        match self.incoming.try_recv() {
            Ok(Message::Failed(reason)) => bail!("the peer process failed: {reason}"),
            Ok(message) => Ok(Some(message)),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(gone()),
        }
    }
}

fn gone() -> anyhow::Error {
    anyhow!("the peer process has died")
}
