//! Following an interface as it changes.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use rustix::io::Errno;

use super::netlink::{Message, Socket};
use super::{Interface, Link, Survey, Unusable};
use crate::log;
use crate::process::fork::{self, Process};

/// More than a socket's buffer holds, so only a storm of changes leaves some for the next call.
const DATAGRAMS_PER_CALL: usize = 4096;
/// How often the interface is read anew in one call, if news is lost each time.
const SURVEYS_PER_CALL: usize = 4;

/// What a watch last saw of the interface that it was asked for by `name`.
struct Followed {
    watch: u64,
    name: Interface,
    process: Process,
    /// `None` once it has been removed.
    link: Option<Link>,
}

fn with_followed<T>(work: impl FnOnce(&mut Vec<Followed>) -> T) -> T {
    static FOLLOWED: Mutex<Vec<Followed>> = Mutex::new(Vec::new());
    fork::without_fork(|| work(&mut FOLLOWED.lock().unwrap_or_else(PoisonError::into_inner)))
}

/// What `name` stands for in this process, if it follows that interface.
pub(super) fn followed(name: &Interface) -> Option<Option<Link>> {
    with_followed(|all| all.iter().find(|it| it.name == *name && it.process.is_current()).map(|it| it.link.clone()))
}

pub enum Change<'a> {
    /// Its name, carrier, MTU or addresses may be other than they were.
    Link(&'a Link),
    /// It is a bond, and now uses another of its links.
    Failover,
    /// It was deleted, or moved to another network namespace. Nothing follows.
    Removal,
}

/// Readable when there may be a [`Change`]. It opens nothing later, so it also works in a sandbox.
pub struct Watch {
    id: u64,
    socket: Socket,
    /// `None` once the interface has been removed.
    survey: Option<Survey>,
    has_lost_news: bool,
}

impl Interface {
    /// The interface as it is now, and a watch for all that happens from then on.
    pub fn watch(&self) -> Result<(Link, Watch), Unusable> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let link = self.look_up()?;
        let socket = Socket::open().map_err(|error| self.failure(error))?;
        if let Err(error) = socket.subscribe() {
            log!(Info, "the kernel does not report changes of {self} ({error}), so the device stays as it is now");
        }
        let (id, process) = (NEXT_ID.fetch_add(1, Ordering::Relaxed), Process::current());
        with_followed(|all| all.push(Followed { watch: id, name: self.clone(), process, link: Some(link.clone()) }));
        // It is read once more, for what happened before the subscription.
        let survey = Some(Survey { link, assigned: Vec::new() });
        let mut watch = Watch { id, socket, survey, has_lost_news: true };
        watch.take_changes(|_| ());
        let link = watch.survey.as_ref().ok_or_else(|| self.failure(Errno::NODEV))?.link.clone();
        Ok((link, watch))
    }
}

impl Watch {
    /// Reports each change since the last call, in order.
    pub fn take_changes(&mut self, mut report: impl FnMut(Change<'_>)) {
        let mut surveys = 0;
        for _ in 0..DATAGRAMS_PER_CALL {
            let mut news = Vec::new();
            match self.socket.receive(|message| news.push(message)) {
                // What is still queued after a loss is older than the survey that follows.
                Ok(()) if self.has_lost_news => {}
                Ok(()) => news.into_iter().for_each(|message| self.apply(message, &mut report)),
                Err(Errno::NOBUFS) => self.has_lost_news = true,
                Err(Errno::AGAIN) if self.has_lost_news && surveys < SURVEYS_PER_CALL => {
                    surveys += 1;
                    self.survey_anew(&mut report);
                }
                Err(_) => return,
            }
        }
    }

    fn survey_anew(&mut self, report: &mut impl FnMut(Change<'_>)) {
        match self.survey.as_ref().map(|old| Survey::again(&self.socket, &old.link)) {
            None => {}
            Some(Ok(survey)) => self.publish(Some(survey), report),
            Some(Err(Errno::NODEV)) => self.publish(None, report),
            Some(Err(_)) => return,
        }
        self.has_lost_news = false;
    }

    fn apply(&mut self, message: Message, report: &mut impl FnMut(Change<'_>)) {
        let Some(mut survey) = self.survey.take_if(|survey| survey.is_about(&message)) else { return };
        let has_failed_over = matches!(message, Message::Link { has_failed_over: true, .. });
        let is_left = survey.note(message);
        survey.fill_slots();
        self.publish(is_left.then_some(survey), report);
        if has_failed_over {
            report(Change::Failover);
        }
    }

    fn publish(&mut self, survey: Option<Survey>, report: &mut impl FnMut(Change<'_>)) {
        self.survey = survey;
        let link = self.survey.as_ref().map(|survey| &survey.link);
        with_followed(|all| all.iter_mut().filter(|it| it.watch == self.id).for_each(|it| it.link = link.cloned()));
        report(link.map_or(Change::Removal, Change::Link));
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        with_followed(|all| all.retain(|it| it.watch != self.id));
    }
}
