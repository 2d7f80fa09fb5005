//! One working connection to the sender, with or without RDMA beside it.

use std::collections::VecDeque;
use std::io::Read;
use std::time::Duration;

use crate::block::Block;
use crate::error::{Break, fail};
use crate::listing::MAX_BYTES;
use crate::rdma::{Inlet, SLOTS};
use crate::wire::channel::Channel;
use crate::wire::message::{Answer, BLOCK, Outcome, Piece, Question, Verdict, Via, Welcome};

/// Questions in flight on TCP. They are small, so the socket takes them while the sender writes.
const DEPTH: usize = 8;

enum Carrier {
    Tcp { block: Block },
    Rdma(Inlet),
}

pub struct Link {
    pub via: Via,
    channel: Channel,
    welcome: Welcome,
    carrier: Carrier,
    timeout: Duration,
    /// The payload lengths of the blocks that were asked for, and are not yet announced.
    asked: VecDeque<usize>,
    announced: VecDeque<(Vec<Outcome>, [u8; 16], usize)>,
}

impl Link {
    pub fn new(channel: Channel, welcome: Welcome, rdma: Option<(Via, Inlet)>, timeout: Duration) -> Self {
        let (via, carrier) = match rdma {
            Some((via, inlet)) => (via, Carrier::Rdma(inlet)),
            None => (Via::Tcp, Carrier::Tcp { block: Block::default() }),
        };
        Self { via, channel, welcome, carrier, timeout, asked: VecDeque::new(), announced: VecDeque::new() }
    }

    /// Completes `listing`, of which an earlier connection may have brought a part.
    pub fn fetch_listing(&mut self, listing: &mut Vec<u8>, made_progress: impl Fn()) -> Result<(), Break> {
        let Some(len) = usize::try_from(self.welcome.listing_len).ok().filter(|&len| len <= MAX_BYTES) else {
            fail!("the sender's list of files exceeds {} MiB", MAX_BYTES >> 20);
        };
        let mut asked = listing.len();
        while listing.len() < len {
            while asked < len.min(listing.len() + DEPTH * BLOCK) {
                self.channel.send(&Question::Listing { offset: asked as u64 })?;
                asked += BLOCK;
            }
            match self.channel.receive()? {
                Answer::Listing(part) if part.len() == BLOCK.min(len - listing.len()) => listing.extend(part),
                other => return Err(Inlet::objection(&other)),
            }
            made_progress();
        }
        Ok(())
    }

    /// How many blocks may be asked for and not yet taken.
    pub fn depth(&self) -> usize {
        if let Carrier::Rdma(_) = self.carrier { SLOTS } else { DEPTH }
    }

    pub fn ask(&mut self, pieces: Vec<Piece>) -> Result<(), Break> {
        let len = pieces.iter().map(Piece::payload_len).sum();
        if let (Carrier::Rdma(inlet), 1..) = (&mut self.carrier, len) {
            inlet.expect(len)?;
        }
        self.asked.push_back(len);
        self.channel.send(&Question::Block(pieces))
    }

    /// The oldest block, which was asked for as `pieces`. Each piece in the payload has its hash.
    pub fn take(&mut self, pieces: &[Piece]) -> Result<(Vec<Outcome>, &[u8]), Break> {
        self.hear_announcements()?;
        let (outcomes, tag, len) = self.announced.pop_front().expect("a block was asked for");
        if outcomes.len() != pieces.len() {
            return Err(Break::violation("it answers for other pieces"));
        }
        let payload = match &mut self.carrier {
            _ if len == 0 => &mut [],
            Carrier::Rdma(inlet) => inlet.take(len, self.timeout)?,
            Carrier::Tcp { block } => {
                self.channel.socket().read_exact(&mut block[..len]).map(|()| &mut block[..len])?
            }
        };
        if (self.welcome.plain || self.channel.payload.open(payload, tag)) && hashes_hold(pieces, &outcomes, payload) {
            Ok((outcomes, payload))
        } else if self.via == Via::Tcp {
            Err(Break::damaged())
        } else {
            Err(Break::Path(Break::damaged().to_string()))
        }
    }

    /// On RDMA it looks one block ahead, which then travels while we deal with the first.
    fn hear_announcements(&mut self) -> Result<(), Break> {
        let wanted = if let Carrier::Rdma(_) = self.carrier { 2 } else { 1 };
        while self.announced.len() < wanted
            && let Some(len) = self.asked.pop_front()
        {
            match self.channel.receive()? {
                Answer::Block { outcomes, tag } => self.announced.push_back((outcomes, tag, len)),
                other => return Err(Inlet::objection(&other)),
            }
            if let (Carrier::Rdma(inlet), 1..) = (&mut self.carrier, len) {
                inlet.fetch(len)?;
            }
        }
        Ok(())
    }

    pub fn finish(&mut self, verdict: Verdict) -> Result<(), Break> {
        self.channel.send(&Question::Finish(verdict))?;
        match self.channel.receive()? {
            Answer::Finished => Ok(()),
            other => Err(Inlet::objection(&other)),
        }
    }
}

/// The bytes of each piece; none for one that is left out.
pub fn split<'a>(pieces: &[Piece], mut payload: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    pieces.iter().map(move |piece| payload.split_off(..piece.payload_len()).expect("the payload holds its pieces"))
}

fn hashes_hold(pieces: &[Piece], outcomes: &[Outcome], payload: &[u8]) -> bool {
    pieces.iter().zip(outcomes).zip(split(pieces, payload)).all(|((piece, outcome), bytes)| match outcome {
        Outcome::Hash(hash) if !piece.hash_only => blake3::hash(bytes) == *hash,
        _ => true,
    })
}
