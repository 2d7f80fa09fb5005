//! Lending large payloads, so that they are copied once, by the process that owns the target.
//!
//! A lender cannot wait for a borrower, which may be stopped. It revokes a loan by clearing the
//! loan's stamp; the borrower looks at the stamp before and after it copies.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::sync::{Arc, OnceLock};

use nicless_core::{Notice, Piece, QpId, Verbs};
use nicless_host::bytes::Sink;
use nicless_host::fork::PrivateFd;
use nicless_host::log;
use nicless_host::mapping::ReadOnlyMapping;

use crate::Site;
use crate::control::Message;
use crate::copier::Copier;
use crate::link::{End, Layout, Line, Link};
use crate::pull;
use crate::records::{BORROWS_MAPPED, BORROWS_PULLED, Loan};

/// Loans that each end of a link can have out at once.
pub(crate) const LOAN_SLOTS: usize = 64;
/// Below this, two overlapping copies through the ring beat one by system call.
pub(crate) const SMALLEST_LOAN: u32 = 64 << 10;
/// Allocations of one peer that we keep mapped.
const MOST_MAPPED: usize = 1024;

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
    /// Our allocations that the peer has been sent.
    shared: HashSet<u64>,
    /// Those that it has yet to be told to forget, because its socket was full.
    released: Vec<u64>,
    mapped: HashMap<u64, ReadOnlyMapping>,
    mapping_works: bool,
    /// The peer, for as long as we may read its memory.
    process: Option<i32>,
    has_tried_pulling: bool,
    link_identity: u64,
    copier: Arc<Copier>,
}

impl Loans {
    pub(crate) fn new(site: &Site, process: Option<i32>, link_identity: u64) -> Self {
        Self {
            lent: Vec::new(),
            last_stamp: 0,
            shared: HashSet::new(),
            released: Vec::new(),
            mapped: HashMap::new(),
            // A capture reads payloads in the ring.
            mapping_works: site.witness.is_none(),
            process: process.filter(|_| site.copy == CopyMode::Auto && site.witness.is_none()),
            has_tried_pulling: false,
            link_identity,
            copier: Arc::clone(&site.copier),
        }
    }

    /// The kinds of loan that this end can use.
    pub(crate) fn borrows(&self) -> u8 {
        (u8::from(self.mapping_works) * BORROWS_MAPPED) | (u8::from(self.process.is_some()) * BORROWS_PULLED)
    }

    /// The same, for a READ. If its loan fell through, it could not be repeated once a later READ has
    /// failed the responder. So the kernel is asked first, for address 0: a refusal precedes EFAULT.
    pub(crate) fn surely_borrows(&mut self) -> u8 {
        if !std::mem::replace(&mut self.has_tried_pulling, true) {
            let _ = self.pull(0, 0, (&mut [][..]).into(), (&mut [][..]).into());
        }
        self.borrows()
    }

    pub(crate) fn map(&mut self, allocation: u64, file: Option<PrivateFd>) {
        match file.filter(|_| self.mapped.len() < MOST_MAPPED).map(|file| ReadOnlyMapping::of_peer(file.as_fd())) {
            Some(Ok(mapping)) => _ = self.mapped.insert(allocation, mapping),
            _ => self.mapping_works = false,
        }
    }

    pub(crate) fn unmap(&mut self, allocation: u64) {
        self.mapped.remove(&allocation);
    }
}

impl Line {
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
            Some(allocation) if self.share(allocation) => {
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

    /// Sends the peer an allocation's file unless it has it, and returns whether it now does.
    fn share(&mut self, allocation: &nicless_core::Allocation) -> bool {
        let id = allocation.id();
        if !self.loans.shared.contains(&id) {
            let Some(file) = allocation.file() else { return false };
            if !self.send_releases() || Message::Share(id).send(&self.socket, Some(file)).is_err() {
                return false;
            }
            self.loans.shared.insert(id);
        }
        true
    }

    /// Returns whether none is left.
    fn send_releases(&mut self) -> bool {
        self.loans.released.retain(|&allocation| Message::Forget(allocation).send(&self.socket, None).is_err());
        self.loans.released.is_empty()
    }

    pub(crate) fn borrower<'a>(&'a mut self, layout: Layout<'a>, loan: &'a Loan) -> Borrower<'a> {
        Borrower { line: self, layout, loan, copied: Some(0) }
    }

    /// Fills `sink` from `offset` in the loan. The last bytes land last, and only if the loan
    /// still stood when all had been read.
    fn borrow(&mut self, layout: Layout<'_>, loan: &Loan, offset: usize, sink: Sink<'_>) -> Result<(), FellThrough> {
        let stamp = layout.stamp(self.end.other(), loan.slot as u8);
        let standing = || if stamp.load(Ordering::Acquire) == loan.stamp { Ok(()) } else { Err(FellThrough) };
        let (body, end) = sink.split_at(sink.len().saturating_sub(8));
        let mut last_bytes = [0; 8];
        let held = Sink::from(&mut last_bytes[..end.len()]);
        let at = loan.at.wrapping_add(offset as u64);
        standing()?;
        if loan.allocation == 0 {
            self.loans.pull(loan.proof, at, body, held)?;
        } else {
            if !self.loans.mapped.contains_key(&loan.allocation) {
                self.hear_early();
            }
            let mapping = self.loans.mapped.get(&loan.allocation).ok_or(FellThrough)?;
            let back = mapping.bytes().get(at as usize, sink.len()).ok_or(FellThrough)?.split_at(body.len()).1;
            let part_at = |offset| mapping.bytes().split_at(at as usize + offset).1;
            self.loans.copier.fill(body, &|offset, part| part.copy_from(part_at(offset)).is_empty());
            held.copy_from(back);
        }
        fence(Ordering::SeqCst);
        standing()?;
        end.copy_in_order_from(held.as_source());
        Ok(())
    }
}

impl Loans {
    fn pull(&mut self, proof: u64, at: u64, body: Sink<'_>, end: Sink<'_>) -> Result<(), FellThrough> {
        let (process, length, trouble) = (self.process.ok_or(FellThrough)?, body.len(), OnceLock::new());
        let (identity, last_bytes) = (self.link_identity, AtomicU64::new(0));
        let held = end.len();
        let pulled = self.copier.fill(body, &|offset, part| {
            let (mut proven, mut last) = ([0; 8], [0; 8]);
            let is_last = offset + part.len() == length;
            let parts = [
                (Sink::from(&mut proven[..]), proof),
                (part, at.wrapping_add(offset as u64)),
                (Sink::from(&mut last[..if is_last { held } else { 0 }]), at.wrapping_add(length as u64)),
            ];
            let read = pull::read(process, parts).map_err(|error| trouble.set(error));
            last_bytes.fetch_or(u64::from_ne_bytes(last), Ordering::Relaxed);
            read.is_ok() && u64::from_ne_bytes(proven) == identity
        });
        match trouble.into_inner() {
            None if pulled => {
                end.copy_from(last_bytes.into_inner().to_ne_bytes()[..].into());
                return Ok(());
            }
            // The kernel cannot pin this memory, but may well pin the next.
            Some(error) if error.raw_os_error() == Some(libc::EFAULT) => return Err(FellThrough),
            Some(error) => log!(Info, "process_vm_readv failed ({error}), so large payloads go through the ring"),
            None => {}
        }
        self.process = None;
        Err(FellThrough)
    }
}

impl Link {
    /// Takes back the loans that `notice` ends.
    pub(crate) fn revoke_loans(&mut self, verbs: &Verbs, notice: Notice) {
        let line = &mut self.line;
        match notice {
            Notice::Released { allocation } if line.loans.shared.remove(&allocation) => {
                line.loans.released.push(allocation);
                line.send_releases();
            }
            _ if line.loans.lent.is_empty() => {}
            Notice::Revoked { key } => self.take_back(|lent_key, _| lent_key == key),
            // A READ that was served stays served when a later request fails the queue pair.
            Notice::Moved { qp, .. } if line.end == End::Responder && verbs.qp(qp).cause().is_some() => {}
            Notice::Moved { qp, to, .. } if !to.sends() => self.take_back(|_, lent_qp| lent_qp == qp),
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
