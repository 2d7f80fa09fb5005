//! Answering the questions of one connection.

use std::time::Duration;

use super::Sender;
use super::source::Source;
use crate::block::Block;
use crate::error::Break;
use crate::platform::{HAS_SENDFILE, host_identity, send_file};
use crate::rdma::Outlet;
use crate::wire::channel::Channel;
use crate::wire::message::{Answer, BLOCK, Hello, Outcome, Piece, Question, VERSION, Verdict, Welcome};

/// A receiver that is busy for longer simply connects again.
const IDLE_TIME: Duration = Duration::from_secs(60);

pub struct Session<'a> {
    sender: &'a Sender,
    channel: Channel,
    source: Source<'a>,
    outlet: Option<Outlet>,
    block: Block,
}

impl<'a> Session<'a> {
    pub fn begin(sender: &'a Sender, mut channel: Channel) -> Result<(Self, Hello), Break> {
        channel.send(&Welcome {
            version: VERSION,
            plain: sender.plain,
            listing_len: sender.inventory.listing.bytes().len() as u64,
            host: host_identity(),
            user: rustix::process::geteuid().as_raw(),
        })?;
        let hello = channel.receive()?;
        channel.set_timeout(IDLE_TIME)?;
        let source = Source::new(&sender.inventory);
        Ok((Self { sender, channel, source, outlet: None, block: Block::default() }, hello))
    }

    /// Returns when the receiver has finished.
    pub fn serve(&mut self, heard: impl Fn()) -> Result<Verdict, Break> {
        loop {
            let question = self.channel.receive()?;
            heard();
            let answered = match question {
                Question::Listing { offset } => {
                    let rest = usize::try_from(offset)
                        .ok()
                        .and_then(|offset| self.sender.inventory.listing.bytes().get(offset..));
                    let rest = rest.ok_or_else(|| Break::violation("it asks beyond the listing"))?;
                    self.channel.send(&Answer::Listing(&rest[..rest.len().min(BLOCK)]))
                }
                Question::Block(pieces) => self.answer_block(&pieces),
                Question::Attach(proposal) => {
                    self.outlet = None;
                    Outlet::accept(&proposal, &mut self.channel).map(|outlet| self.outlet = Some(outlet))
                }
                Question::Finish(verdict) => {
                    // The verdict stands even if this is lost.
                    let _ = self.channel.send(&Answer::Finished);
                    return Ok(verdict);
                }
            };
            if let Err(Break::Path(why)) = &answered {
                self.channel.send(&Answer::PathFailed(why.clone()))?;
            }
            answered?;
        }
    }

    fn answer_block(&mut self, pieces: &[Piece]) -> Result<(), Break> {
        let (outcomes, len) = self.source.read(pieces, &mut self.block)?;
        let is_one_good_piece = matches!(outcomes[..], [Outcome::Hash(_)]);
        let payload = &mut self.block[..len];
        let tag = if self.sender.plain { [0; 16] } else { self.channel.payload.seal(payload) };
        let answer = Answer::Block { outcomes, tag };
        match (&mut self.outlet, self.source.last_file()) {
            _ if len == 0 => self.channel.send(&answer),
            (Some(outlet), _) => outlet.put(payload, IDLE_TIME).and_then(|()| self.channel.send(&answer)),
            // Should the file change now, the receiver finds that the hash is wrong, and asks again.
            (None, Some(file)) if HAS_SENDFILE && self.sender.plain && is_one_good_piece && len == BLOCK => {
                self.channel.send(&answer)?;
                Ok(send_file(self.channel.socket(), file, pieces[0].offset..pieces[0].offset + len as u64)?)
            }
            (None, _) => self.channel.send_with(&answer, payload),
        }
    }
}
