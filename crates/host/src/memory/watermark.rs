//! Telling whether memory is still the mapping that it was, and not a new one at its address.
//!
//! The mark is a NUMA policy on one page: "the local node", which is what no policy means too. A
//! new mapping has none. It splits the mapping, which `mremap` minds, so it is removed with its last user.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use crate::process::fork;

const MPOL_F_ADDR: usize = 2;
/// Each mark may cost the process two more mappings, of which it has about 65,000.
const MOST_MARKS: usize = 8192;

fn policy_at(address: usize) -> Option<i32> {
    let mut mode = 0;
    // SAFETY: the kernel writes one `int`, and no node mask is asked for.
    let result = unsafe { libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, 0usize, 0usize, address, MPOL_F_ADDR) };
    (result == 0).then_some(mode)
}

fn set_policy(page: usize, policy: i32) {
    // SAFETY: a policy changes no byte, and without flags it moves no page.
    unsafe { libc::syscall(libc::SYS_mbind, page, rustix::param::page_size(), policy, 0usize, 0usize, 0) };
}

/// How many marks rely on each page.
fn with_marks<T>(work: impl FnOnce(&mut BTreeMap<usize, u32>) -> T) -> T {
    static MARKS: Mutex<BTreeMap<usize, u32>> = Mutex::new(BTreeMap::new());
    fork::without_fork(|| work(&mut MARKS.lock().unwrap_or_else(PoisonError::into_inner)))
}

#[derive(Debug)]
pub struct Watermark(usize);

impl Watermark {
    /// `None` where the kernel or a filter does not allow it, or the program has set a policy itself.
    pub fn put(address: usize) -> Option<Self> {
        let page = address & !(rustix::param::page_size() - 1);
        with_marks(|marks| {
            if !marks.contains_key(&page) && (marks.len() == MOST_MARKS || policy_at(page)? != libc::MPOL_DEFAULT) {
                return None;
            }
            set_policy(page, libc::MPOL_LOCAL);
            policy_at(page).filter(|&policy| policy != libc::MPOL_DEFAULT)?;
            *marks.entry(page).or_default() += 1;
            Some(Self(page))
        })
    }

    pub fn is_there(&self) -> bool {
        policy_at(self.0).is_some_and(|policy| policy != libc::MPOL_DEFAULT)
    }
}

impl Drop for Watermark {
    fn drop(&mut self) {
        with_marks(|marks| {
            let users = marks.entry(self.0).or_insert(1);
            *users -= 1;
            if *users == 0 {
                marks.remove(&self.0);
                if policy_at(self.0) == Some(libc::MPOL_LOCAL) {
                    set_policy(self.0, libc::MPOL_DEFAULT);
                }
            }
        });
    }
}
