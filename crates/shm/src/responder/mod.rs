//! The receiving half: our place in the fabric, the links that peers open, and our QP numbers.

mod inbound;
mod numbers;
mod serve;

use nicless_core::{Caller, Notice, QpId, Qpn, Refusal, Table, Verbs};
use nicless_host::fork::PrivateFd;
use nicless_host::log;
use nicless_host::reactor::Interest;
use rustix::io::Errno;

use self::inbound::Inbound;
use self::numbers::Numbers;
use crate::control::Message;
use crate::link::{Link, Token};
use crate::requester::Requester;
use crate::{Site, rendezvous};

#[derive(Default)]
pub(crate) struct Responder {
    listener: Option<PrivateFd>,
    /// Given up when descriptors run out, so that a caller can be told, and does not wait.
    spare: Option<PrivateFd>,
    /// Accepted sockets whose first message has yet to come.
    strangers: Table<PrivateFd>,
    links: Table<Inbound>,
    numbers: Numbers,
}

impl Responder {
    pub(crate) fn add_qp(&mut self, site: &mut Site, qp: QpId) -> Result<Qpn, Refusal> {
        if self.listener.is_none() {
            let (listener, slot) = rendezvous::listen(&site.fabric)?;
            // Edge-triggered, or a caller that cannot be accepted would keep the thread spinning.
            let added = site.reactor.add(&listener, Token::Listener.into(), Interest::IN | Interest::ET);
            added.map_err(|error| Refusal::system("watch the fabric", error))?;
            (self.spare, self.listener, site.slot) = (spare(&listener), Some(listener), slot);
        }
        Ok(site.slot.qp(self.numbers.assign(qp)))
    }

    pub(crate) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.values_mut().map(|inbound| &mut inbound.link)
    }

    pub(crate) fn notice(&mut self, verbs: &Verbs, notice: Notice) {
        self.links().for_each(|link| link.revoke_loans(verbs, notice));
        self.numbers.notice(verbs, notice);
    }

    pub(crate) fn accept(&mut self, site: &Site) {
        while let Some(listener) = &self.listener {
            match rendezvous::accept(listener) {
                // Another user's socket is dropped at once, so that it cannot use up ours.
                Ok(socket) if rendezvous::same_user(&socket).is_err() => {}
                Ok(socket) => {
                    let id = self.strangers.insert(socket);
                    if site.reactor.add(&self.strangers[id], Token::Stranger(id.index()).into(), Interest::IN).is_err()
                    {
                        self.strangers.remove(id);
                    }
                }
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {
                    let turned_away = rendezvous::accept(listener).map(|socket| {
                        log!(
                            Error,
                            "turning a peer away, because this process is out of descriptors; raise `ulimit -n`"
                        );
                        let _ = Message::Goodbye("its process is out of descriptors; raise `ulimit -n`".into())
                            .send(&socket, None);
                    });
                    self.spare = spare(listener);
                    if turned_away.is_err() {
                        return;
                    }
                }
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(_) => return,
            }
        }
    }

    /// Reads a stranger's first message, which makes it a link or ends it.
    pub(crate) fn greet(&mut self, site: &Site, index: u32) {
        let Some(id) = self.strangers.id_at(index) else { return };
        let Some((first, file)) = Message::receive(&self.strangers[id]) else { return };
        let Some(socket) = self.strangers.remove(id) else { return };
        site.reactor.remove(&socket);
        if let Message::Goodbye(_) = first {
            return;
        }
        match Link::accept(site, socket, first, file) {
            Ok(link) => {
                link.warm_up(self.links.len());
                let id = self.links.insert(Inbound::new(link));
                if site
                    .reactor
                    .add(&self.links[id].link.line.socket, Token::Inbound(id.index()).into(), Interest::IN)
                    .is_err()
                {
                    self.links.remove(id);
                }
            }
            Err(reason) => log!(Error, "refused a link from another process: {reason}"),
        }
    }

    /// Reads a link's socket.
    pub(crate) fn hear(&mut self, site: &Site, verbs: &mut Verbs, index: u32) {
        let Some(id) = self.links.id_at(index) else { return };
        let inbound = &mut self.links[id];
        inbound.link.line.hear();
        if inbound.link.line.closed.is_some() {
            // What the peer sent before it left is still delivered, as from a wire.
            inbound.serve_the_rest(site, verbs, &mut self.numbers);
            self.close(site, index);
        }
    }

    #[cold]
    fn close(&mut self, site: &Site, index: u32) {
        if let Some(inbound) = self.links.id_at(index).and_then(|id| self.links.remove(id)) {
            site.reactor.remove(&inbound.link.line.socket);
        }
    }

    #[inline]
    pub(crate) fn progress(
        &mut self,
        site: &Site,
        verbs: &mut Verbs,
        requester: &mut Requester,
        caller: Caller,
    ) -> bool {
        let mut worked = false;
        for index in 0..self.links.index_bound() {
            let Some(id) = self.links.id_at(index) else { continue };
            let inbound = &mut self.links[id];
            match inbound.serve(site, verbs, &mut self.numbers, caller) {
                Ok(false) => continue,
                Ok(true) => inbound.trade_notes(requester),
                Err(malformed) => {
                    inbound.link.line.condemn(malformed);
                    verbs.count("links_corrupt");
                    self.close(site, index);
                }
            }
            worked = true;
        }
        worked
    }
}

fn spare(listener: &PrivateFd) -> Option<PrivateFd> {
    PrivateFd::open(|| rustix::io::fcntl_dupfd_cloexec(listener, 0)).ok()
}
