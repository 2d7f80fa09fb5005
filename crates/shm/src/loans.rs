//! Lending large payloads, which the process that owns the target then fetches itself.
//!
//! A lender cannot wait for a borrower, which may be stopped. It revokes a loan by clearing the
//! loan's stamp, and its program may then store anything there. So the borrower fetches into a
//! bounce buffer that stays in its cache, and places each piece only if the stamp still stands.

use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};

use nicless_core::{Notice, Piece, QpId};
use nicless_host::log;
use nicless_host::memory::bytes::Sink;

use crate::Site;
use crate::copier::{BOUNCE, Copier};
use crate::link::{End, Layout, Line, Link};
use crate::pull;
use crate::records::{BORROWS_MAPPED, BORROWS_PULLED, Loan};

/// Loans that each end of a link can have out at once.
pub(crate) const LOAN_SLOTS: usize = 64;
/// Below this, two overlapping copies through the ring beat one by system call.
pub(crate) const SMALLEST_LOAN: u32 = 64 << 10;
/// The last bytes of a sink, which land after all others.
const TAIL: usize = 8;
/// How much is fetched at a time: from a mapping what fits the first-level cache, and by
/// system call as much as makes the call's own cost small.
const MAPPED_STEP: usize = 8 << 10;
const PULLED_STEP: usize = BOUNCE - 4096;

/// How large payloads cross between processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CopyMode {
    /// With `process_vm_readv` where the kernel allows it.
    #[default]
    Auto,
    /// Never with that call: for sandboxes that kill a process for trying.
    Ring,
}

impl FromStr for CopyMode {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" => Ok(Self::Auto),
            "ring" => Ok(Self::Ring),
            _ => Err("auto or ring"),
        }
    }
}

/// The loan was revoked, or its memory is out of reach. The payload must come through the ring.
struct FellThrough;

/// Copies a loan into one sink after another.
pub(crate) struct Borrower<'a> {
    line: &'a mut Line,
    layout: Layout<'a>,
    loan: &'a Loan,
    /// How much has been copied, or `None` once the loan has fallen through.
    copied: Option<usize>,
}

impl Borrower<'_> {
    pub(crate) fn fill(&mut self, sink: Sink<'_>) {
        let fill = |offset| self.line.borrow(self.layout, self.loan, offset, sink).ok().map(|()| offset + sink.len());
        self.copied = self.copied.and_then(fill);
    }

    pub(crate) fn fell_through(&self) -> bool {
        self.copied.is_none()
    }
}

pub(crate) struct Loans {
    /// The key and the queue pair that each slot's latest loan depends on.
    lent: Vec<Option<(u32, QpId)>>,
    last_stamp: u64,
    /// A capture reads payloads in the ring.
    captured: bool,
    /// The peer, for as long as we may read its memory.
    process: Option<i32>,
    link_identity: u64,
    copier: Arc<Copier>,
}

impl Loans {
    pub(crate) fn new(site: &Site, process: Option<i32>, link_identity: u64) -> Self {
        Self {
            lent: Vec::new(),
            last_stamp: 0,
            captured: site.witness.is_some(),
            process: process.filter(|_| site.copy == CopyMode::Auto && site.witness.is_none()),
            link_identity,
            copier: Arc::clone(&site.copier),
        }
    }

    pub(crate) fn has_lent(&self) -> bool {
        !self.lent.is_empty()
    }
}

impl Line {
    /// The kinds of loan that this end can use.
    pub(crate) fn borrows(&self) -> u8 {
        let maps = !self.loans.captured && self.socket.can_map();
        (u8::from(maps) * BORROWS_MAPPED) | (u8::from(self.loans.process.is_some()) * BORROWS_PULLED)
    }

    /// Lends `piece` to a peer that `borrows` such loans, if it can use this one.
    pub(crate) fn lend(
        &mut self,
        layout: Layout<'_>,
        slot: u8,
        qp: QpId,
        piece: Piece<'_>,
        borrows: u8,
    ) -> Option<Loan> {
        let address = piece.source().as_ptr().addr();
        let (allocation, at) = match piece.allocation().filter(|_| borrows & BORROWS_MAPPED != 0) {
            Some(allocation) if self.socket.share(allocation) => {
                (allocation.id(), address - allocation.bytes().as_ptr().addr())
            }
            _ if borrows & BORROWS_PULLED != 0 => (0, address),
            _ => return None,
        };
        let loans = &mut self.loans;
        loans.lent.resize(LOAN_SLOTS, None);
        loans.lent[usize::from(slot) % LOAN_SLOTS] = Some((piece.key(), qp));
        loans.last_stamp += 1;
        layout.stamp(self.end, slot).store(loans.last_stamp, Ordering::Relaxed);
        let (proof, length) = (layout.identity().as_ptr().addr() as u64, piece.source().len() as u32);
        Some(Loan { allocation, at: at as u64, proof, stamp: loans.last_stamp, length, slot: slot.into() })
    }

    pub(crate) fn borrower<'a>(&'a mut self, layout: Layout<'a>, loan: &'a Loan) -> Borrower<'a> {
        Borrower { line: self, layout, loan, copied: Some(0) }
    }

    /// Fills `sink` from `offset` in the loan.
    fn borrow(&mut self, layout: Layout<'_>, loan: &Loan, offset: usize, sink: Sink<'_>) -> Result<(), FellThrough> {
        let stamp = Stamp { word: layout.stamp(self.end.other(), loan.slot as u8), expected: loan.stamp };
        let at = loan.at.wrapping_add(offset as u64);
        if !stamp.stands() {
            return Err(FellThrough);
        }
        if loan.allocation == 0 {
            return self.loans.pull(&stamp, loan.proof, at, sink);
        }
        let copied = self.socket.with_mapped(loan.allocation, |all| {
            all.bytes().get(at as usize, sink.len()).ok_or(FellThrough)?;
            let fetch = |offset, to: Sink<'_>| to.copy_from(all.bytes().split_at(at as usize + offset).1).is_empty();
            stamp.copy(sink, &self.loans.copier, MAPPED_STEP, fetch)
        });
        copied.unwrap_or(Err(FellThrough))
    }
}

/// Where a lender shows that it stands by a loan.
struct Stamp<'a> {
    word: &'a AtomicU64,
    expected: u64,
}

impl Stamp<'_> {
    fn stands(&self) -> bool {
        // Pairs with the fence in `take_back`: if a byte from after it was read, the stamp reads as cleared.
        fence(Ordering::Acquire);
        self.word.load(Ordering::Relaxed) == self.expected
    }

    /// Fills `sink`, its last bytes last, with nothing that the lender stored after it revoked the loan.
    /// `fetch` fills a bounce buffer from an offset, and says whether it could.
    fn copy(
        &self,
        sink: Sink<'_>,
        copier: &Copier,
        step: usize,
        fetch: impl Fn(usize, Sink<'_>) -> bool + Sync,
    ) -> Result<(), FellThrough> {
        let (body, tail) = sink.split_at(sink.len().saturating_sub(TAIL));
        let (body_length, tail_length, last_bytes) = (body.len(), tail.len(), AtomicU64::new(0));
        let filled = copier.fill(body, &|mut offset, mut part, bounce| {
            loop {
                let (piece, rest) = part.split_at(step);
                let ends = offset + piece.len() == body_length;
                let staged = bounce.split_at(piece.len() + if ends { tail_length } else { 0 }).0;
                // A sink that faults is left for the copy through the ring to report.
                if !(fetch(offset, staged) && self.stands() && piece.copy_from(staged.as_source()).is_empty()) {
                    return false;
                }
                if ends {
                    let mut last = [0; TAIL];
                    Sink::from(&mut last[..]).copy_from(staged.split_at(piece.len()).1.as_source());
                    last_bytes.store(u64::from_ne_bytes(last), Ordering::Relaxed);
                }
                if rest.is_empty() {
                    return true;
                }
                (offset, part) = (offset + step, rest);
            }
        });
        let last = last_bytes.into_inner().to_ne_bytes();
        if filled && tail.copy_in_order_from(last[..].into()).is_empty() { Ok(()) } else { Err(FellThrough) }
    }
}

impl Loans {
    fn pull(&mut self, stamp: &Stamp<'_>, proof: u64, at: u64, sink: Sink<'_>) -> Result<(), FellThrough> {
        self.process = self.process.filter(|_| !self.copier.is_newly_filtered());
        let (process, identity, trouble) = (self.process.ok_or(FellThrough)?, self.link_identity, OnceLock::new());
        let copied = stamp.copy(sink, &self.copier, PULLED_STEP, |offset, to| {
            let mut proven = [0; 8];
            match pull::read(process, [(Sink::from(&mut proven[..]), proof), (to, at.wrapping_add(offset as u64))]) {
                Ok(()) if u64::from_ne_bytes(proven) == identity => return true,
                Ok(()) => _ = trouble.set(std::io::Error::other("the PID is another process's by now")),
                // The kernel cannot pin this memory, but may well pin the next.
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) => {}
                Err(error) => _ = trouble.set(error),
            }
            false
        });
        if let Some(error) = trouble.into_inner() {
            log!(Info, "process_vm_readv failed ({error}), so large payloads go through the ring");
            self.process = None;
        }
        copied
    }
}

impl Drop for Link {
    /// The peer may still come to the link's requests, when no notice can reach it any more.
    fn drop(&mut self) {
        self.take_back(|_, _| true);
    }
}

impl Link {
    /// Takes back the loans that `notice` ends.
    pub(crate) fn revoke_loans(&mut self, notice: Notice) {
        match notice {
            Notice::Released { allocation } => self.line.socket.release(allocation),
            _ if !self.line.loans.has_lent() => {}
            Notice::Revoked { key } => self.take_back(|lent_key, _| lent_key == key),
            // Any change may have taken the right to READ away. If it has not, the READ is served again.
            Notice::Moved { qp, to, .. } if !to.sends() || self.line.end == End::Responder => {
                self.take_back(|_, lent_qp| lent_qp == qp);
            }
            _ => {}
        }
    }

    /// Given a whole notice, the optimiser tests other variants' fields before this loop, which valgrind reports.
    fn take_back(&mut self, ended: impl Fn(u32, QpId) -> bool) {
        let line = &mut self.line;
        for (slot, loan) in line.loans.lent.iter_mut().enumerate() {
            if loan.take_if(|&mut (key, qp)| ended(key, qp)).is_some() {
                self.memory.layout().stamp(line.end, slot as u8).store(0, Ordering::Relaxed);
                // The program may reuse the memory next, and the borrower must see this first.
                fence(Ordering::SeqCst);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;

    use super::*;

    /// The lender revokes the loan and stores new bytes during one fetch or another, or never.
    #[test]
    fn no_byte_from_after_a_revocation_is_placed() {
        let copier = Copier::new();
        for (step, length) in [MAPPED_STEP, PULLED_STEP]
            .into_iter()
            .flat_map(|step| [1, TAIL, step, step + TAIL, step + TAIL + 1, (1 << 20) - 3].map(|length| (step, length)))
        {
            let old: Vec<u8> = (0..length).map(|at| (at % 251 + 1) as u8).collect();
            for fatal_fetch in [0, 1, 5, usize::MAX] {
                nicless_host::process::thread::start_requested();
                let (word, fetches, mut sink) = (AtomicU64::new(7), AtomicUsize::new(0), vec![0; length]);
                let copied =
                    Stamp { word: &word, expected: 7 }.copy((&mut sink[..]).into(), &copier, step, |offset, to| {
                        if fetches.fetch_add(1, Ordering::Relaxed) < fatal_fetch {
                            return to.copy_from(old[offset..].into()).is_empty();
                        }
                        word.store(0, Ordering::SeqCst);
                        to.copy_from(vec![255; to.len()][..].into()).is_empty()
                    });
                assert_eq!(copied.is_ok(), word.into_inner() == 7);
                assert!(if copied.is_ok() { sink == old } else { !sink.contains(&255) && sink[length - 1] == 0 });
            }
        }
    }
}
